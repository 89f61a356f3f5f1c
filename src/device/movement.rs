//! Detects devices that have moved to another interface or tunnel.
//!
//! After a move, only the secondary record receives packets. With a forged identity, both do.

use std::time::Duration;

use super::subscriber::REUSE_DELAY;
use super::{Attachment, Device, DeviceTable};
use crate::types::containment::ContainmentTable;
use crate::types::device_id::DeviceId;
use crate::types::time::Time;

/// How long only the secondary record must be active.
const TUNNEL_MOVE_DELAY: Duration = Duration::from_secs(1);
const INTERFACE_MOVE_DELAY: Duration = Duration::from_secs(60);
/// Packets in flight may reach the old attachment this long after the first at the new one.
const MAX_OVERLAP: Duration = Duration::from_millis(250);

/// A secondary record that should be merged into its primary one.
pub struct Move {
    pub primary_id: DeviceId,
    pub secondary_id: DeviceId,
    /// Whether the address has passed to another subscriber.
    pub is_reassignment: bool,
}

impl DeviceTable {
    /// Returns the moves that are complete at `now`. A record for which `is_harmful` holds is not merged.
    pub fn find_moves(
        &self,
        containments: &ContainmentTable,
        is_harmful: impl Fn(DeviceId) -> bool,
        now: Time,
    ) -> Vec<Move> {
        let find_move = |secondary: &Device| {
            let primary = self.get(secondary.primary_id?)?;
            let delay = if secondary.is_subscriber() {
                TUNNEL_MOVE_DELAY
            } else {
                INTERFACE_MOVE_DELAY
            };
            if primary.last_seen > secondary.first_seen + MAX_OVERLAP
                || now.since(secondary.first_seen) < delay
            {
                return None;
            }
            let is_contained = containments.contains(primary.id);
            let may_move = match primary.attachment {
                Attachment::Tunnel { receiver, .. } => {
                    let is_return = primary.former.as_deref() == Some(&secondary.attachment);
                    let sessions = &self.subscribers.sessions;
                    let has_session =
                        sessions.has_session(primary.id) || sessions.has_session(secondary.id);
                    // A tunnel to another endpoint that ends at once has only forwarded data in a handover.
                    let is_lasting = secondary.last_seen > secondary.first_seen + MAX_OVERLAP;
                    let is_uplink = secondary
                        .attachment
                        .get_tunnel()
                        .is_some_and(|tunnel| tunnel.receiver == receiver || is_lasting);
                    is_uplink && !has_session && !(is_contained && is_return)
                }
                Attachment::Interface(_) => !is_contained && !is_harmful(secondary.id),
                Attachment::Gateway | Attachment::Unattached => false,
            };
            (may_move && !containments.contains(secondary.id)).then(|| Move {
                primary_id: primary.id,
                secondary_id: secondary.id,
                is_reassignment: secondary.is_subscriber()
                    && secondary.first_seen.since(primary.last_seen) > REUSE_DELAY,
            })
        };
        self.secondary_ids
            .iter()
            .filter_map(|&id| find_move(&self[id]))
            .collect()
    }
}
