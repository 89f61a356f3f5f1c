//! Sources of sensor readings: a room model, a recording, or a tropical climate model.

use std::f32::consts::TAU;
use std::sync::Arc;

use rand::RngExt;

use super::network::Network;
use super::recording::Recording;
use crate::types::time::Time;

pub const QUANTITIES: [&str; 3] = ["temperature", "humidity", "co2"];
/// Site mean of each quantity.
const MEAN: [f32; 3] = [21.5, 44.0, 560.0];
const BETWEEN_ROOM_SIGMA: [f32; 3] = [0.7, 2.5, 40.0];
const DAILY_AMPLITUDE: [f32; 3] = [2.0, -5.0, 130.0];
const NOISE_SIGMA: [f32; 3] = [0.025, 0.1, 3.0];
const RANDOM_WALK_SIGMA: [f32; 3] = [0.15, 0.6, 15.0];
const RANDOM_WALK_SECONDS: f32 = 3600.0;

/// The true signal of one sensor.
pub enum SignalSource {
    Modelled {
        mean: [f32; 3],
        amplitude: [f32; 3],
        phase: f32,
        random_walk: [f32; 3],
    },
    Recorded {
        recording: Arc<Recording>,
        row: usize,
    },
}

impl SignalSource {
    pub fn new_modelled(net: &mut Network) -> Self {
        let scale = net.rng.random_range(0.8..1.2);
        let mean = std::array::from_fn(|q| MEAN[q] + BETWEEN_ROOM_SIGMA[q] * net.sample_normal());
        Self::Modelled {
            mean,
            amplitude: DAILY_AMPLITUDE.map(|amplitude| amplitude * scale),
            phase: 0.1 * net.sample_normal(),
            random_walk: RANDOM_WALK_SIGMA.map(|size| size * net.sample_normal()),
        }
    }

    pub fn get_names(&self) -> Vec<String> {
        match self {
            Self::Modelled { .. } => QUANTITIES.map(String::from).into(),
            Self::Recorded { recording, .. } => recording.columns.clone(),
        }
    }

    /// The standard deviation of one quantity's signal.
    pub fn get_deviation(&self, quantity: usize) -> f32 {
        match self {
            Self::Modelled { amplitude, .. } => amplitude[quantity].abs() / 2_f32.sqrt(),
            Self::Recorded { recording, .. } => recording.deviations[quantity],
        }
    }

    /// Replaces `values` with the next readings, `seconds` after the previous ones. Returns `None`
    /// at the end of a recording.
    pub fn read(
        &mut self,
        time: Time,
        seconds: f32,
        net: &mut Network,
        values: &mut Vec<f32>,
    ) -> Option<()> {
        values.clear();
        match self {
            Self::Modelled {
                mean,
                amplitude,
                phase,
                random_walk,
            } => {
                // The warmest hour is 15:00.
                let day = (TAU * ((time.secs() % 86_400) as f32 / 86_400.0 - 0.375) + *phase).sin();
                let kept = (-seconds / RANDOM_WALK_SECONDS).exp();
                for q in 0..3 {
                    random_walk[q] = kept * random_walk[q]
                        + RANDOM_WALK_SIGMA[q] * (1.0 - kept * kept).sqrt() * net.sample_normal();
                    values.push(
                        mean[q]
                            + amplitude[q] * day
                            + random_walk[q]
                            + NOISE_SIGMA[q] * net.sample_normal(),
                    );
                }
            }
            Self::Recorded { recording, row } => {
                values.extend_from_slice(recording.row(*row)?);
                *row += 1;
            }
        }
        Some(())
    }

    /// Returns the seconds until the next row of a recording that has timestamps.
    pub fn get_recorded_gap(&self) -> Option<f64> {
        match self {
            Self::Modelled { .. } => None,
            Self::Recorded { recording, row } => {
                Some(recording.times.get(*row)? - recording.times.get(row.checked_sub(1)?)?)
            }
        }
    }
}

/// A humid tropical day, as three coupled equations integrated by fourth-order Runge-Kutta.
pub struct TropicalClimate([f32; 3]);

impl TropicalClimate {
    pub fn new(net: &mut Network) -> Self {
        Self([
            30.0 + net.sample_normal(),
            80.0 + 2.0 * net.sample_normal(),
            415.0 + 5.0 * net.sample_normal(),
        ])
    }

    pub fn read(&mut self, time: Time, seconds: f32, net: &mut Network) -> [f32; 3] {
        let hour = (time.secs() % 86_400) as f32 / 3600.0;
        let steps = (seconds / 600.0).ceil().max(1.0);
        let h = seconds / steps / 3600.0;
        for step in 0..steps as u32 {
            let t = hour + h * step as f32;
            let y = self.0;
            let along = |k: [f32; 3], by: f32| std::array::from_fn(|q| y[q] + by * k[q]);
            let k1 = compute_derivative(t, y);
            let k2 = compute_derivative(t + h / 2.0, along(k1, h / 2.0));
            let k3 = compute_derivative(t + h / 2.0, along(k2, h / 2.0));
            let k4 = compute_derivative(t + h, along(k3, h));
            self.0 = along(
                std::array::from_fn(|q| k1[q] + 2.0 * k2[q] + 2.0 * k3[q] + k4[q]),
                h / 6.0,
            );
        }
        std::array::from_fn(|q| self.0[q] + NOISE_SIGMA[q] * net.sample_normal())
    }
}

/// Returns the change per hour. Sunlight raises temperature and lowers CO2, and higher temperature
/// lowers humidity.
fn compute_derivative(hour: f32, [temperature, humidity, co2]: [f32; 3]) -> [f32; 3] {
    let sun = (TAU * (hour - 6.0) / 24.0).sin().max(0.0);
    [
        0.25 * (29.0 + 3.0 * sun - temperature),
        0.25 * (82.0 - 2.0 * (temperature - 29.0) - humidity),
        0.3 * (425.0 - 25.0 * sun - co2),
    ]
}
