//! Notifications from other threads to the engine thread.

use super::state_writer::SaveOutcome;
use crate::enforce::{BackendKind, BackendStatus};
use crate::fleet::Update;

#[cfg_attr(
    not(all(feature = "fleet", feature = "mqtt")),
    expect(dead_code, reason = "only the optional clients send some variants")
)]
pub enum Input {
    /// A link, an address or a route has changed.
    LinksChanged,
    /// A firewall backend has a new status.
    Firewall(BackendKind, BackendStatus),
    /// An attempt to write a state file has finished.
    Saved(SaveOutcome),
    /// A message or a status change from the fleet.
    Fleet(Update),
    /// The status of the broker subscription.
    Broker(Result<(), String>),
    /// A message from the broker subscription.
    Published {
        device: String,
        topic: String,
        payload: Vec<u8>,
    },
    /// SIGHUP.
    Reload,
    /// SIGTERM or SIGINT.
    Stop,
}
