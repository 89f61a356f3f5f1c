//! Groups of devices with similar traffic, found by a Gaussian mixture over their baselines.
//!
//! The mixture is fitted to baselines, never to the current window, so coordinated attackers cannot
//! form a cluster that makes their traffic look typical.

use super::QUORUM;
use crate::device::TypeId;
use crate::model::gmm::{self, MAX_CLUSTERS, Mixture, Point};
use crate::model::robust_stats::{Sample, Spread, median};

/// A window with a lower tail probability is not typical of the cluster.
const MIN_TAIL_PROBABILITY: f32 = 1e-4;
/// Every nth fit starts from new seeds, so that the cluster count can change.
const FULL_FIT_INTERVAL: u32 = 12;
const GROUP_CHANGE_WINDOWS: u8 = 60;
/// The groups of device types have the ids from this one on, above the 200 configured groups.
const FIRST_TYPE_GROUP: u8 = MAX_CLUSTERS as u8 + 200;

/// A cluster of the mixture, a device type, or a group from the config.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupId(pub u8);

impl GroupId {
    /// Returns the id of the configured group at `index`.
    pub fn named(index: u8) -> Self {
        Self(MAX_CLUSTERS as u8 + index)
    }

    /// Returns the index among the configured groups, or `None` for another kind of group.
    pub fn named_index(self) -> Option<usize> {
        if self.0 >= FIRST_TYPE_GROUP {
            return None;
        }
        usize::from(self.0).checked_sub(MAX_CLUSTERS)
    }
}

/// One device's baseline, as input to a fit.
#[derive(Clone, Copy, Debug)]
pub struct GroupMember {
    /// Its configured group, if any.
    pub named: Option<GroupId>,
    /// Its type, if any.
    pub type_id: Option<TypeId>,
    /// Its usual traffic features.
    pub traffic: Point,
    /// Its usual Bessel residual and duty cycle.
    pub shape: [f32; 2],
    /// Its usual report rate.
    pub report_rate: f32,
}

/// Statistics of one group.
#[derive(Clone, Debug, Default)]
pub struct GroupBaseline {
    /// Number of sampled devices in the group.
    pub members: usize,
    /// One bit for each cluster that has at least [`QUORUM`] of them.
    pub cluster_bits: u8,
    /// Distribution of the members' Bessel residuals, and of their duty cycles.
    pub shape: [Spread; 2],
    /// Median report rate.
    pub report_rate: f32,
    /// Remaining windows in which members may leave their baselines. A change by the majority of a
    /// group is treated as an update.
    pub change_windows_left: u8,
    /// Remaining windows in which members may report much faster, for the same reason.
    pub speedup_windows_left: u8,
}

/// Member counts of one group in one window.
#[derive(Clone, Copy, Debug, Default)]
pub struct GroupCounts {
    /// Members that sent traffic.
    pub active: u32,
    /// Members outside their own baselines.
    pub out_of_range: u32,
    /// Members above their usual report rates.
    pub reporting_fast: u32,
}

impl GroupCounts {
    fn is_majority(self, count: u32) -> bool {
        count as usize >= QUORUM && 2 * count > self.active
    }

    /// Adds the counts of `other`.
    pub fn add(&mut self, other: Self) {
        self.active += other.active;
        self.out_of_range += other.out_of_range;
        self.reporting_fast += other.reporting_fast;
    }
}

/// The fitted mixture and the baseline of each group.
#[derive(Default)]
pub struct Groups {
    mixture: Mixture,
    baselines: Vec<GroupBaseline>,
    /// The types with more than [`QUORUM`] sampled devices, sorted. Each is a group.
    types: Vec<TypeId>,
    /// Number of fits so far. A device is reassigned to a group when this changes.
    pub fits: u32,
    fitted_count: usize,
}

impl Groups {
    /// Maximum number of devices in a fit.
    pub const MAX_SAMPLE_SIZE: usize = 256;

    /// Fits the mixture to `sample`, and recomputes each group's baseline.
    pub fn fit(&mut self, sample: &[GroupMember]) {
        let points: Vec<Point> = sample.iter().map(|member| member.traffic).collect();
        let is_full_fit = self.fits.is_multiple_of(FULL_FIT_INTERVAL)
            || points.len().abs_diff(self.fitted_count) * 8 > self.fitted_count;
        self.mixture = if is_full_fit {
            Mixture::fit(&points)
        } else {
            std::mem::take(&mut self.mixture).refine(&points)
        };
        self.fitted_count = if is_full_fit {
            points.len()
        } else {
            self.fitted_count
        };
        self.fits += 1;
        self.types = find_common_types(sample);
        let clusters = Vec::from_iter(
            points
                .iter()
                .map(|point| self.mixture.assign_cluster(point)),
        );
        let assignments: Vec<_> = sample
            .iter()
            .map(|member| {
                member
                    .named
                    .or_else(|| self.assign_group(member.type_id, &member.traffic))
            })
            .collect();
        let count = assignments
            .iter()
            .flatten()
            .map(|group| usize::from(group.0) + 1)
            .max()
            .unwrap_or(0);
        self.baselines.resize_with(count, GroupBaseline::default);
        for (index, baseline) in self.baselines.iter_mut().enumerate() {
            let members = || {
                sample
                    .iter()
                    .zip(&assignments)
                    .filter(|(_, group)| **group == Some(GroupId(index as u8)))
                    .map(|(member, _)| member)
            };
            baseline.members = members().count();
            baseline.cluster_bits = 0;
            for cluster in 0..MAX_CLUSTERS {
                let key = (&Some(GroupId(index as u8)), &Some(cluster));
                let count = assignments
                    .iter()
                    .zip(&clusters)
                    .filter(|pair| *pair == key)
                    .count();
                baseline.cluster_bits |= u8::from(count >= QUORUM) << cluster;
            }
            baseline.shape =
                [0, 1].map(|feature| Spread::of(members().map(|member| member.shape[feature])));
            baseline.report_rate = median(
                &mut members()
                    .map(|member| member.report_rate)
                    .collect::<Sample>(),
            );
        }
    }

