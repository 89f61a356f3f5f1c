//! The state that a shard keeps for one device.

use std::mem::offset_of;
use std::time::Duration;

use enumset::EnumSet;

use super::window::WindowContext;
use crate::check::TrafficAnomaly;
use crate::check::heartbeat::Schedule;
use crate::check::{CheckId, Checks, DeviceSettings, DeviceWindow, Outcome, Stage, Workspace};
use crate::device::WindowCounters;
use crate::model::random_neural_network::Entity;
use crate::peers::{GroupCounts, GroupId, GroupMember};
use crate::policy::OutcomeFilter;
use crate::protocol::DeviceSessions;
use crate::trust::{ScoreHistory, TrustState};
use crate::types::device_id::DeviceId;
use crate::types::finding_kind::FindingKind;
use crate::types::time::Time;

/// The time that a hook or the kernel may take to remove a block.
const UNBLOCK_DELAY: Duration = Duration::from_secs(1);

/// The fields that every packet touches are adjacent; see [`Self::HOT_BYTES`].
#[repr(C)]
pub(super) struct DeviceState {
    pub checks: Checks,
    pub id: DeviceId,
    pub buffered_bytes: u32,
    /// The end of its latest containment.
    pub observed_since: Time,
    /// Whether it is in its shard's list for this window.
    pub is_active: bool,
    pub has_baseline: bool,
    /// Whether it is an entity of the Random Neural Network.
    pub is_in_network: bool,
    /// The windows in which it was active.
    pub window_count: u32,
    pub traffic: WindowCounters,
    pub sessions: DeviceSessions,
    pub trust: TrustState,
    pub settings: DeviceSettings,
    /// Its cluster in the mixture, and the number of the fit that this was computed for.
    cluster: Option<GroupId>,
    cluster_fit: u32,
    pub score_history: ScoreHistory,
}

impl DeviceState {
    /// The bytes to prefetch before a packet is processed.
    pub const HOT_BYTES: std::ops::Range<usize> =
        offset_of!(Self, checks.content)..offset_of!(Self, trust);

    pub fn new(id: DeviceId, now: Time) -> Self {
        Self {
            checks: Checks::default(),
            id,
            buffered_bytes: 0,
            observed_since: Time::ZERO,
            is_active: false,
            has_baseline: false,
            is_in_network: false,
            window_count: 0,
            traffic: WindowCounters::default(),
            sessions: DeviceSessions::default(),
            trust: TrustState::new(now),
            settings: DeviceSettings::default(),
            cluster: None,
            cluster_fit: 0,
            score_history: ScoreHistory::default(),
        }
    }

    /// Returns its group in the config, or else its cluster.
    #[inline]
    pub fn get_group(&self) -> Option<GroupId> {
        self.settings.group.or(self.cluster)
    }

    /// Returns its input to the fit of the peer groups, once it has `min_window_count` windows.
    pub fn to_member(&self, min_window_count: u32) -> Option<GroupMember> {
        (self.window_count >= min_window_count).then(|| GroupMember {
            named: self.settings.group,
            type_id: self.settings.type_id,
            traffic: self.checks.outlier.usual,
            shape: self.checks.pattern.usual,
            report_rate: self.checks.rate.get_usual_rate(),
        })
    }

    #[inline]
    pub fn to_entity(&self) -> Entity {
        Entity {
            network: self.get_group().map_or(u8::MAX, |group| group.0),
            weight: self.checks.heartbeat.weight.value,
        }
    }

    /// Returns the end of the latest containment, or of the latest loss on its interface.
    #[inline]
    fn get_observation_start(&self, shared: &WindowContext<'_>) -> Time {
        shared
            .losses
            .get_last_loss_on(self.settings.interface)
            .max(self.observed_since)
    }

