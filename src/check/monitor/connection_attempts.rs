//! Follows each flow from its first packet to its outcome, as evidence of scans, floods and
//! forged sources. Every first packet is an attempt, whatever its flags, ports or hop limit.

use std::time::Duration;

use super::reply_visibility::may_have_lost_reply;
use super::{Monitor, PacketContext};
use crate::check::behavior::{Contact, ForeignSource, ScanContext, Target, Unanswered};
use crate::device::InfrastructureRole;
use crate::flow::{
    ConnectionState, FirstPacketKind, Flow, FlowFlag, INITIATOR, PendingRequest, RESPONDER,
};
use crate::packet::{FlowKey, PacketKind};
use crate::types::address::Addr;
use crate::types::containment::Action;
use crate::types::device_id::DeviceId;
use crate::types::endpoint::{Cause, ProfileStatus};
use crate::types::finding_kind::FindingKind;
use crate::types::ports;
use crate::types::time::Time;

/// An attempt has failed if it is not answered within this. A later answer corrects that.
pub(super) const ATTEMPT_TIMEOUT: Duration = Duration::from_millis(750);
const MAX_ATTEMPTS: usize = 1 << 19;
/// A device that is younger than this is contacting its usual peers for the first time.
const NEW_DEVICE_AGE: Duration = Duration::from_secs(600);

/// The first packet of a flow, which awaits its outcome.
pub(super) struct Attempt {
    pub time: Time,
    key: FlowKey,
    pub src: Addr,
    src_port: u16,
    pub target: Target,
    pub device: DeviceId,
    size: u16,
    load: u16,
    is_multicast: bool,
    /// Whether it answers a flow that was addressed to another link address.
    pub is_reply: bool,
}

