//! The running agent: threads, signals, sockets and saved state around one engine.
//!
//! One thread owns the engine. The other threads send it messages, and it never waits for them.

mod capture_manager;
mod decisions;
mod events;
mod fleet_sync;
mod input;
mod interfaces;
mod io_runtime;
#[cfg(feature = "mqtt")]
mod mqtt_subscriber;
mod reload;
pub mod state_store;
mod state_writer;
mod status;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use crossbeam_channel::{Receiver, select};
use rayon::ThreadPool;
use sd_notify::NotifyState;
use strum::VariantArray;

use self::capture_manager::CaptureManager;
use self::decisions::PendingReply;
use self::events::EventBatch;
use self::fleet_sync::FleetSync;
use self::input::Input;
use self::interfaces::InterfaceTracker;
pub use self::interfaces::check_interfaces;
pub use self::state_store::Store;
use self::state_writer::StateWriter;
use crate::api::{Call, EngineClient};
use crate::config::{Config, ConfigError};
use crate::enforce::{BackendStatus, Enforcer, TableLock};
use crate::engine::{Block, Engine, Event, EventKind};
use crate::export::{EventLog, EventSink};
use crate::platform::{Links, Mailbox, clock, get_gateway_name};
use crate::types::device_id::DeviceId;
use crate::types::time::Time;

const MAX_INPUTS_PER_ROUND: usize = 256;
/// A call can take a millisecond, when it reads a slice of the device table.
const MAX_CALLS_PER_ROUND: usize = 16;
/// Link notifications within this time of each other are handled together.
const LINK_DEBOUNCE: Duration = Duration::from_millis(20);
const NOTIFICATIONS_PER_WATCHDOG_TIMEOUT: u32 = 3;

struct Agent {
    engine: Engine,
    captures: CaptureManager,
    interfaces: InterfaceTracker,
    enforcer: Enforcer,
    /// Indexed by [`crate::enforce::BackendKind`].
    backend_statuses: [BackendStatus; 2],
    state_writer: StateWriter,
    event_sink: EventSink,
    fleet_sync: Option<FleetSync>,
    pending_replies: Vec<PendingReply>,
    gateway_name: Arc<str>,
    /// The events of the current round.
    new_events: Vec<Event>,
    event_batches: VecDeque<EventBatch>,
    /// The number of dropped packets, and when it last increased.
    last_drop: (u64, Time),
    event_counts: [u64; EventKind::VARIANTS.len()],
    /// The engine revision that was last passed to the firewall, the disk and the fleet.
    synced_revision: Option<u64>,
    link_refresh_at: Option<Time>,
    startup_warnings: Vec<String>,
    reload_error: Option<String>,
    /// `None` without a broker subscription.
    broker_status: Option<Result<(), String>>,
}

/// Runs until SIGTERM or SIGINT. `load_config` is called at the start and on each SIGHUP.
pub fn run(
    load_config: impl Fn() -> Result<Config, ConfigError>,
    create_pool: impl Fn(&Config) -> Result<Option<Arc<ThreadPool>>>,
) -> Result<()> {
    let config = load_config()?;
    let links = Links::read()?;
    check_interfaces(&config, &links)?;
    interfaces::probe_capture(&config, &links)?;
    #[expect(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but builds anywhere with only a C compiler"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let (mailbox, inputs) = Mailbox::new();
    let (call_mailbox, calls) = Mailbox::new();
    let engine = Engine::new(config.clone(), create_pool(&config)?);
    let mut agent = Agent::start(engine, &mailbox, EngineClient(call_mailbox))?;
    let names = [&config.interfaces[..], &config.mirrors]
        .concat()
        .join(", ");
    if config.enforce {
        tracing::info!("watching {names} and enforcing");
    } else {
        tracing::info!("watching {names} and observing; nothing will be blocked");
    }
    let _ = sd_notify::notify(&[NotifyState::Ready]);
    agent.run_event_loop(&inputs, &calls, load_config);
    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    // Threads that are joined below must not block on a full channel.
    drop(inputs);
    drop(calls);
    let result = agent.stop();
    let _ = std::fs::remove_file(&config.socket);
    result
}

