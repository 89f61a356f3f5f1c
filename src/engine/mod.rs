//! Wires the layers together: packets and time in, events out. `run`, `replay`, `demo` and
//! `evaluate` all drive an [`Engine`].
//!
//! One thread attributes packets and tracks flows. The work that concerns a single device runs in
//! shards, which may run in parallel. Their results are merged in device order, so the number of
//! threads never changes a result.

mod advice;
mod clock;
mod commands;
mod decisions;
mod device_list;
mod device_state;
mod endpoints;
mod event;
mod explain;
mod fleet;
mod inventory;
mod links;
mod new_devices;
mod population;
mod queue;
mod rating;
mod shard;
mod shard_set;
mod sharding;
mod slices;
mod snapshot;
mod timers;
mod tracker;
mod view;
mod window;

use std::sync::Arc;

use self::clock::Clock;
pub use self::commands::CommandError;
pub use self::device_list::DeviceList;
pub use self::endpoints::EndpointView;
pub use self::event::{Event, EventDetails, EventKind, EventNote};
pub use self::explain::{Explanation, StreamView};
pub use self::fleet::DeviceReport;
use self::inventory::Inventory;
pub use self::inventory::LabelKind;
pub use self::links::Link;
use self::population::Population;
pub use self::rating::{Provider, Rating};
pub use self::shard::Reading;
use self::shard_set::ShardSet;
pub use self::slices::DeviceScore;
pub use self::snapshot::{Baselines, Decisions};
use self::tracker::{Prefetcher, Rules, Tracker};
pub use self::view::{DeviceMetrics, DeviceRef, DeviceView, Overview};
use self::window::SlotTiming;
use crate::config::Config;
use crate::device::{Gateway, Interface};
use crate::packet::{InterfaceId, PacketRef};
use crate::packet::{RingCounts, RingId};
use crate::policy::Policy;
pub use crate::policy::{Block, OperatorCommand, Target};
use crate::trust::{Ratings, RemoteReports, TrustParameters};
use crate::types::time::Time;

/// The whole core. It does no I/O and reads no clock.
pub struct Engine {
    config: Config,
    parameters: TrustParameters,
    clock: Clock,
    timers: timers::Timers,
    tracker: Tracker,
    shards: ShardSet,
    population: Population,
    ratings: Ratings,
    remote_reports: RemoteReports,
    policy: Policy,
    inventory: Inventory,
    events: Vec<Event>,
}

/// Borrows the inputs of evaluation from an engine, and leaves its shards free to be mutated.
macro_rules! borrow_window_context {
    ($engine:ident) => {
        $crate::engine::window::WindowContext {
            context: $engine
                .population
                .build_context(&$engine.config, $engine.clock.now()),
            parameters: &$engine.parameters,
            devices: &$engine.tracker.devices,
            containments: $engine.policy.containments(),
            fields: &$engine.population.fields,
            losses: &$engine.tracker.monitor.losses,
            is_outage: $engine.tracker.monitor.outages.is_uplink_down(),
            is_paused: $engine.clock.now() < $engine.policy.get_pause_end(),
        }
    };
}
use borrow_window_context;

impl Engine {
    /// `config` must have been validated. Without a `pool`, everything runs on the caller's thread.
    pub fn new(config: Config, pool: Option<Arc<rayon::ThreadPool>>) -> Self {
        let mut engine = Self {
            parameters: TrustParameters::new(&config),
            clock: Clock::default(),
            timers: timers::Timers::default(),
            tracker: Tracker::new(&config),
            shards: ShardSet::new(pool),
            population: Population::new(&config),
            ratings: Ratings::default(),
            remote_reports: RemoteReports::default(),
            policy: Policy::default(),
            inventory: Inventory::default(),
            events: Vec::new(),
            config: config.clone(),
        };
        engine.reconfigure(config);
        engine
    }

    /// The settings in effect.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Applies new settings, except for `frames`.
    pub fn reconfigure(&mut self, config: Config) {
        let starts_enforcing = config.enforce && !self.config.enforce;
        self.config = Config {
            frames: self.config.frames.clone(),
            ..config
        };
        self.inventory.merge_labels(&mut self.config);
        self.parameters = TrustParameters::new(&self.config);
        self.tracker.configure(&self.config);
        self.shards.configure(&self.config, self.clock.now());
        if starts_enforcing {
            self.discard_observed_containments();
        }
        self.update_changed_devices(true);
    }

    /// Switches the engine to live capture on the machine that `gateway` describes.
    pub fn set_gateway(&mut self, gateway: Gateway) {
        let devices = &mut self.tracker.devices;
        if devices.topology.gateway.as_ref() != Some(&gateway) {
            devices.topology.gateway = Some(gateway);
            devices.configure(&self.config);
        }
    }

    /// Returns the id that frames from `interface` must carry. A name keeps its id.
    pub fn port(&mut self, interface: Interface) -> InterfaceId {
        self.tracker.devices.topology.register_interface(interface)
    }

