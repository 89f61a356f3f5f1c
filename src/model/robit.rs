//! Robit regression with four degrees of freedom, fitted by EM, after LogisticRTrust (4.4.5).
//!
//! The heavy tails of the t distribution treat a few contrary outcomes, such as false ratings, as
//! outliers. Prediction uses the same distribution as the fit. The outcomes of a provider that
//! never fails are separable, so the fit needs a ridge penalty.

use nalgebra::{SMatrix, SVector};

const DEGREES_OF_FREEDOM: f64 = 4.0;
/// Beyond this magnitude the tail probabilities are lost to rounding.
const MAX_LINEAR_PREDICTOR: f64 = 60.0;

/// A group of identical observations.
#[derive(Clone, Copy, Debug)]
pub struct Sample<const N: usize> {
    /// Feature vector.
    pub context: SVector<f64, N>,
    /// Whether the outcome was good.
    pub good: bool,
    /// Total weight of the observations.
    pub weight: f64,
}

/// A regression model over `N` features.
#[derive(Clone, Copy, Debug)]
pub struct Robit<const N: usize> {
    /// Regression coefficients.
    pub beta: SVector<f64, N>,
}

impl<const N: usize> Default for Robit<N> {
    fn default() -> Self {
        Self {
            beta: SVector::zeros(),
        }
    }
}

impl<const N: usize> Robit<N> {
    /// Runs at most `iterations` EM steps from the current coefficients, with the penalty `ridge`.
    pub fn fit(&mut self, samples: &[Sample<N>], ridge: f64, iterations: usize) {
        for _ in 0..iterations {
            let (mut normal, mut moment) =
                (SMatrix::<f64, N, N>::identity() * ridge, SVector::zeros());
            for sample in samples {
                let q = sample
                    .context
                    .dot(&self.beta)
                    .clamp(-MAX_LINEAR_PREDICTOR, MAX_LINEAR_PREDICTOR);
                let sign = if sample.good { 1.0 } else { -1.0 };
                let tail = cdf6(sign * q * (1.0 + 2.0 / DEGREES_OF_FREEDOM).sqrt()).max(1e-15);
                let omega = sample.weight * tail / cdf4(sign * q).max(1e-15);
                let latent = q + sign * pdf4(q) / tail;
                normal += sample.context * sample.context.transpose() * omega;
                moment += sample.context * (omega * latent);
            }
            let Some(cholesky) = normal.cholesky() else {
                return;
            };
            let before = std::mem::replace(&mut self.beta, cholesky.solve(&moment));
            if (self.beta - before).amax() < 1e-8 {
                return;
            }
        }
    }

    /// Returns the probability of a good outcome.
    pub fn predict(&self, context: &SVector<f64, N>) -> f64 {
        cdf4(context.dot(&self.beta))
    }
}

/// CDF of the t distribution with 4 degrees of freedom. The closed forms are many times faster than
/// the general function.
fn cdf4(t: f64) -> f64 {
    let x = t / (4.0 + t * t).sqrt();
    0.5 + 0.25 * x * (3.0 - x * x)
}

fn cdf6(t: f64) -> f64 {
    let x = t / (6.0 + t * t).sqrt();
    let c = 6.0 / (6.0 + t * t);
    0.5 + 0.5 * x * (1.0 + c / 2.0 + 0.375 * c * c)
}

fn pdf4(t: f64) -> f64 {
    let base = 1.0 + t * t / 4.0;
    0.375 / (base * base * base.sqrt())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_samples(outcomes: [u8; 12]) -> Vec<Sample<2>> {
        (0..12)
            .map(|k| Sample {
                context: [1.0, k as f64 / 11.0].into(),
                good: outcomes[k] == 1,
                weight: 1.0,
            })
            .collect()
    }

    #[test]
    fn fit_matches_reference_coefficients() {
        let mut model = Robit::default();
        model.fit(
            &build_samples([0, 0, 0, 1, 0, 0, 1, 0, 1, 1, 1, 1]),
            0.0,
            10_000,
        );
        assert!(
            (model.beta - SVector::from([-2.22479, 4.41581])).amax() < 1e-4,
            "{}",
            model.beta
        );
    }

    #[test]
    fn closed_forms_match_general_t_distribution() {
        use statrs::distribution::{Continuous, ContinuousCDF, StudentsT};
        let [four, six] = [4.0, 6.0].map(|freedom| StudentsT::new(0.0, 1.0, freedom).unwrap());
        for t in [-40.0, -3.0, -0.2, 0.0, 1.5, 25.0] {
            for (actual, expected) in [
                (cdf4(t), four.cdf(t)),
                (cdf6(t), six.cdf(t)),
                (pdf4(t), four.pdf(t)),
            ] {
                assert!(
                    (actual / expected - 1.0).abs() < 1e-6,
                    "at {t}: {actual} against {expected}"
                );
            }
        }
    }

    #[test]
    fn prediction_uses_t_distribution() {
        let model = Robit {
            beta: [2.132].into(),
        };
        assert!((model.predict(&[1.0].into()) - 0.95).abs() < 1e-4);
    }

    #[test]
    fn ridge_bounds_coefficients_of_separable_data() {
        let mut model = Robit::default();
        model.fit(&build_samples([1; 12]), 0.1, 10_000);
        assert!(model.beta.amax() < 5.0 && model.predict(&[1.0, 0.5].into()) > 0.95);
    }
}
