//! A bank of FIR filters over a stream's latest readings, and the magnitude of each band (38–40).
//!
//! Equation (38) as printed is recursive; these are true FIR filters. Each has zero DC gain and
//! unit energy, so white noise has equal magnitude in every band. Readings are assumed to be evenly
//! spaced.

use std::sync::Arc;

use realfft::num_complex::Complex32;
use realfft::{RealFftPlanner, RealToComplex};

/// Number of readings that are filtered together.
pub const WINDOW: usize = 16;
/// Number of frequency bands: low, middle and high.
pub const BANDS: usize = 3;
const BINS: usize = WINDOW / 2 + 1;

/// The taps of the low, middle and high band.
const TAPS: [&[f32]; BANDS] = [
    &[1.0, 1.0, 1.0, 1.0, -1.0, -1.0, -1.0, -1.0],
    &[1.0, 0.0, -2.0, 0.0, 1.0],
    &[1.0, -2.0, 1.0],
];

/// Returns the output of the high-band filter for three consecutive readings.
#[inline]
pub fn high_band(a: f32, b: f32, c: f32) -> f32 {
    const UNIT_ENERGY: f32 = 0.408_248_3;
    ((a - b) - (b - c)) * UNIT_ENERGY
}

/// The FFT plan and the frequency responses of the filters.
#[derive(Clone)]
pub struct FilterBank {
    fft: Arc<dyn RealToComplex<f32>>,
    /// Each band's power gain in each bin, scaled by Parseval's theorem.
    gains: [[f32; BINS]; BANDS],
    scratch: Vec<Complex32>,
}

impl Default for FilterBank {
    fn default() -> Self {
        let fft = RealFftPlanner::new().plan_fft_forward(WINDOW);
        let mut bank = Self {
            scratch: fft.make_scratch_vec(),
            fft,
            gains: [[0.0; BINS]; BANDS],
        };
        bank.gains = TAPS.map(|taps| {
            let energy: f32 = taps.iter().map(|tap| tap * tap).sum();
            let power = bank.compute_power_spectrum(std::array::from_fn(|n| {
                taps.get(n).copied().unwrap_or(0.0)
            }));
            let mirrored = |bin| {
                if bin == 0 || bin == BINS - 1 {
                    1.0
                } else {
                    2.0
                }
            };
            std::array::from_fn(|bin| {
                mirrored(bin) * power[bin] / (energy * (WINDOW * WINDOW) as f32)
            })
        });
        bank
    }
}

impl FilterBank {
    /// Returns the RMS output of each band, computed as a product of spectra.
    #[inline]
    pub fn compute_magnitudes(&mut self, window: &[f32; WINDOW]) -> [f32; BANDS] {
        // Remove the linear trend: the FFT is circular, so a trend would appear as a step in every
        // band.
        let rise = (window[WINDOW - 2] + window[WINDOW - 1] - window[0] - window[1]) / 2.0;
        let slope = rise / (WINDOW - 2) as f32;
        let power = self.compute_power_spectrum(std::array::from_fn(|n| {
            window[n] - window[0] - slope * n as f32
        }));
        self.gains.each_ref().map(|gains| {
            gains
                .iter()
                .zip(power)
                .map(|(gain, power)| gain * power)
                .sum::<f32>()
                .sqrt()
        })
    }

    #[inline]
    fn compute_power_spectrum(&mut self, mut samples: [f32; WINDOW]) -> [f32; BINS] {
        let mut bins = [Complex32::default(); BINS];
        let result = self
            .fft
            .process_with_scratch(&mut samples, &mut bins, &mut self.scratch);
        debug_assert!(result.is_ok(), "buffer lengths must match the FFT plan");
        bins.map(|bin| bin.norm_sqr())
    }
}

#[cfg(test)]
mod tests {
    use std::f32::consts::{FRAC_1_SQRT_2, TAU};

    use super::*;

    #[test]
    fn band_gains_match_closed_form() {
        let mut bank = FilterBank::default();
        for cycles in 1..8 {
            let omega = TAU * cycles as f32 / 16.0;
            // Symmetric about the window's middle, so that no trend is removed.
            let tone = std::array::from_fn(|n| 20.0 + (omega * (n as f32 - 7.5)).cos());
            let low = 2.0 * (2.0 * omega).sin().powi(2) / (omega / 2.0).sin() / 8_f32.sqrt();
            let middle = 4.0 * omega.sin().powi(2) / 6_f32.sqrt();
            let high = 4.0 * (omega / 2.0).sin().powi(2) / 6_f32.sqrt();
            for (measured, gain) in bank
                .compute_magnitudes(&tone)
                .into_iter()
                .zip([low, middle, high])
            {
                assert!(
                    (measured - gain * FRAC_1_SQRT_2).abs() < 1e-3,
                    "{cycles} cycles: {measured} against {gain}"
                );
            }
        }
    }

    #[test]
    fn ramp_has_zero_magnitude_in_every_band() {
        let ramp = std::array::from_fn(|n| 3.0 * n as f32);
        assert!(
            FilterBank::default()
                .compute_magnitudes(&ramp)
                .iter()
                .all(|magnitude| *magnitude < 1e-4)
        );
        assert_eq!(high_band(1.0, 4.0, 7.0), 0.0);
    }
}
