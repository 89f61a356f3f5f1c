//! The packet queue of one shard.
//!
//! The state of many devices does not fit in the CPU cache, so a shard buffers several seconds of
//! packets and then processes them grouped by device.

use super::sharding::{DEVICES_PER_SHARD, get_slot};
use crate::flow::Segment;
use crate::packet::{PacketRef, TcpFlags};
use crate::protocol::{Chunk, Protocol, Role};
use crate::types::device_id::DeviceId;
use crate::types::prefetch;
use crate::types::time::Time;

const END: u32 = u32::MAX;
/// The checks only count packets that have no parsed payload, so those of one device in one such
/// period share an entry.
const MERGE_MICROS: u64 = 1000;

/// What a packet is to the device whose shard gets it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum DeliveryKind {
    Sent,
    /// It has sent the packet in response to another device's request.
    Solicited,
    /// It has sent any other packet as the server of a flow that another device opened.
    Served,
    /// It has received the packet, which is a request for readings.
    Requested,
}

/// The relation of a packet to the device that it is queued for.
#[derive(Clone, Copy)]
pub(super) struct Delivery {
    pub kind: DeliveryKind,
    /// The protocol of the payload, if it is parsed.
    pub protocol: Option<Protocol>,
    pub connection: u64,
}

impl Delivery {
    #[inline]
    pub fn has_parsed_payload(&self) -> bool {
        self.protocol
            .is_some_and(|protocol| protocol != Protocol::Encrypted)
    }
}

pub(super) struct Work<'a> {
    pub id: DeviceId,
    pub chunk: Chunk<'a>,
    pub kind: DeliveryKind,
    /// The number of packets on the wire, and their total length.
    pub segments: (u32, u32),
}

struct Entry {
    id: DeviceId,
    /// Microseconds since the first entry, which is in the same window.
    age: u32,
    connection: u32,
    seq: u32,
    payload_length: u32,
    /// The offset of the payload, which ends at the `start` of the next entry.
    start: u32,
    bytes: u32,
    packets: u8,
    flags: TcpFlags,
    kind: DeliveryKind,
    protocol: Option<Protocol>,
}

/// A device's slot in its shard, and the index of its first entry.
#[derive(Clone, Copy)]
pub(super) struct Sender {
    pub slot: usize,
    first: u32,
}

/// The entries of a queue, grouped by device.
pub(super) struct DeviceGroups<'a> {
    queue: &'a Queue,
    pub senders: Vec<Sender>,
    /// For each entry, the index of the same device's next entry.
    next: Vec<u32>,
}

#[derive(Default)]
pub(super) struct Queue {
    entries: Vec<Entry>,
    payloads: Vec<u8>,
    first: Time,
    /// The end of the period of [`MERGE_MICROS`] that has the last entry.
    merge_end: u64,
}

impl Queue {
    /// Appends a packet, and returns the number of bytes added.
    #[inline]
    pub fn push(
        &mut self,
        id: DeviceId,
        packet: PacketRef<'_>,
        time: Time,
        delivery: Delivery,
    ) -> usize {
        let Delivery {
            kind,
            protocol,
            connection,
        } = delivery;
        if self.entries.is_empty() {
            self.first = time;
        }
        let (packets, bytes) = packet.count_segments();
        if protocol.is_none()
            && kind != DeliveryKind::Solicited
            && let Some(last) = self.entries.last_mut()
            && (last.id, last.kind, last.protocol) == (id, kind, None)
            && time.micros() < self.merge_end
            && last.packets as u32 + packets <= u8::MAX.into()
        {
            last.packets += packets as u8;
            last.bytes = last.bytes.saturating_add(bytes);
            return 0;
        }
        self.merge_end = (time.micros() / MERGE_MICROS + 1) * MERGE_MICROS;
        reserve_capacity(&mut self.entries, 1);
        self.entries.push(Entry {
            id,
            age: (time.micros() - self.first.micros()) as u32,
            connection: connection as u32,
            seq: packet.seq,
            payload_length: packet.payload_length,
            start: self.payloads.len() as u32,
            bytes,
            packets: packets.min(u8::MAX.into()) as u8,
            flags: packet.flags,
            kind,
            protocol,
        });
        prefetch::prefetch(&self.entries, self.entries.len() + 3, 1);
        if !delivery.has_parsed_payload() {
            return size_of::<Entry>();
        }
        reserve_capacity(&mut self.payloads, packet.payload().len());
        self.payloads.extend_from_slice(packet.payload());
        prefetch::prefetch(&self.payloads, self.payloads.len() + 64, 128);
        size_of::<Entry>() + packet.payload().len()
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        size_of_val(&self.entries[..]) + self.payloads.len()
    }

