//! The experiment of the LogisticRTrust paper: selecting providers by ratings, some of which are
//! false. The service model and Beta reputation receive the same ratings.

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use serde::Serialize;

use crate::check::service::{RequestFeatures, Service};
use crate::model::beta::Beta;
use crate::trust::Ratings;

const NODES: usize = 100;
const MALICIOUS: usize = 20;
/// Two-hour slots in one day. A provider gets `RATINGS_PER_SLOT` honest ratings in each.
const SLOTS: usize = 12;
const RATINGS_PER_SLOT: usize = 12;
/// Outcomes that the gateway observes directly in each slot.
const OBSERVED_PER_SLOT: usize = 2;
const TRIALS: usize = 200;

/// Fraction of the ratings that the malicious nodes give: 20%, 33% or 50%.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    serde::Serialize,
    serde::Deserialize,
    strum::Display,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Hostility {
    Low,
    Medium,
    High,
}

/// The false ratings that malicious nodes give.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    serde::Serialize,
    serde::Deserialize,
    strum::Display,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum RatingAttack {
    /// Always negative.
    BadMouthing,
    /// Always positive.
    BallotStuffing,
}

/// The parameters of one experiment.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct ProviderExperiment {
    /// The share of requests that are served well.
    pub service_rate: f64,
    /// Whether the outcome depends on the request's features.
    pub depends_on_context: bool,
    pub hostility: Hostility,
    pub deceit: RatingAttack,
}

/// Confusion matrix of a model's selections.
#[derive(Clone, Copy, Debug, Default)]
pub struct SelectionCounts {
    /// By whether the provider was chosen, and then by whether it served or would have served well.
    counts: [[u32; 2]; 2],
}

impl SelectionCounts {
    /// The share of chosen providers that served well. `None` if none was ever chosen.
    pub fn get_success_rate(&self) -> Option<f64> {
        compute_good_share(self.counts[1])
    }

    /// The fraction of rejected providers that would have served well.
    pub fn get_bypass_rate(&self) -> Option<f64> {
        compute_good_share(self.counts[0])
    }

    /// The share of all choices that were wrong.
    pub fn get_error_rate(&self) -> f64 {
        f64::from(self.counts[1][0] + self.counts[0][1])
            / f64::from(self.counts.iter().flatten().sum::<u32>())
    }
}

fn compute_good_share([bad, good]: [u32; 2]) -> Option<f64> {
    (bad + good > 0).then(|| f64::from(good) / f64::from(bad + good))
}

/// A provider's true behaviour: it serves a request well if a noisy linear utility exceeds
/// `threshold`.
struct ProviderModel {
    coefficients: [f64; 5],
    threshold: f64,
}

impl ProviderModel {
    fn new(market: &ProviderExperiment, rng: &mut Pcg64Mcg) -> Self {
        let strength = f64::from(u8::from(market.depends_on_context));
        let coefficients =
            [-1.0, -1.0, 1.0, 1.0, 1.0].map(|sign: f64| strength * sign * rng.random::<f64>());
        let mut provider = Self {
            coefficients,
            threshold: 0.0,
        };
        let mut utilities: Vec<f64> = (0..500)
            .map(|_| provider.sample_utility(sample_features(rng), rng))
            .collect();
        utilities.sort_by(f64::total_cmp);
        provider.threshold = utilities[((1.0 - market.service_rate) * 500.0) as usize];
        provider
    }

    fn sample_utility(
        &self,
        RequestFeatures {
            size,
            load,
            similarity: [friendship, contact, community],
            ..
        }: RequestFeatures,
        rng: &mut Pcg64Mcg,
    ) -> f64 {
        let parts = [size, load, friendship, contact, community]
            .into_iter()
            .zip(self.coefficients);
        parts
            .map(|(steps, coefficient)| f64::from(steps) * coefficient)
            .sum::<f64>()
            + 0.3 * rng.sample::<f64, _>(rand_distr::StandardNormal)
    }

    fn serve(&self, rng: &mut Pcg64Mcg) -> (RequestFeatures, bool) {
        let features = sample_features(rng);
        (
            features,
            self.sample_utility(features, rng) > self.threshold,
        )
    }
}

fn sample_features(rng: &mut Pcg64Mcg) -> RequestFeatures {
    let mut steps = || rng.random_range(0..4);
    RequestFeatures {
        size: steps(),
        load: steps(),
        recent: 3,
        similarity: [steps(), steps(), steps()],
    }
}

impl ProviderExperiment {
    /// Returns the choices of the service model, and those of Beta reputation.
    pub fn run(&self, seed: u64) -> (SelectionCounts, SelectionCounts) {
        let mut rng = Pcg64Mcg::seed_from_u64(seed);
        let mut providers: Vec<_> = (0..NODES)
            .map(|_| {
                (
                    ProviderModel::new(self, &mut rng),
                    Service::default(),
                    Beta::default(),
                )
            })
            .collect();
        let mut ratings = Ratings::default();
        let mut beta_ratings = Ratings::default();
        let malicious_share = [0.2, 1.0 / 3.0, 0.5][self.hostility as usize];
        for index in (0..SLOTS * NODES).map(|step| step % NODES) {
            let (provider, service, record) = &mut providers[index];
            for _ in 0..OBSERVED_PER_SLOT {
                let (features, good) = provider.serve(&mut rng);
                service.record(features, good, 1.0);
                record.record(good, 1.0);
            }
            for _ in 0..(RATINGS_PER_SLOT as f64 / (1.0 - malicious_share)) as usize {
                let (features, good) = provider.serve(&mut rng);
                let is_malicious = rng.random_bool(malicious_share);
                let reporter = rng
                    .random_range(if is_malicious {
                        0..MALICIOUS
                    } else {
                        MALICIOUS..NODES
                    })
                    .to_string();
                let rating = if is_malicious {
                    self.deceit == RatingAttack::BallotStuffing
                } else {
                    good
                };
                ratings.apply(&reporter, service, features, rating);
                record.record(
                    rating,
                    beta_ratings
                        .compute_weight(&reporter, rating, Some(record.mean()))
                        .unwrap_or(0.0),
                );
            }
        }
        let mut robit = SelectionCounts::default();
        let mut beta = SelectionCounts::default();
        for index in (0..TRIALS * NODES).map(|step| step % NODES) {
            let (provider, service, record) = &mut providers[index];
            let (features, good) = provider.serve(&mut rng);
            robit.counts[usize::from(service.predict(Some(features)) > 0.5)][usize::from(good)] +=
                1;
            beta.counts[usize::from(record.mean() > 0.5)][usize::from(good)] += 1;
        }
        (robit, beta)
    }
}
