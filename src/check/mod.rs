//! The checks. Each takes observations and returns an [`Outcome`].
//!
//! A check implements [`Check`] and has one line in the list below. Checks that need other devices
//! or connection state get their observations from [`monitor`].

pub mod behavior;
pub mod content;
pub mod endpoints;
mod finding;
pub mod heartbeat;
pub mod monitor;
pub mod outlier;
pub mod pattern;
mod range_baseline;
pub mod rate;
mod registry;
pub mod service;
mod settings;
mod traffic_anomaly;
mod window;

pub use self::finding::{CheckSummary, Finding, Outcome, PlotData, Severity};
use self::monitor::FlowStats;
pub use self::registry::CheckVisitor;
pub use self::settings::DeviceSettings;
pub use self::traffic_anomaly::TrafficAnomaly;
pub use self::window::{Context, DeviceWindow, SentPacket, Stage, Workspace};
use crate::types::record::Persist;

// The order is that of `explain`. Within a stage it is also the order of evaluation.
registry::register_checks! {
    conduct: Conduct(behavior::BehaviorCheck),
    outlier: Outlier(outlier::Outlier),
    pattern: Pattern(pattern::Pattern),
    content: Content(content::Content),
    rate: Rate(rate::Rate),
    heartbeat: Heartbeat(heartbeat::Heartbeat),
    service: Service(service::ServiceCheck),
    endpoints: Endpoints(endpoints::EndpointCheck),
}

/// One check's state for one device. It is saved in the state section `check.NAME`.
pub trait Check: Default + Persist {
    /// When it is evaluated at the end of a window.
    const STAGE: Stage = Stage::Traffic;
    /// The version of its saved record.
    const RECORD_VERSION: u32 = 1;

    /// Observes a packet that the device sent.
    #[inline]
    fn record_packet(&mut self, _packet: &SentPacket) {}

    /// Evaluates the window that has just ended. `None` leaves the previous outcome in force.
    fn evaluate_window(
        &mut self,
        window: &DeviceWindow<'_>,
        workspace: &mut Workspace<'_>,
    ) -> Option<Outcome>;

    /// Describes the observed and expected values, for `explain`.
    fn summarize(&self, window: &DeviceWindow<'_>, flow_stats: Option<&FlowStats>) -> CheckSummary;

    /// Accepts the current behavior as normal, after an operator's release.
    fn accept_behavior(&mut self) {}

    /// Discards the anomalies in progress, at the end of a containment.
    fn discard_anomalies(&mut self) {}

    /// Discards what depends on the window length, after that has changed.
    fn discard_window_baseline(&mut self) {}
}
