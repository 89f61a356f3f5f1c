//! A subset of the devices, and all the work that concerns only them.

use std::time::Duration;

use super::device_state::DeviceState;
use super::queue::{DeliveryKind, Queue, Work};
use super::sharding::get_slot;
use super::window::{SlotTiming, WindowContext};
use crate::check::TrafficAnomaly;
use crate::check::content::StreamBudget;
use crate::check::{SentPacket, Workspace};
use crate::config::Config;
use crate::model::random_neural_network::Entity;
use crate::peers::{GroupCounts, PeerObservation, QuantityId};
use crate::protocol::{DeviceSessions, Message, Protocol, Role, SessionBuffers};
use crate::types::device_id::DeviceId;
use crate::types::prefetch::{prefetch, prefetch_range};
use crate::types::time::Time;

/// How long reassembly waits for a missing TCP segment.
const REASSEMBLY_TIMEOUT: Duration = Duration::from_secs(3);
/// A device that buffers less than this keeps its buffers even when the shard is over its limit.
const GUARANTEED_BUFFER_BYTES: usize = 2048;
/// Evaluating a device costs about as much as this many queued packets.
const PACKETS_PER_EVALUATION: usize = 4;

/// One number from a payload.
#[derive(Clone, Debug, PartialEq)]
pub struct Reading {
    pub time: Time,
    pub device: DeviceId,
    pub stream: String,
    pub value: f64,
}

#[derive(Clone, Copy)]
struct HeartbeatTimer {
    id: DeviceId,
    deadline: Time,
    timeout: Duration,
}

#[derive(Default)]
pub(super) struct Shard {
    /// Indexed by slot, like `timers`.
    states: Vec<Option<DeviceState>>,
    timers: Vec<Option<HeartbeatTimer>>,
    /// No timer expires before this.
    next_deadline: Option<Time>,
    /// The devices to evaluate at the end of this window.
    active: Vec<DeviceId>,
    scratch: SessionBuffers,
    buffered_bytes: usize,
    pub max_buffered_bytes: usize,
    pub budget: StreamBudget,
    /// The devices whose learning period is over.
    pub learned_count: usize,
    /// The partial messages that were dropped because of `max_buffered_bytes`.
    pub overflow_count: u64,
    pub reading_log: Option<Vec<Reading>>,
    pub output: ShardOutput,
}

/// The results that the engine merges, in shard order.
#[derive(Default)]
pub(super) struct ShardOutput {
    pub observations: Vec<(QuantityId, PeerObservation)>,
    /// Indexed by group.
    pub group_counts: Vec<GroupCounts>,
    pub entities: Vec<(DeviceId, Entity)>,
    pub pending_reviews: Vec<DeviceId>,
    pub anomalies: Vec<TrafficAnomaly>,
}

impl Shard {
    pub fn new(budget: StreamBudget, logs_readings: bool) -> Self {
        Self {
            budget,
            reading_log: logs_readings.then(Vec::new),
            ..Self::default()
        }
    }

    pub fn configure(&mut self, config: &Config, now: Time) {
        self.budget.configure(&config.readings, &config.learning);
        self.learned_count = self
            .iter_states()
            .filter(|state| state.window_count >= config.learning.frames)
            .count();
        self.remove_expired(now);
    }

    pub fn iter_states(&self) -> impl Iterator<Item = &DeviceState> {
        self.states.iter().flatten()
    }

    pub fn get(&self, id: DeviceId) -> Option<&DeviceState> {
        self.states
            .get(get_slot(id))?
            .as_ref()
            .filter(|state| state.id == id)
    }

    #[inline]
    pub fn prefetch(&self, id: DeviceId) {
        prefetch(&self.states, get_slot(id), size_of::<DeviceState>());
    }

    #[inline]
    pub fn get_or_insert(&mut self, id: DeviceId, now: Time) -> &mut DeviceState {
        if self.get(id).is_none() {
            self.insert(DeviceState::new(id, now));
        }
        self.states[get_slot(id)]
            .as_mut()
            .expect("the state was just inserted")
    }

    #[cold]
    pub fn insert(&mut self, state: DeviceState) {
        let slot = get_slot(state.id);
        if self.states.len() <= slot {
            self.states.resize_with(slot + 1, || None);
            self.timers.resize(slot + 1, None);
        }
        self.clear_slot(slot);
        self.budget.streams += state.checks.content.streams.len();
        self.states[slot] = Some(state);
    }

    pub fn remove(&mut self, id: DeviceId) {
        if self.get(id).is_some() {
            self.clear_slot(get_slot(id));
        }
    }