impl Agent {
    fn start(mut engine: Engine, mailbox: &Mailbox<Input>, client: EngineClient) -> Result<Self> {
        let config = engine.config().clone();
        let store = Store::open(&config.state_dir)?;
        if config.enforce && config.firewall.kind == crate::config::FirewallKind::Nftables {
            // The nftables backend acquires the lock again, and holds it.
            TableLock::acquire()?;
        }
        let fleet_sync = config.fleet.url.is_some().then(FleetSync::default);
        let decision_signal = fleet_sync.as_ref().map(FleetSync::get_decision_signal);
        let event_log = Arc::new(EventLog::open(&config.state_dir));
        io_runtime::start(
            &config,
            mailbox.clone(),
            client,
            event_log.clone(),
            decision_signal,
        )?;
        let link_mailbox = mailbox.clone();
        Links::watch_changes(move || link_mailbox.send_blocking(Input::LinksChanged))?;
        let startup_warnings = store.restore(&mut engine)?;
        for warning in &startup_warnings {
            tracing::warn!("{warning}");
        }
        let mut captures = CaptureManager::default();
        let mut interfaces = InterfaceTracker::default();
        let sources = interfaces.update(&mut engine, &Links::read()?);
        captures.set_sources(&mut engine, sources);
        let desired = interfaces.build_desired_state(&engine);
        captures.process_batches(&mut engine);
        let firewall_mailbox = mailbox.clone();
        let save_mailbox = mailbox.clone();
        let initial_broker_status = Err("the broker has not been reached yet".into());
        Ok(Self {
            engine,
            captures,
            interfaces,
            enforcer: Enforcer::start(desired, move |backend, status| {
                firewall_mailbox.send_blocking(Input::Firewall(backend, status));
            })?,
            backend_statuses: Default::default(),
            event_sink: EventSink::start(event_log, &config.state_dir, &config.events)?,
            state_writer: StateWriter::start(store, move |outcome| {
                save_mailbox.send_blocking(Input::Saved(outcome));
            })?,
            fleet_sync,
            pending_replies: Vec::new(),
            gateway_name: get_gateway_name(&config).into(),
            new_events: Vec::new(),
            event_batches: VecDeque::new(),
            last_drop: (0, Time::ZERO),
            event_counts: Default::default(),
            synced_revision: None,
            link_refresh_at: None,
            startup_warnings,
            reload_error: None,
            broker_status: config
                .broker
                .host
                .is_some()
                .then_some(initial_broker_status),
        })
    }

    fn run_event_loop(
        &mut self,
        inputs: &Receiver<Input>,
        calls: &Receiver<Call>,
        load_config: impl Fn() -> Result<Config, ConfigError>,
    ) {
        let watchdog_timeout = sd_notify::watchdog_enabled();
        let mut next_watchdog_at = Time::ZERO;
        loop {
            self.propagate_changes();
            let (first_input, first_call) = self.wait_for_work(inputs, calls);
            self.captures.process_batches(&mut self.engine);
            for input in first_input
                .into_iter()
                .chain(inputs.try_iter())
                .take(MAX_INPUTS_PER_ROUND)
            {
                match input {
                    Input::Stop => return,
                    Input::Reload => self.reload_config(load_config()),
                    input => self.handle_input(input),
                }
            }
            for call in first_call
                .into_iter()
                .chain(calls.try_iter())
                .take(MAX_CALLS_PER_ROUND)
            {
                self.handle_call(call);
            }
            let now = clock::get_uptime();
            if self.link_refresh_at.is_some_and(|time| time <= now)
                || self.captures.is_reopen_due(now)
            {
                self.refresh_links();
            }
            // This thread notifies the watchdog, so systemd restarts an agent whose engine hangs.
            if let Some(timeout) = watchdog_timeout
                && now >= next_watchdog_at
            {
                next_watchdog_at = now + timeout / NOTIFICATIONS_PER_WATCHDOG_TIMEOUT;
                let _ = sd_notify::notify(&[NotifyState::Watchdog]);
            }
        }
    }

    /// Blocks until a message arrives, or the next round of packets is due.
    fn wait_for_work(
        &mut self,
        inputs: &Receiver<Input>,
        calls: &Receiver<Call>,
    ) -> (Option<Input>, Option<Call>) {
        let (batches, mut timeout) = self.captures.get_wakeup_condition();
        if self.link_refresh_at.is_some() {
            timeout = LINK_DEBOUNCE;
        }
        select! {
            recv(inputs) -> input => return (input.ok(), None),
            recv(calls) -> call => return (None, call.ok()),
            recv(batches) -> batch => {
                if let Ok(batch) = batch {
                    self.captures.add_batch(batch);
                }
            }
            default(timeout) => {}
        }
        (None, None)
    }

