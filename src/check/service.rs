//! The service check: a robit regression of a provider's request outcomes on their features.
//!
//! A provider is evaluated by the prediction at its lowest load, so that overload alone is no
//! finding. Findings have medium severity at most.

use nalgebra::SVector;

use super::monitor::FlowStats;
use super::{Check, DeviceWindow, Workspace};
use super::{CheckSummary, Finding, Outcome, Severity};
use crate::model::beta::Beta;
use crate::model::robit::{Robit, Sample};
use crate::types::finding_kind::FindingKind;
use crate::types::record::persist_struct;
use crate::types::time::Time;

const MAX_FEATURE_SETS: usize = 128;
/// The total weight above which the outcomes of one feature set decay.
const MAX_OUTCOME_WEIGHT: f32 = 64.0;
const MIN_OUTCOMES: f32 = 30.0;
const RIDGE_PENALTY: f64 = 0.02;
/// The limit on the share of requests that are more likely to fail than to succeed.
const MAX_FAILING_SHARE: f32 = 0.15;
/// The minimum predicted success rate over all requests.
const MIN_SUCCESS_RATE: f32 = 0.75;
/// The check abstains if the lowest observed `load` is at least this, which may be overload.
const HEAVY_LOAD: u8 = 7;

/// The quantized regression input of one request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RequestFeatures {
    /// The size class of the request, from 0 to 3.
    pub size: u8,
    /// The binary logarithm of the provider's requests a second.
    pub load: u8,
    /// How many of the client's last three requests succeeded.
    pub recent: u8,
    /// The cosine similarity of the friend, contact and service sets, from 0 to 3.
    pub similarity: [u8; 3],
}

impl RequestFeatures {
    /// Quantizes the features of a request of `bytes`.
    #[inline]
    pub fn new(
        bytes: u32,
        requests_per_second: u32,
        client: &PeerSets,
        provider: &PeerSets,
    ) -> Self {
        let size = ((bytes / 32).max(1).ilog2() as u8).div_ceil(2).min(3);
        let load = requests_per_second.max(1).ilog2() as u8;
        let pairs = [
            (client.friends, provider.friends),
            (client.contacts, provider.contacts),
            (client.services, provider.services),
        ];
        Self {
            size,
            load,
            recent: 3 - (client.failures & 7).count_ones() as u8,
            similarity: pairs.map(|(a, b)| quantize_cosine(a, b)),
        }
    }

    fn to_vector(self) -> SVector<f64, 7> {
        let [friendship, contact, community] = self.similarity;
        [
            3,
            self.size,
            self.load,
            self.recent,
            friendship,
            contact,
            community,
        ]
        .map(|steps| f64::from(steps) / 3.0)
        .into()
    }
}

/// Returns the cosine similarity of two bitsets, rounded to thirds.
#[inline]
fn quantize_cosine(a: u64, b: u64) -> u8 {
    let shared = (a & b).count_ones().pow(2) * 36;
    let scale = a.count_ones() * b.count_ones();
    [1, 9, 25]
        .iter()
        .filter(|&&edge| shared > edge * scale)
        .count() as u8
}

/// A device's peers and services, as 64-bit sets of hashes.
#[derive(Clone, Copy, Debug, Default)]
pub struct PeerSets {
    /// The peers with which a connection was established.
    pub friends: u64,
    /// The peers of connection attempts in either direction.
    pub contacts: u64,
    /// The service ports of established connections.
    pub services: u64,
    /// The latest outcomes as a client. A set bit is a failure.
    failures: u8,
}

impl PeerSets {
    /// Returns the set that holds only `hash`.
    pub fn bit(hash: u64) -> u64 {
        1 << (hash.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 58)
    }

    /// Records the outcome of a request that this device sent.
    #[inline]
    pub fn record_outcome(&mut self, good: bool) {
        self.failures = self.failures << 1 | u8::from(!good);
    }
}

/// One service of one provider.
#[derive(Clone, Debug, Default)]
pub struct Service {
    /// Such as `tcp/502`, or the name that ratings give.
    pub name: String,
    /// Zero for a service that is known only from ratings.
    pub port: u16,
    samples_by_features: Vec<(RequestFeatures, Beta)>,
    coefficients: SVector<f64, 7>,
    /// The current second, its request count, and the request count of the previous second.
    load: (u64, u32, u32),
    /// The number of outcomes since the last fit.
    unfitted_count: u8,
    forecast: Forecast,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Forecast {
    outcomes: f32,
    /// The predicted success rate at `min_load`.
    success_probability: f32,
    failing_share: f32,
    min_load: u8,
}

impl Service {
    /// Creates a service without outcomes.
    pub fn new(name: String, port: u16) -> Self {
        Self {
            name,
            port,
            ..Self::default()
        }
    }

