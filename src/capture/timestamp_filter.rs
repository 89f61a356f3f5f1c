//! Corrects single frames whose timestamp is far ahead of both neighbors. A capture that pairs each
//! request with its response has such frames, which are no step of its clock.

use std::ops::Range;

use crate::packet::{Batch, Decoder, FrameMetadata};
use crate::types::time::{MAX_REORDERING, Time};

/// Holds a frame after a forward jump until the next frame shows whether the jump lasts.
#[derive(Default)]
pub(super) struct TimestampFilter {
    /// The time of the latest frame that was decoded.
    previous_time: Option<Time>,
    held_frame: Option<FrameMetadata>,
    /// A copy, because the next frame may be in another batch.
    held_bytes: Vec<u8>,
}

impl TimestampFilter {
    /// Decodes or holds the frame at `range` of the batch's bytes.
    #[inline]
    pub fn add_frame(
        &mut self,
        decoder: &mut Decoder,
        batch: &mut Batch,
        frame: FrameMetadata,
        range: Range<usize>,
    ) {
        if let Some(held) = &mut self.held_frame {
            let is_continuous = self
                .previous_time
                .is_some_and(|previous| frame.time + MAX_REORDERING >= previous);
            if is_continuous && frame.time + MAX_REORDERING < held.time {
                held.time = frame.time;
            }
            self.flush(decoder, batch);
        }
        if self
            .previous_time
            .is_some_and(|previous| frame.time.since(previous) > MAX_REORDERING)
        {
            self.held_frame = Some(frame);
            batch.bytes[range].clone_into(&mut self.held_bytes);
        } else {
            self.previous_time = Some(frame.time);
            batch.decode_stored_frame(decoder, frame, range);
        }
    }

    /// Decodes the held frame, if there is one.
    #[cold]
    pub fn flush(&mut self, decoder: &mut Decoder, batch: &mut Batch) {
        if let Some(frame) = self.held_frame.take() {
            self.previous_time = Some(frame.time);
            batch.decode_copy(decoder, frame, &self.held_bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::packet::{Direction, InterfaceId, LinkType};

    /// Passes each frame in a batch of its own, and returns the decoded times.
    fn filter_seconds(seconds: &[u64]) -> Vec<u64> {
        let mut filter = TimestampFilter::default();
        let mut decoder = Decoder::default();
        let mut result = Vec::new();
        for (index, &second) in seconds.iter().enumerate() {
            let mut batch = Batch::default();
            batch.bytes = vec![index as u8; 60];
            let frame = FrameMetadata {
                time: Time::from_secs(second),
                link: LinkType::ETHERNET,
                port: InterfaceId(0),
                direction: Direction::Unknown,
                length: 60,
            };
            filter.add_frame(&mut decoder, &mut batch, frame, 0..60);
            if index + 1 == seconds.len() {
                filter.flush(&mut decoder, &mut batch);
            }
            for packet in batch.iter() {
                assert_eq!(packet.frame(), [result.len() as u8; 60]);
                result.push(packet.time.secs());
            }
        }
        result
    }

    #[test]
    fn single_late_timestamp_is_corrected_across_batches() {
        assert_eq!(filter_seconds(&[100, 900, 101, 102]), [100, 101, 101, 102]);
    }

    #[test]
    fn lasting_jumps_and_backward_steps_are_kept() {
        for seconds in [[100, 900, 901, 2000], [100, 900, 10, 11]] {
            assert_eq!(filter_seconds(&seconds), seconds);
        }
    }
}