    fn clear_slot(&mut self, slot: usize) {
        self.timers[slot] = None;
        if let Some(state) = self.states[slot].take() {
            self.budget.streams -= state.checks.content.streams.len();
            self.buffered_bytes -= state.buffered_bytes as usize;
            self.learned_count = self
                .learned_count
                .saturating_sub(usize::from(state.has_baseline));
        }
    }

    /// Estimates the cost of ending this window, in packets.
    pub fn estimate_load(&self) -> usize {
        PACKETS_PER_EVALUATION * self.active.len()
    }

    pub fn get_next_deadline(&self) -> Time {
        self.next_deadline.unwrap_or(Time::NEVER)
    }

    /// Processes the queued packets, device by device.
    pub fn process_queue(&mut self, queue: &mut Queue, timing: SlotTiming) {
        if queue.len() == 0 {
            return;
        }
        let sorted = queue.group_by_device();
        for (index, &sender) in sorted.senders.iter().enumerate() {
            // A state is prefetched two devices ahead, and its streams one device ahead.
            if let Some(later) = sorted.senders.get(index + 2) {
                prefetch_range(&self.states, later.slot, DeviceState::HOT_BYTES);
            }
            if let Some(next) = sorted.senders.get(index + 1)
                && let Some(Some(state)) = self.states.get(next.slot)
            {
                state.checks.content.prefetch();
            }
            for work in sorted.iter_work(sender) {
                self.handle_packet(&work, timing);
            }
        }
        queue.clear();
    }

    #[inline]
    fn handle_packet(
        &mut self,
        Work {
            id,
            kind,
            chunk,
            segments,
        }: &Work<'_>,
        timing: SlotTiming,
    ) {
        // The sender may have been evicted while the packet was queued.
        if let Some(Some(occupant)) = self.states.get(get_slot(*id))
            && occupant.id.is_newer_than(*id)
        {
            return;
        }
        let time = chunk.segment.time;
        let state = self.get_or_insert(*id, time);
        if chunk.role == Role::Sent {
            state.traffic.add(timing.get_slot(time), *segments);
            if *kind != DeliveryKind::Sent {
                state.traffic.served_packets =
                    state.traffic.served_packets.saturating_add(segments.0);
            }
            state.checks.record_packet(&SentPacket {
                time,
                protocol: chunk.protocol,
                is_solicited: *kind == DeliveryKind::Solicited,
                payload_length: chunk.segment.length,
                observed_since: timing.capture_gap_end.max(state.observed_since),
            });
        }
        if !std::mem::replace(&mut state.is_active, true) {
            self.active.push(*id);
        }
        if chunk
            .protocol
            .is_some_and(|protocol| protocol != Protocol::Encrypted)
        {
            self.read_messages(*id, false, |sessions, scratch, mut sink| {
                sessions.handle(chunk, scratch, &mut sink)
            });
        }
    }

    /// Processes a message from the subscription to the broker.
    pub fn handle_published(&mut self, id: DeviceId, now: Time, topic: &[u8], payload: &[u8]) {
        if !std::mem::replace(&mut self.get_or_insert(id, now).is_active, true) {
            self.active.push(id);
        }
        self.read_messages(id, true, |sessions, scratch, mut sink| {
            sessions.handle_published(now, topic, payload, scratch, &mut sink);
        });
    }

