//! What a restricted device may still send.

use crate::types::address::{Addr, Subnet};
use crate::types::endpoint::{EndpointDirection, Transport};

/// A class of packets that the device sends. `None` matches every value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rule {
    pub peer: Option<Addr>,
    pub transport: Transport,
    /// The service port: the destination port for `Out`, and the source port for `In`.
    pub port: Option<u16>,
    /// `In` matches only answers, never a packet that opens a TCP connection.
    pub direction: EndpointDirection,
    /// Matching packets beyond this rate are dropped.
    pub max_packets_per_second: Option<u32>,
}

impl Rule {
    /// Whether a packet from `source_port` to `destination` has the rule's transport, peer and port.
    pub fn matches(
        &self,
        transport: Transport,
        source_port: u16,
        destination: (Addr, u16),
    ) -> bool {
        let service_port = match self.direction {
            EndpointDirection::Out => destination.1,
            EndpointDirection::In => source_port,
        };
        self.transport == transport
            && self.peer.is_none_or(|peer| peer == destination.0)
            && self.port.is_none_or(|port| port == service_port)
    }
}

/// What happens to a packet that no rule matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DefaultAction {
    Drop,
    /// Admits about one new destination a second.
    Throttle,
}

/// The rules of one restriction. `allowed` applies first, then `denied`, then `default`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Restriction {
    pub allowed: Vec<Rule>,
    /// Every packet to these ranges passes, and their addresses may be resolved.
    pub allowed_subnets: Vec<Subnet>,
    pub denied: Vec<Rule>,
    /// The addresses that the device may resolve by ARP and NDP.
    pub neighbors: Vec<Addr>,
    pub default: DefaultAction,
}
