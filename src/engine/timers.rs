//! The work that is driven by time. Idle time is skipped, so cost follows activity.

use std::time::Duration;

use super::clock::{ClockStep, GapDetector, IdlePeriod};
use super::shard::Shard;
use super::tracker::Rules;
use super::{Engine, borrow_window_context};
use crate::check::CheckId;
use crate::check::monitor::Monitor;
use crate::policy::Policy;
use crate::types::device_id::DeviceId;
use crate::types::time::Time;

/// Connection attempts are evaluated this often; everything else at whole seconds or window ends.
const TICK: Duration = Duration::from_millis(250);
const SECOND: Duration = Duration::from_secs(1);
const CLEANUP_INTERVAL: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(super) struct Timers {
    pub next_tick: Time,
    next_second: Time,
    pub window_end: Time,
    next_cleanup: Time,
    gap_detector: GapDetector,
}

impl Engine {
    /// Runs the timers up to the time `input`, and returns the engine's time there.
    pub(super) fn advance_clock(&mut self, input: Time, is_for_packet: bool) -> Time {
        self.shards.finish_job();
        let window_length = self.config.frames.length;
        let (now, idle_period) = match self.clock.read(input) {
            ClockStep::Forward(now)
                if is_for_packet && self.tracker.devices.topology.gateway.is_none() =>
            {
                let idle_seconds = now.secs_since(self.clock.now());
                (
                    now,
                    self.timers.gap_detector.classify_idle_period(
                        idle_seconds,
                        window_length,
                        self.tracker.devices.len(),
                    ),
                )
            }
            ClockStep::Forward(now) => (now, IdlePeriod::Normal),
            ClockStep::Break(now) => (now, IdlePeriod::Outage),
        };
        if idle_period != IdlePeriod::Normal {
            self.flush_queues();
        }
        match idle_period {
            IdlePeriod::Normal => {}
            IdlePeriod::ClockStep => self.record_capture_gap(input),
            IdlePeriod::Outage => self.tracker.monitor.start_capture(now),
        }
        while self.timers.next_tick <= now {
            let tick = self.timers.next_tick.max(self.clock.now());
            self.run_tick(tick);
            self.timers.next_tick = self
                .get_next_deadline()
                .max(tick.next_multiple(TICK))
                .min(now.next_multiple(TICK));
        }
        self.clock.set(now);
        if now >= self.timers.window_end {
            self.timers.window_end = now.next_multiple(window_length);
        }
        now
    }

