//! The bounded flow table. When it is nearly full, it evicts the flows of its heaviest users.

use std::time::Duration;

use ahash::HashMap;
use hashbrown::HashTable;

use super::{ConnectionState, Flow, FlowTransition, INITIATOR};
use crate::packet::{FlowKey, Packet};
use crate::types::address::Addr;
use crate::types::device_id::DeviceId;
use crate::types::prefetch::prefetch;
use crate::types::time::Time;

/// A flow is evicted only after its connection attempt has been evaluated.
const MIN_EVICTION_AGE: Duration = Duration::from_millis(1100);
/// Bounds the cost of eviction, which visits the whole table.
const MIN_EVICTION_INTERVAL: Duration = Duration::from_millis(250);
/// A heavy user's established flows are kept while they have been idle for less than this.
const ACTIVE_SECONDS: u32 = 60;
const MIN_CAPACITY: usize = 1024;

/// The probable index of a flow in the table.
#[derive(Clone, Copy, Default)]
pub struct Hint(u32);

/// All flows, by key.
#[derive(Default)]
pub struct FlowTable {
    flows: HashTable<Flow>,
    limit: usize,
    /// The initiators that were over their share at the latest eviction, in order.
    heavy_users: Vec<Option<DeviceId>>,
    last_eviction: Time,
    /// When a flow was last evicted or rejected. Its replies then look unsolicited.
    pub last_loss: Time,
    /// The flows that were not tracked because the table was full.
    pub rejected_count: u64,
}

impl FlowTable {
    /// Sets the maximum number of flows.
    pub fn set_limit(&mut self, limit: usize) {
        self.limit = limit;
    }

    /// The number of flows.
    pub fn len(&self) -> usize {
        self.flows.len()
    }

    /// Whether there is no flow.
    pub fn is_empty(&self) -> bool {
        self.flows.is_empty()
    }

    /// Prefetches the first bucket whose hash tag matches `key`, and returns its index.
    #[inline]
    pub fn prefetch(&self, key: FlowKey) -> Hint {
        let index = self.flows.find_bucket_index(key.0, |flow| {
            prefetch(std::slice::from_ref(flow), 0, size_of::<Flow>());
            true
        });
        Hint(index.unwrap_or(0) as u32)
    }

    /// Returns the flow of `key`, and corrects `hint` to its index.
    #[inline]
    pub fn find(&self, key: FlowKey, hint: &mut Hint) -> Option<&Flow> {
        if let Some(flow) = self.flows.get_bucket(hint.0 as usize)
            && flow.key == key
        {
            return Some(flow);
        }
        let index = self
            .flows
            .find_bucket_index(key.0, |flow| flow.key == key)?;
        *hint = Hint(index as u32);
        self.flows.get_bucket(index)
    }

    /// Returns the device that sent the previous packet in the direction of `packet`.
    #[inline]
    pub fn find_sender(&self, packet: &Packet, hint: &mut Hint) -> Option<DeviceId> {
        let flow = self.find(packet.flow, hint)?;
        flow.devices[flow.get_side(packet)]
    }

    /// Finds or creates the flow of `key`, and advances it. Returns `None` if the table is full.
    #[inline]
    pub fn track_packet(
        &mut self,
        key: FlowKey,
        mut hint: Hint,
        packet: &Packet,
        sender: Option<DeviceId>,
        now: Time,
    ) -> Option<(&mut Flow, FlowTransition)> {
        let (flow, is_new) = if self.find(key, &mut hint).is_some() {
            let flow = self.flows.get_bucket_mut(hint.0 as usize)?;
            let is_replaced = flow.is_replaced_by(packet, now);
            if is_replaced {
                *flow = Flow::new(key, packet, sender, now);
            }
            (flow, is_replaced)
        } else {
            if self.flows.len() >= self.limit / 4 * 3 && !self.admit_flow(packet, sender, now) {
                return None;
            }
            let flow = Flow::new(key, packet, sender, now);
            (
                self.flows
                    .insert_unique(key.0, flow, |flow| flow.key.0)
                    .into_mut(),
                true,
            )
        };
        let transition = flow.advance(packet, is_new, now);
        Some((flow, transition))
    }

