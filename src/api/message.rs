//! The requests and replies of the control socket. Their field names are the documented JSON.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::engine::{Event, Explanation, LabelKind, Provider, Rating};
use crate::export::{SortKey, Summary};
use crate::trust::State;

/// One request. A device is given as a MAC, an address or a name.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "kebab-case", deny_unknown_fields)]
pub enum Request {
    /// Lists devices, recent events and warnings.
    Status(StatusQuery),
    /// Explains one device's score.
    Explain {
        /// The device.
        device: String,
    },
    /// Blocks devices.
    Quarantine {
        /// The devices.
        devices: Vec<String>,
        /// The duration. `None` blocks until a release.
        seconds: Option<u32>,
    },
    /// Confines devices to the endpoints that they have used so far.
    Restrict {
        /// The devices.
        devices: Vec<String>,
        /// The duration. `None` restricts until a release.
        seconds: Option<u32>,
    },
    /// Accepts new devices, or devices' pending endpoints and operations.
    Approve {
        /// The devices.
        devices: Vec<String>,
    },
    /// Releases devices, and accepts their current behavior.
    Release {
        /// The devices.
        devices: Vec<String>,
    },
    /// Releases every contained device.
    ReleaseAll,
    /// Suspends new automatic quarantines.
    Pause {
        /// The duration. Zero ends a pause.
        seconds: u32,
    },
    /// Lists stored events.
    Events(EventQuery),
    /// Sets a device's name or type.
    Label {
        /// The device.
        device: String,
        /// What to set.
        kind: LabelKind,
        /// The value. An empty one removes it.
        text: String,
    },
    /// Acknowledges events.
    Acknowledge {
        /// Their ids.
        #[serde(default)]
        ids: BTreeSet<u64>,
        /// Also acknowledges all events up to this id.
        #[serde(default)]
        through: u64,
    },
    /// Adds a note to an event.
    Note {
        /// The event's id.
        id: u64,
        /// The note.
        text: String,
    },
    /// Returns the caller's token.
    Console {
        /// First revokes all tokens.
        #[serde(default)]
        rotate: bool,
    },
    /// Submits a rating.
    Rate(Rating),
    /// Ranks providers by their predicted success rate.
    Rank {
        /// The service. `None` selects all.
        service: Option<String>,
        /// The device to predict for.
        client: Option<String>,
        /// The request size in bytes.
        size: Option<u32>,
        /// The provider's requests per second.
        load: Option<u32>,
    },
}

impl Request {
    /// Whether it is one of the changes that the HTTP API accepts. Tokens are never issued there.
    pub fn is_operator_action(&self) -> bool {
        matches!(
            self,
            Self::Quarantine { .. }
                | Self::Restrict { .. }
                | Self::Approve { .. }
                | Self::Release { .. }
                | Self::ReleaseAll
                | Self::Pause { .. }
                | Self::Label { .. }
                | Self::Acknowledge { .. }
                | Self::Note { .. }
        )
    }
}

/// The filters of an events request.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EventQuery {
    /// The maximum age.
    pub seconds: Option<f64>,
    /// The device.
    pub device: Option<String>,
    /// The maximum number of events. The latest are kept.
    pub limit: Option<usize>,
}

/// The reply to [`Request::Events`].
#[derive(Debug, Serialize, Deserialize)]
pub struct EventList {
    /// Oldest first.
    pub events: Vec<Arc<Event>>,
}

/// The reply to [`Request::Console`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Login {
    /// Logs a browser in.
    pub url: String,
    /// The bearer token for the API.
    pub token: String,
}

/// The filters of a status request.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StatusQuery {
    /// The states to include. Empty selects all.
    pub states: Vec<State>,
    /// Text that the id, an address, a name, the type, the model, the vendor, the interface or the gateway contains.
    pub find: Option<String>,
    /// The exact name of the type. An empty one selects the devices without a type.
    #[serde(rename = "type")]
    pub device_type: Option<String>,
    /// The earliest `first_seen`.
    pub first_seen_after: Option<f64>,
    /// The order.
    pub sort: SortKey,
    /// Reverses the order.
    pub reverse: bool,
    /// The number of devices to skip.
    pub offset: usize,
    /// The maximum number of devices.
    pub limit: Option<usize>,
    /// Includes the devices that other gateways report.
    pub all_gateways: bool,
}

/// The reply to one request.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reply {
    /// The reply to [`Request::Status`].
    Status(Summary),
    /// The reply to [`Request::Explain`].
    Explanation(Box<Explanation>),
    /// The reply to [`Request::Rank`].
    Providers(Vec<Provider>),
    /// The reply to [`Request::Events`].
    Events(EventList),
    /// The reply to [`Request::Console`].
    Login(Login),
    /// The reply to a request that changes state.
    Done(Confirmation),
    /// The reason for a failure.
    Error(String),
}

/// Confirms a request that changes state.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Confirmation {
    /// What was done.
    pub message: String,
    /// The ids of the affected devices.
    pub devices: Vec<String>,
    /// Faults that limit the effect.
    pub warnings: Vec<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn documented_requests_parse() {
        for line in [
            r#"{"command":"status"}"#,
            r#"{"command":"status","states":["suspect"],"find":"a","limit":1,"all_gateways":true}"#,
            r#"{"command":"explain","device":"10.0.1.7"}"#,
            r#"{"command":"quarantine","devices":["10.0.1.7"],"seconds":3600}"#,
            r#"{"command":"release","devices":["10.0.1.7"]}"#,
            r#"{"command":"restrict","devices":["10.0.1.7"]}"#,
            r#"{"command":"approve","devices":["10.0.1.7"]}"#,
            r#"{"command":"release-all"}"#,
            r#"{"command":"pause","seconds":0}"#,
            r#"{"command":"rank","service":"lift"}"#,
            r#"{"command":"rate","reporter":"a","device":"b","good":false,"service":"c","size":2,"load":1}"#,
        ] {
            serde_json::from_str::<Request>(line).expect(line);
        }
    }

    #[test]
    fn unknown_status_field_is_rejected() {
        assert!(serde_json::from_str::<Request>(r#"{"command":"status","state":[]}"#).is_err());
    }
}
