//! Detects readings that exactly repeat an earlier sequence.
//!
//! Sixteen messages form a signature. About one signature in 32 is stored, selected by its own hash,
//! so a replay reaches a stored one wherever it starts. One more signature, sampled at intervals,
//! detects loops that are too short to contain any.

use crate::check::{Finding, Severity};
use crate::types::finding_kind::FindingKind;
use crate::types::record::persist_struct;

const STORED_SIGNATURES: usize = 32;
const LOOP_SAMPLE_INTERVAL: u16 = 64;
/// A finding lasts this many messages after the latest repeat.
const FINDING_MESSAGES: u16 = 160;
/// A coarse sensor at a constant level repeats a signature with fewer distinct digits by chance.
const MIN_DISTINCT_DIGITS: u32 = 8;

#[derive(Clone, Debug, Default)]
pub struct ReplayDetector {
    /// One hexadecimal digit for each message.
    signature: u64,
    loop_sample: u64,
    message_count: u16,
    remaining_finding_messages: u16,
    next_index: u8,
    stored_hashes: [u32; STORED_SIGNATURES],
}

persist_struct!(ReplayDetector => ReplayDetectorRecord {
    signature: u64,
    loop_sample: u64,
    message_count: u16,
    remaining_finding_messages: u16,
    next_index: u8,
    stored_hashes: [u32; STORED_SIGNATURES],
});

impl ReplayDetector {
    /// Adds the `digest` of one message's values.
    #[inline]
    pub fn push(&mut self, digest: u64) {
        self.signature = self.signature << 4 | digest & 0xf;
        self.message_count = self.message_count.wrapping_add(1);
        self.remaining_finding_messages = self.remaining_finding_messages.saturating_sub(1);
        let hash = self.signature.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mut is_repeat = self.signature == self.loop_sample && self.is_varied();
        if self.message_count.is_multiple_of(LOOP_SAMPLE_INTERVAL) {
            self.loop_sample = self.signature;
        }
        // The top 5 bits select a signature, and the next 32 are stored.
        if hash >> 59 == 0 && self.is_varied() {
            let stored_hash = (hash >> 27) as u32;
            is_repeat |= self.stored_hashes.contains(&stored_hash);
            self.stored_hashes[usize::from(self.next_index) % STORED_SIGNATURES] = stored_hash;
            self.next_index = self.next_index.wrapping_add(1);
        }
        if is_repeat {
            self.remaining_finding_messages = FINDING_MESSAGES;
        }
    }

    fn is_varied(&self) -> bool {
        let digits = (0..16).fold(0_u16, |seen, index| {
            seen | 1 << (self.signature >> (4 * index) & 0xf)
        });
        digits.count_ones() >= MIN_DISTINCT_DIGITS
    }

    pub fn get_finding(&self) -> Option<Finding> {
        const DETAIL: &str =
            "16 varied messages in a row repeat earlier ones exactly (expected never)";
        (self.remaining_finding_messages > 0)
            .then(|| Finding::new(FindingKind::Replayed, Severity::Medium, DETAIL.into()))
    }
}