    /// Runs `feed` on a device's sessions, and passes the resulting messages to its content check.
    #[inline]
    fn read_messages(
        &mut self,
        id: DeviceId,
        is_published: bool,
        feed: impl FnOnce(&mut DeviceSessions, &mut SessionBuffers, &mut dyn FnMut(&Message<'_>)),
    ) {
        let Some(Some(state)) = self.states.get_mut(get_slot(id)) else {
            return;
        };
        let checks = &mut state.checks;
        feed(&mut state.sessions, &mut self.scratch, &mut |message| {
            let is_known = checks.content.handle(
                message,
                is_published,
                &mut self.budget,
                |format_label, value| {
                    if let Some(log) = &mut self.reading_log {
                        log.push(Reading {
                            time: message.time,
                            device: id,
                            stream: format_label(),
                            value,
                        });
                    }
                },
            );
            checks.rate.readable_count += u32::from(
                is_known
                    && !is_published
                    && !matches!(message.protocol, Protocol::Modbus | Protocol::Bacnet),
            );
        });
        let previous_bytes = state.buffered_bytes as usize;
        let mut bytes = state.sessions.count_buffered_bytes();
        if self.buffered_bytes > self.max_buffered_bytes
            && bytes > previous_bytes.max(GUARANTEED_BUFFER_BYTES)
        {
            state.sessions = DeviceSessions::default();
            bytes = 0;
            self.overflow_count += 1;
        }
        self.buffered_bytes = self.buffered_bytes - previous_bytes + bytes;
        state.buffered_bytes = bytes as u32;
    }

    /// Stops waiting for the segments that have been missing since before `deadline`.
    pub fn flush_sessions(&mut self, deadline: Time) {
        if self.buffered_bytes == 0 {
            return;
        }
        for index in 0..self.active.len() {
            let id = self.active[index];
            if self.get(id).is_some_and(|state| state.buffered_bytes > 0) {
                self.read_messages(id, false, |sessions, scratch, mut sink| {
                    sessions.flush(deadline, scratch, &mut sink);
                });
            }
        }
    }

    /// Evaluates the devices that were active in this window.
    pub fn close_window(&mut self, shared: &WindowContext<'_>) {
        self.flush_sessions(shared.context.now - REASSEMBLY_TIMEOUT);
        let mut active = std::mem::take(&mut self.active);
        active.sort_unstable();
        for (index, &id) in active.iter().enumerate() {
            if let Some(&next) = active.get(index + 1) {
                self.prefetch(next);
            }
            self.evaluate_device(id, shared);
        }
        active.clear();
        self.active = active;
    }

    #[inline]
    fn evaluate_device(&mut self, id: DeviceId, shared: &WindowContext<'_>) {
        let Some(Some(state)) = self.states.get_mut(get_slot(id)) else {
            return;
        };
        if state.id != id {
            return;
        }
        let output = &mut self.output;
        let had_baseline = state.has_baseline;
        let previous_entity = state.to_entity();
        let mut workspace = Workspace {
            filter_bank: &mut self.budget.bank,
            observations: &mut output.observations,
        };
        let counts = state.close_window(shared, &mut workspace, &mut output.anomalies);
        self.learned_count += usize::from(state.has_baseline && !had_baseline);
        if let Some(group) = state.get_group() {
            let index = usize::from(group.0);
            output.group_counts.resize(
                output.group_counts.len().max(index + 1),
                GroupCounts::default(),
            );
            output.group_counts[index].add(counts);
        }
        let entity = state.to_entity();
        if !std::mem::replace(&mut state.is_in_network, true)
            || entity.network != previous_entity.network
            || entity.weight != previous_entity.weight
        {
            output.entities.push((id, entity));
        }
        if state.needs_review(shared) {
            output.pending_reviews.push(id);
        }
        let deadline = state.get_heartbeat_deadline(shared);
        self.set_heartbeat_timer(id, deadline);
    }

    /// Sets or clears the timer of a device, from its deadline and timeout.
    #[inline]
    pub fn set_heartbeat_timer(&mut self, id: DeviceId, deadline: Option<(Time, Duration)>) {
        let timer = deadline.map(|(time, timeout)| HeartbeatTimer {
            id,
            deadline: Time::from_secs(time.secs() + 1),
            timeout,
        });
        self.timers[get_slot(id)] = timer;
        if let Some(timer) = timer {
            self.next_deadline = Some(self.get_next_deadline().min(timer.deadline));
        }
    }

    /// Handles the heartbeat timers that have expired.
    pub fn check_heartbeats(
        &mut self,
        queue: &mut Queue,
        shared: &WindowContext<'_>,
        timing: SlotTiming,
    ) {
        let now = shared.context.now;
        if self.get_next_deadline() > now {
            return;
        }
        for slot in 0..self.timers.len() {
            let Some(HeartbeatTimer { id, timeout, .. }) =
                self.timers[slot].filter(|timer| timer.deadline <= now)
            else {
                continue;
            };
            // The device table has seen the packets that are still in the queue.
            let renewed = shared
                .devices
                .get(id)
                .map_or(Time::ZERO, |device| device.last_seen + timeout);
            if renewed > now {
                self.set_heartbeat_timer(id, Some((renewed, timeout)));
                continue;
            }
            self.process_queue(queue, timing);
            let Some(state) = &mut self.states[slot] else {
                continue;
            };
            let id = state.id;
            let deadline = state.get_heartbeat_deadline(shared);
            if deadline.is_some_and(|(time, _)| time <= now) {
                state.record_missed_heartbeat(shared);
                self.output.entities.push((id, state.to_entity()));
                self.output.pending_reviews.push(id);
            }
            self.set_heartbeat_timer(id, deadline.filter(|(time, _)| *time > now));
        }
        self.next_deadline = self
            .timers
            .iter()
            .flatten()
            .map(|timer| timer.deadline)
            .min();
    }

    pub fn remove_expired(&mut self, now: Time) {
        for state in self.states.iter_mut().flatten() {
            state.checks.content.prune(now, &mut self.budget);
        }
    }
}
