//! The Random Neural Network Trust Model.
//!
//! Every entity has a trust level that decreases when it votes on another entity. q is the
//! steady-state probability that the level is positive (8), with the rates of (16). All observers
//! share the gateway's view, so an entity has one weight w⁺ from all others, and individual votes
//! override it. An iteration therefore costs O(n + votes).

use super::robust_stats::fast_max;
use crate::types::record::persist_struct;

/// Maximum w⁺ (18).
pub const MAX_WEIGHT: f32 = 1.55;
/// Value of q in a network where every weight is at its maximum.
pub const HEALTHY_Q: f32 = 0.8844;
/// θ₁ of (11), relative to a healthy entity's q, because an outage lowers q for every entity.
pub const UNTRUSTWORTHY: f32 = 0.5 / HEALTHY_Q;
/// θ₂ of (11), relative to a healthy entity's q.
pub const TRUSTWORTHY: f32 = 0.7 / HEALTHY_Q;

/// The weight w⁺ that the others give an entity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Weight {
    /// Current w⁺.
    pub value: f32,
    /// η/(1+η), and its power for the next step. Both are fixed when a recovery starts.
    ratio: f32,
    step: f32,
}

persist_struct!(Weight => WeightRecord {
    value: f32,
    ratio: f32,
    step: f32,
});

impl Default for Weight {
    /// Assumes healthy neighbours, because (8) is 0/0 for a single entity.
    fn default() -> Self {
        Self::start_recovery(1.0)
    }
}

impl Weight {
    /// Starts a recovery at `value`. The steps sum to the maximum weight, whereas (22) only
    /// restores the previous weight.
    fn start_recovery(value: f32) -> Self {
        let eta = MAX_WEIGHT - value;
        Self {
            value,
            ratio: eta / (1.0 + eta),
            step: eta / (1.0 + eta),
        }
    }

    /// Records a missed heartbeat (19).
    pub fn miss(&mut self) {
        *self = Self::start_recovery(0.0);
    }

    /// Records a heartbeat (22).
    #[inline]
    pub fn beat(&mut self) {
        if self.value < MAX_WEIGHT {
            self.value = if self.step < 1e-3 {
                MAX_WEIGHT
            } else {
                self.value + self.step
            };
            self.step *= self.ratio;
        }
    }
}

/// Mean input that one entity receives from each other entity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Field {
    /// Mean q of the other entities.
    pub mass: f32,
    /// Part of `mass` that comes from individual votes. `voted` is its excitation.
    voted_mass: f32,
    voted: f32,
}

impl Default for Field {
    /// A lone entity, for which (8) is 0/0, is taken to be among healthy ones.
    fn default() -> Self {
        Self::uniform(HEALTHY_Q)
    }
}

impl Field {
    fn uniform(mass: f32) -> Self {
        Self {
            mass,
            voted_mass: 0.0,
            voted: 0.0,
        }
    }

    /// Equation (8), divided through by n − 1.
    #[inline]
    pub fn q(self, weight: f32) -> f32 {
        let excitation = (self.mass - self.voted_mass) * weight + self.voted;
        (0.75 + excitation) / (2.0 + 2.0 * self.mass - excitation)
    }

    /// Returns q relative to that of an entity with the maximum weight and the same `mass`.
    #[inline]
    pub fn compute_relative_q(self, weight: f32) -> f32 {
        (self.q(weight) / Self::uniform(self.mass).q(MAX_WEIGHT)).min(1.0)
    }
}

/// The expected trust level (10).
pub fn compute_expected_level(q: f32) -> f32 {
    q / (1.0 - q)
}

/// Returns the long-run level (25) of an entity that is down for the fraction `down` of the time.
pub fn compute_long_run_level(field: Field, down: f32) -> f32 {
    down * compute_expected_level(field.q(0.0))
        + (1.0 - down) * compute_expected_level(field.q(MAX_WEIGHT))
}

/// A node of the model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entity {
    /// Index of its network. Networks are solved separately, so that a vote is not diluted among
    /// thousands of entities.
    pub network: u8,
    /// Its weight w⁺.
    pub weight: f32,
}

/// One entity's individual weight for another. A voter from another network does not increase the
/// network's size.
#[derive(Clone, Copy, Debug)]
pub struct Vote {
    /// Index of the voter.
    pub from: usize,
    /// Index of the entity that is voted on.
    pub to: usize,
    /// The weight w⁺ that the voter assigns.
    pub weight: f32,
}

/// Consecutive entities that are equal and take part in no vote. They have one solution.
struct Run {
    start: usize,
    length: usize,
    entity: Option<Entity>,
    field: Field,
    q: f32,
}

fn find_runs(entities: &[Option<Entity>], votes: &[Vote], fields: &[Field]) -> Vec<Run> {
    let mut starts_run = vec![false; entities.len() + 1];
    for index in votes.iter().flat_map(|vote| [vote.from, vote.to]) {
        starts_run[index..=index + 1].fill(true);
    }
    let mut runs: Vec<Run> = Vec::new();
    for (start, &entity) in entities.iter().enumerate() {
        match runs.last_mut() {
            Some(run) if run.entity == entity && !starts_run[start] => run.length += 1,
            _ => runs.push(Run {
                start,
                length: 1,
                entity,
                field: fields[start],
                q: 0.0,
            }),
        }
    }
    runs
}

