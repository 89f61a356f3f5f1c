//! Passes what the protocol parsers observe to the profiles and the detectors.

use super::{Monitor, PacketContext};
use crate::check::behavior::Target;
use crate::check::endpoints::{OperationContext, evaluate_operation, get_usual_packet_rate};
use crate::check::{CheckId, Finding, Severity};
use crate::device::profile::{Connection, EndpointFlag, EndpointProfile};
use crate::flow::{Flow, FlowFlag};
use crate::protocol::{
    DnsQuery, DnsResponse, LoginResult, Observation, Operation, get_registrable_domain,
};
use crate::types::address::Addr;
use crate::types::device_id::DeviceId;
use crate::types::endpoint::{Cause, EndpointDirection, ProfileStatus};
use crate::types::ports;

/// The queries a second that a restriction leaves a device that tunnels through its resolver.
const RESTRICTED_QUERY_RATE: u32 = 1;

impl Monitor<'_> {
    /// Handles an `observation` from the packet in `context`. `flow` is `None` if it is not tracked.
    pub fn handle_observation(
        &mut self,
        observation: &Observation<'_>,
        flow: Option<&mut Flow>,
        context: PacketContext<'_>,
    ) {
        match (observation, flow) {
            (Observation::MdnsHostName(name), _) => {
                if let Some(sender) = context.sender {
                    self.devices.record_mdns_name(sender, name);
                }
            }
            (Observation::DhcpRequest(request), _) => self.handle_dhcp_request(request, context),
            (Observation::Pfcp(message), _) => {
                let PacketContext {
                    packet,
                    sender,
                    now,
                    ..
                } = context;
                self.devices
                    .handle_pfcp(message, packet, sender, self.containments, now);
            }
            (Observation::DhcpReply(reply), _) => self.handle_dhcp_reply(reply, context),
            (Observation::DnsQuery(query), Some(flow)) => {
                self.handle_dns_query(query, flow, context)
            }
            (Observation::DnsResponse(response), Some(flow)) => {
                self.handle_dns_response(response, flow, context)
            }
            (Observation::ServerName(server_name), Some(flow)) => {
                self.handle_server_name(server_name.name, flow, context)
            }
            (Observation::LoginResult(login), Some(flow)) => {
                self.handle_login(*login, flow, context)
            }
            (Observation::Operation(operation), Some(flow)) => {
                self.handle_operation(operation, flow, context)
            }
            (Observation::DeviceAttribute(_), _) | (_, None) => {}
        }
    }

    /// Returns the device that is answerable for one `side` of a flow. A router is not, for what it forwards.
    pub(super) fn find_actor(&self, flow: &Flow, side: usize) -> Option<DeviceId> {
        let id = self.check_id(flow.devices[side])?;
        (flow.owns_address(side) || side == crate::flow::INITIATOR && !self.is_router(id))
            .then_some(id)
    }

    fn handle_dns_query(
        &mut self,
        query: &DnsQuery<'_>,
        flow: &mut Flow,
        context: PacketContext<'_>,
    ) {
        let PacketContext { packet, now, .. } = context;
        let Some(id) = self.find_actor(flow, flow.get_side(&packet)) else {
            return;
        };
        self.record_known_lookup(id, query, flow, context);
        let stats = self.state.get_stats_mut(id);
        let Some(mut finding) = stats.behavior.record_dns_query(query, now) else {
            return;
        };
        // A resolver forwards the queries of its clients, and they are reported themselves.
        if stats
            .profile
            .serves(crate::types::endpoint::Transport::Udp, ports::DNS)
            && self.devices[id].role.kind.is_some()
        {
            finding.severity = Severity::Medium;
        }
        let is_usual_resolver = self
            .find_known_endpoint(id, Target::new(packet.dst, flow.kind, packet.dst_port), now)
            .is_some();
        let cause = Cause {
            max_packets_per_second: is_usual_resolver.then_some(RESTRICTED_QUERY_RATE),
            ..Cause::for_destination(packet.dst, flow.kind.get_transport(), packet.dst_port)
        };
        self.report(id, Some(finding.with_cause(cause)), now);
    }

    /// Records a stable device's `query` for a name in its profile, and marks a new resolver as one.
    fn record_known_lookup(
        &mut self,
        id: DeviceId,
        query: &DnsQuery<'_>,
        flow: &mut Flow,
        context: PacketContext<'_>,
    ) {
        let PacketContext { packet, now, .. } = context;
        let profile = &mut self.state.get_stats_mut(id).profile;
        if profile.status != ProfileStatus::Stable
            || !profile.knows_name(get_registrable_domain(query.name))
        {
            return;
        }
        profile.open_lookup = Some(now.into());
        let target = Target::new(packet.dst, flow.kind, packet.dst_port);
        if self.find_known_endpoint(id, target, now).is_some() {
            return;
        }
        self.bind_unanswered_flow(flow, target, now);
        let profile = &mut self.state.get_stats_mut(id).profile;
        if let Some(resolver) = profile.get_mut(flow.endpoint_ids[flow.get_side(&packet)])
            && !resolver.is_accepted()
        {
            resolver.flags |= EndpointFlag::Resolver;
        }
    }

    fn handle_dns_response(
        &mut self,
        response: &DnsResponse<'_>,
        flow: &Flow,
        context: PacketContext<'_>,
    ) {
        let PacketContext { packet, now, .. } = context;
        let Some(id) = self.find_actor(flow, 1 - flow.get_side(&packet)) else {
            return;
        };
        let finding = self
            .state
            .get_stats_mut(id)
            .behavior
            .record_dns_response(response, now);
        self.report(id, finding, now);
        // A resolver that the device has newly chosen could give a known name any address.
        let resolver = flow.kind.get_transport().and_then(|transport| {
            self.state
                .get_profile(id)?
                .find_outgoing(packet.src, transport, packet.src_port)
        });
        let is_trusted = resolver.is_some_and(|resolver| resolver.is_accepted())
            || self
                .devices
                .find_owner(packet.src)
                .is_some_and(|owner| self.devices.get_role(owner).is_some());
        if !is_trusted {
            return;
        }
        self.state.get_stats_mut(id).profile.open_lookup = None;
        if response.addresses.is_empty() {
            return;
        }
        let domain = get_registrable_domain(response.name);
        let name = self.state.names.intern(domain);
        let has_new_address =
            self.state
                .get_stats_mut(id)
                .profile
                .record_answer(&name, response.addresses, now);
        self.state.restricted_address_count +=
            u64::from(has_new_address && self.containments.contains(id));
    }

    fn handle_server_name(&mut self, name: &str, flow: &mut Flow, context: PacketContext<'_>) {
        let packet = context.packet;
        let side = flow.get_side(&packet);
        if let Some(id) = self.find_actor(flow, side) {
            self.bind_unanswered_flow(
                flow,
                Target::new(packet.dst, flow.kind, packet.dst_port),
                context.now,
            );
            let name = self.state.names.intern(get_registrable_domain(name));
            flow.endpoint_ids[side] = self
                .state
                .get_stats_mut(id)
                .profile
                .record_asserted_name(flow.endpoint_ids[side], name);
        }
    }

    fn handle_login(&mut self, login: LoginResult, flow: &Flow, context: PacketContext<'_>) {
        let PacketContext { packet, now, .. } = context;
        let sender_side = flow.get_side(&packet);
        let (client_side, target) = if login.sender_is_client {
            (
                sender_side,
                Target::new(packet.dst, flow.kind, packet.dst_port),
            )
        } else {
            (
                1 - sender_side,
                Target::new(packet.src, flow.kind, packet.src_port),
            )
        };
        let Some(id) = self.find_actor(flow, client_side) else {
            return;
        };
        let mut finding = self
            .state
            .get_stats_mut(id)
            .behavior
            .record_login(login, target, flow.key, now);
        // A broker or a web server also carries the device's normal work, so it is only rate-limited.
        if let Some(cause) = finding.as_mut().and_then(|finding| finding.cause.as_mut())
            && !ports::is_administration_port(target.port)
            && let Some(endpoint) = self.find_known_endpoint(id, target, now)
            && u64::from(endpoint.first_seen.get_age(now))
                >= crate::device::profile::RUN_UP.as_secs()
        {
            cause.max_packets_per_second =
                Some(get_usual_packet_rate(endpoint, self.config.frames.length));
        }
        self.report(id, finding, now);
    }

    /// The finding goes to the link identity that sent the request. That of a client behind a router,
    /// which is no device, goes to the controller.
    fn handle_operation(
        &mut self,
        operation: &Operation,
        flow: &mut Flow,
        context: PacketContext<'_>,
    ) {
        let PacketContext { packet, now, .. } = context;
        let side = flow.get_side(&packet);
        let client = self
            .find_actor(flow, side)
            .or(context.sender.filter(|&id| !self.is_router(id)));
        let server = self
            .check_id(flow.devices[1 - side])
            .filter(|_| flow.owns_address(1 - side));
        let Some(transport) = flow.kind.get_transport() else {
            return;
        };
        let get_age = |id: Option<DeviceId>| {
            id.and_then(|id| Some(self.state.get_profile(id)?.get_age(now)))
                .unwrap_or_default()
        };
        let operation_context = OperationContext {
            client: packet.src,
            server: packet.dst,
            observed_time: get_age(client).max(get_age(server)),
        };
        let Some(id) = client.or(server) else {
            return;
        };
        let describe_connection = |address: Addr, peer: Option<DeviceId>, direction| Connection {
            address,
            mac: peer.and_then(|peer| self.devices[peer].mac()),
            transport,
            port: packet.dst_port,
            direction,
            is_remote: address.is_host() && !self.devices.is_local(address),
            is_answered: flow.has(FlowFlag::ReplySeen),
        };
        let outgoing = describe_connection(packet.dst, server, EndpointDirection::Out);
        let incoming = describe_connection(packet.src, client, EndpointDirection::In);
        let find_operated = |id: Option<DeviceId>, connection: Connection| {
            let index = self
                .state
                .get_profile(id?)?
                .find_operated_endpoint(&connection)?;
            Some((id?, connection, Some(index)))
        };
        let has_room = |client| {
            self.state
                .get_profile(client)
                .is_none_or(EndpointProfile::can_add_operations)
        };
        let (profile_id, connection, index) = find_operated(server, incoming)
            .or_else(|| find_operated(client, outgoing))
            .unwrap_or_else(|| match server {
                Some(server) if !client.is_some_and(has_room) => (server, incoming, None),
                _ => (id, outgoing, None),
            });
        let sweep = self
            .state
            .get_stats_mut(id)
            .operation_sweep
            .get_or_insert_default()
            .record_request(operation, operation_context, now);
        let is_contained = self.containments.contains(profile_id);
        let profile = &mut self.state.get_stats_mut(profile_id).profile;
        // A cause lets a group restrict the sender, which must never be the controller.
        let cause =
            client.map(|_| Cause::for_destination(packet.dst, Some(transport), packet.dst_port));
        let endpoint = match index {
            Some(index) => Some(profile.record_use(index, connection, now)),
            None => profile.record_connection(connection, is_contained, now),
        };
        let finding = endpoint
            .and_then(|endpoint| evaluate_operation(endpoint, operation, operation_context))
            .map(|finding| Finding { cause, ..finding });
        if let Some(finding) = finding.or(sweep) {
            self.queue_finding(id, CheckId::Endpoints, finding, now);
        }
    }
}
