//! Reassembles fragmented IP datagrams, within fixed limits.

use std::cmp::Reverse;
use std::time::Duration;

use ahash::HashMap;

use super::{InterfaceId, Packet};
use crate::types::address::{Addr, Identity, Mac};
use crate::types::time::Time;

const MAX_DATAGRAMS: usize = 64;
const MAX_FRAGMENTS: usize = 64;
const MAX_DATAGRAM_BYTES: usize = 65_535;
const REASSEMBLY_TIMEOUT: Duration = Duration::from_secs(5);

/// The fragmentation fields of an IPv4 or IPv6 header.
#[derive(Clone, Copy)]
pub(super) struct FragmentHeader {
    pub id: u32,
    pub protocol: u8,
    pub offset: usize,
    pub has_more: bool,
}

#[derive(Default)]
pub(super) struct Reassembler {
    /// Oldest first.
    incomplete: Vec<Datagram>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct DatagramKey {
    /// Prevents a device from inserting a fragment into another device's datagram.
    src_mac: Mac,
    /// A bridge shows the same fragments on two interfaces, which may share a decoder.
    interface: InterfaceId,
    src: Addr,
    dst: Addr,
    id: u32,
    protocol: u8,
}

impl DatagramKey {
    fn get_sender(self) -> Identity {
        Identity::from_source(self.src_mac, self.src)
    }
}

struct Datagram {
    key: DatagramKey,
    started_at: Time,
    /// The offset and the data of each fragment. They do not overlap.
    fragments: Vec<(usize, Vec<u8>)>,
    received_bytes: usize,
    /// Known once the final fragment has arrived.
    total_bytes: Option<usize>,
}

impl Reassembler {
    /// Adds a fragment, and returns the datagram's payload if that is now complete.
    pub fn add_fragment(
        &mut self,
        packet: &Packet,
        header: FragmentHeader,
        bytes: &[u8],
    ) -> Option<Vec<u8>> {
        self.incomplete
            .retain(|datagram| packet.time.since(datagram.started_at) < REASSEMBLY_TIMEOUT);
        let key = DatagramKey {
            src_mac: packet.src_mac,
            interface: packet.port,
            src: packet.src,
            dst: packet.dst,
            id: header.id,
            protocol: header.protocol,
        };
        let index = self
            .incomplete
            .iter()
            .position(|datagram| datagram.key == key)
            .unwrap_or_else(|| self.insert_datagram(key, packet.time));
        let datagram = &mut self.incomplete[index];
        datagram.insert_fragment(header, bytes);
        if datagram.total_bytes != Some(datagram.received_bytes) {
            return None;
        }
        self.incomplete.remove(index).into_payload()
    }

    fn insert_datagram(&mut self, key: DatagramKey, now: Time) -> usize {
        if self.incomplete.len() == MAX_DATAGRAMS {
            self.evict_heaviest_sender();
        }
        self.incomplete.push(Datagram {
            key,
            started_at: now,
            fragments: Vec::new(),
            received_bytes: 0,
            total_bytes: None,
        });
        self.incomplete.len() - 1
    }

    /// Removes the oldest datagram of the sender that has the most.
    fn evict_heaviest_sender(&mut self) {
        let senders = Vec::from_iter(
            self.incomplete
                .iter()
                .map(|datagram| datagram.key.get_sender()),
        );
        let mut counts = HashMap::<Identity, usize>::default();
        for &sender in &senders {
            *counts.entry(sender).or_default() += 1;
        }
        if let Some(index) =
            (0..senders.len()).min_by_key(|&index| Reverse(counts[&senders[index]]))
        {
            self.incomplete.remove(index);
        }
    }
}

impl Datagram {
    /// Ignores a fragment that overlaps another one or exceeds a limit.
    fn insert_fragment(&mut self, header: FragmentHeader, bytes: &[u8]) {
        let end = header.offset + bytes.len();
        let overlaps = self
            .fragments
            .iter()
            .any(|(offset, data)| header.offset < offset + data.len() && *offset < end);
        if overlaps || end > MAX_DATAGRAM_BYTES || self.fragments.len() == MAX_FRAGMENTS {
            return;
        }
        self.fragments.push((header.offset, bytes.to_vec()));
        self.received_bytes += bytes.len();
        if !header.has_more {
            self.total_bytes = Some(end);
        }
    }

    /// Returns `None` if there is a hole, which a fragment beyond the final one can offset in length.
    fn into_payload(mut self) -> Option<Vec<u8>> {
        self.fragments.sort_unstable_by_key(|(offset, _)| *offset);
        let mut payload = Vec::with_capacity(self.received_bytes);
        for (offset, data) in self.fragments {
            if offset != payload.len() {
                return None;
            }
            payload.extend(data);
        }
        Some(payload)
    }
}