    /// The last eighth of the table is reserved for requests from initiators that are within their share.
    /// The replies to a heavy user's rejected requests would otherwise fill it.
    #[cold]
    fn admit_flow(&mut self, packet: &Packet, sender: Option<DeviceId>, now: Time) -> bool {
        if now.since(self.last_eviction) >= MIN_EVICTION_INTERVAL {
            self.last_eviction = now;
            self.evict_heavy_users(now);
        }
        let is_heavy = self.heavy_users.binary_search(&sender).is_ok();
        let is_admitted = self.flows.len()
            < if is_heavy || super::FirstPacketKind::from(packet) != super::FirstPacketKind::Request
            {
                self.limit / 8 * 7
            } else {
                self.limit
            };
        if !is_admitted {
            self.rejected_count += 1;
            self.last_loss = now;
        }
        is_admitted
    }

    fn evict_heavy_users(&mut self, now: Time) {
        let mut counts: HashMap<Option<DeviceId>, usize> = HashMap::default();
        for flow in &self.flows {
            *counts.entry(flow.devices[INITIATOR]).or_default() += 1;
        }
        let share = compute_fair_share(counts.values().copied().collect(), self.limit / 2);
        counts.retain(|_, count| *count > share);
        self.heavy_users = counts.into_keys().collect();
        self.heavy_users.sort_unstable();
        self.last_loss = now;
        // Active connections go only if evicting the others does not free enough.
        for keeps_active in [true, false] {
            self.flows.retain(|flow| {
                let is_active = flow.state == ConnectionState::Established
                    && flow.get_idle_seconds(now) < ACTIVE_SECONDS;
                keeps_active && is_active
                    || now.since(flow.started) < MIN_EVICTION_AGE
                    || self
                        .heavy_users
                        .binary_search(&flow.devices[INITIATOR])
                        .is_err()
            });
            if self.flows.len() < self.limit / 8 * 5 {
                break;
            }
        }
    }

    /// Returns the flow of `key`.
    #[inline]
    pub fn get(&self, key: FlowKey) -> Option<&Flow> {
        self.flows.find(key.0, |flow| flow.key == key)
    }

    /// Whether `addr` has recently sent from `port` to a multicast group, which solicits replies from anyone.
    pub fn has_sent_multicast(&self, addr: Addr, port: u16) -> bool {
        self.get(FlowKey::for_multicast_source(addr, port))
            .is_some()
    }

    /// Stores a modified copy of a flow.
    pub fn write_back(&mut self, modified: Flow) {
        if let Some(flow) = self
            .flows
            .find_mut(modified.key.0, |flow| flow.key == modified.key)
        {
            *flow = modified;
        }
    }

    /// Removes all flows, and frees their memory.
    pub fn clear(&mut self) {
        self.flows = HashTable::new();
    }

    /// Removes the flow of `key`.
    pub fn remove(&mut self, key: FlowKey) {
        if let Ok(entry) = self.flows.find_entry(key.0, |flow| flow.key == key) {
            entry.remove();
        }
    }

    /// Passes every flow to `visit` in an unspecified order, and removes those that have expired.
    pub fn sweep(&mut self, now: Time, mut visit: impl FnMut(&mut Flow)) {
        self.flows.retain(|flow| {
            visit(flow);
            !flow.is_expired(now)
        });
        if self.flows.capacity() > MIN_CAPACITY.max(8 * self.flows.len()) {
            self.flows
                .shrink_to(2 * self.flows.len(), |flow| flow.key.0);
        }
    }
}

/// Returns the max-min fair share of `capacity` among users that have `counts` entries.
fn compute_fair_share(mut counts: Vec<usize>, mut capacity: usize) -> usize {
    counts.sort_unstable();
    for (index, &count) in counts.iter().enumerate() {
        let share = capacity / (counts.len() - index);
        if count > share {
            return share;
        }
        capacity -= count;
    }
    usize::MAX
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flow::tests::build_segment;
    use crate::packet::TcpFlags;

    #[test]
    fn fair_share_is_what_light_users_leave() {
        assert_eq!(compute_fair_share(vec![500, 10, 200], 110), 50);
        assert_eq!(compute_fair_share(vec![1, 2], 3), usize::MAX);
    }

    #[test]
    fn heavy_user_cannot_displace_other_flows() {
        let mut table = FlowTable::default();
        table.set_limit(800);
        let [light, heavy] = [0, 1].map(|index| Some(DeviceId::from_index(index)));
        let syn = build_segment(true, TcpFlags::SYN);
        let get_key = |number: u64| FlowKey(number.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        for number in 1..=20_000 {
            let sender = if number % 400 == 0 { light } else { heavy };
            table.track_packet(
                get_key(number),
                Hint::default(),
                &syn,
                sender,
                Time::from_micros(1_000_000_000 + number * 200),
            );
            assert!(table.len() <= 800);
        }
        assert!((1..=50).all(|number| table.get(get_key(400 * number)).is_some()));
        assert!(table.rejected_count > 0);
    }
}
