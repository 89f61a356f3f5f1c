//! An adaptive second-order Volterra predictor (33–35), trained by normalised LMS.
//!
//! The dynamics of a stream are unknown, so they are learned online. The next change is predicted
//! from the last three changes, their products, and the peers' trend. Inputs are in units of the
//! stream's typical change, and are clipped so that one outlier cannot corrupt the kernel.

use wide::f32x4;

use crate::types::record::persist_struct;

const LEARNING_RATE: f32 = 0.05;
const MAX_INPUT: f32 = 4.0;

/// The predictor of one stream.
#[derive(Clone, Debug, Default)]
pub struct Volterra {
    /// Weights of the linear terms and of the product terms.
    kernel: [[f32; 4]; 2],
}

persist_struct!(Volterra => VolterraRecord {
    kernel: [[f32; 4]; 2],
});

impl Volterra {
    /// Returns the error of predicting `change` from the `past` changes (newest first) and `trend`.
    /// Updates the kernel if `learn` is true.
    #[inline]
    pub fn step(&mut self, past: [f32; 3], trend: f32, change: f32, learn: bool) -> f32 {
        let linear = clip(f32x4::from_array([past[0], past[1], past[2], trend]));
        let [a, b, c, _] = linear.to_array();
        let products = f32x4::from_array([a, a, b, b]) * f32x4::from_array([a, b, b, c]);
        let [first, second] = self.kernel.map(f32x4::from_array);
        let error = change - sum_lanes(first * linear + second * products);
        if learn {
            let gain = LEARNING_RATE / (1.0 + sum_lanes(linear * linear + products * products));
            let step = clip(f32x4::splat(error)) * gain;
            self.kernel = [first + linear * step, second + products * step].map(f32x4::to_array);
        }
        error
    }
}

#[inline]
fn clip(x: f32x4) -> f32x4 {
    x.fast_max(f32x4::splat(-MAX_INPUT))
        .fast_min(f32x4::splat(MAX_INPUT))
}

/// Adds in pairs, which has a shorter dependency chain than `reduce_add`.
#[inline]
fn sum_lanes(x: f32x4) -> f32 {
    let [a, b, c, d] = x.to_array();
    let [even, odd, ..] = (x + f32x4::from_array([c, d, a, b])).to_array();
    even + odd
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn predictor_learns_henon_map() {
        let mut filter = Volterra::default();
        let mut past = [0.1_f32; 3];
        let mut error = f32::MAX;
        for _ in 0..60_000 {
            let next = 1.0 - 1.4 * past[0] * past[0] + 0.3 * past[1];
            // The trend input supplies the map's constant term.
            error = filter.step(past, 1.0, next, true);
            past = [next, past[0], past[1]];
        }
        assert!(error.abs() < 0.01, "{error}");
        assert!(
            (filter.kernel[1][0] + 1.4).abs() < 0.05,
            "{:?}",
            filter.kernel
        );
    }
}
