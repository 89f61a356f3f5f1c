//! Detects a second DHCP server or IPv6 router on a link, and applies the leases of the first.

use std::collections::VecDeque;
use std::time::Duration;

use super::{Monitor, PacketContext};
use crate::check::{Finding, Severity};
use crate::device::Attachment;
use crate::protocol::{DhcpReply, DhcpReplyKind, DhcpRequest};
use crate::types::address::{Addr, Identity, Mac};
use crate::types::device_id::DeviceId;
use crate::types::finding_kind::FindingKind;
use crate::types::ports;
use crate::types::time::Time;

/// A server that has been silent for this long has been replaced.
const SERVER_TIMEOUT: Duration = Duration::from_secs(86_400);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REQUESTS: usize = 256;
const MAX_SERVERS: usize = 256;
const MAX_ASSIGNED_SERVICES: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
enum ServerKind {
    Dhcp,
    Ipv6Router,
}

/// A broadcast domain: the bridge or the interface, and the VLAN.
type Link = (Option<String>, u16);

struct Server {
    kind: ServerKind,
    link: Link,
    id: DeviceId,
    last_seen: Time,
    last_report: Option<Time>,
}

/// The servers of each link, the first of a link first, and the DHCP requests that await a reply.
#[derive(Default)]
pub(super) struct ServerTable {
    servers: Vec<Server>,
    requests: VecDeque<(Mac, u32, Time)>,
    /// The DNS and NTP servers in trusted leases, with their ports, latest first.
    assigned_services: VecDeque<(Addr, u16)>,
}

impl ServerTable {
    /// Whether a trusted DHCP server tells devices to use `address` on `port`.
    pub fn is_assigned(&self, address: Addr, port: u16) -> bool {
        self.assigned_services.contains(&(address, port))
    }

    fn record_assigned_services(&mut self, reply: &DhcpReply<'_>) {
        for (addresses, port) in [
            (reply.dns_servers, ports::DNS),
            (reply.ntp_servers, ports::NTP),
        ] {
            for &address in addresses {
                self.assigned_services
                    .retain(|&service| service != (address, port));
                self.assigned_services.truncate(MAX_ASSIGNED_SERVICES - 1);
                self.assigned_services.push_front((address, port));
            }
        }
    }
}

impl Monitor<'_> {
    pub(super) fn handle_dhcp_request(
        &mut self,
        request: &DhcpRequest<'_>,
        context: PacketContext<'_>,
    ) {
        let Some(sender) = context.sender else {
            return;
        };
        self.devices
            .record_dhcp_name(sender, &context.packet, request);
        if request.client_mac == context.packet.src_mac {
            let requests = &mut self.state.servers.requests;
            requests.truncate(MAX_REQUESTS - 1);
            requests.push_front((request.client_mac, request.transaction_id, context.now));
        }
    }

    pub(super) fn handle_dhcp_reply(&mut self, reply: &DhcpReply<'_>, context: PacketContext<'_>) {
        let now = context.now;
        // A reply to a relay agent is not for this link.
        let Some(server) = context
            .sender
            .filter(|_| context.packet.src_port != context.packet.dst_port)
        else {
            return;
        };
        let describe = || match reply.router {
            Some(router) => format!(
                "a second DHCP server offers {} with the router {router}",
                reply.address
            ),
            None => format!("a second DHCP server offers {}", reply.address),
        };
        let is_first = self.record_server(ServerKind::Dhcp, server, context, describe);
        let is_solicited =
            self.state
                .servers
                .requests
                .iter()
                .any(|&(mac, transaction_id, time)| {
                    mac == reply.client_mac
                        && transaction_id == reply.transaction_id
                        && now.since(time) < REQUEST_TIMEOUT
                });
        if reply.kind != DhcpReplyKind::Ack
            || !reply.address.is_host()
            || !is_first && !self.is_router(server)
        {
            return;
        }
        let Some(client) = self.devices.find_primary(Identity::Mac(reply.client_mac)) else {
            return;
        };
        if is_solicited {
            self.devices
                .record_client(server, client, true, self.containments, now);
        }
        if self.devices.get_role(&self.devices[server]).is_some()
            && client != server
            && (is_solicited || self.is_router(server))
        {
            self.devices.record_lease(client, reply.address, now);
            self.state.servers.record_assigned_services(reply);
        }
    }

    /// Handles an IPv6 router advertisement. One with no lifetime only announces routes, as a
    /// Thread border router does.
    pub fn handle_router_advertisement(&mut self, context: PacketContext<'_>) {
        let is_default_router = context
            .packet
            .get_router_lifetime()
            .is_some_and(|lifetime| !lifetime.is_zero());
        if is_default_router && let Some(id) = context.sender {
            let describe = || {
                format!(
                    "a second IPv6 router advertises itself from {}",
                    context.packet.src
                )
            };
            self.record_server(ServerKind::Ipv6Router, id, context, describe);
        }
    }

    /// Returns whether `id` is the first server of its link. Infrastructure precedes other devices.
    fn record_server(
        &mut self,
        kind: ServerKind,
        id: DeviceId,
        context: PacketContext<'_>,
        describe: impl Fn() -> String,
    ) -> bool {
        let now = context.now;
        let interface = self
            .devices
            .topology
            .ports
            .get(usize::from(context.packet.port.0));
        let link = (
            interface.map(|interface| interface.bridge.as_ref().unwrap_or(&interface.name).clone()),
            context.packet.vlan,
        );
        let is_router = self.is_router(id);
        let devices = &*self.devices;
        let servers = &mut self.state.servers.servers;
        servers.retain(|server| {
            now.since(server.last_seen) < SERVER_TIMEOUT && devices.get(server.id).is_some()
        });
        let is_peer = |server: &Server| server.kind == kind && server.link == link;
        if !servers
            .iter()
            .any(|server| is_peer(server) && server.id == id)
        {
            if servers.len() == MAX_SERVERS {
                servers.pop();
            }
            let has_router = servers
                .iter()
                .any(|server| is_peer(server) && devices[server.id].role.is_router());
            let is_preferred =
                devices[id].attachment == Attachment::Gateway || is_router && !has_router;
            let server = Server {
                kind,
                link: link.clone(),
                id,
                last_seen: now,
                last_report: None,
            };
            servers.insert(if is_preferred { 0 } else { servers.len() }, server);
        }
        let mut peers = servers.iter_mut().filter(|server| is_peer(server));
        let Some(first) = peers.next() else {
            return false;
        };
        if devices[first.id].identity == devices[id].identity {
            first.last_seen = now;
            return true;
        }
        let first_id = devices.format_id(&devices[first.id]);
        let is_due = peers.find(|server| server.id == id).is_some_and(|server| {
            server.last_seen = now;
            let is_due = server
                .last_report
                .is_none_or(|time| now.since(time) >= SERVER_TIMEOUT);
            server.last_report = if is_due {
                Some(now)
            } else {
                server.last_report
            };
            is_due
        });
        self.devices[id].role.record_diversion(now + SERVER_TIMEOUT);
        if is_due && self.devices[id].attachment != Attachment::Gateway {
            let detail = format!("{}; the first is {first_id}", describe());
            self.report(
                id,
                Some(Finding::new(
                    FindingKind::RogueServer,
                    Severity::Medium,
                    detail,
                )),
                now,
            );
        }
        false
    }
}
