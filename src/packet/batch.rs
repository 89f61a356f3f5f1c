//! Batches of decoded frames. They are passed between threads, and their buffers are reused.

use std::ops::Range;

use super::summary::Span;
use super::{Decoder, FlowKey, FrameMetadata, Packet, Payload, Tunnel};
use crate::types::address::Addr;
use crate::types::prefetch::prefetch;

/// The minimum number of bytes that is kept of a truncated frame, for evidence captures.
const MIN_FRAME_BYTES: usize = 160;

/// A sequence of decoded packets, and the bytes that they refer to.
#[derive(Default)]
pub struct Batch {
    /// The bytes of the frames. A file reader fills this directly.
    pub bytes: Vec<u8>,
    decoded: Decoded,
}

#[derive(Default)]
struct Decoded {
    packets: Vec<Packet>,
    tunnels: Vec<Tunnel>,
    /// The payloads of datagrams that were reassembled from fragments.
    reassembled: Vec<u8>,
}

impl Batch {
    /// The number of packets.
    pub fn len(&self) -> usize {
        self.decoded.packets.len()
    }

    /// Whether the batch has no packets.
    pub fn is_empty(&self) -> bool {
        self.decoded.packets.is_empty()
    }

    /// Removes the packets, but leaves `bytes` for its owner to overwrite.
    pub fn clear_packets(&mut self) {
        self.decoded.packets.clear();
        self.decoded.tunnels.clear();
        self.decoded.reassembled.clear();
    }

    /// Removes the packets and their bytes.
    pub fn clear(&mut self) {
        self.clear_packets();
        self.bytes.clear();
    }

    /// The allocated memory, in bytes.
    pub fn get_capacity_bytes(&self) -> usize {
        self.bytes.capacity() + self.decoded.packets.capacity() * size_of::<Packet>()
    }

    /// Iterates over all packets.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = PacketRef<'_>> + ExactSizeIterator {
        self.range(0..self.len())
    }

    /// Iterates over the packets with the indices in `range`.
    pub fn range(
        &self,
        range: Range<usize>,
    ) -> impl DoubleEndedIterator<Item = PacketRef<'_>> + ExactSizeIterator {
        self.decoded.packets[range].iter().map(|packet| PacketRef {
            packet,
            batch: self,
        })
    }

    /// The packets without their bytes.
    pub fn packets(&self) -> &[Packet] {
        &self.decoded.packets
    }

    /// Decodes the frame that is already stored at `range` of [`Self::bytes`].
    #[inline]
    pub fn decode_stored_frame(
        &mut self,
        decoder: &mut Decoder,
        metadata: FrameMetadata,
        range: Range<usize>,
    ) {
        self.decoded
            .push(decoder, metadata, range.start, &self.bytes[range]);
    }

    /// Decodes `frame`, and copies all of it into the batch.
    #[inline]
    pub fn decode_copy(&mut self, decoder: &mut Decoder, metadata: FrameMetadata, frame: &[u8]) {
        self.decode_truncated(decoder, metadata, frame, |_, _| usize::MAX);
    }

    /// Decodes `frame`, and copies its headers and as many payload bytes as `get_snap_length`
    /// returns for the packet and its payload.
    #[inline]
    pub fn decode_truncated(
        &mut self,
        decoder: &mut Decoder,
        metadata: FrameMetadata,
        frame: &[u8],
        get_snap_length: impl FnOnce(&Packet, &[u8]) -> usize,
    ) {
        let start = self.bytes.len();
        // The next frame probably follows this one, and neither it nor its destination is cached.
        prefetch(frame, frame.len() + 256, 256);
        prefetch(&self.bytes, start + 512, 128);
        let packet = self.decoded.push(decoder, metadata, start, frame);
        let mut kept_bytes = frame.len();
        if !packet.is_reassembled {
            let payload_offset = (packet.payload.start as usize).saturating_sub(start);
            let payload = &frame[payload_offset..][..packet.payload.length as usize];
            let needed_bytes = payload_offset.saturating_add(get_snap_length(packet, payload));
            kept_bytes = kept_bytes.min(needed_bytes.max(MIN_FRAME_BYTES));
            packet.payload.length = payload.len().min(kept_bytes - payload_offset) as u32;
        }
        packet.frame.length = kept_bytes as u32;
        self.bytes.extend_from_slice(&frame[..kept_bytes]);
    }
}

impl Decoded {
    /// Decodes `frame`, which is stored at offset `start` of the batch's bytes.
    #[inline]
    fn push(
        &mut self,
        decoder: &mut Decoder,
        metadata: FrameMetadata,
        start: usize,
        frame: &[u8],
    ) -> &mut Packet {
        let index = self.packets.len();
        prefetch(&self.packets, index + 8, size_of::<Packet>());
        self.packets.push(Packet::new(metadata));
        let packet = &mut self.packets[index];
        let mut tunnel = None;
        let payload = decoder.decode(packet, frame, &mut tunnel);
        // Hashing here takes work off the single tracker thread.
        (packet.flow, packet.from_lower) = FlowKey::from_packet(packet, &payload);
        packet.frame = Span::new(start, frame.len());
        packet.payload = match payload {
            Payload::Borrowed([]) => Span::default(),
            Payload::Borrowed(payload) => {
                let offset = payload.as_ptr().addr() - frame.as_ptr().addr();
                Span::new(start + offset, payload.len())
            }
            Payload::Owned(payload) => {
                packet.is_reassembled = true;
                let span = Span::new(self.reassembled.len(), payload.len());
                self.reassembled.extend_from_slice(&payload);
                span
            }
        };
        if let Some(tunnel) = tunnel {
            self.tunnels.push(tunnel);
            packet.tunnel = self.tunnels.len() as u32;
        }
        packet
    }
}

/// A packet together with its bytes.
#[derive(Clone, Copy)]
pub struct PacketRef<'a> {
    packet: &'a Packet,
    batch: &'a Batch,
}

impl<'a> PacketRef<'a> {
    /// The captured part of the transport payload.
    #[inline]
    pub fn payload(self) -> &'a [u8] {
        let buffer = if self.is_reassembled {
            &self.batch.decoded.reassembled
        } else {
            &self.batch.bytes
        };
        self.packet.payload.get_bytes(buffer)
    }

    /// Prefetches the packet's decoded fields into the CPU cache.
    #[inline]
    pub fn prefetch(self) {
        prefetch(std::slice::from_ref(self.packet), 0, size_of::<Packet>());
    }

    /// The captured bytes of the frame.
    pub fn frame(self) -> &'a [u8] {
        self.packet.frame.get_bytes(&self.batch.bytes)
    }

    /// The tunnel that the packet was decapsulated from.
    #[inline]
    pub fn tunnel(self) -> Option<&'a Tunnel> {
        let index = (self.packet.tunnel as usize).wrapping_sub(1);
        self.batch.decoded.tunnels.get(index)
    }

    /// The source and destination of the packet's flow. NDP uses its target address as one of them.
    #[inline]
    pub fn get_endpoints(self) -> (Addr, Addr) {
        if self.is_neighbor_discovery() {
            self.packet.get_flow_endpoints(self.payload())
        } else {
            (self.src, self.dst)
        }
    }
}

impl std::ops::Deref for PacketRef<'_> {
    type Target = Packet;

    #[inline]
    fn deref(&self) -> &Packet {
        self.packet
    }
}
