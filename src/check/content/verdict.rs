//! Combines the findings of a device's streams into one outcome.

use std::time::Duration;

use super::Content;
use super::evaluate::{CandidateFinding, EvaluationContext};
use super::identity::hash_peer_name;
use super::stream::Stream;
use crate::check::{Finding, Outcome, Severity};
use crate::protocol::quantity::{self, StreamRole};
use crate::types::finding_kind::FindingKind;

/// High severity needs at least one in this many of the device's streams.
const MAX_STREAMS_PER_CONTRADICTION: usize = 4;
/// A measurement that was sent only once, as in a status reply, does not show another sensor.
const MIN_SENSOR_READINGS: u32 = 2;
/// A finding outlasts this many intervals of its stream without a reading, within the two bounds.
const FINDING_INTERVALS: f32 = 4.0;
const MIN_FINDING_SECONDS: f32 = 600.0;
const MAX_FINDING_SECONDS: f32 = 86_400.0;

/// The index of a stream, and its finding.
type Candidate = (usize, CandidateFinding);

impl Content {
    /// Evaluates the streams that have had a value in this window.
    #[inline]
    pub(super) fn evaluate_streams(&mut self, context: &mut EvaluationContext<'_>) -> Outcome {
        let mut pending_key = None;
        if let Some(lookup) = &mut self.lookup {
            lookup.miss_count = 0;
            pending_key = lookup
                .finding_source
                .filter(|(_, expiry)| context.now < *expiry)
                .map(|(key, _)| key);
        }
        let mut has_evaluated = false;
        let mut has_measurement = None;
        let mut confidence = 0.0_f32;
        let mut candidates = Vec::new();
        for index in 0..self.streams.len() {
            let stream = &mut self.streams[index];
            if !std::mem::take(&mut stream.is_updated) || !stream.is_monitored() {
                continue;
            }
            has_evaluated = true;
            confidence = confidence.max(stream.get_confidence(context.learning_readings));
            pending_key.take_if(|key| *key == stream.key);
            // A device has one entry among its peers, which a set-point must not take.
            let is_peer = stream.is_measurement()
                || !*has_measurement
                    .get_or_insert_with(|| self.streams.iter().any(Stream::is_measurement));
            let get_label = || self.labels.lines().nth(index).unwrap_or_default();
            if let Some(candidate) = self.streams[index].evaluate(get_label, is_peer, context) {
                candidates.push((index, candidate));
            }
        }
        let selected = if candidates.is_empty() {
            None
        } else {
            self.select_finding(candidates, context.is_strict)
        };
        if let Some((index, finding)) = selected {
            self.record_finding_source(index, context);
            self.active_finding = Some(Box::new(finding));
        } else if !has_evaluated || pending_key.is_some() && self.active_finding.is_some() {
            return self.repeat_finding();
        } else {
            if let Some(lookup) = &mut self.lookup {
                lookup.finding_source = None;
            }
            self.active_finding = if confidence > 0.0 {
                self.replay.get_finding().map(Box::new)
            } else {
                None
            };
        }
        match &self.active_finding {
            Some(finding) => Outcome::Found(finding.clone()),
            None if confidence > 0.0 => Outcome::Clear(confidence),
            None => Outcome::Abstain,
        }
    }

    /// Between a stream's readings its finding remains, but high severity needs new evidence.
    fn repeat_finding(&self) -> Outcome {
        match self.active_finding.as_deref() {
            Some(finding) if finding.severity > Severity::Low => Finding {
                severity: Severity::Medium,
                ..finding.clone()
            }
            .into(),
            _ => Outcome::Abstain,
        }
    }

    /// Keeps the readings of a hub's other sensors from clearing the finding of the stream at `index`.
    fn record_finding_source(&mut self, index: usize, context: &EvaluationContext<'_>) {
        let stream = &self.streams[index];
        let seconds =
            (FINDING_INTERVALS * stream.interval).clamp(MIN_FINDING_SECONDS, MAX_FINDING_SECONDS);
        self.lookup.get_or_insert_default().finding_source =
            Some((stream.key, context.now + Duration::from_secs_f32(seconds)));
    }

