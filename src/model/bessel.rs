//! Fits one window's traffic series to Bessel templates: a burst, a decaying tail, then idle time
//! (27–31).
//!
//! A device's phase is unknown, so every circular shift is tried for each order and time scale. The
//! amplitude is fitted too, so the residual is the sine of the angle to the best template.

use std::sync::Arc;

use rustfft::num_complex::Complex32;
use rustfft::{Fft, FftPlanner};

use super::robust_stats::fast_max;

const ORDERS: usize = 4;
/// Range of the argument of Jα over one window, for each time scale.
const SPANS: [f64; 3] = [6.0, 12.0, 24.0];
const TEMPLATES: usize = ORDERS * SPANS.len();
/// Maximum number of nonzero slots for which direct summation is faster than the FFT.
const MAX_SPARSE_SLOTS: usize = 32;

/// Dot product of a series with each template, at one shift.
type Products = [f32; TEMPLATES];

/// Precomputed templates and their spectra for one window length.
pub struct BesselTemplates {
    slots: usize,
    /// Unit-length templates by slot, stored twice in sequence so that a shift needs no modulo.
    rows: Vec<[f32; TEMPLATES]>,
    spectra: Vec<Vec<Complex32>>,
    forward: Arc<dyn Fft<f32>>,
    inverse: Arc<dyn Fft<f32>>,
}

/// The template, shift and amplitude that best match a series.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Fit {
    template: usize,
    /// Template slot that aligns with the first slot of the window.
    shift: usize,
    /// Scale factor of the unit-length template.
    pub amplitude: f32,
    /// Distance (30) from the fitted template, relative to the norm of the series.
    pub residual: f32,
}

impl Fit {
    /// Returns the order α of the Bessel function.
    pub fn order(self) -> usize {
        self.template % ORDERS
    }
}

impl BesselTemplates {
    /// Precomputes the templates for a window of `slots` slots.
    pub fn new(slots: usize) -> Self {
        let shapes: [Vec<f32>; TEMPLATES] = std::array::from_fn(|template| {
            let step = SPANS[template / ORDERS] / slots as f64;
            let sample = |slot: usize| {
                libm::jn((template % ORDERS) as i32, slot as f64 * step).max(0.0) as f32
            };
            let norm = (0..slots)
                .map(|slot| sample(slot).powi(2))
                .sum::<f32>()
                .sqrt()
                .max(1e-9);
            (0..slots).map(|slot| sample(slot) / norm).collect()
        });
        let mut planner = FftPlanner::new();
        let forward = planner.plan_fft_forward(slots);
        let inverse = planner.plan_fft_inverse(slots);
        let spectrum = |shape: &Vec<f32>| {
            let mut bins: Vec<Complex32> = shape.iter().map(Complex32::from).collect();
            forward.process(&mut bins);
            bins
        };
        let rows = (0..2 * slots)
            .map(|slot| std::array::from_fn(|template| shapes[template][slot % slots]))
            .collect();
        Self {
            slots,
            rows,
            spectra: shapes.iter().map(spectrum).collect(),
            forward,
            inverse,
        }
    }

    /// Returns the residual of the best fit. `nonzero_slots` holds (slot, bits) pairs.
    #[inline]
    pub fn fit_residual(&self, nonzero_slots: &[(usize, f32)]) -> f32 {
        let best = match nonzero_slots.len() {
            ..=MAX_SPARSE_SLOTS => find_max_products(
                (0..self.slots).map(|shift| self.compute_products(nonzero_slots, shift)),
            ),
            _ => find_max_products(self.correlate_by_fft(nonzero_slots).into_iter()),
        };
        compute_residual(nonzero_slots, best.into_iter().fold(0.0, fast_max))
    }

    /// Returns the squared cosine to J0 at an infinite time scale, which is constant. For slots of
    /// equal size, that is the share of the slots that are busy.
    #[inline]
    pub fn compute_duty_cycle(&self, nonzero_slots: &[(usize, f32)]) -> f32 {
        let sum: f32 = nonzero_slots.iter().map(|(_, bits)| bits).sum();
        sum * sum / (self.slots as f32 * compute_energy(nonzero_slots))
    }

    /// Returns all parameters of the best fit, for display.
    pub fn fit(&self, nonzero_slots: &[(usize, f32)]) -> Fit {
        let mut best = Fit::default();
        for (shift, products) in self.correlate_by_fft(nonzero_slots).iter().enumerate() {
            for (template, &amplitude) in products
                .iter()
                .enumerate()
                .filter(|(_, product)| **product > 0.0)
            {
                if amplitude > best.amplitude {
                    best = Fit {
                        template,
                        shift,
                        amplitude,
                        residual: compute_residual(nonzero_slots, amplitude),
                    };
                }
            }
        }
        best
    }