    /// Returns the group of `type_id` if it has one, or else the most likely cluster for `traffic`.
    pub fn assign_group(&self, type_id: Option<TypeId>, traffic: &Point) -> Option<GroupId> {
        if let Some(type_id) = type_id
            && let Ok(index) = self.types.binary_search(&type_id)
        {
            return Some(GroupId(FIRST_TYPE_GROUP + index as u8));
        }
        self.mixture
            .assign_cluster(traffic)
            .map(|index| GroupId(index as u8))
    }

    /// Returns the baseline of `group`, if it has more than [`QUORUM`] members.
    #[inline]
    pub fn baselines(&self, group: Option<GroupId>) -> Option<&GroupBaseline> {
        self.baselines
            .get(usize::from(group?.0))
            .filter(|baseline| baseline.members > QUORUM)
    }

    /// Returns whether `features` are typical of `group`. Clusters below the quorum are ignored.
    pub fn is_typical(&self, group: Option<GroupId>, features: &Point) -> bool {
        let cluster_bits = self
            .baselines(group)
            .map_or(0, |baseline| baseline.cluster_bits);
        let is_own_cluster = |index: usize| {
            cluster_bits & 1 << index != 0
                || group.is_some_and(|group| {
                    group.named_index().is_some() || usize::from(group.0) == index
                })
        };
        let mut clusters = self.mixture.clusters.iter().enumerate();
        clusters.any(|(index, cluster)| {
            is_own_cluster(index)
                && cluster.members >= QUORUM as f32
                && gmm::compute_tail_probability(cluster.distance(features)) > MIN_TAIL_PROBABILITY
        })
    }

    /// Updates each group's countdowns from one window's `group_counts`.
    pub fn record(&mut self, group_counts: &[GroupCounts]) {
        for (baseline, counts) in self
            .baselines
            .iter_mut()
            .zip(group_counts)
            .filter(|(_, counts)| counts.active > 0)
        {
            let update_countdown = |left: u8, count| {
                if counts.is_majority(count) {
                    GROUP_CHANGE_WINDOWS
                } else {
                    left.saturating_sub(1)
                }
            };
            baseline.change_windows_left =
                update_countdown(baseline.change_windows_left, counts.out_of_range);
            baseline.speedup_windows_left =
                update_countdown(baseline.speedup_windows_left, counts.reporting_fast);
        }
    }
}

fn find_common_types(sample: &[GroupMember]) -> Vec<TypeId> {
    let ungrouped = sample.iter().filter(|member| member.named.is_none());
    let mut ids = Vec::from_iter(ungrouped.filter_map(|member| member.type_id));
    ids.sort_unstable();
    let common = ids.chunk_by(PartialEq::eq).filter(|run| run.len() > QUORUM);
    common
        .map(|run| run[0])
        .take(usize::from(u8::MAX - FIRST_TYPE_GROUP))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::TypeTable;
    use crate::types::device_id::DeviceId;

    #[test]
    fn type_is_a_group_only_above_the_quorum() {
        let ids = [0, 1].map(DeviceId::from_index);
        let mut types = TypeTable::default();
        types.set_assignments([(ids[0], "common", None), (ids[1], "rare", None)].into_iter());
        let [common, rare] = ids.map(|id| types.classify_device(id, &Default::default(), None));
        let build_member = |index: usize| GroupMember {
            named: None,
            type_id: if index < QUORUM { rare } else { common },
            traffic: Point::repeat(1.0 + index as f32 / 100.0),
            shape: [0.0; 2],
            report_rate: 1.0,
        };
        let mut groups = Groups::default();
        groups.fit(&Vec::from_iter((0..20).map(build_member)));
        let traffic = Point::repeat(1.1);
        let group = groups.assign_group(common, &traffic);
        assert_eq!(groups.baselines(group).unwrap().members, 20 - QUORUM);
        assert_eq!(group.unwrap().named_index(), None);
        assert_eq!(
            groups.assign_group(rare, &traffic),
            groups.assign_group(None, &traffic)
        );
        assert_ne!(groups.assign_group(rare, &traffic), group);
        assert!(!groups.is_typical(group, &Point::repeat(9.0)));
    }
}