    /// Counts a request, and returns the current requests per second.
    #[inline]
    pub fn count_request(&mut self, time: Time) -> u32 {
        let (second, current, previous) = &mut self.load;
        if time.secs() > *second {
            let is_consecutive = time.secs() == *second + 1;
            *previous = if is_consecutive { *current } else { 0 };
            *current = 0;
            *second = time.secs();
        }
        *current = current.saturating_add(1);
        *current.max(previous)
    }

    /// Adds an outcome with `weight`.
    #[inline]
    pub fn record(&mut self, features: RequestFeatures, good: bool, weight: f32) {
        let index = self.find_or_insert(features);
        let record = &mut self.samples_by_features[index].1;
        if record.total() >= MAX_OUTCOME_WEIGHT {
            let decay = |count: f32| {
                if count < 1e-3 {
                    0.0
                } else {
                    count * (1.0 - weight / MAX_OUTCOME_WEIGHT)
                }
            };
            *record = Beta {
                good: decay(record.good),
                bad: decay(record.bad),
            };
        }
        record.record(good, weight);
        // Frequent feature sets move to the front, which shortens the search.
        self.samples_by_features
            .swap(index, index.saturating_sub(1));
        self.unfitted_count = self.unfitted_count.saturating_add(1);
    }

    /// Returns the index of `features`. A full list evicts the entry with the lowest weight.
    #[inline]
    fn find_or_insert(&mut self, features: RequestFeatures) -> usize {
        let samples = &mut self.samples_by_features;
        if let Some(index) = samples.iter().position(|sample| sample.0 == features) {
            return index;
        }
        if samples.len() == MAX_FEATURE_SETS {
            let evicted =
                (0..MAX_FEATURE_SETS).min_by_key(|&index| samples[index].1.total().to_bits());
            samples.remove(evicted.unwrap_or(0));
        }
        samples.push((features, Beta::default()));
        samples.len() - 1
    }

    /// Returns the outcomes of all feature sets.
    pub fn sum_outcomes(&self) -> Beta {
        self.samples_by_features
            .iter()
            .fold(Beta::default(), |sum, (_, record)| sum.merge(*record))
    }

    /// Returns the success probability for `features`, or the mean at the lowest load.
    pub fn predict(&mut self, features: Option<RequestFeatures>) -> f32 {
        let model = self.fit(60);
        features.map_or_else(
            || self.compute_forecast(&model).success_probability,
            |features| model.predict(&features.to_vector()) as f32,
        )
    }

    /// Like [`Self::predict`], but refits only after several new outcomes.
    pub fn predict_cached(&mut self, features: RequestFeatures) -> f32 {
        let model = if self.unfitted_count >= 8 {
            self.fit(10)
        } else {
            Robit {
                beta: self.coefficients,
            }
        };
        model.predict(&features.to_vector()) as f32
    }

    fn fit(&mut self, iterations: usize) -> Robit<7> {
        let mut model = Robit {
            beta: self.coefficients,
        };
        if std::mem::take(&mut self.unfitted_count) > 0 {
            let samples = self
                .samples_by_features
                .iter()
                .flat_map(|(features, record)| {
                    [(true, record.good), (false, record.bad)].map(|(good, weight)| Sample {
                        context: features.to_vector(),
                        good,
                        weight: weight.into(),
                    })
                });
            model.fit(
                &samples
                    .filter(|sample| sample.weight > 0.0)
                    .collect::<Vec<_>>(),
                RIDGE_PENALTY,
                iterations,
            );
            self.coefficients = model.beta;
        }
        model
    }

