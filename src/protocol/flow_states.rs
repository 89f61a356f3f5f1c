//! Per-flow state within a memory limit that the senders share fairly.

use std::cmp::Reverse;
use std::time::Duration;

use ahash::HashMap;

use crate::packet::FlowKey;
use crate::types::address::Identity;
use crate::types::time::Time;

/// A map from flows to state. Above `max_bytes`, the owners that use the most memory lose their
/// least recently used flows.
pub(super) struct FlowStates<T> {
    entries: HashMap<FlowKey, Entry<T>>,
    used_bytes: usize,
    max_bytes: usize,
    next_serial: u64,
}

struct Entry<T> {
    state: T,
    owner: Identity,
    size_bytes: usize,
    expires_at: Time,
    /// Orders the entries by last use. Flow keys are random, so they must not decide evictions.
    serial: u64,
}

impl<T> FlowStates<T> {
    pub fn new(max_bytes: usize) -> Self {
        Self {
            entries: HashMap::default(),
            used_bytes: 0,
            max_bytes,
            next_serial: 0,
        }
    }

    pub fn get_used_bytes(&self) -> usize {
        self.used_bytes
    }

    /// Removes the state of `flow`, and returns it with its owner.
    #[inline]
    pub fn take(&mut self, flow: FlowKey) -> Option<(T, Identity)> {
        let entry = self.entries.remove(&flow)?;
        self.used_bytes -= entry.size_bytes;
        Some((entry.state, entry.owner))
    }

    /// Stores `state`, which owns `heap_bytes`, until `now + timeout`.
    #[inline]
    pub fn insert(
        &mut self,
        flow: FlowKey,
        state: T,
        owner: Identity,
        heap_bytes: usize,
        now: Time,
        timeout: Duration,
    ) {
        let entry = Entry {
            state,
            owner,
            size_bytes: size_of::<(FlowKey, Entry<T>)>() + heap_bytes,
            expires_at: now + timeout,
            serial: self.next_serial,
        };
        self.next_serial += 1;
        self.used_bytes += entry.size_bytes;
        if let Some(replaced) = self.entries.insert(flow, entry) {
            self.used_bytes -= replaced.size_bytes;
        }
        if self.used_bytes > self.max_bytes {
            self.evict_heaviest();
        }
    }

    pub fn remove_expired(&mut self, now: Time) {
        for (_, entry) in self.entries.extract_if(|_, entry| entry.expires_at <= now) {
            self.used_bytes -= entry.size_bytes;
        }
        self.entries.shrink_to(2 * self.entries.len());
    }

    /// Frees a quarter of the limit, so that the cost of sorting is amortized.
    #[cold]
    fn evict_heaviest(&mut self) {
        let mut newest_first = Vec::from_iter(&self.entries);
        newest_first.sort_unstable_by_key(|(_, entry)| Reverse(entry.serial));
        let mut usage_by_owner = HashMap::<Identity, usize>::default();
        // Each entry is ranked by the memory that its owner uses for it and for newer entries.
        let mut ranked = Vec::with_capacity(newest_first.len());
        for (&flow, entry) in newest_first {
            let usage = usage_by_owner.entry(entry.owner).or_default();
            *usage += entry.size_bytes;
            ranked.push((Reverse(*usage), entry.serial, flow));
        }
        ranked.sort_unstable_by_key(|&(usage, serial, _)| (usage, serial));
        for (_, _, flow) in ranked {
            if self.used_bytes <= self.max_bytes / 4 * 3 {
                break;
            }
            self.take(flow);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::address::Mac;

    const TIMEOUT: Duration = Duration::from_secs(10);

    fn insert_flow(states: &mut FlowStates<()>, flow: u64, owner: u64) {
        let owner = Identity::Mac(Mac::from_bits(owner));
        states.insert(FlowKey(flow), (), owner, 100, Time::ZERO, TIMEOUT);
    }

    #[test]
    fn eviction_removes_oldest_flows_of_heaviest_owner() {
        let mut states = FlowStates::new(10_000);
        insert_flow(&mut states, 0, 1);
        for flow in 1..=1000 {
            insert_flow(&mut states, flow, 2);
            assert!(states.get_used_bytes() <= 10_000);
        }
        assert!(states.take(FlowKey(0)).is_some());
        assert!(states.take(FlowKey(1)).is_none());
        assert!(states.take(FlowKey(1000)).is_some());
    }

    #[test]
    fn expiry_releases_memory() {
        let mut states = FlowStates::new(10_000);
        insert_flow(&mut states, 0, 1);
        states.remove_expired(Time::from_secs(9));
        assert!(states.get_used_bytes() > 100);
        states.remove_expired(Time::from_secs(10));
        assert_eq!(states.get_used_bytes(), 0);
    }
}
