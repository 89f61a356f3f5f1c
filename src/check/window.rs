//! The inputs of checks.

use std::time::Duration;

use super::DeviceSettings;
use super::range_baseline::WindowClass;
use crate::config::Config;
use crate::device::WindowCounters;
use crate::model::bessel::BesselTemplates;
use crate::model::filter_bank::FilterBank;
use crate::model::random_neural_network::Field;
use crate::peers::{GroupBaseline, GroupId, Groups, PeerObservation, PeerSamples, QuantityId};
use crate::protocol::Protocol;
use crate::types::time::Time;

/// The confidence of a check for a device that has no peer group.
const CONFIDENCE_WITHOUT_PEERS: f32 = 0.7;
/// Confidence is full after this many learning periods.
const FULL_CONFIDENCE_PERIODS: u32 = 3;
/// The number of windows in the moving average of a traffic feature.
const AVERAGING_WINDOWS: u32 = 100;

/// The order of evaluation. A check sees in [`DeviceWindow::is_harmful`] what earlier stages found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Payload,
    Traffic,
    Summary,
}

/// A packet that a device sent.
pub struct SentPacket {
    pub time: Time,
    /// The protocol, if the packet is the device's own report.
    pub protocol: Option<Protocol>,
    /// Whether it is a response to another device's request.
    pub is_solicited: bool,
    pub payload_length: u32,
    /// See [`DeviceWindow::observed_since`].
    pub observed_since: Time,
}

/// What all devices are compared with in one window.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub now: Time,
    pub config: &'a Config,
    pub templates: &'a BesselTemplates,
    pub groups: &'a Groups,
    pub peer_samples: &'a PeerSamples,
}

/// One device in one window.
#[derive(Clone, Copy)]
pub struct DeviceWindow<'a> {
    pub context: &'a Context<'a>,
    pub traffic: &'a WindowCounters,
    pub settings: DeviceSettings,
    pub group: Option<GroupId>,
    /// The baseline of `group`, if that has enough members.
    pub peers: Option<&'a GroupBaseline>,
    /// The earlier windows in which the device was active.
    pub window_count: u32,
    /// The end of the latest capture gap or containment. Earlier silence is not evidence.
    pub observed_since: Time,
    /// The input from the rest of its Random Neural Network.
    pub field: Field,
    /// Whether the device sent packets, and the whole window was observed.
    pub is_complete: bool,
    pub is_harmful: bool,
    /// Whether it has a current finding of medium severity.
    pub is_alerting: bool,
    pub is_contained: bool,
    /// Whether the uplink is down.
    pub is_outage: bool,
    /// Whether the amount of its traffic is outside its usual range.
    pub is_out_of_range: bool,
}

/// The buffers and outputs that the checks of one shard share.
pub struct Workspace<'a> {
    pub filter_bank: &'a mut FilterBank,
    /// The values that streams contribute to the peer samples.
    pub observations: &'a mut Vec<(QuantityId, PeerObservation)>,
}

impl DeviceWindow<'_> {
    /// Returns the window length.
    #[inline]
    pub fn get_length(&self) -> Duration {
        self.context.config.frames.length
    }

    /// Whether baselines may learn from this window.
    #[inline]
    pub fn is_learnable(&self) -> bool {
        !self.is_harmful && !self.is_contained
    }

    /// Whether clients or an outage, and not the device, decided what it sent.
    pub(super) fn has_external_cause(&self) -> bool {
        self.is_outage || self.traffic.is_mostly_served()
    }

    /// Returns what a range may learn from this window. `is_anomalous` is the check's own result.
    #[inline]
    pub(super) fn classify(&self, is_anomalous: bool) -> WindowClass {
        if !self.is_learnable() {
            WindowClass::Harmful
        } else if self.window_count < self.context.config.learning.frames {
            WindowClass::Learning
        } else if is_anomalous || self.is_alerting || self.is_out_of_range {
            WindowClass::Anomalous
        } else {
            WindowClass::Normal
        }
    }

    /// Returns the weight of this window in the moving average of a traffic feature.
    #[inline]
    pub(super) fn get_averaging_weight(&self, is_anomalous: bool) -> f32 {
        if is_anomalous || !self.is_learnable() {
            return 0.0;
        }
        1.0 / (self.window_count.min(AVERAGING_WINDOWS) + 1) as f32
    }

    /// Returns the confidence of a statistical check, or `None` during the learning period.
    #[inline]
    pub(super) fn get_confidence(&self) -> Option<f32> {
        let required_count = self.context.config.learning.frames;
        let maximum = if self.peers.is_some() {
            1.0
        } else {
            CONFIDENCE_WITHOUT_PEERS
        };
        let progress = self.window_count as f32 / (FULL_CONFIDENCE_PERIODS * required_count) as f32;
        (self.window_count >= required_count).then(|| maximum * progress.min(1.0))
    }

    /// Returns the summary of a check that is still in its learning period.
    pub(super) fn summarize_learning(&self) -> super::CheckSummary {
        super::CheckSummary::learning(
            self.window_count,
            self.context.config.learning.frames,
            "active windows",
        )
    }
}
