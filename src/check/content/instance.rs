//! Decides whether the identifiers in a channel's messages distinguish sensors.
//!
//! They count only once two different values have been seen, so a lone sensor keeps its plain
//! label. An ambiguous identifier such as `id` may be a message counter, so it must also recur.

use crate::protocol::ScopeHashes;

const ANCHOR_COUNT: usize = 4;
/// One anchor is replaced after this many messages.
const ANCHOR_INTERVAL: u32 = 256;
/// An identifier that matches no anchor in this many messages is a counter.
const MAX_RECURRENCE_MESSAGES: u32 = ANCHOR_COUNT as u32 * ANCHOR_INTERVAL;

/// What to do with the stream that took a channel's readings before its identifiers counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum SharedStream {
    /// It belongs to another sensor.
    #[default]
    Keep,
    /// It has only this sensor's readings.
    Inherit,
    /// It has a mixture of several sensors' readings.
    Discard,
}

/// The sensor that one scope of a message is about.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Instance {
    /// Part of the stream key. It is zero while the identifiers do not count.
    pub hash: u32,
    pub includes_ambiguous: bool,
    /// Whether an ignored identifier varies, so that the readings may be from several sensors.
    pub may_be_merged: bool,
    pub shared_stream: SharedStream,
}

/// The history of the identifiers of one scope on one channel.
#[derive(Clone, Debug)]
pub(super) struct InstanceTracker {
    first: ScopeHashes,
    /// Sampled values of the ambiguous identifier, which a sensor's id repeats and a counter does not.
    anchors: [u64; ANCHOR_COUNT],
    message_count: u32,
    messages_since_recurrence: u32,
    names_vary: bool,
    ambiguous_varies: bool,
    has_merged: bool,
}

impl InstanceTracker {
    pub fn new(first: ScopeHashes) -> Self {
        Self {
            first,
            anchors: [0; ANCHOR_COUNT],
            message_count: 0,
            messages_since_recurrence: u32::MAX,
            names_vary: false,
            ambiguous_varies: false,
            has_merged: false,
        }
    }

    /// Records the identifiers of one message, and returns its sensor.
    pub fn resolve_instance(&mut self, hashes: ScopeHashes) -> Instance {
        let is_recurring = hashes.ambiguous != 0 && self.record_ambiguous(hashes.ambiguous);
        let may_be_merged = hashes.ambiguous != 0 && self.ambiguous_varies && !is_recurring;
        self.names_vary |= hashes.names != self.first.names;
        let ambiguous = if is_recurring { hashes.ambiguous } else { 0 };
        let is_multiplexed = self.names_vary || is_recurring && self.ambiguous_varies;
        self.has_merged |= may_be_merged && !is_multiplexed;
        let shared_stream = if hashes.names != self.first.names {
            SharedStream::Keep
        } else if self.has_merged && is_recurring {
            SharedStream::Discard
        } else if hashes == self.first || !is_recurring {
            SharedStream::Inherit
        } else {
            SharedStream::Keep
        };
        Instance {
            hash: if is_multiplexed {
                hashes.names.wrapping_add(ambiguous) as u32
            } else {
                0
            },
            includes_ambiguous: is_recurring,
            may_be_merged,
            shared_stream,
        }
    }

    /// Returns whether values of the ambiguous identifier have recurred recently.
    fn record_ambiguous(&mut self, hash: u64) -> bool {
        self.ambiguous_varies |= self.message_count > 0 && hash != self.first.ambiguous;
        self.messages_since_recurrence = if self.anchors.contains(&hash) {
            0
        } else {
            self.messages_since_recurrence.saturating_add(1)
        };
        if (self.message_count as usize) < ANCHOR_COUNT {
            self.anchors[self.message_count as usize] = hash;
        } else if self.message_count.is_multiple_of(ANCHOR_INTERVAL) {
            self.anchors[(self.message_count / ANCHOR_INTERVAL) as usize % ANCHOR_COUNT] = hash;
        }
        self.message_count = self.message_count.wrapping_add(1);
        self.messages_since_recurrence < MAX_RECURRENCE_MESSAGES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve_ids(ids: impl IntoIterator<Item = u64>) -> Vec<u32> {
        let mut tracker = None;
        let resolve = |ambiguous| {
            let hashes = ScopeHashes {
                ambiguous,
                ..ScopeHashes::default()
            };
            tracker
                .get_or_insert_with(|| InstanceTracker::new(hashes))
                .resolve_instance(hashes)
                .hash
        };
        ids.into_iter().map(resolve).collect()
    }

    #[test]
    fn constant_id_counts_once_another_appears() {
        assert_eq!(resolve_ids([7, 7, 7, 8, 8, 7]), [0, 0, 0, 8, 8, 7]);
    }

    #[test]
    fn ids_of_500_sensors_count_from_second_round() {
        let hashes = resolve_ids((0..5000).map(|index| 1 + index % 500));
        assert!(hashes[..500].iter().all(|hash| *hash == 0));
        assert!(hashes[510..].iter().all(|hash| *hash != 0));
    }

    #[test]
    fn counter_is_ignored_again_after_accidental_repeat() {
        assert!(resolve_ids(1..5000).iter().all(|hash| *hash == 0));
        let hashes = resolve_ids([1].into_iter().chain(1..3000));
        assert!(hashes[1100..].iter().all(|hash| *hash == 0));
    }
}
