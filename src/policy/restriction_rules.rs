//! Derives the rules of a restriction from a device's endpoint profile.

use super::{DefaultAction, Restriction, Rule};
use crate::check::endpoints::get_usual_packet_rate;
use crate::config::{Config, Confinement};
use crate::device::profile::{Endpoint, EndpointFlag, EndpointProfile, Peer, RUN_UP};
use crate::device::{Device, DeviceTable};
use crate::types::address::{Addr, Identity};
use crate::types::containment::{Containment, Origin};
use crate::types::endpoint::{Cause, EndpointDirection, ProfileStatus, Transport};
use crate::types::ports;
use crate::types::time::Time;

const TRANSPORTS: [Transport; 3] = [Transport::Tcp, Transport::Udp, Transport::Icmp];

/// The inputs of one device's restriction.
pub struct RestrictionBuilder<'a> {
    pub devices: &'a DeviceTable,
    pub device: &'a Device,
    pub profile: &'a EndpointProfile,
    pub containment: &'a Containment,
    pub config: &'a Config,
    pub now: Time,
}

fn build_outgoing_rule(peer: Option<Addr>, transport: Transport, port: Option<u16>) -> Rule {
    Rule {
        peer,
        transport,
        port,
        direction: EndpointDirection::Out,
        max_packets_per_second: None,
    }
}

impl RestrictionBuilder<'_> {
    /// Builds the rules.
    pub fn build(&self) -> Restriction {
        let is_local_only = self.containment.origin == Origin::Config
            && self
                .devices
                .topology
                .find_group(self.config, self.device)
                .and_then(|(_, group)| group.confine)
                == Some(Confinement::Local);
        let mut allowed = Vec::new();
        if self.containment.origin != Origin::Admission && !is_local_only {
            for endpoint in self
                .profile
                .endpoints()
                .iter()
                .filter(|endpoint| self.is_allowed(endpoint))
            {
                self.add_endpoint_rules(endpoint, &mut allowed);
            }
            self.add_generalized_rules(&mut allowed);
        }
        allowed.sort_unstable();
        allowed.dedup();
        let mut neighbors = Vec::from_iter(
            allowed
                .iter()
                .filter_map(|rule| rule.peer)
                .filter(|&addr| self.devices.is_local(addr)),
        );
        neighbors.extend(self.devices.iter_router_addresses());
        neighbors.sort_unstable();
        neighbors.dedup();
        let is_throttled =
            self.containment.is_automatic() && self.profile.status != ProfileStatus::Stable;
        Restriction {
            allowed,
            denied: self
                .containment
                .causes
                .iter()
                .flat_map(build_denied_rules)
                .collect(),
            neighbors,
            allowed_subnets: if is_local_only {
                self.devices.topology.local_subnets().to_vec()
            } else {
                Vec::new()
            },
            default: if is_throttled {
                DefaultAction::Throttle
            } else {
                DefaultAction::Drop
            },
        }
    }

    fn is_allowed(&self, endpoint: &Endpoint) -> bool {
        let is_pending = endpoint.has(EndpointFlag::Pending);
        let is_withheld = match self.containment.origin {
            Origin::Automatic(_) => {
                is_pending
                    && endpoint.first_seen.to_time(self.now) + RUN_UP >= self.containment.start
            }
            Origin::Config => is_pending,
            Origin::Operator | Origin::Fleet | Origin::Admission => false,
        };
        let is_cause = self.containment.causes.iter().any(|cause| {
            cause.peer.is_some()
                && cause.port.is_some()
                && cause.max_packets_per_second.is_none()
                && endpoint.matches(cause)
        });
        !is_withheld && !is_cause && !endpoint.has(EndpointFlag::Excluded)
    }

    /// Returns the rate to which the causes limit `endpoint`.
    fn find_rate_limit(&self, endpoint: &Endpoint) -> Option<u32> {
        let causes = self
            .containment
            .causes
            .iter()
            .filter(|cause| endpoint.matches(cause));
        let rates = causes.filter_map(|cause| match (cause.max_packets_per_second?, cause.peer) {
            (rate, Some(_)) => Some(rate),
            (rate, None) => Some(
                rate.max(get_usual_packet_rate(endpoint, self.config.frames.length).min(2 * rate)),
            ),
        });
        rates.min()
    }

    fn add_endpoint_rules(&self, endpoint: &Endpoint, rules: &mut Vec<Rule>) {
        let rule = Rule {
            peer: None,
            transport: endpoint.transport,
            port: (endpoint.transport != Transport::Icmp).then_some(endpoint.port),
            direction: endpoint.direction,
            max_packets_per_second: self.find_rate_limit(endpoint),
        };
        let peer_device = match endpoint.peer {
            Peer::OtherClients => return rules.push(rule),
            Peer::Device(mac) => self
                .devices
                .find_primary(Identity::Mac(mac))
                .map(|id| &self.devices[id]),
            Peer::Name(_) | Peer::Address => None,
        };
        let current_addresses = peer_device
            .into_iter()
            .flat_map(|peer| peer.addresses.iter_established());
        rules.extend(
            endpoint
                .iter_addresses()
                .chain(current_addresses)
                .map(|addr| Rule {
                    peer: Some(addr),
                    ..rule
                }),
        );
    }

    /// Adds the ports that stand for any address, unless the harm uses them, and the gateway's resolver.
    fn add_generalized_rules(&self, rules: &mut Vec<Rule>) {
        let is_harmful = |transport: Transport, port: Option<u16>| {
            self.containment.causes.iter().any(|cause| {
                cause.transport.is_none_or(|other| other == transport)
                    && (port.is_none() || cause.port.is_none() || cause.port == port)
            })
        };
        for endpoint in self
            .profile
            .iter_accepted()
            .filter(|endpoint| endpoint.direction == EndpointDirection::Out)
        {
            let Endpoint {
                transport, port, ..
            } = *endpoint;
            if self.profile.uses_unresolved_peers(transport, port)
                && !is_harmful(transport, Some(port))
            {
                rules.push(build_outgoing_rule(
                    None,
                    transport,
                    (port != 0).then_some(port),
                ));
            }
        }
        if self.profile.uses_random_ports() && !is_harmful(Transport::Udp, None) {
            rules.push(build_outgoing_rule(None, Transport::Udp, None));
        }
        // The device may have resolved its names before the agent started.
        if !self.profile.uses_port(Transport::Udp, ports::DNS)
            && !is_harmful(Transport::Udp, Some(ports::DNS))
        {
            let addresses = self
                .devices
                .topology
                .gateway
                .iter()
                .flat_map(|gateway| &gateway.addresses);
            rules
                .extend(addresses.map(|&addr| {
                    build_outgoing_rule(Some(addr), Transport::Udp, Some(ports::DNS))
                }));
        }
    }
}

/// A cause with neither a peer nor a port, such as an ARP sweep, has no rule of its own.
fn build_denied_rules(cause: &Cause) -> Vec<Rule> {
    if cause.peer.is_none() && cause.transport.is_none() {
        return Vec::new();
    }
    let transports = TRANSPORTS
        .into_iter()
        .filter(|transport| cause.transport.is_none_or(|other| other == *transport));
    transports
        .map(|transport| build_outgoing_rule(cause.peer, transport, cause.port))
        .collect()
}
