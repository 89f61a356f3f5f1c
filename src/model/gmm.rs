//! A Gaussian mixture over four features, fitted by EM (15–24).
//!
//! The cluster count minimises the Davies–Bouldin index. That index is undefined for one cluster,
//! so the selected mixture must also have a lower BIC than a single Gaussian. A point is scored by
//! the chi-square tail of its Mahalanobis distance, because a density (26) is not a probability.
//!
//! Features are assumed to be on a log scale, so that one variance floor suits every network.

use nalgebra::{Matrix4, Vector4};
use statrs::distribution::{ChiSquared, ContinuousCDF};

/// A feature vector.
pub type Point = Vector4<f32>;

/// Maximum number of mixture components.
pub const MAX_CLUSTERS: usize = 8;
/// Added to each variance, because identical devices would give a singular covariance.
const VARIANCE_FLOOR: f32 = 0.01;
const MAX_ITERATIONS: usize = 30;
const MIN_LOG_RESPONSIBILITY: f32 = -20.0;
/// The gain in mean log-likelihood at which EM has converged (23).
const CONVERGENCE_TOLERANCE: f32 = 1e-3;

/// One Gaussian component.
#[derive(Clone, Debug)]
pub struct Cluster {
    /// Sum of this component's responsibilities: its effective point count.
    pub members: f32,
    /// Centre of the component.
    pub mean: Point,
    precision: Matrix4<f32>,
    /// ln φ − ½ ln((2π)⁴ det Σ).
    log_scale: f32,
}

/// A fitted Gaussian mixture.
#[derive(Clone, Debug, Default)]
pub struct Mixture {
    /// The components.
    pub clusters: Vec<Cluster>,
    log_likelihood: f32,
}

impl Cluster {
    fn new(members: f32, total: usize, mean: Point, covariance: Matrix4<f32>) -> Option<Self> {
        let cholesky = (covariance + Matrix4::identity() * VARIANCE_FLOOR).cholesky()?;
        let log_scale = (members / total as f32).ln()
            - 2.0 * std::f32::consts::TAU.ln()
            - 0.5 * cholesky.ln_determinant();
        Some(Self {
            members,
            mean,
            precision: cholesky.inverse(),
            log_scale,
        })
    }

    /// Returns the squared Mahalanobis distance of `point`.
    #[inline]
    pub fn distance(&self, point: &Point) -> f32 {
        let offset = point - self.mean;
        offset.dot(&(self.precision * offset))
    }

    fn compute_log_density(&self, point: &Point) -> f32 {
        self.log_scale - 0.5 * self.distance(point)
    }
}

/// Returns the probability that a cluster member has a squared distance of at least `distance`.
pub fn compute_tail_probability(distance: f32) -> f32 {
    ChiSquared::new(4.0).map_or(1.0, |chi| chi.sf(distance.into()) as f32)
}

impl Mixture {
    /// Fits mixtures of 1 to [`MAX_CLUSTERS`] components to `points`, and returns the best.
    pub fn fit(points: &[Point]) -> Self {
        let single = Self::seed_clusters(points, 1).refine(points);
        let several = (2..=MAX_CLUSTERS.min(points.len() / 2))
            .map(|count| Self::seed_clusters(points, count).refine(points))
            .filter(|mixture| mixture.compute_bic(points.len()) < single.compute_bic(points.len()))
            .map(|mixture| (mixture.compute_davies_bouldin(points), mixture))
            .min_by(|a, b| a.0.total_cmp(&b.0));
        several.map_or(single, |(_, mixture)| mixture)
    }

    /// Runs EM, starting from the current clusters.
    pub fn refine(mut self, points: &[Point]) -> Self {
        self.log_likelihood = f32::MIN;
        for _ in 0..MAX_ITERATIONS {
            let before = self.log_likelihood;
            self.run_em_step(points);
            if self.log_likelihood - before < CONVERGENCE_TOLERANCE * points.len() as f32 {
                break;
            }
        }
        self
    }

    /// Returns the index of the most likely cluster (24).
    pub fn assign_cluster(&self, point: &Point) -> Option<usize> {
        let densities = self
            .clusters
            .iter()
            .map(|cluster| cluster.compute_log_density(point));
        densities
            .enumerate()
            .max_by(|a, b| a.1.total_cmp(&b.1))
            .map(|(index, _)| index)
    }

    /// Selects `count` initial means by farthest-point traversal, which is deterministic.
    fn seed_clusters(points: &[Point], count: usize) -> Self {
        let mut means: Vec<Point> = points.iter().take(1).copied().collect();
        for _ in 1..count {
            let gap = |point: &Point| {
                means
                    .iter()
                    .map(|mean| (point - mean).norm_squared())
                    .fold(f32::MAX, f32::min)
            };
            means.extend(
                points
                    .iter()
                    .max_by(|a, b| gap(a).total_cmp(&gap(b)))
                    .copied(),
            );
        }
        let seed = |mean| Cluster::new(1.0, count, mean, Matrix4::identity() * 0.05);
        Self {
            clusters: means.into_iter().filter_map(seed).collect(),
            log_likelihood: f32::MIN,
        }
    }

