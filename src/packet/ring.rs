//! The identity and the counters of a live capture ring.

use super::{Direction, InterfaceId};

/// The packets that one capture ring carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RingId {
    /// `None` for a ring that interfaces share.
    pub interface: Option<InterfaceId>,
    /// [`Direction::Unknown`] for a ring that has both.
    pub direction: Direction,
}

impl RingId {
    /// Whether it may carry packets of `interface`. `None` is any interface.
    pub fn covers(self, interface: Option<InterfaceId>) -> bool {
        self.interface.is_none() || interface.is_none() || self.interface == interface
    }
}

/// One ring's packets in some period.
#[derive(Clone, Copy, Debug, Default)]
pub struct RingCounts {
    /// The packets that reached the engine.
    pub captured_count: u64,
    /// The packets that the kernel or a full queue dropped.
    pub dropped_count: u64,
}