impl Monitor<'_> {
    /// Whether `id` only forwards `flow` from `src`. A router whose hosts open no connection has no role,
    /// but they return their replies to remote hosts through it.
    pub(super) fn is_forwarded(&self, id: DeviceId, flow: &Flow, src: Addr) -> bool {
        !flow.owns_address(INITIATOR)
            && (self.is_router(id)
                || !self.devices.is_local(src)
                    && self
                        .state
                        .get_stats(id)
                        .is_some_and(|stats| stats.behavior.forwards))
    }

    pub(super) fn queue_attempt(
        &mut self,
        device: DeviceId,
        flow: &Flow,
        context: PacketContext<'_>,
    ) {
        let PacketContext { packet, now, .. } = context;
        // A unicast query only confirms a neighbor that the device already knows.
        let is_ignored = packet.kind == PacketKind::NeighborReply
            || packet.kind == PacketKind::NeighborQuery && packet.dst_mac.is_unicast();
        let is_forwarded = packet.is_neighbor_discovery() && self.is_router(device)
            || self.is_forwarded(device, flow, packet.src);
        if is_ignored || is_forwarded || self.state.attempts.len() >= MAX_ATTEMPTS {
            return;
        }
        let (src, dst) = packet.get_endpoints();
        let is_syn = flow.kind == PacketKind::Tcp && flow.first_packet == FirstPacketKind::Request;
        let load = if is_syn {
            self.count_request(flow, RESPONDER, now)
        } else {
            0
        };
        // A router may send its replies from any of its MACs.
        let is_reply = flow.key != packet.flow
            && self.flows.get(packet.flow).is_some_and(|original| {
                original.get_side(&packet) == RESPONDER
                    && original.devices[INITIATOR] != Some(device)
            });
        self.state.attempts.push_back(Attempt {
            is_reply,
            time: now,
            key: flow.key,
            src,
            src_port: packet.src_port,
            target: Target::new(dst, flow.kind, packet.dst_port),
            device,
            size: packet.payload_length.min(u16::MAX.into()) as u16,
            load,
            is_multicast: !dst.is_host()
                || packet.dst_mac.is_multicast() && !packet.is_neighbor_discovery(),
        });
    }

    /// Evaluates the attempts whose timeout has passed, and then the scan tests that they affect.
    pub fn expire_attempts(&mut self, now: Time) {
        while let Some(attempt) = self
            .state
            .attempts
            .pop_front_if(|attempt| attempt.time + ATTEMPT_TIMEOUT <= now)
        {
            if self.devices.get(attempt.device).is_none() {
                continue;
            }
            match self
                .flows
                .get(attempt.key)
                .filter(|flow| flow.started == attempt.time)
                .cloned()
            {
                Some(mut flow) => {
                    let previous = (flow.endpoint_ids, flow.state);
                    self.evaluate_attempt(&attempt, &mut flow);
                    if previous != (flow.endpoint_ids, flow.state) {
                        self.flows.write_back(flow);
                    }
                }
                // A new connection on the same ports has replaced it.
                None if attempt.time >= self.state.losses.get_last_loss()
                    && attempt.target.kind == PacketKind::Tcp =>
                {
                    self.record_unanswered(
                        attempt.device,
                        attempt.target,
                        Unanswered::Refusals,
                        1,
                        false,
                        attempt.time,
                    );
                }
                None => {}
            }
        }
        for id in std::mem::take(&mut self.state.contacting) {
            if self.devices.get(id).is_some() {
                self.evaluate_contacts(id, now);
            }
        }
    }

    fn evaluate_attempt(&mut self, attempt: &Attempt, flow: &mut Flow) {
        let &Attempt {
            time,
            target,
            device,
            ..
        } = attempt;
        let is_visible = self.is_reply_visible(device, flow);
        if !flow.owns_address(INITIATOR)
            && !self.is_router(device)
            && (is_visible || flow.first_packet == FirstPacketKind::Request)
        {
            self.check_source(attempt, flow);
        }
        let is_answered = flow.state >= ConnectionState::Accepted;
        if !is_answered {
            self.bind_unanswered_flow(flow, target, time);
        }
        if attempt.is_multicast {
            return;
        }
        if flow.kind == PacketKind::Tcp
            && flow.first_packet == FirstPacketKind::Request
            && flow.owns_address(INITIATOR)
        {
            let request = PendingRequest {
                since: time,
                size: 0,
                load: attempt.load,
                from_initiator: true,
            };
            self.record_request_outcome(flow.into(), request, is_answered);
        }
        if is_answered {
            return self.record_contact(device, flow, target, attempt.src_port, time);
        }
        // A refusal is evidence even while packets are being lost.
        let is_refused = flow.state == ConnectionState::Refused;
        let reply_loss = self.get_reply_loss(flow, time).filter(|_| !is_refused);
        if reply_loss.is_some_and(|share| may_have_lost_reply(flow, share))
            || !is_refused && !is_visible
            || self.is_solicited(attempt, flow)
        {
            return;
        }
        let owner = self.devices.find_owner(target.addr).map(|owner| owner.id);
        // A switch hides the replies of hosts that are known to exist.
        if self.is_blocked(owner) || target.kind == PacketKind::NeighborQuery && owner.is_some() {
            return;
        }
        if target.kind != PacketKind::NeighborQuery {
            self.record_failure_for_outage(device, flow, target, time);
            let kind = match flow.kind {
                _ if is_refused => Unanswered::Refusals,
                PacketKind::Udp => Unanswered::Data(attempt.size.into()),
                _ => Unanswered::Requests,
            };
            let is_uncertain =
                reply_loss.is_some() || self.is_reflex(device, flow, attempt.src_port);
            self.record_unanswered(device, target, kind, 1, is_uncertain, time);
        }
        // On a one-way tap a router earns no role, and the remote hosts behind it seem to be scanning.
        let may_be_forwarded = !self.state.sees_replies
            && attempt.src.is_host()
            && !self.devices.is_local(attempt.src)
            && !flow.owns_address(INITIATOR);
        if !may_be_forwarded {
            self.record_contact(device, flow, target, attempt.src_port, time);
        }
    }

    fn check_source(&mut self, attempt: &Attempt, flow: &Flow) {
        if !attempt.src.is_host() || self.devices.is_own_address(attempt.device, attempt.src) {
            return;
        }
        let source = ForeignSource {
            addr: attempt.src,
            target: attempt.target.addr,
            may_be_router: attempt.time.since(self.devices[attempt.device].first_seen)
                < NEW_DEVICE_AGE
                && self.devices.is_local(attempt.target.addr)
                && !self.devices.has_router(),
            kind: flow.kind,
            first_packet: flow.first_packet,
            is_local: self.devices.is_local(attempt.src),
            has_returned_reply: flow.has(FlowFlag::ReplyReturned),
            is_established: flow.state == ConnectionState::Established,
        };
        let finding = self
            .state
            .get_stats_mut(attempt.device)
            .behavior
            .record_foreign_source(source, attempt.time);
        self.report(attempt.device, finding, attempt.time);
    }

    pub(super) fn record_contact(
        &mut self,
        id: DeviceId,
        flow: &Flow,
        target: Target,
        src_port: u16,
        time: Time,
    ) {
        let is_success = flow.state >= ConnectionState::Accepted;
        let is_request = flow.first_packet == FirstPacketKind::Request;
        if self.state.get_stats_mut(id).behavior.knows_target(target)
            || is_success && flow.get_client_side() != INITIATOR
        {
            return;
        }
        let is_server = self.devices[id].role.kind == Some(InfrastructureRole::Server);
        let cause = Cause::for_destination(target.addr, target.kind.get_transport(), target.port);
        // A quarantine makes every attempt fail, so only more of the scan that caused it counts.
        let is_blocked = self
            .containments
            .get_enforced(id)
            .is_some_and(|containment| {
                containment.action == Action::Quarantine
                    && containment.get_finding_kind() != Some(FindingKind::Scan)
            });
        if is_blocked
            || is_server && is_success && target.kind == PacketKind::NeighborQuery
            || self.is_excused(id, FindingKind::Scan, &cause)
        {
            return;
        }
        let is_reflex = !is_success && self.is_reflex(id, flow, src_port);
        let is_client_port = ports::is_ephemeral_port(target.port)
            || is_reflex && !ports::is_system_port(target.port);
        let may_be_reply =
            !is_request && is_client_port && flow.state == ConnectionState::Unanswered;
        let is_remote = flow.has(FlowFlag::Remote);
        let may_be_lost =
            flow.state == ConnectionState::Unanswered && self.get_reply_loss(flow, time).is_some();
        let stats = self.state.get_stats_mut(id);
        let is_resolved =
            is_remote && !is_success && stats.profile.find_name(target.addr).is_some();
        let contact = Contact {
            target,
            is_success,
            is_remote,
            is_resolved,
            is_request,
            is_reflex,
            may_be_reply,
            may_be_lost,
        };
        if stats.behavior.record_contact(contact, time)
            && !std::mem::replace(&mut stats.has_new_contacts, true)
        {
            self.state.contacting.push(id);
        }
    }

    fn evaluate_contacts(&mut self, id: DeviceId, now: Time) {
        let uplink = self.state.outages.get_working_period(id);
        let sees_neighbor_replies = self.state.sees_neighbor_replies;
        let stats = self.state.get_stats_mut(id);
        let context = ScanContext {
            is_stable: stats.profile.status == ProfileStatus::Stable,
            is_new: now.since(self.devices[id].first_seen) < NEW_DEVICE_AGE,
            sees_neighbor_replies,
            uplink_start: uplink.start,
            uplink_end: uplink.end,
        };
        stats.has_new_contacts = false;
        let finding = stats.behavior.evaluate_contacts(context, now);
        self.report(id, finding, now);
    }
}
