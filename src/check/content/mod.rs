//! Checks whether a device's readings are still those of a real sensor. A stream is one number that
//! one device reports repeatedly.
//!
//! Noise and false data have high severity only while enough peers contradict them. Every other
//! finding, and every finding about a sensor without peers, only alerts.

mod baseline;
mod budget;
mod check;
mod drift;
mod evaluate;
mod fault;
mod identity;
mod instance;
mod reading;
mod replay;
mod step_change;
mod stream;
mod table;
mod verdict;
mod view;

pub use self::budget::StreamBudget;
use self::replay::ReplayDetector;
pub use self::stream::{Origin, Stream};
use self::table::Lookup;
use super::Finding;
use crate::types::record::persist_struct;

/// The content check of one device. The fields that each reading touches come first.
#[derive(Clone, Debug, Default)]
#[repr(C)]
pub struct Content {
    /// In the order of their creation.
    pub streams: Vec<Stream>,
    /// The number of values taken from its payloads.
    pub readings: u64,
    /// Whether it reports through TLS or DTLS.
    pub encrypted: bool,
    /// The expected index of the next stream, since devices repeat their field order.
    cursor: u8,
    replay: ReplayDetector,
    /// One line for each stream.
    labels: String,
    /// Allocated only for a device with many streams, skipped streams or identifiers.
    lookup: Option<Box<Lookup>>,
    /// The latest finding. It holds until its stream is evaluated again.
    active_finding: Option<Box<Finding>>,
}

// Identities are not saved. Each stream's next reading restores its own.
persist_struct!(Content => ContentRecord {
    streams: Vec<Stream>,
    readings: u64,
    encrypted: bool,
    cursor: u8,
    replay: ReplayDetector,
    labels: String,
    active_finding: Option<Box<Finding>>,
    ..Self::default()
});

impl Content {
    /// Iterates over the streams and their labels.
    pub fn iter_labelled(&self) -> impl Iterator<Item = (&str, &Stream)> {
        self.labels.lines().zip(&self.streams)
    }

    /// Prefetches the first streams.
    #[inline]
    pub fn prefetch(&self) {
        const PREFETCHED_STREAMS: usize = 4;
        let length = size_of::<Stream>() * self.streams.len().min(PREFETCHED_STREAMS);
        crate::types::prefetch::prefetch(&self.streams, 0, length);
    }
}