    /// Records that an interface has a new name. It keeps its id and its devices.
    pub fn rename_interface(&mut self, old_name: &str, new_name: &str) {
        self.tracker
            .devices
            .topology
            .rename_interface(old_name, new_name);
        self.tracker.devices.configure(&self.config);
        self.apply_device_changes();
    }

    /// Processes packets, which must be in the order of their times.
    pub fn handle(&mut self, packets: &[PacketRef<'_>]) {
        self.handle_stream(|handle_batch| handle_batch(packets));
    }

    /// Like [`Self::handle`] for each batch that `produce` passes to its argument. The shards keep
    /// working while it prepares the next batch. The argument returns whether a thread is idle.
    pub fn handle_stream<T>(
        &mut self,
        produce: impl FnOnce(&mut dyn FnMut(&[PacketRef<'_>]) -> bool) -> T,
    ) -> T {
        let result = produce(&mut |packets| {
            self.handle_batch(packets);
            self.shards.poll_idle_thread(packets.len())
        });
        self.shards.finish_job();
        result
    }

    /// Chooses between the least CPU time, and using every thread. It changes no result.
    pub fn set_saving_cpu(&mut self, is_saving: bool) {
        self.shards.is_saving_cpu = is_saving;
    }

    fn handle_batch(&mut self, packets: &[PacketRef<'_>]) {
        let mut prefetcher = Prefetcher::new(packets);
        for (index, &packet) in packets.iter().enumerate() {
            let hint = prefetcher.get_hint(&self.tracker, index);
            let time_before_tick = self.clock.within(packet.time, self.timers.next_tick);
            let now = time_before_tick.unwrap_or_else(|| self.advance_clock(packet.time, true));
            let rules = Rules {
                config: &self.config,
                containments: self.policy.containments(),
            };
            self.tracker
                .handle_packet(packet, hint, rules, now, |id, delivery| {
                    self.shards.enqueue(id, packet, now, delivery);
                });
            if self.shards.is_job_due(time_before_tick.is_none()) {
                self.shards.start_job(self.get_slot_timing());
            }
        }
    }

    /// Processes the queued payloads. Verdicts never need this, but a view of the latest readings does.
    pub fn flush_queues(&mut self) {
        self.shards.process_queues(self.get_slot_timing(), |_| ());
    }

    /// Advances time without a packet.
    pub fn advance(&mut self, time: Time) {
        if self.clock.within(time, self.timers.next_tick).is_none() {
            self.advance_clock(time, false);
        }
    }

    /// Records that packets were lost up to `time`, so that their absence is not evidence.
    pub fn record_capture_gap(&mut self, time: Time) {
        self.tracker
            .monitor
            .losses
            .record_gap(self.clock.translate(time));
    }

    /// Records what a capture ring has kept and dropped up to `time`.
    pub fn record_ring_counts(&mut self, ring: RingId, counts: RingCounts, time: Time) {
        self.tracker
            .monitor
            .losses
            .record_counts(ring, counts, self.clock.translate(time));
    }

    /// Sets the wall time that corresponds to `time`. It dates events, and ends no containment.
    pub fn set_wall_clock(&mut self, time: Time, wall_time: Time) {
        self.clock.set_wall(time, wall_time);
    }

    /// Returns the engine's current time as Unix time.
    pub fn get_wall_time(&self) -> Time {
        self.clock.wall(self.clock.now())
    }

    /// The number of records in the device table.
    pub fn device_count(&self) -> usize {
        self.tracker.devices.len()
    }

    /// Takes the events since the previous call.
    pub fn poll_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    /// Starts keeping every reading for [`Self::poll_readings`].
    pub fn enable_reading_log(&mut self) {
        self.shards.enable_reading_log();
    }

    /// Takes the logged readings in the order of their times, each with its device's id.
    pub fn poll_readings(&mut self) -> Vec<(String, Reading)> {
        self.flush_queues();
        let logs = self
            .shards
            .iter_mut()
            .filter_map(|shard| shard.reading_log.as_mut());
        let mut readings: Vec<Reading> = logs.flat_map(std::mem::take).collect();
        readings.sort_by_key(|reading| reading.time);
        let add_id = |reading: Reading| {
            Some((
                self.get_device_id(reading.device)?,
                Reading {
                    time: self.clock.wall(reading.time),
                    ..reading
                },
            ))
        };
        readings.into_iter().filter_map(add_id).collect()
    }

    /// Processes a message from the subscription to the broker. Returns whether `device` is known.
    pub fn handle_published(&mut self, device: &str, topic: &[u8], payload: &[u8]) -> bool {
        let Some(id) = self.tracker.devices.resolve_identity(&self.config, device) else {
            return false;
        };
        self.shards
            .get_shard(id)
            .handle_published(id, self.clock.now(), topic, payload);
        true
    }

    fn get_slot_timing(&self) -> SlotTiming {
        let windows = &self.config.frames;
        SlotTiming::new(
            self.timers.window_end,
            windows.length,
            windows.slots,
            self.tracker.monitor.losses.get_last_loss(),
        )
    }
}
