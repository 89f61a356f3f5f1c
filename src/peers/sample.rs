//! Samples of the streams that measure one quantity, for comparing a stream with its peers.
//!
//! Each sample is a bottom-k sample: the devices with the lowest identity hashes. A device has one
//! entry regardless of its stream count, and all summaries are medians.

use std::time::Duration;

use ahash::HashMap;

use super::QUORUM;
use crate::model::robust_stats::{Spread, fast_min, update_median};
use crate::types::time::Time;

const MAX_SAMPLE_SIZE: usize = 128;
const MAX_QUANTITIES: usize = 4096;
/// An observation expires after this many of its stream's intervals, within the next two bounds.
const TIMEOUT_INTERVALS: f32 = 4.0;
const MIN_TIMEOUT_SECONDS: f32 = 60.0;
const MAX_AGE: Duration = Duration::from_hours(2);

/// A hash of a quantity's name, and of the named group that its device is in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct QuantityId(pub u32);

/// One stream's state at the end of a window.
#[derive(Clone, Copy, Debug)]
pub struct PeerObservation {
    /// A hash of its device's identity.
    pub identity_hash: u32,
    /// Time of its latest reading.
    pub time: Time,
    /// Mean seconds between its readings.
    pub interval: f32,
    /// Its latest reading.
    pub value: f32,
    /// Its latest change.
    pub trend: f32,
    /// Its usual upper bound of the high-band level.
    pub noise_floor: f32,
    /// Its offset from the sample median, minus its usual offset.
    pub deviation: f32,
    /// Whether it has neither noise nor a step change.
    pub is_normal: bool,
    /// Whether its value is not frozen.
    pub moving: bool,
}

/// The sampled observations of one quantity, and their summary.
#[derive(Debug, Default)]
pub struct PeerSample {
    /// Sorted by identity hash.
    observations: Vec<PeerObservation>,
    /// Distribution of the values. All summaries cover only the normal observations.
    pub level: Spread,
    /// Distribution of the deviations.
    pub deviation: Spread,
    /// Median latest change.
    pub trend: f32,
    /// Median noise floor.
    pub noise_floor: f32,
    /// Number of normal observations.
    pub normal_count: usize,
    /// Number of normal observations that are not frozen.
    pub moving_count: usize,
    changed: bool,
}

impl PeerSample {
    /// Returns the number of sampled devices.
    pub fn len(&self) -> usize {
        self.observations.len()
    }

    /// Returns whether no device is sampled.
    pub fn is_empty(&self) -> bool {
        self.observations.is_empty()
    }

    /// Returns whether the sample is large enough to compare a member with.
    #[inline]
    pub fn has_quorum(&self) -> bool {
        self.normal_count >= QUORUM && self.len() > QUORUM
    }

    /// Returns whether `identity_hash` is low enough to be in the sample.
    #[inline]
    pub fn accepts_identity(&self, identity_hash: u32) -> bool {
        self.observations
            .get(MAX_SAMPLE_SIZE - 1)
            .is_none_or(|last| identity_hash <= last.identity_hash)
    }

    /// Returns the number of other devices with a normal observation at or after `since`, if they
    /// are a quorum and a majority of the devices observed since then.
    pub fn count_contradicting_peers(&self, identity_hash: u32, since: Time) -> Option<usize> {
        let recent = || {
            self.observations.iter().filter(|observation| {
                observation.identity_hash != identity_hash && observation.time >= since
            })
        };
        let normal_count = recent().filter(|observation| observation.is_normal).count();
        (normal_count >= QUORUM && 2 * normal_count > recent().count()).then_some(normal_count)
    }

    fn insert_observation(&mut self, observation: PeerObservation) {
        match self
            .observations
            .binary_search_by_key(&observation.identity_hash, |existing| {
                existing.identity_hash
            }) {
            Ok(index) => self.observations[index] = observation,
            Err(index) if index < MAX_SAMPLE_SIZE => {
                self.observations.truncate(MAX_SAMPLE_SIZE - 1);
                self.observations.insert(index, observation);
            }
            Err(_) => {}
        }
    }

    fn summarize(&mut self, now: Time) {
        self.observations.retain(|observation| {
            let age = now.secs_since(observation.time);
            age < MIN_TIMEOUT_SECONDS
                || age
                    < fast_min(
                        MAX_AGE.as_secs_f32(),
                        TIMEOUT_INTERVALS * observation.interval,
                    )
        });
        let [values, deviations, trends, noise_floors] = &mut [[0.0; MAX_SAMPLE_SIZE]; 4];
        let mut count = 0;
        self.moving_count = 0;
        for observation in self
            .observations
            .iter()
            .filter(|observation| observation.is_normal)
        {
            values[count] = observation.value;
            deviations[count] = observation.deviation;
            trends[count] = observation.trend;
            noise_floors[count] = observation.noise_floor;
            count += 1;
            self.moving_count += usize::from(observation.moving);
        }
        self.normal_count = count;
        if count >= QUORUM {
            self.level.update(&mut values[..count]);
            self.deviation.update(&mut deviations[..count]);
            self.trend = update_median(&mut trends[..count], self.trend);
            self.noise_floor = update_median(&mut noise_floors[..count], self.noise_floor);
        }
    }
}

/// The sample of every quantity.
#[derive(Default)]
pub struct PeerSamples {
    samples: HashMap<QuantityId, PeerSample>,
    changed: Vec<QuantityId>,
    /// Observations dropped because `MAX_QUANTITIES` was reached.
    pub rejected_count: u64,
}

impl PeerSamples {
    /// Returns the sample of `quantity`.
    #[inline]
    pub fn get(&self, quantity: QuantityId) -> Option<&PeerSample> {
        self.samples.get(&quantity)
    }

    /// Adds or replaces a device's observation of `quantity`.
    pub fn add_observation(&mut self, quantity: QuantityId, observation: PeerObservation) {
        if self.samples.len() >= MAX_QUANTITIES && !self.samples.contains_key(&quantity) {
            self.rejected_count += 1;
            return;
        }
        let sample = self.samples.entry(quantity).or_default();
        sample.insert_observation(observation);
        if !std::mem::replace(&mut sample.changed, true) {
            self.changed.push(quantity);
        }
    }

    /// Recomputes the summaries of the samples that have changed.
    pub fn summarize(&mut self, now: Time) {
        for quantity in self.changed.drain(..) {
            if let Some(sample) = self.samples.get_mut(&quantity) {
                sample.changed = false;
                sample.summarize(now);
            }
        }
    }

    /// Removes the samples that have no observation within `MAX_AGE`.
    pub fn prune(&mut self, now: Time) {
        self.samples.retain(|_, sample| {
            sample
                .observations
                .iter()
                .any(|observation| now.since(observation.time) < MAX_AGE)
        });
    }
}
