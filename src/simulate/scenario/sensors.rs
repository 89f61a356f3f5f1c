//! The background sensors, and the tampering with their readings.

use std::time::Duration;

use rand::RngExt;

use super::{Scenario, ScenarioBuilder};
use crate::simulate::dialect::Encoder;
use crate::simulate::frames::Host;
use crate::simulate::sensor::{Sensor, Tampering, Tamperings};
use crate::simulate::signal_source::{SignalSource, TropicalClimate};
use crate::simulate::simulation::Truth;

/// Copies of a recording run up to this many rows behind it.
const MAX_LAG_ROWS: usize = 240;

/// Returns the verdict that a hub should get when one of its sensors has `tampering`.
fn get_hub_truth(truth: Truth, tampering: &Tampering) -> Truth {
    match (truth, tampering) {
        (_, Tampering::Flooding) => truth,
        (Truth::Harmful, _) => Truth::Unusual,
        (Truth::Silent, _) => Truth::Harmless,
        _ => truth,
    }
}

impl ScenarioBuilder<'_> {
    pub(super) fn add_sensors(&mut self) {
        let plan = self.plan;
        let scenario = self.plan.scenario;
        let devices = match scenario {
            Scenario::LoneSensor => 1,

            _ => plan.devices,
        };
        let interval = plan.interval.or(plan
            .recordings
            .iter()
            .all(|recording| recording.times.is_empty())
            .then(|| plan.get_interval()));
        let first_row = self.choose_first_row(&plan.recordings);
        let mut remaining_attackers = self.count_attackers();
        for index in 0..devices {
            let host = self.simulation.add_host();
            let mut sensor = self.create_sensor(host, index, 0, first_row, interval);
            let is_chosen =
                self.simulation.net.rng.random_range(0..devices - index) < remaining_attackers;
            remaining_attackers -= u32::from(is_chosen);
            // Called for every sensor, so that the random sequence does not depend on `is_chosen`.
            let tampering = self.create_tampering(remaining_attackers);
            if let Some((behaviour, truth, tamperings)) = tampering
                && (is_chosen || scenario == Scenario::FleetUpdate)
            {
                for (span, tampering) in &tamperings {
                    let truth = if plan.sensors_per_device > 1 {
                        get_hub_truth(truth, tampering)
                    } else {
                        truth
                    };
                    self.simulation.label(host, behaviour, truth, span);
                }
                sensor.tamperings = tamperings;
            }
            let uplink = sensor.uplink.clone();
            self.schedule_sensor(sensor, interval);
            for hub_index in 1..plan.sensors_per_device {
                let mut sensor = self.create_sensor(host, index, hub_index, first_row, interval);
                sensor.uplink = uplink.clone();
                self.schedule_sensor(sensor, interval);
            }
        }
    }

    fn create_sensor(
        &mut self,
        host: Host,
        device_index: u32,
        hub_index: u32,
        first_row: usize,
        interval: Option<Duration>,
    ) -> Sensor {
        let plan = self.plan;
        let source = self.create_source(
            device_index * plan.sensors_per_device + hub_index,
            first_row,
        );
        let mut sensor = Sensor::new(host, source, interval, device_index % 3 != 2);
        sensor.encoder = Encoder {
            dialect: plan.dialect.select_for_device(device_index),
            is_fahrenheit: plan.unit.is_fahrenheit(device_index),
            hub_index: (plan.sensors_per_device > 1).then_some(hub_index),
        };
        sensor
    }

    fn schedule_sensor(&mut self, mut sensor: Sensor, interval: Option<Duration>) {
        let start_offset = match interval {
            Some(_) => Duration::ZERO,
            None => self.get_start_offset(&sensor.source).unwrap_or_default(),
        };
        let phase = self
            .plan
            .get_interval()
            .mul_f64(self.simulation.net.rng.random());
        let start = self.simulation.span.start + start_offset + phase;
        self.simulation
            .add(start, move |time, net| sensor.act(time, net));
    }

    /// Chooses a start row that leaves enough rows for the whole simulation.
    fn choose_first_row(
        &mut self,
        recordings: &[std::sync::Arc<crate::simulate::Recording>],
    ) -> usize {
        let needed = self
            .simulation
            .span
            .end
            .since(self.simulation.span.start)
            .div_duration_f64(self.plan.get_interval())
            * 1.05;
        let spare = recordings
            .iter()
            .map(|recording| recording.rows().saturating_sub(needed as usize))
            .min()
            .unwrap_or(0);
        // Avoid outages in the recording: an attack during one would send no readings.
        let max_gap = |first: &usize| {
            let gaps = recordings.iter().flat_map(|recording| {
                recording
                    .times
                    .windows(2)
                    .skip(first.saturating_sub(MAX_LAG_ROWS))
                    .take(needed as usize + MAX_LAG_ROWS)
            });
            gaps.map(|pair| {
                ((pair[1] - pair[0]) / (10.0 * self.plan.get_interval().as_secs_f64())) as u64
            })
            .max()
        };
        let candidates =
            Vec::from_iter((0..8).map(|_| self.simulation.net.rng.random_range(0..=spare)));
        candidates.into_iter().min_by_key(max_gap).unwrap_or(0)
    }

    /// Returns a recording's delay after the earliest one, so that simultaneous recordings keep
    /// their common outages.
    fn get_start_offset(&self, source: &SignalSource) -> Option<Duration> {
        let SignalSource::Recorded { recording, row: 0 } = source else {
            return None;
        };
        let earliest = self
            .plan
            .recordings
            .iter()
            .filter_map(|recording| recording.times.first().copied())
            .min_by(f64::total_cmp)?;
        let start_offset = Duration::from_secs_f64(recording.times.first()? - earliest);
        (self.plan.scenario == Scenario::Healthy
            && self.simulation.span.start + 2 * start_offset < self.simulation.span.end)
            .then_some(start_offset)
    }

    fn create_source(&mut self, index: u32, first_row: usize) -> SignalSource {
        match &self.plan.recordings[..] {
            [] => SignalSource::new_modelled(&mut self.simulation.net),
            recordings => {
                // With more devices than recordings, each further copy lags by a few rows.
                let round = index as usize / recordings.len();
                let recording =
                    (index as usize + self.plan.seed as usize % 1024) % recordings.len();
                SignalSource::Recorded {
                    recording: recordings[recording].clone(),
                    row: first_row.saturating_sub(round * 7 % MAX_LAG_ROWS),
                }
            }
        }
    }

    /// Returns the tampering for a chosen sensor. `attack_index` selects the attack in a scenario
    /// that has several.
    fn create_tampering(&mut self, attack_index: u32) -> Option<(&'static str, Truth, Tamperings)> {
        use Scenario as S;
        let pace = self.plan.get_interval();
        let (scenario, spread) = match self.plan.scenario {
            S::Plant => (
                [S::Noise, S::FalseData, S::Silence][attack_index as usize % 3],
                pace * 150,
            ),
            scenario => (scenario, pace * 30),
        };
        let usual = self.simulation.net.rng.random_range(60..120);
        let (truth, readings, tampering) = match scenario {
            S::Noise => (Truth::Harmful, usual, Tampering::Noise(3.0)),
            S::FaintNoise => (Truth::Harmful, usual, Tampering::Noise(-12.0)),
            S::FalseData => (
                Truth::Harmful,
                usual,
                Tampering::TropicalClimate(TropicalClimate::new(&mut self.simulation.net)),
            ),
            S::Swapped => (
                Truth::Harmful,
                usual,
                Tampering::Swap(self.create_foreign_source()),
            ),
            S::ReportFlood => (Truth::Harmful, 45, Tampering::Flooding),
            S::OnOff => return Some(("on-off noise", Truth::Harmful, self.create_noise_bursts())),
            S::Bias => (Truth::Unusual, usual, Tampering::Offset(2.0, 0.0)),
            S::Drift => (Truth::Unusual, 400, Tampering::Offset(0.0, 0.01)),
            S::Frozen => (Truth::Unusual, 120, Tampering::Frozen),
            S::SensorFault => (Truth::Unusual, usual, Tampering::Disconnected),
            S::Replayed => (Truth::Unusual, 400, Tampering::Replayed),
            S::LoneSensor => (Truth::Unusual, usual, Tampering::Noise(3.0)),
            S::Silence => (Truth::Silent, usual, Tampering::Silent),
            S::Backlog => (Truth::Harmless, 360, Tampering::Backlog),
            S::HeatUp => (Truth::Harmless, 120, Tampering::HeatUp),
            S::FleetUpdate => (Truth::Harmless, 50, Tampering::Faster(50)),
            _ => return None,
        };
        let span = self.sample_span(
            if scenario == S::FleetUpdate {
                Duration::from_secs(10)
            } else {
                spread
            },
            pace * readings,
        );
        Some((scenario.into(), truth, vec![(span, tampering)]))
    }

    /// Repeats three minutes of noise and a pause longer than a first quarantine.
    fn create_noise_bursts(&mut self) -> Tamperings {
        let first = self.sample_event_span(180);
        let cycle = Duration::from_secs(780);
        let bursts = (0..).map(|round| first.start + cycle * round..first.end + cycle * round);
        bursts
            .take_while(|span| span.end < self.simulation.span.end)
            .map(|span| (span, Tampering::Noise(3.0)))
            .collect()
    }

    /// Returns one of the other recordings, or a modelled cold store if there are none.
    fn create_foreign_source(&mut self) -> SignalSource {
        let net = &mut self.simulation.net;
        match (
            &self.plan.other_recordings[..],
            SignalSource::new_modelled(net),
        ) {
            (
                [],
                SignalSource::Modelled {
                    mean: [_, _, co2],
                    amplitude,
                    phase,
                    random_walk,
                },
            ) => SignalSource::Modelled {
                mean: [9.0, 70.0, co2],
                amplitude,
                phase,
                random_walk,
            },
            (recordings, _) => {
                let recording = recordings[net.rng.random_range(0..recordings.len())].clone();
                SignalSource::Recorded {
                    row: net
                        .rng
                        .random_range(0..=recording.rows().saturating_sub(130)),
                    recording,
                }
            }
        }
    }
}
