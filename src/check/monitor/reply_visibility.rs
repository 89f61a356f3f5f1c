//! Decides whether a missing reply is evidence, and whether another packet explains an attempt.

use super::Monitor;
use super::connection_attempts::Attempt;
use crate::flow::{ConnectionState, FirstPacketKind, Flow, FlowFlag, RESPONDER};
use crate::packet::PacketKind;
use crate::types::device_id::DeviceId;
use crate::types::time::Time;
use std::time::Duration;

/// For this long after packets or flows were lost, a packet may be a reply to one of them.
const LOST_PACKET_GRACE: Duration = Duration::from_secs(5);
const LOST_FLOW_GRACE: Duration = Duration::from_secs(70);
/// Silence is evidence at up to these shares of lost replies. An answered TCP client also sends
/// an ACK and data, which must all have been lost too.
const MAX_TCP_REPLY_LOSS: f32 = 0.75;
const MAX_OTHER_REPLY_LOSS: f32 = 0.5;

/// Whether a loss of `share` of the replies explains why `flow` has none.
pub(super) fn may_have_lost_reply(flow: &Flow, share: f32) -> bool {
    if flow.kind == PacketKind::Tcp {
        share > MAX_TCP_REPLY_LOSS || flow.has(FlowFlag::InitiatorSentAck)
    } else {
        share > MAX_OTHER_REPLY_LOSS
    }
}

impl Monitor<'_> {
    /// Whether this tap would show a reply to `flow`. That follows from what other devices have sent.
    /// On a one-way tap, a handshake that its initiator completes establishes the flow.
    pub(super) fn is_reply_visible(&mut self, initiator: DeviceId, flow: &mut Flow) -> bool {
        let is_inline = self.devices.topology.gateway.is_some() && self.config.mirrors.is_empty();
        let has_visible_responder =
            match flow.devices[RESPONDER].and_then(|id| self.state.get_stats(id)) {
                Some(stats) => stats.has_replied,
                None => self.state.sees_replies,
            };
        if is_inline
            || has_visible_responder
            || self.devices[initiator].answered
            || flow.has(FlowFlag::ReplySeen)
        {
            return true;
        }
        if flow.first_packet != FirstPacketKind::Request {
            return false;
        }
        let behavior = &mut self.state.get_stats_mut(initiator).behavior;
        if flow.kind != PacketKind::Tcp {
            return !behavior.has_one_way_handshake;
        }
        let has_ack = flow.has(FlowFlag::InitiatorSentAck);
        behavior.has_one_way_handshake |= has_ack && flow.has(FlowFlag::InitiatorSentPayload);
        let is_one_way = has_ack && behavior.has_one_way_handshake;
        if is_one_way {
            flow.state = ConnectionState::Established;
        }
        !is_one_way
    }

    /// Whether another device's packet explains the attempt.
    pub(super) fn is_solicited(&self, attempt: &Attempt, flow: &Flow) -> bool {
        let Attempt {
            time,
            target,
            device,
            ..
        } = *attempt;
        match flow.kind {
            _ if attempt.is_reply => true,
            PacketKind::NeighborQuery => {
                attempt.src == target.addr
                    || self
                        .state
                        .forged_sources
                        .was_used_by_other(target.addr, device, time)
            }
            PacketKind::Udp if self.flows.has_sent_multicast(target.addr, target.port) => true,
            _ => self.may_answer_lost_packet(flow),
        }
    }

    /// Whether `flow` may have begun with a packet that capture or the flow table has lost.
    fn may_answer_lost_packet(&self, flow: &Flow) -> bool {
        flow.first_packet != FirstPacketKind::Request
            && (flow.started < self.state.losses.get_last_loss() + LOST_PACKET_GRACE
                || self.flows.last_loss != Time::ZERO
                    && flow.started < self.flows.last_loss + LOST_FLOW_GRACE)
    }

    /// Whether a request that bypassed this tap could have provoked the first packet of `flow`.
    /// Such traffic is at most restricted, since its sender may be a reflector.
    pub(super) fn is_reflex(&self, id: DeviceId, flow: &Flow, src_port: u16) -> bool {
        let serves_port = || {
            let profile = self.state.get_profile(id);
            profile
                .zip(flow.kind.get_transport())
                .is_some_and(|(profile, transport)| profile.serves(transport, src_port))
        };
        flow.first_packet == FirstPacketKind::Reply && flow.kind != PacketKind::Udp
            || flow.first_packet != FirstPacketKind::Request && serves_port()
    }
}