    pub fn group_by_device(&self) -> DeviceGroups<'_> {
        let mut first_indexes = [END; DEVICES_PER_SHARD];
        let mut next = vec![END; self.len()];
        let mut slot_count = 0;
        for (index, (entry, next)) in self.entries.iter().zip(&mut next).enumerate().rev() {
            prefetch::prefetch(&self.payloads, entry.start as usize, 1);
            let slot = get_slot(entry.id);
            *next = std::mem::replace(&mut first_indexes[slot], index as u32);
            slot_count = slot_count.max(slot + 1);
        }
        let mut senders = Vec::with_capacity(self.len().min(DEVICES_PER_SHARD));
        senders.extend(
            first_indexes[..slot_count]
                .iter()
                .enumerate()
                .filter(|&(_, &first)| first != END)
                .map(|(slot, &first)| Sender { slot, first }),
        );
        DeviceGroups {
            queue: self,
            senders,
            next,
        }
    }

    pub fn clear(&mut self) {
        clear_and_shrink(&mut self.entries);
        clear_and_shrink(&mut self.payloads);
    }
}

impl DeviceGroups<'_> {
    /// Returns one device's packets in arrival order.
    #[inline]
    pub fn iter_work(&self, sender: Sender) -> impl Iterator<Item = Work<'_>> {
        let Queue {
            entries,
            payloads,
            first,
            ..
        } = self.queue;
        let mut index = sender.first as usize;
        std::iter::from_fn(move || {
            let entry @ &Entry {
                id,
                kind,
                protocol,
                flags,
                ..
            } = entries.get(index)?;
            let end = entries
                .get(index + 1)
                .map_or(payloads.len(), |after| after.start as usize);
            index = self.next[index] as usize;
            let time = first.micros() + u64::from(entry.age);
            let bytes = &payloads[entry.start as usize..end];
            let segment = Segment {
                time: Time::from_micros(time),
                seq: entry.seq,
                bytes,
                length: entry.payload_length,
            };
            let role = match kind {
                DeliveryKind::Requested => Role::Requested,
                DeliveryKind::Sent | DeliveryKind::Solicited | DeliveryKind::Served => Role::Sent,
            };
            let chunk = Chunk {
                protocol,
                role,
                connection: entry.connection.into(),
                flags,
                segment,
            };
            Some(Work {
                id,
                chunk,
                kind,
                segments: (entry.packets.into(), entry.bytes),
            })
        })
    }
}

/// Reserves `count` more items, growing by a quarter: doubling would waste a third of the memory.
#[inline]
fn reserve_capacity<T>(items: &mut Vec<T>, count: usize) {
    if items.capacity() - items.len() < count {
        items.reserve_exact(count + items.len() / 4);
    }
}

/// Clears `items`, and frees its capacity if that is far above its length.
fn clear_and_shrink<T>(items: &mut Vec<T>) {
    const SPARE_BYTES: usize = 64 << 10;
    let needed = 4 * items.len() + SPARE_BYTES / size_of::<T>();
    items.clear();
    if items.capacity() > needed {
        *items = Vec::new();
    }
}