    fn borrow_monitor(&mut self) -> Monitor<'_> {
        self.tracker.borrow_monitor(Rules {
            config: &self.config,
            containments: self.policy.containments(),
        })
    }

    fn get_next_deadline(&self) -> Time {
        if self.tracker.monitor.has_attempts() || self.inventory.new_devices.has_work() {
            return Time::ZERO;
        }
        let window_end = if self.has_window_work() {
            self.timers.window_end
        } else {
            Time::NEVER
        };
        let heartbeat = self
            .shards
            .iter()
            .map(Shard::get_next_deadline)
            .min()
            .unwrap_or(Time::NEVER);
        window_end
            .min(heartbeat)
            .min(self.policy.get_next_deadline())
    }

    fn has_window_work(&self) -> bool {
        self.shards.estimate_load() > 0 || self.tracker.monitor.has_service_outcomes()
    }

    fn run_tick(&mut self, now: Time) {
        self.clock.set(now);
        self.borrow_monitor().expire_attempts(now);
        self.record_behavior_findings();
        if now < self.timers.next_second {
            return;
        }
        self.timers.next_second = now.next_multiple(SECOND);
        self.apply_moves();
        self.apply_device_changes();
        self.update_inventory();
        let is_window_end = now >= self.timers.window_end && self.has_window_work();
        if is_window_end {
            self.close_window();
        } else if self
            .shards
            .iter()
            .any(|shard| shard.get_next_deadline() <= now)
        {
            self.evaluate_shards(false);
        }
        while let Some(id) = self.policy.poll_timer(now) {
            self.rescore_device(id);
        }
        if now >= self.timers.next_cleanup {
            self.timers.next_cleanup = now + CLEANUP_INTERVAL;
            self.remove_expired();
        }
    }

    /// Ends a replay, and evaluates the last window, which no later packet will close.
    pub fn finish(&mut self) {
        self.record_behavior_findings();
        self.apply_device_changes();
        self.finish_inventory();
        self.shards.process_queues(self.get_slot_timing(), |shard| {
            shard.flush_sessions(Time::NEVER)
        });
        // The traffic of a partial window is not comparable with the baselines.
        self.tracker.monitor.losses.record_gap(self.clock.now());
        self.tracker.monitor.request_full_flush();
        self.close_window();
        // Frees memory for the output.
        self.shards.free_queues();
        self.tracker.flows.clear();
    }

    fn record_behavior_findings(&mut self) {
        for (id, check, finding) in std::mem::take(&mut self.tracker.monitor.findings) {
            if self.tracker.devices.get(id).is_some() {
                self.apply_device_changes();
                self.record_outcome(id, check, finding.into());
            }
        }
    }

    fn close_window(&mut self) {
        let now = self.clock.now();
        self.shards.start_window_job(self.get_slot_timing());
        let outcomes = self.borrow_monitor().close_window(now);
        self.shards.finish_job();
        for (id, outcome) in outcomes {
            self.record_outcome(id, CheckId::Service, outcome);
        }
        self.record_behavior_findings();
        self.evaluate_shards(true);
        let outputs = self.shards.iter_mut().map(|shard| &mut shard.output);
        let anomalies = Vec::from_iter(outputs.flat_map(|output| output.anomalies.drain(..)));
        self.borrow_monitor().evaluate_anomalies(anomalies, now);
        self.record_behavior_findings();
        self.population
            .merge_outputs(self.shards.iter_mut().map(|shard| &mut shard.output), now);
        self.population
            .refit_groups(&self.tracker.devices, &self.shards, &self.config);
        self.population.solve_network(&self.ratings);
    }

    fn evaluate_shards(&mut self, is_window_end: bool) {
        let timing = self.get_slot_timing();
        let shared = borrow_window_context!(self);
        if is_window_end {
            self.shards
                .process_queues(timing, |shard| shard.close_window(&shared));
        }
        for (shard, queue) in self.shards.iter_queues() {
            shard.check_heartbeats(queue, &shared, timing);
        }
        let mut pending_reviews = Vec::new();
        for shard in self.shards.iter_mut() {
            for (id, entity) in std::mem::take(&mut shard.output.entities) {
                self.population.set_entity(id, Some(entity));
            }
            pending_reviews.append(&mut shard.output.pending_reviews);
        }
        pending_reviews.sort_unstable();
        for id in pending_reviews {
            self.apply_decision(id, Policy::review);
        }
    }

    fn apply_moves(&mut self) {
        for id in std::mem::take(&mut self.tracker.devices.subscribers.reassigned) {
            self.apply_decision(id, Policy::release_reassigned_address);
        }
        let now = self.clock.now();
        let is_harmful = |id| {
            self.shards
                .get_state(id)
                .is_none_or(|state| state.trust.is_harmful(now))
        };
        for device_move in
            self.tracker
                .devices
                .find_moves(self.policy.containments(), is_harmful, now)
        {
            if device_move.is_reassignment {
                self.apply_decision(device_move.primary_id, Policy::release_reassigned_address);
            }
            let secondary_id = device_move.secondary_id;
            let timing = self.get_slot_timing();
            self.shards.process_queue(secondary_id, timing);
            let readings = self
                .shards
                .get_state(secondary_id)
                .map_or(0, |state| state.checks.content.readings);
            self.shards
                .get_or_insert_state(device_move.primary_id, now)
                .checks
                .content
                .readings += readings;
            self.tracker.devices.merge_secondary(secondary_id);
            self.remove_state(secondary_id);
        }
    }

    fn remove_expired(&mut self) {
        let now = self.clock.now();
        self.remove_unadmitted_devices();
        for id in self
            .tracker
            .devices
            .remove_expired(&self.config, self.policy.containments(), now)
        {
            self.remove_state(id);
        }
        let devices = &self.tracker.devices;
        self.ratings
            .remap_ids(|id| devices.get(id).map(|device| device.id));
        self.policy.remove_stale_decisions(devices);
        self.population.peer_samples.prune(now);
        self.borrow_monitor().remove_expired(now);
        self.tracker.devices.expire_roles(now);
        self.update_confinements();

        self.tracker.inspector.remove_expired(now);
        self.tracker.devices.prune_subscriber_state(now);
        for shard in self.shards.iter_mut() {
            shard.remove_expired(now);
        }
    }

    pub(super) fn remove_state(&mut self, id: DeviceId) {
        self.shards.get_shard(id).remove(id);
        self.population.set_entity(id, None);
    }
}