    fn handle_input(&mut self, input: Input) {
        match input {
            Input::LinksChanged => {
                self.link_refresh_at
                    .get_or_insert(clock::get_uptime() + LINK_DEBOUNCE);
            }
            Input::Firewall(backend, status) => {
                self.backend_statuses[backend as usize] = status;
                self.apply_confirmations();
            }
            Input::Saved(outcome) => self.state_writer.note(outcome),
            Input::Fleet(update) => {
                if let Some(fleet_sync) = &mut self.fleet_sync {
                    fleet_sync.handle_update(update, &mut self.engine);
                }
            }
            Input::Broker(status) => {
                if let Err(error) = &status
                    && self.broker_status.as_ref() != Some(&status)
                {
                    tracing::warn!("{error}");
                }
                self.broker_status = Some(status);
            }
            Input::Published {
                device,
                topic,
                payload,
            } => {
                self.engine
                    .handle_published(&device, topic.as_bytes(), &payload);
            }
            Input::Stop | Input::Reload => {}
        }
    }

    fn handle_call(&mut self, call: Call) {
        match call {
            Call::Run(function) => function(&mut self.engine),
            Call::GetStatus(reply) => drop(reply.send(self.get_status())),
            Call::GetRemoteDevices(after, reply) => {
                let fleet_sync = self.fleet_sync.as_ref();
                let _ = reply.send(fleet_sync.map(|fleet_sync| fleet_sync.get_device_page(after)));
            }
            Call::Decide(decision, actor, reply) => self.apply_decision(decision, &actor, reply),
        }
    }

    /// Passes the engine's new decisions and events to the firewall, the disk and the fleet.
    fn propagate_changes(&mut self) {
        let revision = Some(self.engine.get_revision());
        let has_new_decisions = self.synced_revision != revision;
        self.synced_revision = revision;
        if has_new_decisions {
            self.update_firewall();
        }
        self.state_writer.follow(&self.engine, has_new_decisions);
        if let Some(fleet_sync) = &mut self.fleet_sync {
            fleet_sync.remove_expired_reports(&mut self.engine);
            if has_new_decisions {
                fleet_sync.signal_decision();
            }
        }
        self.record_events();
        self.track_drops();
        self.send_ready_replies();
    }

    fn update_firewall(&mut self) {
        let desired = self.interfaces.build_desired_state(&self.engine);
        self.enforcer.set_desired_state(desired);
        self.apply_confirmations();
    }

    fn apply_confirmations(&mut self) {
        let blocks = self.enforcer.get_desired_state().blocks.iter();
        let confirmed: BTreeSet<DeviceId> = blocks
            .filter(|block| is_confirmed(&self.backend_statuses, block))
            .map(|block| block.id)
            .collect();
        self.engine.set_enforced(|id| confirmed.contains(&id));
    }

    /// Returns the latest revision of the desired state that every backend has processed.
    fn get_firewall_revision(&self) -> u64 {
        let [nftables, hook] = &self.backend_statuses;
        nftables.revision.min(hook.revision)
    }

    fn refresh_links(&mut self) {
        self.link_refresh_at = None;
        match Links::read() {
            Ok(links) => {
                let sources = self.interfaces.update(&mut self.engine, &links);
                self.captures.set_sources(&mut self.engine, sources);
            }
            Err(error) => tracing::warn!("{error:#}"),
        }
        self.update_firewall();
    }

    fn stop(mut self) -> Result<()> {
        self.propagate_changes();
        while !self.event_batches.is_empty() {
            self.record_next_batch();
        }
        let save_result = self.state_writer.stop(&self.engine);
        self.enforcer.stop();
        self.event_sink.close();
        save_result?;
        tracing::info!("stopped; state is saved, and all blocks are removed until the next start");
        Ok(())
    }
}

fn is_confirmed(statuses: &[BackendStatus], block: &Block) -> bool {
    statuses.iter().any(|status| status.is_confirmed(block))
}
