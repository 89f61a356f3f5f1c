//! Counts unanswered packets, and chooses the response to a flood of them.

use std::time::Duration;

use super::connection_attempts::ATTEMPT_TIMEOUT;
use super::{Monitor, PacketContext};
use crate::check::behavior::{Flood, Target, Unanswered};
use crate::check::endpoints::get_usual_packet_rate;
use crate::check::{Finding, Severity};
use crate::device::profile::{Endpoint, EndpointFlag};
use crate::flow::{ConnectionState, FirstPacketKind, Flow, FlowFlag, FlowTransition, RESPONDER};
use crate::packet::{PacketKind, PacketRef};
use crate::types::address::Addr;
use crate::types::device_id::DeviceId;
use crate::types::endpoint::Cause;
use crate::types::finding_kind::FindingKind;
use crate::types::ports;
use crate::types::time::Time;

/// Every this many packets of an unanswered flow are examined, and counted together.
const SAMPLE_INTERVAL: u16 = 16;
/// The reply that started a stream may have come before capture, if the stream appears this early.
const CAPTURE_START_GRACE: Duration = Duration::from_secs(1);
/// An endpoint that has never answered is known once it is this old.
const MIN_ONE_WAY_ENDPOINT_SECONDS: u32 = 60;
/// A flood lasts for hundreds of packets, so some reply would be captured at up to this loss.
const MAX_REPLY_LOSS: f32 = 0.95;
const MIN_MEDIA_BYTES: u32 = 500;
const MAX_TUNNEL_PEERS: usize = 256;
const RTP_VERSION: u8 = 2;
const MPEG_TS_SYNC: u8 = 0x47;
const MPEG_TS_BYTES: u32 = 188;

/// Whether `packet` is video. The sequence of RTP must have advanced by about [`SAMPLE_INTERVAL`].
/// A sender can imitate this, which only raises its threshold fourfold.
fn is_media(flow: &mut Flow, packet: PacketRef<'_>) -> bool {
    if packet.payload_length < MIN_MEDIA_BYTES {
        return false;
    }
    match *packet.payload() {
        [MPEG_TS_SYNC, ..] => packet.payload_length.is_multiple_of(MPEG_TS_BYTES),
        [first, _, high, low, ..] if first >> 6 == RTP_VERSION => {
            let sequence = u16::from_be_bytes([high, low]);
            let step = sequence.wrapping_sub(std::mem::replace(&mut flow.media_sequence, sequence));
            (SAMPLE_INTERVAL / 2..=4 * SAMPLE_INTERVAL).contains(&step)
        }
        // A capture of headers only does not show it.
        [] => true,
        _ => false,
    }
}

