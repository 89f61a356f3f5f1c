//! Application protocols.
//!
//! Payloads are parsed at two sites. [`DeviceSessions`] extracts sensor readings in the device's
//! shard. [`Inspector`] extracts every other [`Observation`] on the tracker thread, through the
//! parsers that are listed in `registry.rs`.

mod bacnet;
mod bacnet_readings;
mod client_hello;
mod coap;
mod dhcp;
mod dnp3;
mod dns;
mod dns_message;
mod domain;
mod ethernet_ip;
mod fields;
mod flow_states;
mod framer;
mod ftp;
mod http;
mod iec104;
mod inspector;
mod mdns;
mod message_stream;
mod modbus;
mod modbus_operations;
mod mqtt;
mod mqtt_login;
mod observation;
mod parser;
pub mod payload;
mod pfcp;
pub mod quantity;
mod quic;
mod reading_protocol;
mod registry;
mod s7;
mod session;
mod snap;
mod ssdp;
mod ssh;
mod telnet;
#[cfg(test)]
mod test_flow;
mod tls;

pub use self::domain::get_registrable_domain;
pub use self::fields::{DeclaredUnit, Field, Fields, MAX_FIELDS, Message, ScopeHashes, ScopeId};
pub use self::inspector::{FlowInfo, Inspector};
pub use self::observation::*;
pub use self::parser::Interest;
pub use self::pfcp::{DetectionRule, PfcpMessage, PfcpProcedure};
pub use self::reading_protocol::{MessageKind, Protocol, ProtocolPortMap};
pub use self::session::{Chunk, DeviceSessions, Role, SessionBuffers};
pub use self::snap::SnapPolicy;

/// The maximum length of a parsed message. Longer messages are skipped.
pub const MAX_MESSAGE_BYTES: usize = 64 << 10;
