//! The `endpoints` check: what a device does outside its endpoint profile, and how far it exceeds
//! its usual load within it. The monitor evaluates a profile in each window in which it has changed.

mod beacon;
mod load;
mod operations;

pub use self::beacon::{evaluate_beacon, record_check_in};
pub use self::load::{
    LoadContext, MIN_PACKET_RATE, PEAK_LEARNING_TIME, evaluate_load, get_usual_packet_rate,
};
pub use self::operations::{OperationContext, SweepDetector, evaluate_operation};
use super::monitor::FlowStats;
use super::{Check, CheckSummary, DeviceWindow, Finding, Outcome, Severity, Workspace};
use crate::device::profile::{Endpoint, EndpointFlag, Peer};
use crate::types::endpoint::{Cause, EndpointDirection};
use crate::types::finding_kind::FindingKind;
use crate::types::record::persist_struct;

/// Returns the cause that stands for all traffic to `endpoint`.
fn get_cause(endpoint: &Endpoint) -> Cause {
    Cause::for_destination(endpoint.address, Some(endpoint.transport), endpoint.port)
}

/// Builds the finding for the new `endpoint` of a stable device, which `other_count` other devices use.
pub fn build_new_endpoint_finding(endpoint: &Endpoint, other_count: usize) -> Finding {
    let others = match other_count {
        0 => "no other device uses".into(),
        1 => "one other device uses".into(),
        count => format!("{count} other devices use"),
    };
    let service = endpoint.describe();
    let detail = match &endpoint.peer {
        _ if endpoint.direction == EndpointDirection::In => {
            format!("serves a port that it never served before, to {service}")
        }
        Peer::Name(_) if !endpoint.has(EndpointFlag::Asserted) => {
            format!("first contact with {service}, which {others}")
        }
        _ if endpoint.has(EndpointFlag::Remote) => {
            format!(
                "first contact with {service}, whose address it did not resolve, and which {others}"
            )
        }
        _ => format!("first contact with the local host {service}, which {others}"),
    };
    Finding::new(FindingKind::NewEndpoint, Severity::Medium, detail).with_cause(get_cause(endpoint))
}

/// The entry of this check in the list of checks. Its state is in [`FlowStats`].
#[derive(Default)]
pub struct EndpointCheck {}

persist_struct!(EndpointCheck => EndpointCheckRecord {});

impl Check for EndpointCheck {
    #[inline]
    fn evaluate_window(&mut self, _: &DeviceWindow<'_>, _: &mut Workspace<'_>) -> Option<Outcome> {
        Some(Outcome::Abstain)
    }

    fn summarize(&self, _: &DeviceWindow<'_>, flow_stats: Option<&FlowStats>) -> CheckSummary {
        let Some(FlowStats { profile, .. }) = flow_stats else {
            return CheckSummary::abstain("it has opened no connection");
        };
        let count = profile.endpoints().len();
        let pending_count = count - profile.iter_accepted().count();
        CheckSummary {
            observed: format!(
                "its profile is {}, with {count} endpoints, of which {pending_count} are pending",
                profile.status
            ),
            expected: "none pending".into(),
        }
    }
}
