//! Detects packets from source addresses that are not the device's own.

use std::collections::VecDeque;
use std::time::Duration;

use crate::check::{Finding, Severity};
use crate::flow::FirstPacketKind;
use crate::packet::PacketKind;
use crate::types::address::Addr;
use crate::types::finding_kind::FindingKind;
use crate::types::time::Time;

const WINDOW: Duration = Duration::from_secs(30);
/// The weight of a source that has no benign explanation, and the total that is a finding.
const FULL_WEIGHT: u16 = 8;
const MAX_TOTAL_WEIGHT: u16 = 24 * FULL_WEIGHT;
const MAX_IMPERSONATIONS: u8 = 5;
const IMPERSONATION_WINDOW: Duration = Duration::from_secs(300);
/// Packets from before a handover may still arrive for this long.
const HANDOVER_OVERLAP: Duration = Duration::from_millis(500);
/// Remote sources that reach this many hosts are what a router forwards; a forged flood has one target.
const MIN_FORWARDED_TARGETS: usize = 3;

/// The foreign source address of a new flow, and what became of that flow.
#[derive(Clone, Copy, Debug)]
pub struct ForeignSource {
    pub addr: Addr,
    /// The flow's destination.
    pub target: Addr,
    /// Whether the sender is new on a site whose router is not known yet.
    pub may_be_router: bool,
    pub kind: PacketKind,
    pub first_packet: FirstPacketKind,
    pub is_local: bool,
    /// Whether the network delivered a reply to the sender, as it does for a router or a bridge.
    pub has_returned_reply: bool,
    pub is_established: bool,
}

impl ForeignSource {
    /// Returns `None` where others' packets explain it. The hop limit, which the sender chooses, plays no part.
    pub(super) fn get_weight(&self, is_forwarder: bool) -> Option<u16> {
        // Some embedded stacks reply to whichever MAC asked, so a returned SYN-ACK alone proves nothing.
        if self.has_returned_reply && (self.is_established || self.is_local || is_forwarder) {
            return None;
        }
        Some(match (self.first_packet, self.kind) {
            _ if is_forwarder => return None,
            (FirstPacketKind::Request, PacketKind::Tcp | PacketKind::EchoRequest)
                if !self.is_local =>
            {
                FULL_WEIGHT
            }
            (FirstPacketKind::Request, PacketKind::Tcp) if !self.is_established => FULL_WEIGHT / 2,
            (FirstPacketKind::Request, PacketKind::Udp) if !self.is_local => FULL_WEIGHT / 2,
            (_, PacketKind::NeighborQuery | PacketKind::NeighborReply) => return None,
            _ => 1,
        })
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct SpoofingDetector {
    sources: VecDeque<(Time, Addr, u16)>,
    total_weight: u16,
    /// Distinct targets of remote sources, up to [`MIN_FORWARDED_TARGETS`].
    targets: Vec<Addr>,
    /// When it first used another subscriber's address, and how often it has since.
    impersonation: Option<(Time, u8)>,
}

impl SpoofingDetector {
    pub fn record_source(
        &mut self,
        source: ForeignSource,
        weight: u16,
        now: Time,
    ) -> Option<Finding> {
        let addr = source.addr;
        if source.may_be_router && !source.is_local {
            if self.targets.len() >= MIN_FORWARDED_TARGETS {
                return None;
            }
            if !self.targets.contains(&source.target) {
                self.targets.push(source.target);
            }
        }
        while let Some((.., weight)) = self
            .sources
            .pop_front_if(|(time, ..)| now.since(*time) > WINDOW)
        {
            self.total_weight -= weight;
        }
        if self.sources.iter().any(|(_, known, _)| *known == addr) {
            return None;
        }
        self.sources.push_back((now, addr, weight));
        self.total_weight += weight;
        if self.total_weight < MAX_TOTAL_WEIGHT {
            return None;
        }
        self.total_weight = 0;
        let sources = std::mem::take(&mut self.sources);
        let detail = format!(
            "{} source addresses in {} s that are not its own, such as {addr} (usually 1 to 3)",
            sources.len(),
            now.secs_since(sources[0].0).ceil().max(1.0)
        );
        Some(Finding::new(
            FindingKind::ForgedSource,
            Severity::High,
            detail,
        ))
    }

    /// `last_legitimate` is when either subscriber last used its own address on its own tunnel. If
    /// that was before the first impersonation, the tunnel may simply have passed to `victim`.
    pub fn record_impersonation(
        &mut self,
        victim: Addr,
        last_legitimate: Time,
        now: Time,
    ) -> Option<Finding> {
        let (start, count) = self
            .impersonation
            .filter(|(start, _)| now.since(*start) < IMPERSONATION_WINDOW)
            .unwrap_or((now, 0));
        self.impersonation = Some((start, count.saturating_add(1)));
        if count < MAX_IMPERSONATIONS || last_legitimate < start + HANDOVER_OVERLAP {
            return None;
        }
        self.impersonation = None;
        let detail = format!(
            "{count} packets in its tunnel came from {victim}, a subscriber on another tunnel (expected none)"
        );
        Some(Finding::new(
            FindingKind::ForgedSource,
            Severity::High,
            detail,
        ))
    }
}
