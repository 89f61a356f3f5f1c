//! Decides what a packet is when it matches a flow, but comes from another device than that
//! direction's earlier packets. A device must not be able to answer for another, or to add
//! packets to another's flow.

use super::{Monitor, PacketContext};
use crate::flow::{Flow, FlowFlag, INITIATOR, RESPONDER};

/// How a packet relates to the flow that has its addresses and ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SenderMatch {
    /// It belongs to the flow, and its sender now holds that side.
    Member,
    /// Its sender owns the address, and the flow was opened by a device that does not.
    Owner,
    /// A router has passed on a packet that was counted before.
    Copy,
    /// It is not part of the flow, and is tracked under a key of its own.
    Foreign,
}

impl Monitor<'_> {
    /// Classifies a packet whose sender differs from `flow.devices` on its side.
    pub fn match_sender(&mut self, flow: &Flow, context: PacketContext<'_>) -> SenderMatch {
        let PacketContext {
            packet,
            now,
            sender,
            owns_source,
        } = context;
        let side = flow.get_side(&packet);
        let previous = self.check_id(flow.devices[side]);
        let has_previous_packets =
            previous.is_some() && (side == INITIATOR || flow.has(FlowFlag::ReplySeen));
        let Some(id) = sender else {
            return if has_previous_packets {
                SenderMatch::Copy
            } else {
                SenderMatch::Member
            };
        };
        if packet.src.is_unspecified() {
            return SenderMatch::Foreign;
        }
        if self.is_router(id) && !self.devices.is_own_address(id, packet.src) {
            let is_copy = has_previous_packets
                && previous
                    .is_some_and(|previous| flow.owns_address(side) || self.is_router(previous));
            return if is_copy {
                SenderMatch::Copy
            } else {
                SenderMatch::Member
            };
        }
        let is_other_side = flow.devices[1 - side] == sender;
        if side == RESPONDER && is_other_side && self.devices[id].mac().is_some() {
            return SenderMatch::Foreign;
        }
        if packet.is_neighbor_discovery() {
            return SenderMatch::Member;
        }
        if owns_source {
            let is_taken = side == INITIATOR && previous.is_some() && !flow.owns_address(INITIATOR);
            return if is_taken {
                SenderMatch::Owner
            } else {
                SenderMatch::Member
            };
        }
        // The initiator addressed the packet to this device, which is not its destination.
        if side == INITIATOR && is_other_side && !self.devices.is_own_address(id, packet.dst) {
            self.devices[id].role.record_forwarding(now);
            return SenderMatch::Copy;
        }
        let is_same_identity = previous
            .is_some_and(|previous| self.devices[previous].identity == self.devices[id].identity);
        if previous.is_none()
            || !has_previous_packets && (is_same_identity || !flow.owns_address(side))
        {
            SenderMatch::Member
        } else if self.devices[id].role.is_forwarder(now) {
            SenderMatch::Copy
        } else {
            SenderMatch::Foreign
        }
    }
}