    /// Describes the current window, whose counters are `traffic`.
    #[inline]
    pub fn build_window<'a>(
        &self,
        traffic: &'a WindowCounters,
        shared: &'a WindowContext<'a>,
    ) -> DeviceWindow<'a> {
        let context = &shared.context;
        let observed_since = self.get_observation_start(shared);
        DeviceWindow {
            context,
            traffic,
            settings: self.settings,
            group: self.get_group(),
            peers: context.groups.baselines(self.get_group()),
            window_count: self.window_count,
            observed_since,
            field: shared
                .fields
                .get(self.id.index())
                .copied()
                .unwrap_or_default(),
            is_complete: traffic.packets > 0
                && observed_since + context.config.frames.length < context.now,
            is_harmful: self.trust.is_harmful(context.now),
            is_outage: shared.is_outage,
            is_out_of_range: self.checks.outlier.is_out_of_range,
            is_alerting: self.trust.is_alerting(context.now),
            is_contained: shared.containments.is_penalized(self.id),
        }
    }

    #[inline]
    fn build_filter<'a>(&self, shared: &WindowContext<'a>) -> OutcomeFilter<'a> {
        OutcomeFilter {
            config: shared.context.config,
            exempt_kinds: self.settings.exempt_kinds,
            containment: shared.containments.get(self.id),
            is_in_grace_period: shared.context.now < self.trust.grace_until,
            is_paused: shared.is_paused,
            restricts_new_operations: self.settings.restricts_new_operations,
        }
    }

    /// Evaluates all checks, and returns the device's contribution to the counts of its group.
    #[inline]
    pub fn close_window(
        &mut self,
        shared: &WindowContext<'_>,
        workspace: &mut Workspace<'_>,
        anomalies: &mut Vec<TrafficAnomaly>,
    ) -> GroupCounts {
        let context = &shared.context;
        let now = context.now;
        self.is_active = false;
        self.has_baseline = self.window_count >= context.config.learning.frames;
        if self.has_baseline && self.cluster_fit != context.groups.fits {
            self.cluster = context
                .groups
                .assign_group(self.settings.type_id, &self.checks.outlier.usual);
            self.cluster_fit = context.groups.fits;
        }
        let filter = self.build_filter(shared);
        let mut window = self.build_window(&self.traffic, shared);
        let mut failed_checks = EnumSet::empty();
        for stage in [Stage::Payload, Stage::Traffic, Stage::Summary] {
            window.is_harmful = self.trust.is_harmful(now);
            window.is_out_of_range = stage == Stage::Summary && self.checks.outlier.is_out_of_range;
            if stage == Stage::Traffic && window.is_complete && window.is_learnable() {
                self.window_count = self.window_count.saturating_add(1);
            }
            self.checks
                .evaluate_stage(stage, &window, workspace, |check, outcome| {
                    let outcome = filter.apply(check, outcome);
                    if matches!(outcome, Outcome::Found(_)) {
                        failed_checks |= check;
                    }
                    self.trust
                        .record_outcome(check, outcome, shared.parameters, now);
                });
        }
        if !failed_checks.is_empty() {
            anomalies.extend(self.checks.find_anomaly(self.id, failed_checks, &window));
        }
        let counts = GroupCounts {
            active: window.is_complete.into(),
            out_of_range: (window.is_complete && self.checks.outlier.is_out_of_range).into(),
            reporting_fast: (window.is_complete && self.checks.rate.is_fast()).into(),
        };
        self.trust
            .close_window(shared.parameters, window.is_contained, now);
        self.traffic.clear();
        self.score_history.record_score(now, self.trust.score);
        counts
    }

    /// Records an outcome that arrives between the ends of windows.
    pub fn record_outcome(&mut self, check: CheckId, outcome: Outcome, shared: &WindowContext<'_>) {
        let now = shared.context.now;
        let filter = self.build_filter(shared);
        self.trust
            .record_outcome(check, filter.apply(check, outcome), shared.parameters, now);
        self.trust.update_score(
            shared.parameters,
            shared.containments.is_penalized(self.id),
            now,
        );
    }

    /// Whether the policy may have something to decide.
    #[inline]
    pub fn needs_review(&self, shared: &WindowContext<'_>) -> bool {
        self.trust.is_harmful(shared.context.now)
            || self.trust.has_unreported_finding(shared.context.now)
            || self
                .trust
                .get_due_state(self.checks.heartbeat.is_silent, shared.parameters)
                != self.trust.state
                && !shared.containments.contains(self.id)
    }

    #[inline]
    fn build_schedule(&self, shared: &WindowContext<'_>) -> Schedule {
        let observed_since = self.get_observation_start(shared);
        Schedule::new(
            shared.context.config,
            &self.settings,
            self.window_count,
            observed_since,
        )
    }

    /// Returns when its next heartbeat counts as missed, and the timeout.
    #[inline]
    pub fn get_heartbeat_deadline(&self, shared: &WindowContext<'_>) -> Option<(Time, Duration)> {
        if shared.containments.is_penalized(self.id)
            || self.settings.exempt_kinds.contains(FindingKind::Silence)
            || shared
                .context
                .config
                .trust
                .disabled_checks
                .contains(&CheckId::Heartbeat)
        {
            return None;
        }
        self.checks
            .heartbeat
            .get_deadline(&self.build_schedule(shared))
    }

    pub fn record_missed_heartbeat(&mut self, shared: &WindowContext<'_>) {
        let now = shared.context.now;
        let finding = self
            .checks
            .heartbeat
            .record_miss(now, &self.build_schedule(shared));
        self.trust
            .record_outcome(CheckId::Heartbeat, finding.into(), shared.parameters, now);
        self.trust.close_window(shared.parameters, false, now);
    }

    /// Restarts observation at the end of a containment.
    pub fn resume_observation(&mut self, now: Time) {
        self.observed_since = now + UNBLOCK_DELAY;
        self.checks.discard_anomalies();
    }
}