impl Monitor<'_> {
    #[inline]
    pub(super) fn is_flood_sample(flow: &Flow, transition: FlowTransition) -> bool {
        flow.state < ConnectionState::Established
            && transition.from_initiator
            && flow.unanswered_count.is_multiple_of(SAMPLE_INTERVAL)
    }

    /// Counts another [`SAMPLE_INTERVAL`] packets of a flow that is not established.
    pub(super) fn sample_unanswered_flow(
        &mut self,
        id: DeviceId,
        flow: &mut Flow,
        context: PacketContext<'_>,
    ) {
        let PacketContext { packet, now, .. } = context;
        let reply_loss = self.get_reply_loss(flow, now - ATTEMPT_TIMEOUT);
        if packet.dst_mac.is_multicast()
            || !packet.dst.is_host()
            || packet.is_neighbor_discovery()
            || reply_loss.is_some_and(|share| share > MAX_REPLY_LOSS)
            || self.is_forwarded(id, flow, packet.src)
            || flow.owns_address(RESPONDER) && self.is_blocked(flow.devices[RESPONDER])
            || !self.is_reply_visible(id, flow)
        {
            return;
        }
        let is_from_before_capture =
            flow.started.since(self.state.capture_start) < CAPTURE_START_GRACE;

        let packet_kind = flow.kind;
        let kind = match packet_kind {
            PacketKind::Udp if is_from_before_capture || is_media(flow, packet) => {
                Unanswered::Media
            }
            PacketKind::Udp => Unanswered::Data(packet.payload_length),
            PacketKind::Tcp if flow.state == ConnectionState::Refused => Unanswered::Refusals,
            // With asymmetric routing, a bulk transfer shows only its data or only its ACKs.
            PacketKind::Tcp if flow.has(FlowFlag::InitiatorSentAck) => {
                Unanswered::Data(packet.payload_length)
            }
            _ => Unanswered::Requests,
        };
        let is_asymmetric = flow.first_packet == FirstPacketKind::Request
            && flow.has(FlowFlag::InitiatorSentAck)
            && !flow.has(FlowFlag::Remote)
            && !flow.owns_address(RESPONDER);
        let is_uncertain =
            is_asymmetric || reply_loss.is_some() || self.is_reflex(id, flow, packet.src_port);
        let target = Target::new(packet.dst, flow.kind, packet.dst_port);
        self.record_unanswered(id, target, kind, SAMPLE_INTERVAL.into(), is_uncertain, now);
    }

    /// `is_uncertain` says that this tap may have missed the other direction, so a flood only restricts.
    pub(super) fn record_unanswered(
        &mut self,
        id: DeviceId,
        target: Target,
        kind: Unanswered,
        packet_count: u32,
        is_uncertain: bool,
        time: Time,
    ) {
        if let Some(flood) = self.state.get_stats_mut(id).behavior.record_unanswered(
            target,
            kind,
            packet_count,
            time,
        ) {
            let finding = self.classify_flood(id, flood, is_uncertain, time);
            self.report(id, finding, time);
        }
    }

    #[cold]
    fn classify_flood(
        &self,
        id: DeviceId,
        flood: Flood,
        is_uncertain: bool,
        now: Time,
    ) -> Option<Finding> {
        let Flood {
            target,
            packet_count,
            seconds,
            ..
        } = flood;
        let transport = target.kind.get_transport()?;
        let known_endpoint = self
            .find_known_endpoint(id, target, now)
            .filter(|_| flood.has_one_port);
        let is_remote = !self.devices.is_local(target.addr);
        let is_retry = known_endpoint.is_some() || !flood.is_extreme;
        if is_retry
            && self
                .state
                .outages
                .may_be_outage(id, target.addr, is_remote, now)
            || self.is_tunnel_traffic(id, target)
        {
            return None;
        }
        let window_length = self.config.frames.length;
        let cause = Cause {
            peer: Some(target.addr),
            transport: Some(transport),
            port: (flood.has_one_port && target.port != 0).then_some(target.port),
            max_packets_per_second: known_endpoint
                .map(|endpoint| get_usual_packet_rate(endpoint, window_length)),
        };
        let severity = if known_endpoint.is_some() || is_uncertain {
            Severity::Elevated
        } else {
            Severity::High
        };
        let remark = if known_endpoint.is_some() {
            ", one of its usual servers"
        } else {
            ""
        };
        let detail = format!(
            "at least {packet_count} unanswered or refused packets in one second to {}{remark}, at a high rate for {seconds} s",
            target.addr
        );
        Some(Finding::new(FindingKind::Flood, severity, detail).with_cause(cause))
    }

    /// Returns the endpoint of `target`, if it was normal for the device before the current traffic.
    pub(super) fn find_known_endpoint(
        &self,
        id: DeviceId,
        target: Target,
        now: Time,
    ) -> Option<&Endpoint> {
        let profile = self.state.get_profile(id)?;
        profile
            .find_outgoing(target.addr, target.kind.get_transport()?, target.port)
            .filter(|endpoint| {
                endpoint.is_accepted()
                    && (endpoint.has(EndpointFlag::Answered)
                        || endpoint.first_seen.get_age(now) >= MIN_ONE_WAY_ENDPOINT_SECONDS)
            })
    }

    /// The two directions of VXLAN and similar tunnels are separate flows. The peer's own packets prove the tunnel.
    fn is_tunnel_traffic(&self, id: DeviceId, target: Target) -> bool {
        ports::is_tunnel_port(target.port) && self.state.tunnel_peers.contains(&(id, target.addr))
    }

    /// Records that `receiver` has got a packet for a tunnel port from `source`.
    pub(super) fn record_tunnel_peer(&mut self, receiver: DeviceId, source: Addr) {
        let peers = &mut self.state.tunnel_peers;
        if !peers.contains(&(receiver, source)) {
            peers.truncate(MAX_TUNNEL_PEERS - 1);
            peers.push_front((receiver, source));
        }
    }

    /// Records that an attempt to `target` has failed, if that is a sign of an outage.
    pub(super) fn record_failure_for_outage(
        &mut self,
        id: DeviceId,
        flow: &Flow,
        target: Target,
        time: Time,
    ) {
        let was_working = self
            .find_known_endpoint(id, target, time)
            .is_some_and(|endpoint| endpoint.has(EndpointFlag::Answered));
        if was_working && !self.containments.contains(id) {
            self.state
                .outages
                .record_failure(id, target.addr, flow.has(FlowFlag::Remote), time);
        }
    }
}
