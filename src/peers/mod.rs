//! Peer groups of devices and of streams, and their statistics.

mod groups;
mod sample;

pub use self::groups::{GroupBaseline, GroupCounts, GroupId, GroupMember, Groups};
pub use self::sample::{PeerObservation, PeerSample, PeerSamples, QuantityId};

/// Minimum number of peers needed to confirm or contradict a device's behaviour.
pub const QUORUM: usize = 5;
