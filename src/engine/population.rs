//! The models that are fitted to all devices together.

use super::shard::ShardOutput;
use super::shard_set::ShardSet;
use crate::check::Context;
use crate::config::Config;
use crate::device::DeviceTable;
use crate::model::bessel::BesselTemplates;
use crate::model::random_neural_network::{self as rnn, Entity, Field};
use crate::peers::{GroupCounts, GroupMember, Groups, PeerSamples, QUORUM};
use crate::trust::Ratings;
use crate::types::device_id::DeviceId;
use crate::types::time::Time;

/// Peer groups are fitted again after this many windows with traffic.
const REFIT_WINDOWS: u32 = 30;
/// 2^64 divided by the golden ratio. Multiplying by it spreads consecutive indices evenly.
const FIBONACCI_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// The peer groups, the peer samples and the Random Neural Network.
pub(super) struct Population {
    templates: BesselTemplates,
    pub groups: Groups,
    pub peer_samples: PeerSamples,
    windows_since_fit: u32,
    learned_count_at_fit: usize,
    /// Indexed by device, like `fields`.
    entities: Vec<Option<Entity>>,
    pub fields: Vec<Field>,
    /// Whether `fields` must be computed again.
    pub is_network_stale: bool,
}

impl Population {
    pub fn new(config: &Config) -> Self {
        Self {
            templates: BesselTemplates::new(config.frames.slots),
            groups: Groups::default(),
            peer_samples: PeerSamples::default(),
            windows_since_fit: 0,
            learned_count_at_fit: 0,
            entities: Vec::new(),
            fields: Vec::new(),
            is_network_stale: false,
        }
    }

    pub fn build_context<'a>(&'a self, config: &'a Config, now: Time) -> Context<'a> {
        Context {
            now,
            config,
            templates: &self.templates,
            groups: &self.groups,
            peer_samples: &self.peer_samples,
        }
    }

    pub fn set_entity(&mut self, id: DeviceId, entity: Option<Entity>) {
        if self.entities.len() <= id.index() {
            self.entities.resize(id.index() + 1, None);
        }
        self.entities[id.index()] = entity;
        self.is_network_stale = true;
    }

    /// Merges what the shards have observed in the window that has just ended.
    pub fn merge_outputs<'a>(
        &mut self,
        outputs: impl Iterator<Item = &'a mut ShardOutput>,
        now: Time,
    ) {
        let mut totals: Vec<GroupCounts> = Vec::new();
        for output in outputs {
            for (quantity, observation) in std::mem::take(&mut output.observations) {
                self.peer_samples.add_observation(quantity, observation);
            }
            totals.resize(
                totals.len().max(output.group_counts.len()),
                GroupCounts::default(),
            );
            for (total, counts) in totals.iter_mut().zip(output.group_counts.drain(..)) {
                total.add(counts);
            }
        }
        self.peer_samples.summarize(now);
        self.groups.record(&totals);
    }

    /// Fits the peer groups to a sample of the devices, if that is due.
    pub fn refit_groups(&mut self, devices: &DeviceTable, shards: &ShardSet, config: &Config) {
        let learned_count: usize = shards.iter().map(|shard| shard.learned_count).sum();
        self.windows_since_fit += 1;
        let is_due = self.windows_since_fit >= REFIT_WINDOWS
            || learned_count >= 2 * self.learned_count_at_fit;
        if learned_count <= QUORUM || !is_due {
            return;
        }
        self.windows_since_fit = 0;
        self.learned_count_at_fit = learned_count;
        let max_hash = u64::MAX / learned_count.div_ceil(Groups::MAX_SAMPLE_SIZE) as u64;
        let sample: Vec<GroupMember> = devices
            .iter()
            .filter(|device| {
                (device.id.index() as u64).wrapping_mul(FIBONACCI_MULTIPLIER) <= max_hash
            })
            .filter_map(|device| {
                shards
                    .get_state(device.id)?
                    .to_member(config.learning.frames)
            })
            .take(2 * Groups::MAX_SAMPLE_SIZE)
            .collect();
        self.groups.fit(&sample);
    }

    /// Solves the Random Neural Network, if its inputs have changed.
    pub fn solve_network(&mut self, ratings: &Ratings) {
        if std::mem::take(&mut self.is_network_stale) {
            let votes: Vec<_> = ratings
                .iter_votes()
                .filter(|vote| vote.from.max(vote.to) < self.entities.len())
                .collect();
            rnn::solve(&self.entities, &votes, &mut self.fields);
        }
    }
}
