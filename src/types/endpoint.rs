//! The parts of an endpoint that profiles and firewall rules share.

use serde::{Deserialize, Serialize};

use super::address::Addr;
use super::record::{persist_enum, persist_struct};

/// The transport protocol of an endpoint.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Transport {
    Tcp,
    Udp,
    /// ICMP or ICMPv6 echo. It has no port.
    Icmp,
}

persist_enum!(Transport => TransportRecord {
    Tcp,
    Udp,
    Icmp,
});

/// Which side opens the connections of an endpoint.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum EndpointDirection {
    /// The device is the client.
    Out,
    /// The device is the server.
    In,
}

persist_enum!(EndpointDirection => EndpointDirectionRecord {
    Out,
    In,
});

/// How far a device's endpoint profile can be relied on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum ProfileStatus {
    /// It has not been observed for long enough.
    #[default]
    Learning,
    /// New endpoints have become rare.
    Stable,
    /// New endpoints are normal, as for a laptop.
    Open,
}

persist_enum!(ProfileStatus => ProfileStatusRecord {
    Learning,
    Stable,
    Open,
});

impl Transport {
    /// Describes a port for a reason, such as `on TCP port 23`.
    pub fn describe_port(self, port: u16) -> String {
        match self {
            Self::Tcp => format!("on TCP port {port}"),
            Self::Udp => format!("on UDP port {port}"),
            Self::Icmp => "by ping".into(),
        }
    }
}

/// The outgoing traffic that caused a finding. `None` matches every value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cause {
    pub peer: Option<Addr>,
    pub transport: Option<Transport>,
    pub port: Option<u16>,
    /// Set where normal work shares the endpoint, so that a restriction limits it and does not drop it.
    pub max_packets_per_second: Option<u32>,
}

persist_struct!(Cause => CauseRecord {
    peer: Option<Addr>,
    transport: Option<Transport>,
    port: Option<u16>,
    max_packets_per_second: Option<u32>,
});

impl Cause {
    /// Returns the cause that stands for all packets to one destination. A `port` of zero is none.
    pub fn for_destination(peer: Addr, transport: Option<Transport>, port: u16) -> Self {
        Self {
            peer: Some(peer),
            transport,
            port: (port != 0).then_some(port),
            max_packets_per_second: None,
        }
    }
}
