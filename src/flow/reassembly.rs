//! TCP stream reassembly.

use thin_vec::ThinVec;

use crate::types::time::Time;

const MAX_OUT_OF_ORDER_SEGMENTS: usize = 32;
const MAX_OUT_OF_ORDER_BYTES: usize = 64 << 10;
/// A sequence number further than this from the expected one belongs to a new connection on the same ports.
const MAX_WINDOW: u32 = 1 << 22;

/// The payload of one TCP segment.
pub struct Segment<'a> {
    /// The capture time.
    pub time: Time,
    /// The sequence number of the first byte.
    pub seq: u32,
    /// The captured bytes.
    pub bytes: &'a [u8],
    /// The length on the wire. It exceeds that of `bytes` if the capture is truncated.
    pub length: u32,
}

/// The output of a [`TcpReassembler`].
pub enum StreamEvent<'a> {
    /// The next bytes of the stream, and their capture time.
    Bytes(Time, &'a [u8]),
    /// Some bytes of the stream were not captured.
    Gap,
}

/// Delivers one direction of a TCP connection in order, without duplicates.
#[derive(Default)]
pub struct TcpReassembler {
    next_seq: Option<u32>,
    /// Segments beyond `next_seq`, in sequence order.
    out_of_order: ThinVec<BufferedSegment>,
}

struct BufferedSegment {
    time: Time,
    seq: u32,
    bytes: Box<[u8]>,
    length: u32,
}

impl TcpReassembler {
    /// Creates a reassembler whose first byte has sequence number `seq`.
    pub fn starting_at(seq: u32) -> Self {
        Self {
            next_seq: Some(seq),
            out_of_order: ThinVec::new(),
        }
    }

    /// Adds `segment`, and delivers the bytes that are now in order.
    #[inline]
    pub fn push(&mut self, segment: &Segment<'_>, deliver: &mut impl FnMut(StreamEvent<'_>)) {
        let next_seq = *self.next_seq.get_or_insert(segment.seq);
        let distance = segment.seq.wrapping_sub(next_seq) as i32;
        if distance.unsigned_abs() > MAX_WINDOW {
            self.flush(Time::NEVER, deliver);
            self.next_seq = Some(segment.seq);
            deliver(StreamEvent::Gap);
        } else if distance > 0 {
            return self.buffer_segment(segment, next_seq, deliver);
        }
        self.deliver_segment(segment, deliver);
        if !self.out_of_order.is_empty() {
            self.flush(Time::ZERO, deliver);
        }
    }

    /// Delivers the buffered segments that are in order. A gap is skipped if the segment after it
    /// arrived before `deadline`, or if a buffer limit is exceeded.
    pub fn flush(&mut self, deadline: Time, deliver: &mut impl FnMut(StreamEvent<'_>)) {
        while let (Some(first), Some(next_seq)) = (self.out_of_order.first(), self.next_seq) {
            if first.seq.wrapping_sub(next_seq) as i32 > 0 {
                if first.time >= deadline
                    && self.out_of_order.len() <= MAX_OUT_OF_ORDER_SEGMENTS
                    && self.count_buffered_bytes() <= MAX_OUT_OF_ORDER_BYTES
                {
                    return;
                }
                self.next_seq = Some(first.seq);
                deliver(StreamEvent::Gap);
            }
            let BufferedSegment {
                time,
                seq,
                bytes,
                length,
            } = self.out_of_order.remove(0);
            self.deliver_segment(
                &Segment {
                    time,
                    seq,
                    bytes: &bytes,
                    length,
                },
                deliver,
            );
        }
        self.out_of_order = ThinVec::new();
    }

    /// Whether any segment is buffered behind a gap.
    pub fn is_waiting(&self) -> bool {
        !self.out_of_order.is_empty()
    }

    /// The total length of the buffered segments.
    pub fn count_buffered_bytes(&self) -> usize {
        self.out_of_order
            .iter()
            .map(|buffered| buffered.bytes.len())
            .sum()
    }

    #[cold]
    fn buffer_segment(
        &mut self,
        segment: &Segment<'_>,
        next_seq: u32,
        deliver: &mut impl FnMut(StreamEvent<'_>),
    ) {
        let &Segment {
            time,
            seq,
            bytes,
            length,
        } = segment;
        let index = self.out_of_order.partition_point(|buffered| {
            buffered.seq.wrapping_sub(next_seq) <= seq.wrapping_sub(next_seq)
        });
        self.out_of_order.insert(
            index,
            BufferedSegment {
                time,
                seq,
                bytes: bytes.into(),
                length,
            },
        );
        self.flush(Time::ZERO, deliver);
    }

    #[inline]
    fn deliver_segment(
        &mut self,
        segment: &Segment<'_>,
        deliver: &mut impl FnMut(StreamEvent<'_>),
    ) {
        let repeated_bytes = self
            .next_seq
            .map_or(0, |next_seq| next_seq.wrapping_sub(segment.seq));
        if repeated_bytes >= segment.length {
            return;
        }
        self.next_seq = Some(segment.seq.wrapping_add(segment.length));
        deliver(StreamEvent::Bytes(
            segment.time,
            segment.bytes.get(repeated_bytes as usize..).unwrap_or(&[]),
        ));
        if segment.bytes.len() < segment.length as usize {
            deliver(StreamEvent::Gap);
        }
    }
}
