//! Handles the packets that open or answer a flow: who its devices are, and which roles it proves.

use super::connection_attempts::ATTEMPT_TIMEOUT;
use super::{Monitor, PacketContext};
use crate::check::behavior::Target;
use crate::check::service::PeerSets;
use crate::device::{Attachment, PacketDelivery};
use crate::flow::{
    ConnectionState, FirstPacketKind, Flow, FlowFlag, FlowTransition, INITIATOR, PendingRequest,
    RESPONDER,
};
use crate::packet::{Packet, PacketKind};
use crate::types::address::Addr;
use crate::types::device_id::DeviceId;
use crate::types::ports;
use crate::types::time::Time;
use std::time::Duration;

/// A connection that began before capture is evidence of a server only if it appears this early.
const MIDSTREAM_EVIDENCE_WINDOW: Duration = Duration::from_secs(600);

impl Monitor<'_> {
    /// Whether the packet that caused `transition` needs [`Self::handle_flow_transition`].
    #[inline]
    pub fn is_notable(flow: &Flow, transition: FlowTransition, packet: &Packet) -> bool {
        transition.is_new
            || transition.previous_state != flow.state
            || packet.is_neighbor_discovery()
            || Self::is_flood_sample(flow, transition)
    }

    /// Handles a packet that has opened, answered or continued an unanswered `flow`.
    pub fn handle_flow_transition(
        &mut self,
        flow: &mut Flow,
        transition: FlowTransition,
        context: PacketContext<'_>,
    ) {
        let PacketContext { packet, now, .. } = context;
        if transition.is_new || transition.previous_state != flow.state {
            self.identify_devices(flow, transition, context);
        }
        if transition.is_new {
            self.correct_roles(flow, &packet);
        }
        if packet.kind == PacketKind::NeighborQuery {
            flow.pending = Some(PendingRequest {
                since: now,
                size: 0,
                load: 0,
                from_initiator: transition.from_initiator,
            });
        }
        if packet.is_neighbor_discovery() && !context.owns_source {
            self.check_claim(flow, context);
        }
        if transition.previous_state != flow.state && flow.state >= ConnectionState::Accepted {
            self.handle_answer(flow, transition, context);
        }
        let Some(initiator) = self.check_id(flow.devices[INITIATOR]) else {
            return;
        };
        if transition.is_new {
            self.queue_attempt(initiator, flow, context);
        } else if Self::is_flood_sample(flow, transition) {
            self.sample_unanswered_flow(initiator, flow, context);
        }
    }

    /// Finds the receiver of a packet, and learns what the packet shows of that device.
    fn identify_devices(
        &mut self,
        flow: &mut Flow,
        transition: FlowTransition,
        context: PacketContext<'_>,
    ) {
        let PacketContext {
            packet,
            now,
            sender,
            ..
        } = context;
        let (src, dst) = packet.get_endpoints();
        let owns_source = sender.is_some_and(|id| self.devices.is_own_address(id, src));
        let receiver = self.devices.find_receiver(&packet);
        if transition.is_new {
            flow.set_flag(FlowFlag::InitiatorOwnsAddress, owns_source);
            flow.set_flag(
                FlowFlag::Remote,
                dst.is_host() && !self.devices.is_local(dst),
            );
            // A device with a link address has no reason to send to itself, except to answer itself.
            let receiver =
                receiver.filter(|&id| Some(id) != sender || self.devices[id].mac().is_none());
            flow.devices[RESPONDER] = receiver;
            if let Some(receiver) = receiver
                && packet.kind == PacketKind::Udp
                && ports::is_tunnel_port(packet.dst_port)
            {
                self.record_tunnel_peer(receiver, src);
            }
            flow.set_flag(
                FlowFlag::ResponderOwnsAddress,
                receiver.is_some_and(|id| self.devices.is_own_address(id, dst)),
            );
            if !packet.is_neighbor_discovery() && !owns_source {
                self.record_unowned_source(src, sender, now);
            }
        } else if !transition.from_initiator {
            flow.set_flag(FlowFlag::ResponderOwnsAddress, owns_source);
            self.record_reply(flow, receiver, context);
        }
        let Some(receiver) = receiver else {
            return;
        };
        let is_from_gateway =
            sender.is_some_and(|id| self.devices[id].attachment == Attachment::Gateway);
        let is_request = transition.is_new
            && flow.first_packet == FirstPacketKind::Request
            && !packet.is_neighbor_discovery()
            && (owns_source || is_from_gateway)
            && !(packet.kind == PacketKind::Udp
                && self.flows.has_sent_multicast(dst, packet.dst_port));
        let is_connection = !transition.from_initiator
            && flow.state >= ConnectionState::Accepted
            && matches!(packet.kind, PacketKind::Tcp | PacketKind::Udp);
        let delivery = PacketDelivery {
            packet: &packet,
            sender,
            receiver,
            is_request,
            is_connection,
        };
        let proves_router = self
            .devices
            .record_delivery(delivery, self.containments, now);
        flow.set_flag(FlowFlag::ProvesRouter, proves_router && transition.is_new);
    }

    fn record_reply(
        &mut self,
        flow: &mut Flow,
        receiver: Option<DeviceId>,
        context: PacketContext<'_>,
    ) {
        let initiator = self.check_id(flow.devices[INITIATOR]);
        let is_discovery = context.packet.is_neighbor_discovery();
        if let Some(initiator) = initiator
            && (Some(initiator) == receiver
                || receiver.is_some() && self.devices[initiator].primary_id == receiver)
        {
            flow.flags |= FlowFlag::ReplyReturned;
            self.devices[initiator].answered |= flow.state >= ConnectionState::Accepted;
        }
        self.state.sees_replies |= !is_discovery;
        let Some(responder) = context.sender else {
            return;
        };
        if is_discovery {
            self.state.sees_neighbor_replies |=
                !self.is_router(responder) && initiator.is_some_and(|id| !self.is_router(id));
        } else {
            self.state.get_stats_mut(responder).has_replied = true;
        }
    }

    /// The flow has just been accepted or established.
    fn handle_answer(
        &mut self,
        flow: &mut Flow,
        transition: FlowTransition,
        context: PacketContext<'_>,
    ) {
        let PacketContext { packet, now, .. } = context;
        let (src, dst) = packet.get_endpoints();
        let addresses = if transition.from_initiator {
            [src, dst]
        } else {
            [dst, src]
        };
        let is_first_answer = transition.previous_state < ConnectionState::Accepted;
        if is_first_answer
            && now.since(flow.started) >= ATTEMPT_TIMEOUT
            && let Some(initiator) = self.check_id(flow.devices[INITIATOR])
        {
            let port = if transition.from_initiator {
                packet.dst_port
            } else {
                packet.src_port
            };
            self.record_contact(
                initiator,
                flow,
                Target::new(addresses[RESPONDER], flow.kind, port),
                0,
                now,
            );
        }
        if packet.is_neighbor_discovery() {
            return;
        }
        self.bind_answered_flow(flow, addresses, is_first_answer, now);
        if flow.state == ConnectionState::Established
            && matches!(flow.kind, PacketKind::Tcp | PacketKind::Udp)
        {
            self.record_relationship(flow, &packet, addresses, now);
        }
    }

    /// Records an established flow between two local devices.
    fn record_relationship(
        &mut self,
        flow: &mut Flow,
        packet: &Packet,
        addresses: [Addr; 2],
        now: Time,
    ) {
        let client_side = flow.get_client_side();
        let (Some(client), Some(server)) = (
            self.check_id(flow.devices[client_side]),
            self.check_id(flow.devices[1 - client_side]),
        ) else {
            return;
        };
        if !flow.owns_address(INITIATOR) || !flow.owns_address(RESPONDER) {
            return;
        }
        for (id, peer) in [(client, server), (server, client)] {
            let peer_sets = &mut self.state.get_stats_mut(id).peer_sets;
            let peer_bit = PeerSets::bit(peer.index() as u64);
            peer_sets.contacts |= peer_bit;
            peer_sets.friends |= peer_bit;
            peer_sets.services |= PeerSets::bit(flow.service_port.into());
        }
        let is_client_initiative = match flow.first_packet {
            FirstPacketKind::Request if flow.kind == PacketKind::Udp => {
                // A multicast query solicits packets from other devices' service ports.
                let is_symmetric = packet.src_port == packet.dst_port;
                !self
                    .flows
                    .has_sent_multicast(addresses[RESPONDER], flow.service_port)
                    && (is_symmetric || !ports::is_udp_service_port(packet.dst_port))
            }
            FirstPacketKind::Request => true,
            FirstPacketKind::Midstream => {
                flow.started.since(self.state.capture_start) < MIDSTREAM_EVIDENCE_WINDOW
            }
            FirstPacketKind::Reply => false,
        };
        if is_client_initiative {
            flow.flags |= FlowFlag::ProvesServer;
            // The client's data, which a bare ACK could not have provoked, is the evidence.
            if flow.first_packet == FirstPacketKind::Request
                || flow.unrecorded_bytes[client_side] > 0
            {
                self.renew_roles(flow, now);
            }
        }
    }

    /// Applies the evidence of roles that an active `flow` is.
    pub(super) fn renew_roles(&mut self, flow: &Flow, now: Time) {
        let client_side = flow.get_client_side();
        let (Some(client), Some(server)) =
            (flow.devices[client_side], flow.devices[1 - client_side])
        else {
            return;
        };
        if flow.has(FlowFlag::ProvesRouter) {
            self.devices.renew_router(server, now);
        }
        if flow.has(FlowFlag::ProvesServer) {
            let port = flow.service_port;
            let is_essential = matches!(port, ports::DNS | ports::NTP | ports::MQTT_TLS)
                || flow.kind == PacketKind::Tcp && self.config.readings.mqtt_ports.contains(&port);
            self.devices
                .record_client(server, client, is_essential, self.containments, now);
        }
    }
}
