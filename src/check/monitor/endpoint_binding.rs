//! Binds flows to the endpoints of their devices, and adds their bytes to them.

use std::time::Duration;

use super::Monitor;
use crate::check::behavior::Target;
use crate::check::endpoints::record_check_in;
use crate::device::profile::{Connection, EndpointFlag, Peer};
use crate::flow::{ConnectionState, FirstPacketKind, Flow, FlowFlag, INITIATOR};
use crate::packet::{Packet, PacketKind};
use crate::types::address::Addr;
use crate::types::device_id::DeviceId;
use crate::types::endpoint::{EndpointDirection, Transport};
use crate::types::ports;
use crate::types::time::Time;

/// A flow's bytes are added to its endpoints when they reach this size, or after this interval.
const MIN_FLUSH_BYTES: u32 = 16 << 10;
pub(super) const FULL_FLUSH_INTERVAL: Duration = Duration::from_secs(60);
/// A device may connect this long after its lookup, so a loss within this time may have hidden that.
const DNS_CACHE_TIME: Duration = Duration::from_mins(5);
/// A connection that began during a capture gap sends its next packet within this time.
const MAX_KEEPALIVE_INTERVAL: Duration = Duration::from_hours(1);

impl Monitor<'_> {
    /// Corrects which side is the server of a new flow whose first `packet` does not show that, as
    /// after a restart. The guess from the ports is wrong where a client uses a low one.
    pub(super) fn correct_roles(&self, flow: &mut Flow, packet: &Packet) {
        let transport = match flow.kind {
            PacketKind::Tcp
                if flow.first_packet == FirstPacketKind::Midstream
                    && !ports::is_system_port(flow.service_port) =>
            {
                Transport::Tcp
            }
            PacketKind::Udp if !ports::is_udp_service_port(flow.service_port) => Transport::Udp,
            _ => return,
        };
        let addresses = [packet.src, packet.dst];
        let side_ports = [packet.src_port, packet.dst_port];
        let is_known_server = |server: usize| {
            [
                (server, EndpointDirection::In),
                (1 - server, EndpointDirection::Out),
            ]
            .into_iter()
            .any(|(side, direction)| {
                self.find_actor(flow, side)
                    .and_then(|id| self.state.get_profile(id))
                    .is_some_and(|profile| {
                        profile.has_accepted(
                            addresses[1 - side],
                            transport,
                            side_ports[server],
                            direction,
                        )
                    })
            })
        };
        let client = flow.get_client_side();
        if is_known_server(client) && !is_known_server(1 - client) {
            flow.swap_roles(side_ports[client]);
        }
    }

    /// Adds a flow that has been answered to the client's profile, and once established to the server's.
    pub(super) fn bind_answered_flow(
        &mut self,
        flow: &mut Flow,
        addresses: [Addr; 2],
        is_first_answer: bool,
        now: Time,
    ) {
        let client_side = flow.get_client_side();
        let server_side = 1 - client_side;
        if is_first_answer {
            self.bind_side(
                flow,
                client_side,
                addresses[server_side],
                flow.service_port,
                EndpointDirection::Out,
                now,
            );
            self.state.record_first_request(flow);
        }
        if flow.state == ConnectionState::Established && flow.owns_address(server_side) {
            self.bind_side(
                flow,
                server_side,
                addresses[client_side],
                flow.service_port,
                EndpointDirection::In,
                now,
            );
        }
    }

    /// Adds a flow that has no answer, such as one-way telemetry, to its initiator's profile.
    pub(super) fn bind_unanswered_flow(&mut self, flow: &mut Flow, target: Target, now: Time) {
        let is_datagram = flow.kind == PacketKind::Udp;
        // A reply to a multicast query is no request of the device's own.
        let is_request = flow.first_packet == FirstPacketKind::Request
            && flow.get_client_side() == INITIATOR
            && !(is_datagram
                && self.flows.has_sent_multicast(target.addr, target.port)
                && target.addr.is_host());
        if is_request && flow.endpoint_ids[INITIATOR] == 0 && target.port != ports::DHCP_CLIENT {
            self.bind_side(
                flow,
                INITIATOR,
                target.addr,
                target.port,
                EndpointDirection::Out,
                now,
            );
            if is_datagram && !flow.owns_address(INITIATOR) {
                self.state.record_first_request(flow);
            }
        }
    }

    fn bind_side(
        &mut self,
        flow: &mut Flow,
        side: usize,
        address: Addr,
        port: u16,
        direction: EndpointDirection,
        now: Time,
    ) {
        let (Some(id), Some(transport)) = (self.find_actor(flow, side), flow.kind.get_transport())
        else {
            return;
        };
        let peer = self
            .check_id(flow.devices[1 - side])
            .filter(|_| flow.owns_address(1 - side));
        let connection = Connection {
            address,
            mac: peer.and_then(|peer| self.devices[peer].mac()),
            transport,
            port: if transport == Transport::Icmp {
                0
            } else {
                port
            },
            direction,
            is_remote: address.is_host() && !self.devices.is_local(address),
            is_answered: flow.state >= ConnectionState::Accepted,
        };
        let is_contained = self.containments.contains(id);
        let is_uplink_down = self.state.outages.is_uplink_down();
        let last_remote_reply = self.state.outages.get_working_period(id).end;
        let stats = self.state.get_stats_mut(id);
        let Some(endpoint) = stats
            .profile
            .record_connection(connection, is_contained, now)
        else {
            return;
        };
        let is_new_binding = std::mem::replace(&mut flow.endpoint_ids[side], endpoint.id) == 0;
        let is_pending = endpoint.has(EndpointFlag::Pending);
        flow.set_flag(FlowFlag::Watched, is_pending);
        if direction == EndpointDirection::Out {
            if connection.is_answered {
                endpoint.current_load.connections =
                    endpoint.current_load.connections.saturating_add(1);
            }
            // A client retries a real server at regular intervals too, for as long as that is down.
            let is_retry = !connection.is_answered
                && transport == Transport::Tcp
                && (is_uplink_down
                    || endpoint.is_resolved()
                    || endpoint.has(EndpointFlag::Answered));
            if is_pending && is_new_binding && !is_retry {
                record_check_in(endpoint, Duration::ZERO, last_remote_reply, flow.started);
            }
            if let Some(name) = endpoint.get_name() {
                stats.behavior.record_resolved_connection(name);
            }
            if !endpoint.is_accepted() {
                self.explain_new_endpoint(id, flow, side, now);
            }
        } else if !is_pending {
            return;
        }
        self.state.mark_profile_changed(id);
    }

    /// Looks for a benign cause of the outgoing endpoint on `side` of `flow`, which is not accepted.
    #[cold]
    fn explain_new_endpoint(
        &mut self,
        id: DeviceId,
        flow: &Flow,
        side: usize,
        now: Time,
    ) -> Option<()> {
        let profile = self.state.get_profile(id)?;
        let endpoint = profile.get(flow.endpoint_ids[side])?;
        let is_assigned = endpoint.transport != Transport::Icmp
            && self
                .state
                .servers
                .is_assigned(endpoint.address, endpoint.port);
        let last_loss = self
            .state
            .losses
            .get_last_loss_on(self.devices[id].attachment.port());
        let max_lookup_age = match flow.first_packet {
            FirstPacketKind::Request => DNS_CACHE_TIME,
            FirstPacketKind::Reply | FirstPacketKind::Midstream => MAX_KEEPALIVE_INTERVAL,
        };
        let has_open_lookup = profile
            .open_lookup
            .is_some_and(|time| now.since(time.to_time(now)) < DNS_CACHE_TIME);
        let may_be_resolved = endpoint.first_seen == now.into()
            && (has_open_lookup || now.since(last_loss) < max_lookup_age);
        // A subnet's broadcast address looks like a host's, but is as harmless as a multicast group.
        let is_broadcast = flow.has(FlowFlag::Multicast)
            && !endpoint.has(EndpointFlag::Remote)
            && endpoint.peer == Peer::Address;
        // Lease renewals and watchdog pings can start long after the profile has become stable.
        let is_router_service = flow.owns_address(1 - side)
            && flow.devices[1 - side].is_some_and(|peer| self.is_router(peer))
            && matches!(
                (endpoint.transport, endpoint.port),
                (Transport::Icmp, _)
                    | (Transport::Udp, ports::DNS | ports::DHCP_SERVER | ports::NTP)
            );
        let endpoint = self
            .state
            .find_stats_mut(id)?
            .profile
            .get_mut(flow.endpoint_ids[side])?;
        if is_assigned {
            endpoint.accept();
            self.state.restricted_address_count += u64::from(self.containments.contains(id));
        } else if is_broadcast || is_router_service {
            endpoint.flags |= EndpointFlag::Expected;
        } else if may_be_resolved {
            endpoint.flags |= EndpointFlag::MayBeResolved;
        }
        Some(())
    }

    /// Adds the bytes of `flow` to its endpoints, if that is due. The order of flows does not affect the result.
    #[inline]
    pub(super) fn flush_flow(&mut self, flow: &mut Flow, is_full_flush: bool, now: Time) {
        let largest = flow.unrecorded_bytes[0].max(flow.unrecorded_bytes[1]);
        let is_due = is_full_flush
            || largest >= MIN_FLUSH_BYTES
            || flow.has(FlowFlag::Watched)
            || flow.is_expired(now);
        if largest == 0 || !is_due {
            return;
        }
        if flow.unrecorded_bytes[flow.get_client_side()] > 0 {
            self.renew_roles(flow, now);
        }
        let bytes = std::mem::take(&mut flow.unrecorded_bytes);
        let window_length = self.config.frames.length;
        for side in 0..2 {
            let Some(id) = flow.devices[side].filter(|_| flow.endpoint_ids[side] != 0) else {
                continue;
            };
            let last_remote_reply = self.state.outages.get_working_period(id).end;
            let Some(stats) = self.state.find_stats_mut(id) else {
                continue;
            };
            stats.profile.record_activity(now);
            let Some(endpoint) = stats.profile.get_mut(flow.endpoint_ids[side]) else {
                continue;
            };
            let idle_seconds = std::mem::replace(&mut endpoint.last_seen, now.into()).get_age(now);
            endpoint.bytes_sent += u64::from(bytes[side]);
            endpoint.bytes_received += u64::from(bytes[1 - side]);
            if endpoint.direction == EndpointDirection::In {
                continue;
            }
            let kilobytes = (bytes[side] / 1000).min(u16::MAX.into()) as u16;
            endpoint.current_load.kilobytes =
                endpoint.current_load.kilobytes.saturating_add(kilobytes);
            let is_pending = endpoint.has(EndpointFlag::Pending);
            if is_pending {
                if u64::from(idle_seconds) >= 2 * window_length.as_secs() {
                    record_check_in(endpoint, 2 * window_length, last_remote_reply, now);
                }
                let open_since = &mut endpoint
                    .details
                    .get_or_insert_default()
                    .check_ins
                    .open_since;
                *open_since = if *open_since == Time::ZERO {
                    flow.started
                } else {
                    flow.started.min(*open_since)
                };
            }
            if is_pending || kilobytes > 0 {
                self.state.mark_profile_changed(id);
            }
        }
    }
}