    /// Returns the value of the fitted template in each slot.
    pub fn sample_curve(&self, fit: Fit) -> Vec<f32> {
        self.rows[fit.shift..][..self.slots]
            .iter()
            .map(|row| fit.amplitude * row[fit.template])
            .collect()
    }

    #[inline]
    fn compute_products(&self, nonzero_slots: &[(usize, f32)], shift: usize) -> Products {
        let mut sums = [0.0; TEMPLATES];
        for &(slot, bits) in nonzero_slots {
            for (sum, sample) in sums.iter_mut().zip(&self.rows[slot + shift]) {
                *sum += bits * sample;
            }
        }
        sums
    }

    /// Returns the dot products at every shift.
    fn correlate_by_fft(&self, nonzero_slots: &[(usize, f32)]) -> Vec<Products> {
        let mut products = vec![[0.0; TEMPLATES]; self.slots];
        let zeros = |length| vec![Complex32::default(); length];
        let mut scratch = zeros(
            self.forward
                .get_inplace_scratch_len()
                .max(self.inverse.get_inplace_scratch_len()),
        );
        let mut series = zeros(self.slots);
        let mut bins = zeros(self.slots);
        for &(slot, bits) in nonzero_slots {
            series[slot].re = bits / self.slots as f32;
        }
        self.forward.process_with_scratch(&mut series, &mut scratch);
        for (template, spectrum) in self.spectra.iter().enumerate() {
            for (bin, (sample, coefficient)) in bins.iter_mut().zip(series.iter().zip(spectrum)) {
                *bin = sample.conj() * coefficient;
            }
            self.inverse.process_with_scratch(&mut bins, &mut scratch);
            for (row, bin) in products.iter_mut().zip(&bins) {
                row[template] = bin.re;
            }
        }
        products
    }
}

/// Returns each template's maximum product. The loop vectorises only when it is not inlined.
#[inline(never)]
fn find_max_products(shifts: impl Iterator<Item = Products>) -> Products {
    let mut best = [0.0; TEMPLATES];
    for products in shifts {
        for (maximum, product) in best.iter_mut().zip(products) {
            *maximum = fast_max(*maximum, product);
        }
    }
    best
}

#[inline]
fn compute_residual(nonzero_slots: &[(usize, f32)], amplitude: f32) -> f32 {
    (1.0 - amplitude * amplitude / compute_energy(nonzero_slots))
        .max(0.0)
        .sqrt()
}

#[inline]
fn compute_energy(nonzero_slots: &[(usize, f32)]) -> f32 {
    let energy: f32 = nonzero_slots.iter().map(|(_, bits)| bits * bits).sum();
    energy.max(1e-9)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn templates_match_published_j0_values() {
        // Twelve slots at the middle span sample J0 at 0, 1, 2 and so on.
        let curve = BesselTemplates::new(12).sample_curve(Fit {
            template: ORDERS,
            amplitude: 1.0,
            ..Fit::default()
        });
        for (slot, published) in [
            (1, 0.765_198),
            (2, 0.223_891),
            (3, 0.0),
            (6, 0.150_645),
            (7, 0.300_079),
        ] {
            assert!(
                (curve[slot] / curve[0] - published).abs() < 1e-5,
                "J0({slot})"
            );
        }
        assert!((libm::jn(0, 50.0) - 0.0558).abs() < 1e-4);
    }

    #[test]
    fn fit_recovers_order_and_shift_for_sparse_and_dense_series() {
        for slots in [10, 128] {
            let value = |slot: usize| {
                900.0
                    * libm::jn(2, ((slot + 7) % slots) as f64 * 12.0 / slots as f64).max(0.0) as f32
            };
            let nonzero_slots: Vec<_> = (0..slots)
                .map(|slot| (slot, value(slot)))
                .filter(|(_, bits)| *bits > 0.0)
                .collect();
            assert_eq!(nonzero_slots.len() > MAX_SPARSE_SLOTS, slots == 128);
            let templates = BesselTemplates::new(slots);
            let fit = templates.fit(&nonzero_slots);
            assert_eq!((fit.order(), fit.shift), (2, 7));
            assert!(templates.fit_residual(&nonzero_slots) < 0.01);
            assert!(
                templates
                    .sample_curve(fit)
                    .iter()
                    .enumerate()
                    .all(|(slot, bits)| (bits - value(slot)).abs() < 0.1)
            );
        }
    }

    #[test]
    fn flat_series_has_large_residual() {
        let flat: Vec<_> = (0..10).map(|slot| (slot, 1.0)).collect();
        assert!(BesselTemplates::new(10).fit_residual(&flat) > 0.4);
    }
}
