//! Reads of the device table in slices of bounded size, so that a live agent can process packets
//! between them.

use std::time::Duration;

use super::{DeviceMetrics, DeviceRef, DeviceReport, DeviceView, Engine};
use crate::trust::State;
use crate::types::address::Identity;
use crate::types::device_id::DeviceId;

/// A view slice has this many of the engine's slices: 1,024 devices.
const SLICES_PER_VIEW_SLICE: usize = 8;

/// The fields of a listed device that the metrics count and rank by.
#[derive(Clone, Copy, Debug)]
pub struct DeviceScore {
    /// The device.
    pub id: DeviceId,
    /// Its state.
    pub state: State,
    /// Its trust score.
    pub trust: f32,
    /// Whether the firewall has confirmed its containment.
    pub is_enforced: bool,
    /// The time since its last packet.
    pub idle_time: Duration,
}

impl Engine {
    /// Returns the number of slices that the methods below take an index of.
    pub fn get_view_slice_count(&self) -> usize {
        self.get_slice_count().div_ceil(SLICES_PER_VIEW_SLICE)
    }

    /// Describes the listed devices in `slice`.
    pub fn get_device_views(&self, slice: usize) -> Vec<DeviceView> {
        let secondaries = self.group_unlisted_secondaries();
        let build_view = |device: DeviceRef<'_>| {
            device.build_view(
                secondaries
                    .get(&device.device.id)
                    .map_or(&[], Vec::as_slice),
            )
        };
        self.iter_listed(slice).map(build_view).collect()
    }

    /// Returns the scores of the listed devices in `slice`.
    pub fn get_device_scores(&self, slice: usize) -> Vec<DeviceScore> {
        let get_score = |device: DeviceRef<'_>| DeviceScore {
            id: device.device.id,
            state: device.get_state(),
            trust: device.state.trust.score,
            is_enforced: device.is_enforced(),
            idle_time: self.clock.now().since(device.device.last_seen),
        };
        self.iter_listed(slice).map(get_score).collect()
    }

    /// Returns the metrics of those `ids` that still exist.
    pub fn get_metrics_by_id(&self, ids: &[DeviceId]) -> Vec<DeviceMetrics> {
        let devices = ids.iter().filter_map(|&id| self.get_device(id));
        devices.map(|device| device.build_metrics()).collect()
    }

    /// Returns the metrics of the devices that `names` resolve to.
    pub fn get_metrics_by_name(&self, names: &[&str]) -> Vec<DeviceMetrics> {
        let resolve = |name: &&str| self.tracker.devices.resolve(&self.config, name).ok();
        self.get_metrics_by_id(&names.iter().filter_map(resolve).collect::<Vec<_>>())
    }

    /// Returns the part in `slice` of an evenly spaced sample of about `sample_size` devices.
    pub fn sample_device_metrics(&self, slice: usize, sample_size: usize) -> Vec<DeviceMetrics> {
        // An odd stride avoids aliasing with device types that alternate in the table.
        let stride = self.device_count().div_ceil(sample_size) | 1;
        self.iter_listed(slice)
            .filter(|device| device.device.id.index().is_multiple_of(stride))
            .map(|device| device.build_metrics())
            .collect()
    }

    /// Returns this gateway's reports to the fleet on the devices in `slice`.
    pub fn get_device_reports(&self, slice: usize) -> Vec<(Identity, DeviceReport)> {
        let devices = self.iter_view_slice(slice);
        devices.filter_map(|device| device.build_report()).collect()
    }

    /// Iterates over the devices in `slice` that have a row in lists.
    pub fn iter_listed(&self, slice: usize) -> impl Iterator<Item = DeviceRef<'_>> {
        self.iter_view_slice(slice).filter(DeviceRef::is_listed)
    }

    fn iter_view_slice(&self, slice: usize) -> impl Iterator<Item = DeviceRef<'_>> {
        let first = slice * SLICES_PER_VIEW_SLICE;
        (first..first + SLICES_PER_VIEW_SLICE).flat_map(|index| self.iter_slice(index))
    }
}
