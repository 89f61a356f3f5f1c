//! Shares device reports and operators' decisions through a NATS JetStream key-value bucket.
//!
//! While it is connected, the client reconciles the bucket with this gateway's current state. So
//! nothing is queued during an outage, and the state converges afterwards.

#[cfg(feature = "fleet")]
mod bucket;
#[cfg(feature = "fleet")]
mod client;
pub mod message;
#[cfg(feature = "fleet")]
mod outbox;

#[cfg(feature = "fleet")]
pub use self::client::run;
pub use self::message::{FleetMessage, Ignored};

/// A notification from the fleet client.
pub enum Update {
    /// A valid message of another gateway or an operator.
    Message(FleetMessage),
    /// A message that was not used.
    Ignored(Ignored),
    /// `Err` says why the bucket cannot be used.
    Connection(Result<(), String>),
    /// Whether decisions are ignored because the server accepts anonymous connections.
    IgnoresDecisions(bool),
}