/// Solves (8) by iteration, from the `fields` of the last solution.
pub fn solve(entities: &[Option<Entity>], votes: &[Vote], fields: &mut Vec<Field>) {
    const MAX_ITERATIONS: usize = 200;
    const TOLERANCE: f32 = 1e-5;
    fields.resize(entities.len(), Field::default());
    let mut runs = find_runs(entities, votes, fields);
    let find_run = |index| runs.partition_point(|run| run.start < index);
    let votes = Vec::from_iter(
        votes
            .iter()
            .map(|vote| (find_run(vote.from), find_run(vote.to), vote.weight)),
    );
    for _ in 0..MAX_ITERATIONS {
        // For each network: the sum of q, and the number of entities less one.
        let mut totals = [(0.0_f64, -1.0_f32); 256];
        let mut change = 0.0_f32;
        for run in &mut runs {
            let q = run
                .field
                .q(run.entity.map_or(MAX_WEIGHT, |entity| entity.weight));
            change = fast_max(change, (q - std::mem::replace(&mut run.q, q)).abs());
            if let Some(entity) = run.entity {
                let (sum, other_count) = &mut totals[usize::from(entity.network)];
                *sum += f64::from(q) * run.length as f64;
                *other_count += run.length as f32;
            }
        }
        if change < TOLERANCE {
            break;
        }
        let get_totals = |run: &Run| {
            run.entity
                .map_or((0.0, 0.0), |entity| totals[usize::from(entity.network)])
        };
        for run in &mut runs {
            let (sum, other_count) = get_totals(run);
            run.field = if other_count > 0.0 {
                Field::uniform((sum as f32 - run.q) / other_count)
            } else {
                Field::default()
            };
        }
        for &(from, to, weight) in &votes {
            // Divide by at least 4 other entities, so that no single vote dominates.
            let share = runs[from].q / get_totals(&runs[to]).1.max(4.0);
            let field = &mut runs[to].field;
            let mass = share.min(field.mass - field.voted_mass);
            field.voted_mass += mass;
            field.voted += mass * weight;
        }
    }
    for run in runs {
        fields[run.start..][..run.length].fill(run.field);
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn solve_for_q(weights: &[f32], votes: &[Vote]) -> Vec<f32> {
        let entities: Vec<_> = weights
            .iter()
            .map(|&weight| Some(Entity { network: 0, weight }))
            .collect();
        let mut fields = Vec::new();
        solve(&entities, votes, &mut fields);
        fields
            .iter()
            .zip(weights)
            .map(|(field, &weight)| field.q(weight))
            .collect()
    }

    #[test]
    fn steady_states_match_reference_table() {
        assert!(
            solve_for_q(&[1.0; 7], &[])
                .iter()
                .all(|q| (q - 0.5).abs() < 1e-4)
        );
        for (count, silent, low, rest) in [
            (9, 0, HEALTHY_Q, HEALTHY_Q),
            (13, 1, 0.2045, 0.8341),
            (13, 5, 0.2437, 0.6865),
            (50, 1, 0.2004, 0.8716),
        ] {
            let weights: Vec<f32> = (0..count)
                .map(|i| if i < silent { 0.0 } else { MAX_WEIGHT })
                .collect();
            let q = solve_for_q(&weights, &[]);
            assert!(
                (q[0] - low).abs() < 2e-4 && (q[count - 1] - rest).abs() < 2e-4,
                "{silent} of {count}: {q:?}"
            );
        }
    }

    #[test]
    fn weight_recovers_to_maximum_after_two_misses() {
        let mut weight = Weight::default();
        weight.miss();
        weight.miss();
        weight.beat();
        assert!((weight.value - 1.55 / 2.55).abs() < 1e-6);
        for _ in 0..20 {
            weight.beat();
        }
        assert_eq!(weight.value, MAX_WEIGHT);
    }

    /// Runs the chain (3–6) itself, uniformised, and counts how often each level is positive.
    #[test]
    fn solution_matches_simulated_markov_chain() {
        const STEPS: usize = 4_000_000;
        let weights = [0.0, 0.6, 1.0, 1.55, 1.55];
        let vote = Vote {
            from: 4,
            to: 3,
            weight: 0.2,
        };
        let mut rng = rand_pcg::Pcg64Mcg::seed_from_u64(7);
        let mut levels = [0_u32; 5];
        let mut positive = [0_usize; 5];
        for _ in 0..STEPS {
            let from = rng.random_range(0..5);
            if rng.random::<f32>() < 0.75 / 2.75 {
                levels[from] += 1;
            } else if levels[from] > 0 {
                levels[from] -= 1;
                let to = (from + rng.random_range(1..5)) % 5;
                let weight = if (from, to) == (vote.from, vote.to) {
                    vote.weight
                } else {
                    weights[to]
                };
                levels[to] = if rng.random::<f32>() < weight / 2.0 {
                    levels[to] + 1
                } else {
                    levels[to].saturating_sub(1)
                };
            }
            for (count, level) in positive.iter_mut().zip(levels) {
                *count += usize::from(level > 0);
            }
        }
        for (q, count) in solve_for_q(&weights, &[vote]).into_iter().zip(positive) {
            assert!(
                (q - count as f32 / STEPS as f32).abs() < 0.01,
                "{q} against {count}"
            );
        }
    }
}