    /// One E step (22), with log-sum-exp, and one M step (19–21).
    fn run_em_step(&mut self, points: &[Point]) {
        let mut sums = vec![(0.0, Point::zeros(), Matrix4::zeros()); self.clusters.len()];
        let mut gamma = vec![0.0_f32; self.clusters.len()];
        self.log_likelihood = 0.0;
        for point in points {
            for (g, cluster) in gamma.iter_mut().zip(&self.clusters) {
                *g = cluster.compute_log_density(point);
            }
            let peak = gamma.iter().copied().fold(f32::MIN, f32::max);
            // Flushing tiny shares to zero keeps slow subnormal numbers out of the sums.
            for g in &mut gamma {
                *g = if *g - peak < MIN_LOG_RESPONSIBILITY {
                    0.0
                } else {
                    (*g - peak).exp()
                };
            }
            let total: f32 = gamma.iter().sum();
            self.log_likelihood += peak + total.ln();
            for ((sum, cluster), g) in sums
                .iter_mut()
                .zip(&self.clusters)
                .zip(&gamma)
                .filter(|(_, g)| **g > 0.0)
            {
                // Accumulate moments about the previous mean to avoid f32 cancellation.
                let share = g / total;
                let offset = point - cluster.mean;
                *sum = (
                    sum.0 + share,
                    sum.1 + offset * share,
                    sum.2 + offset * offset.transpose() * share,
                );
            }
        }
        let updated = sums
            .iter()
            .zip(&self.clusters)
            .filter(|(sum, _)| sum.0 > 0.5)
            .filter_map(|(&(members, first, second), old)| {
                let shift = first / members;
                Cluster::new(
                    members,
                    points.len(),
                    old.mean + shift,
                    second / members - shift * shift.transpose(),
                )
            });
        self.clusters = updated.collect();
    }

    /// Returns the BIC with 9 parameters per cluster: the weight, the mean and four variances. Most
    /// variances are at their floor, so the full covariance is not counted.
    fn compute_bic(&self, points: usize) -> f32 {
        (9 * self.clusters.len()) as f32 * (points as f32).ln() - 2.0 * self.log_likelihood
    }

    fn compute_davies_bouldin(&self, points: &[Point]) -> f32 {
        let mut scatter = vec![(0.0, 0.0_f32); self.clusters.len()];
        for (point, index) in points
            .iter()
            .filter_map(|point| Some((point, self.assign_cluster(point)?)))
        {
            scatter[index].0 += (point - self.clusters[index].mean).norm();
            scatter[index].1 += 1.0;
        }
        // Apply the variance floor here too, or single-point clusters would always score best.
        let width =
            |i: usize| (scatter[i].0 / scatter[i].1.max(1.0)).max(2.0 * VARIANCE_FLOOR.sqrt());
        let overlap = |i: usize, j: usize| {
            (width(i) + width(j)) / (self.clusters[i].mean - self.clusters[j].mean).norm()
        };
        let all = 0..self.clusters.len();
        let worst = |i| {
            all.clone()
                .filter(|&j| j != i)
                .map(|j| overlap(i, j))
                .fold(0.0, f32::max)
        };
        all.clone().map(worst).sum::<f32>() / self.clusters.len() as f32
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn sample(parts: &[(usize, [f32; 4])]) -> Vec<Point> {
        let mut rng = rand_pcg::Pcg64Mcg::seed_from_u64(1);
        let means = parts
            .iter()
            .flat_map(|&(count, mean)| std::iter::repeat_n(Point::from(mean), count));
        means
            .map(|mean| mean.map(|x| x + 0.2 * rng.sample::<f32, _>(rand_distr::StandardNormal)))
            .collect()
    }

    #[test]
    fn fit_recovers_known_mixture() {
        let parts = [
            (300, [0.0, 6.0, 0.0, 1.0]),
            (150, [3.0, 9.0, 2.0, 4.0]),
            (50, [0.5, 8.0, 0.0, 7.0]),
        ];
        let mixture = Mixture::fit(&sample(&parts));
        assert_eq!(mixture.clusters.len(), 3);
        for (count, mean) in parts {
            let cluster = &mixture.clusters[mixture.assign_cluster(&mean.into()).unwrap()];
            assert!((cluster.members - count as f32).abs() < 0.5);
            assert!((cluster.mean - Point::from(mean)).norm() < 0.12);
        }
    }

    #[test]
    fn single_gaussian_yields_one_cluster() {
        assert_eq!(Mixture::fit(&sample(&[(200, [1.0; 4])])).clusters.len(), 1);
        assert_eq!(Mixture::fit(&[Point::zeros(); 20]).clusters.len(), 1);
    }

    #[test]
    fn tail_probability_matches_chi_square_tables() {
        assert!(
            (compute_tail_probability(9.488) - 0.05).abs() < 1e-4
                && (compute_tail_probability(18.467) - 0.001).abs() < 1e-5
        );
    }
}
