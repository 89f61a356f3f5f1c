//! The settings that adjust responses.

use serde::{Deserialize, Serialize};

use super::Exemption;
use crate::types::endpoint::Cause;
use crate::types::finding_kind::FindingKind;

/// What the members of a group are permanently restricted to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Confinement {
    /// Their endpoint profiles, once those are stable.
    Profile,
    /// The local network.
    Local,
}

/// The strongest response to a kind of finding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Response {
    Suspect,
    Restricted,
    Quarantined,
}

impl Exemption {
    /// Whether it covers only some destinations or ports.
    pub fn is_limited(&self) -> bool {
        !self.destinations.is_empty() || !self.ports.is_empty()
    }

    /// Whether it covers a finding of `kind` with `cause`. An address resolution has no port, and is
    /// covered wherever the connection that follows it could be.
    pub fn covers(&self, kind: FindingKind, cause: &Cause) -> bool {
        let has_destination = cause
            .peer
            .is_some_and(|peer| self.destinations.iter().any(|subnet| subnet.contains(peer)));
        let has_port =
            cause.transport.is_none() || cause.port.is_some_and(|port| self.ports.contains(&port));
        self.from.contains(&kind)
            && (self.destinations.is_empty() || has_destination)
            && (self.ports.is_empty() || has_port)
    }
}
