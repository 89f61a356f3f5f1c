//! The mapping from device ids to shards. It never depends on the number of threads.

use crate::types::device_id::DeviceId;

/// The state of this many devices fits in the cache of one small core.
pub(super) const DEVICES_PER_SHARD: usize = 128;

#[inline]
pub(super) fn get_shard_index(id: DeviceId) -> usize {
    id.index() / DEVICES_PER_SHARD
}

/// Returns the device's index within its shard.
#[inline]
pub(super) fn get_slot(id: DeviceId) -> usize {
    id.index() % DEVICES_PER_SHARD
}
