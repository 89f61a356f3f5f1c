//! The packets that live capture has dropped, by ring. A missing reply is evidence only as far as
//! the rings that would have carried it have kept their packets.

use std::time::Duration;

use crate::packet::{Direction, InterfaceId, RingCounts, RingId};
use crate::types::time::Time;

/// The counts of a ring lose half of their weight in this time.
const HALF_LIFE_SECONDS: f32 = 0.5;
const RING_TIMEOUT: Duration = Duration::from_secs(60);

struct RingLoss {
    id: RingId,
    last_drop: Time,
    last_update: Time,
    /// The decayed counts of all packets, and of the dropped ones.
    total_weight: f32,
    dropped_weight: f32,
}

/// The gaps and the drops of all captures.
#[derive(Default)]
pub struct CaptureLosses {
    /// The end of the latest period in which nothing was captured.
    gap_end: Time,
    /// The latest gap or drop on any interface.
    last_loss: Time,
    rings: Vec<RingLoss>,
}

impl CaptureLosses {
    /// Records that all packets before `end` may have been lost.
    pub fn record_gap(&mut self, end: Time) {
        self.gap_end = self.gap_end.max(end);
        self.last_loss = self.last_loss.max(end);
    }

    /// Adds the `counts` of the ring `id` since its previous update.
    pub fn record_counts(&mut self, id: RingId, counts: RingCounts, now: Time) {
        self.rings
            .retain(|ring| now.since(ring.last_drop) < RING_TIMEOUT);
        if counts.dropped_count > 0 && self.rings.iter().all(|ring| ring.id != id) {
            self.rings.push(RingLoss {
                id,
                last_drop: now,
                last_update: now,
                total_weight: 0.0,
                dropped_weight: 0.0,
            });
        }
        let Some(ring) = self.rings.iter_mut().find(|ring| ring.id == id) else {
            return;
        };
        let decay = (-now.secs_since(ring.last_update) / HALF_LIFE_SECONDS).exp2();
        ring.last_update = now;
        ring.total_weight =
            decay * ring.total_weight + (counts.captured_count + counts.dropped_count) as f32;
        ring.dropped_weight = decay * ring.dropped_weight + counts.dropped_count as f32;
        if counts.dropped_count > 0 {
            ring.last_drop = now;
            self.last_loss = self.last_loss.max(now);
        }
    }

    /// Returns the latest time at which any packet was lost.
    pub fn get_last_loss(&self) -> Time {
        self.last_loss
    }

    /// Returns the latest time at which a packet on `interface` was lost. `None` is any interface.
    #[inline]
    pub fn get_last_loss_on(&self, interface: Option<InterfaceId>) -> Time {
        let rings = self.rings.iter().filter(|ring| ring.id.covers(interface));
        rings
            .map(|ring| ring.last_drop)
            .fold(self.gap_end, Time::max)
    }

    /// Returns the share of the replies after `since` that were lost, if any may have been. They
    /// leave through `client_interface`, and a local server's also arrive on `server_interface`.
    pub(super) fn get_reply_loss(
        &self,
        client_interface: Option<InterfaceId>,
        server_interface: Option<InterfaceId>,
        since: Time,
    ) -> Option<f32> {
        if since < self.gap_end {
            return Some(1.0);
        }
        let carries_replies = |id: RingId| {
            id.direction != Direction::In && id.covers(client_interface)
                || id.direction != Direction::Out
                    && server_interface.is_some()
                    && id.covers(server_interface)
        };
        self.rings
            .iter()
            .filter(|ring| since < ring.last_drop && carries_replies(ring.id))
            .map(|ring| ring.dropped_weight / ring.total_weight)
            .reduce(f32::max)
    }
}
