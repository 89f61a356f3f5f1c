//! The sorted list of devices. A view takes a fifth of the memory of a device's whole state, so
//! each is built only when it is consumed.

use std::collections::BTreeMap;

use super::Engine;
use super::view::{self, DeviceRef, DeviceView};
use crate::device::Device;
use crate::trust::State;
use crate::types::device_id::DeviceId;

/// The listed devices, worst first.
pub struct DeviceList<'a> {
    engine: &'a Engine,
    rows: Vec<(DeviceId, State)>,
    /// The secondary records that are counted with their primary one.
    secondaries: BTreeMap<DeviceId, Vec<&'a Device>>,
}

impl Engine {
    /// Lists all devices.
    pub fn list_devices(&self) -> DeviceList<'_> {
        let get_key = |device: DeviceRef<'_>| {
            (
                view::get_sort_key(
                    device.get_state(),
                    device.state.trust.score,
                    device.format_id(),
                ),
                device.device.id,
            )
        };
        let mut keys: Vec<_> = self
            .iter_devices()
            .filter(DeviceRef::is_listed)
            .map(get_key)
            .collect();
        keys.sort_unstable();
        DeviceList {
            engine: self,
            rows: keys.iter().map(|&((state, ..), id)| (id, state)).collect(),
            secondaries: self.group_unlisted_secondaries(),
        }
    }

    /// Groups the secondary records that have no row of their own by their primary record.
    pub(super) fn group_unlisted_secondaries(&self) -> BTreeMap<DeviceId, Vec<&Device>> {
        let devices = &self.tracker.devices;
        let mut secondaries: BTreeMap<DeviceId, Vec<&Device>> = BTreeMap::new();
        for &id in &devices.secondary_ids {
            if !self.get_device(id).is_some_and(|device| device.is_listed()) {
                secondaries
                    .entry(devices[id].primary_id.unwrap_or(id))
                    .or_default()
                    .push(&devices[id]);
            }
        }
        secondaries
    }
}

impl DeviceList<'_> {
    /// Iterates over the states of the rows.
    pub fn states(&self) -> impl ExactSizeIterator<Item = State> {
        self.rows.iter().map(|&(_, state)| state)
    }

    /// Iterates over the rows.
    pub fn views(&self) -> impl Iterator<Item = DeviceView> {
        self.rows.iter().enumerate().filter_map(|(index, (id, _))| {
            if let Some((later_id, _)) = self.rows.get(index + 2) {
                self.engine.shards.prefetch(*later_id);
            }
            let secondaries = self.secondaries.get(id).map_or(&[][..], Vec::as_slice);
            Some(self.engine.get_device(*id)?.build_view(secondaries))
        })
    }
}
