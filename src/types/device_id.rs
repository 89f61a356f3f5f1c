//! Handles to device records.

use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

/// An index into the device table in the high 24 bits, and a generation in the low 8 bits.
///
/// The generation distinguishes a removed device from the next device at the same index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeviceId(NonZeroU32);

impl DeviceId {
    /// The number of distinct indices.
    pub const MAX_COUNT: usize = 1 << 24;

    /// The id of the first generation at `index`.
    pub fn from_index(index: usize) -> Self {
        Self(NonZeroU32::MIN | (index as u32) << 8)
    }

    /// The index into the device table.
    #[inline]
    pub fn index(self) -> usize {
        (self.0.get() >> 8) as usize
    }

    /// Whether this id has a later generation than `other`, which has the same index.
    #[inline]
    pub fn is_newer_than(self, other: Self) -> bool {
        self.0.get().wrapping_sub(other.0.get()) as i8 > 0
    }

    /// The id with the same index and the next generation. Generations are odd, so no id is zero.
    #[must_use]
    pub fn get_next_generation(self) -> Self {
        Self(Self::from_index(self.index()).0 | u32::from((self.0.get() as u8).wrapping_add(2)))
    }
}