    /// Returns the first of the most severe findings, and the index of its stream.
    #[cold]
    fn select_finding(
        &self,
        mut candidates: Vec<Candidate>,
        is_strict: bool,
    ) -> Option<(usize, Finding)> {
        candidates.retain(|(index, candidate)| {
            candidate.finding.kind != FindingKind::Bias || !self.is_set_point(&self.streams[*index])
        });
        let has_source = self
            .streams
            .iter()
            .any(|stream| stream.is_monitored() && stream.identity.role != StreamRole::Derived);
        let is_independent =
            |stream: &Stream| !has_source || stream.identity.role != StreamRole::Derived;
        // One quantity in two units, or on two topics, is one piece of evidence.
        let count_quantities = |kinds: &[FindingKind]| {
            let matching = candidates
                .iter()
                .filter(|(_, candidate)| kinds.contains(&candidate.finding.kind));
            let streams = matching.map(|(index, _)| &self.streams[*index]);
            count_distinct(
                streams
                    .filter(|stream| is_independent(stream))
                    .map(|stream| stream.peer_hash),
            )
        };
        let has_second_step = count_quantities(&[FindingKind::FalseData, FindingKind::Bias])
            >= 2 + usize::from(self.has_heating_step());
        let has_second_noise = count_quantities(&[FindingKind::Noise]) >= 2;
        let is_all_frozen = self
            .streams
            .iter()
            .filter(|stream| stream.is_measurement())
            .all(Stream::is_frozen);
        let is_whole_device = candidates
            .iter()
            .any(|(_, candidate)| candidate.finding.severity == Severity::High)
            && self.is_device_contradicted(is_independent);
        let findings = candidates.into_iter().filter_map(
            |(
                index,
                CandidateFinding {
                    mut finding,
                    needs_corroboration,
                },
            )| {
                let is_corroborated = !needs_corroboration
                    || match finding.kind {
                        FindingKind::Frozen => is_all_frozen,
                        FindingKind::Noise => has_second_noise,
                        _ => has_second_step,
                    };
                if !is_strict
                    && !(is_corroborated && is_whole_device && is_independent(&self.streams[index]))
                {
                    finding.severity = finding.severity.min(Severity::Medium);
                }
                (is_corroborated || finding.kind != FindingKind::Frozen).then_some((index, finding))
            },
        );
        findings.rev().max_by_key(|(_, finding)| finding.severity)
    }

    /// Whether `stream` is not a measurement, while another stream of its quantity is one.
    fn is_set_point(&self, stream: &Stream) -> bool {
        !stream.is_measurement()
            && self
                .streams
                .iter()
                .any(|other| other.peer_hash == stream.peer_hash && other.is_measurement())
    }

    /// Whether steps in temperature and humidity are one physical event.
    fn has_heating_step(&self) -> bool {
        let find_step = |name| {
            let peer_hash = hash_peer_name(name);
            self.streams
                .iter()
                .filter(|stream| stream.peer_hash == peer_hash)
                .find_map(|stream| {
                    let step = stream.get_step()?;
                    let conversion = stream.get_conversion();
                    Some((conversion.apply(step.from), conversion.apply(step.to)))
                })
        };
        let steps = find_step("temperature").zip(find_step("humidity"));
        steps.is_some_and(|(temperature, humidity)| {
            quantity::has_constant_dew_point(temperature, humidity)
        })
    }

    /// Whether the contradicted streams implicate the device, and not only a sensor behind it.
    fn is_device_contradicted(&self, is_independent: impl Fn(&Stream) -> bool) -> bool {
        let monitored = || {
            self.streams
                .iter()
                .filter(|stream| stream.is_monitored() && is_independent(stream))
        };
        let contradicted = || monitored().filter(|stream| stream.is_contradicted);
        let relayed = self.streams.iter().filter(|stream| {
            stream.identity.is_relayed || stream.identity.role == StreamRole::Link
        });
        let sensor_count = count_sensors(
            monitored().filter(|stream| stream.count >= MIN_SENSOR_READINGS || stream.has_fault()),
        )
        .max(count_distinct(relayed.map(get_sensor)));
        let contradicted_count = count_sensors(contradicted());
        (sensor_count <= 1 || 2 * contradicted_count > sensor_count)
            && MAX_STREAMS_PER_CONTRADICTION * contradicted().count() >= monitored().count()
    }
}

/// A restored stream that has had no reading yet counts as a sensor of its own.
fn get_sensor(stream: &Stream) -> u32 {
    if stream.identity.latest_declared.is_some() {
        stream.identity.sensor
    } else {
        stream.key
    }
}

/// Returns the maximum number of sensors that measure one quantity.
fn count_sensors<'a>(streams: impl Iterator<Item = &'a Stream>) -> usize {
    let mut pairs = Vec::from_iter(streams.map(|stream| (stream.peer_hash, get_sensor(stream))));
    pairs.sort_unstable();
    pairs.dedup();
    pairs
        .chunk_by(|a, b| a.0 == b.0)
        .map(<[_]>::len)
        .max()
        .unwrap_or(0)
}

fn count_distinct(hashes: impl Iterator<Item = u32>) -> usize {
    let mut hashes = Vec::from_iter(hashes);
    hashes.sort_unstable();
    hashes.dedup();
    hashes.len()
}