    fn compute_forecast(&self, model: &Robit<7>) -> Forecast {
        let outcomes = self.sum_outcomes().total();
        let min_load = self
            .samples_by_features
            .iter()
            .map(|(features, _)| features.load)
            .min()
            .unwrap_or(0);
        // Overload also changes the `recent` feature, so only samples at light load are used.
        let iter_light_load = || {
            self.samples_by_features
                .iter()
                .filter(|(features, _)| features.load <= min_load + 1)
        };
        let total: f32 = iter_light_load().map(|(_, record)| record.total()).sum();
        let mut forecast = Forecast {
            outcomes,
            min_load,
            ..Forecast::default()
        };
        for (features, record) in iter_light_load() {
            let share = record.total() / total;
            let at_min_load = RequestFeatures {
                load: min_load,
                ..*features
            };
            let probability = model.predict(&at_min_load.to_vector()) as f32;
            forecast.success_probability += share * probability;
            if probability < 0.5 {
                forecast.failing_share += share;
            }
        }
        forecast
    }

    /// Refits the model if needed, and evaluates the service.
    pub fn evaluate(&mut self) -> Outcome {
        let record = self.sum_outcomes();
        if record.bad < 0.05 * record.total() {
            self.forecast = Forecast {
                outcomes: record.total(),
                success_probability: record.mean(),
                ..Forecast::default()
            };
        } else if record.total() >= MIN_OUTCOMES {
            let model = self.fit(12);
            self.forecast = self.compute_forecast(&model);
        }
        let Forecast {
            outcomes,
            success_probability,
            failing_share,
            min_load,
        } = self.forecast;
        let percent = |share: f32| (100.0 * share).round();
        if outcomes < MIN_OUTCOMES || min_load >= HEAVY_LOAD {
            return Outcome::Abstain;
        }
        let detail = if (MAX_FAILING_SHARE..0.9).contains(&failing_share) {
            format!(
                "{} serves clients selectively: {}% of requests would likely fail at light load (expected under {}%)",
                self.name,
                percent(failing_share),
                percent(MAX_FAILING_SHARE)
            )
        } else if success_probability < MIN_SUCCESS_RATE {
            format!(
                "{} would answer {}% of requests at light load (expected over {}%)",
                self.name,
                percent(success_probability),
                percent(MIN_SUCCESS_RATE)
            )
        } else {
            return Outcome::Clear(success_probability);
        };
        Finding::new(FindingKind::Service, Severity::Medium, detail).into()
    }

    /// Returns the success probability at the lowest load, once there are enough outcomes.
    pub fn get_success_probability(&self) -> Option<f32> {
        (self.forecast.outcomes >= MIN_OUTCOMES).then_some(self.forecast.success_probability)
    }

    /// Describes the worst of `services`.
    pub fn summarize_state(services: &[Self]) -> CheckSummary {
        let evaluated = services
            .iter()
            .filter(|service| service.get_success_probability().is_some());
        match evaluated.min_by(|a, b| {
            a.forecast
                .success_probability
                .total_cmp(&b.forecast.success_probability)
        }) {
            Some(worst) => CheckSummary {
                observed: format!(
                    "{} would answer {:.0}% of requests at light load",
                    worst.name,
                    100.0 * worst.forecast.success_probability
                ),
                expected: format!("over {:.0}%", 100.0 * MIN_SUCCESS_RATE),
            },
            None if services.is_empty() => CheckSummary::abstain("it answers no requests"),
            None => CheckSummary::abstain("it has answered too few requests"),
        }
    }
}

persist_struct!(RequestFeatures => RequestFeaturesRecord {
    size: u8,
    load: u8,
    recent: u8,
    similarity: [u8; 3],
});

persist_struct!(PeerSets => PeerSetsRecord {
    friends: u64,
    contacts: u64,
    services: u64,
    failures: u8,
});

persist_struct!(Forecast => ForecastRecord {
    outcomes: f32,
    success_probability: f32,
    failing_share: f32,
    min_load: u8,
});

persist_struct!(Service => ServiceRecord {
    name: String,
    port: u16,
    samples_by_features: Vec<(RequestFeatures, Beta)>,
    coefficients: SVector<f64, 7>,
    load: (u64, u32, u32),
    unfitted_count: u8,
    forecast: Forecast,
});

/// The entry of the service check in the list of checks. Its state is in [`FlowStats`].
#[derive(Default)]
pub struct ServiceCheck {}

persist_struct!(ServiceCheck => ServiceCheckRecord {});

impl Check for ServiceCheck {
    fn evaluate_window(&mut self, _: &DeviceWindow<'_>, _: &mut Workspace<'_>) -> Option<Outcome> {
        None
    }

    fn summarize(&self, _: &DeviceWindow<'_>, flow_stats: Option<&FlowStats>) -> CheckSummary {
        Service::summarize_state(flow_stats.map_or(&[], |stats| &stats.services))
    }
}
