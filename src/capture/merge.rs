//! Interleaves the batches of several sources by time, so that a reply follows its request.

use crate::packet::{Batch, PacketRef};
use crate::types::time::Time;

/// With more pending batches than this, a source's clock is assumed wrong and all are delivered.
const MAX_PENDING_BATCHES: usize = 1024;

/// A queue of batches that are delivered in timestamp order.
#[derive(Default)]
pub struct Merger {
    /// Each batch, and the number of its packets already delivered.
    pending: Vec<(Batch, usize)>,
}

impl Merger {
    /// Queues `batch`.
    pub fn push(&mut self, batch: Batch) {
        self.pending.push((batch, 0));
    }

    /// Returns whether no batch is pending.
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    /// Passes the packets up to `until` to `consume`, and each exhausted batch to `recycle`.
    pub fn drain(
        &mut self,
        until: Time,
        mut consume: impl FnMut(&[PacketRef<'_>]),
        mut recycle: impl FnMut(Batch),
    ) {
        let until = if self.pending.len() > MAX_PENDING_BATCHES {
            Time::NEVER
        } else {
            until
        };
        let mut ready = Vec::<PacketRef<'_>>::new();
        let mut interleaved = false;
        for (batch, consumed_count) in &mut self.pending {
            let rest = &batch.packets()[*consumed_count..];
            let count = match rest {
                [.., last] if last.time <= until => rest.len(),
                _ => rest.partition_point(|packet| packet.time <= until),
            };
            interleaved |= count > 0 && ready.last().is_some_and(|last| last.time > rest[0].time);
            ready.extend(batch.range(*consumed_count..*consumed_count + count));
            *consumed_count += count;
        }
        if interleaved {
            ready.sort_by_key(|packet| packet.time);
        }
        consume(&ready);
        for (batch, _) in self
            .pending
            .extract_if(.., |(batch, consumed_count)| *consumed_count == batch.len())
        {
            recycle(batch);
        }
    }
}
