//! What `explain` and the console show of a stream.

use super::stream::Stream;
use crate::peers::{GroupId, QuantityId};

impl Stream {
    /// Returns the latest readings, oldest first.
    pub fn list_recent_readings(&self) -> Vec<f32> {
        let window = self.get_recent();
        window[window.len().saturating_sub(self.count as usize)..].into()
    }

    /// Converts `base_value`, such as its peers' median, to the unit of its readings.
    pub fn convert_from_base_unit(&self, base_value: f32) -> f32 {
        self.get_conversion().revert(base_value)
    }

    /// Returns the key of its peer sample, for a device in the configured `group`.
    pub fn get_quantity_id(&self, group: Option<GroupId>) -> QuantityId {
        QuantityId(self.peer_hash ^ group.map_or(0, |group| u32::from(group.0)))
    }
}
