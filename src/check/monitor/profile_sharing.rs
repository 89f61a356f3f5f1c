//! Lets a new device start from the endpoints of its type.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Monitor;
use crate::device::TypeId;
use crate::device::profile::Endpoint;
use crate::types::device_id::DeviceId;
use crate::types::endpoint::{EndpointDirection, ProfileStatus};
use crate::types::time::Time;

/// The other devices of a type that it takes to show what is normal for that type.
pub(super) const MIN_TYPE_PEERS: usize = 2;
const MAX_TYPE_PEERS: usize = 8;
/// A new unit whose endpoints are all usual for its type is stable after this long.
const INHERITED_LEARNING_TIME: Duration = Duration::from_secs(3600);

impl Monitor<'_> {
    /// Gives each device that is still learning the endpoints that most stable devices of its type have.
    pub(super) fn share_profiles(&mut self, now: Time) {
        let mut stable_ids: BTreeMap<TypeId, Vec<DeviceId>> = BTreeMap::new();
        let mut learning_ids = Vec::new();
        for device in self
            .devices
            .iter()
            .filter(|device| !self.containments.contains(device.id))
        {
            match (
                device.type_id,
                self.state
                    .get_profile(device.id)
                    .map(|profile| profile.status),
            ) {
                (Some(type_id), Some(ProfileStatus::Stable)) => {
                    stable_ids.entry(type_id).or_default().push(device.id)
                }
                (Some(type_id), Some(ProfileStatus::Learning)) => {
                    learning_ids.push((type_id, device.id))
                }
                _ => {}
            }
        }
        let mut common_endpoints: BTreeMap<TypeId, Vec<Endpoint>> = BTreeMap::new();
        for (type_id, id) in learning_ids {
            let Some(peer_ids) = stable_ids
                .get(&type_id)
                .filter(|ids| ids.len() >= MIN_TYPE_PEERS)
            else {
                continue;
            };
            let common = common_endpoints
                .entry(type_id)
                .or_insert_with(|| self.find_common_endpoints(peer_ids));
            let profile = &mut self.state.get_stats_mut(id).profile;
            let is_typical = profile
                .endpoints()
                .iter()
                .all(|own| common.iter().any(|other| other.is_same_service(own)));
            for endpoint in common
                .iter()
                .filter(|endpoint| endpoint.direction == EndpointDirection::Out)
            {
                profile.inherit_endpoint(endpoint, now);
            }
            if is_typical && profile.get_age(now) >= INHERITED_LEARNING_TIME {
                profile.status = ProfileStatus::Stable;
            }
        }
    }

    fn find_common_endpoints(&self, ids: &[DeviceId]) -> Vec<Endpoint> {
        let profiles = Vec::from_iter(
            ids.iter()
                .take(MAX_TYPE_PEERS)
                .filter_map(|&id| self.state.get_profile(id)),
        );
        let mut common: Vec<Endpoint> = Vec::new();
        for endpoint in profiles.iter().flat_map(|profile| profile.iter_accepted()) {
            let users = profiles.iter().filter(|profile| {
                profile
                    .iter_accepted()
                    .any(|other| other.is_same_service(endpoint))
            });
            if 2 * users.count() > profiles.len()
                && !common.iter().any(|known| known.is_same_service(endpoint))
            {
                common.push(endpoint.clone());
            }
        }
        common
    }
}
