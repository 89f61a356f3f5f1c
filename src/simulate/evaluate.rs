//! Feeds a simulation to an engine, and scores the events against the labels.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Label, Simulation, Truth};
use crate::engine::{Engine, Event, EventKind};
use crate::packet::{Batch, Decoder, Direction, FrameMetadata, InterfaceId, LinkType};

/// A verdict within this time after the end of an attack is attributed to that attack.
const VERDICT_GRACE_SECONDS: f64 = 60.0;
const MAX_MISTAKES: usize = 50;

/// Runs `simulation` to its end and returns the events. The engine's blocks are applied to
/// the simulated packets.
pub fn run_simulation(simulation: &mut Simulation, engine: &mut Engine) -> Vec<Event> {
    let mut decoder = Decoder::new(engine.config().tunnel_peers.clone());
    let mut batch = Batch::default();
    let mut revision = engine.get_revision();
    let mut more = true;
    while more {
        batch.clear();
        more = simulation.step(|time, bytes| {
            let frame = FrameMetadata {
                time,
                link: LinkType::ETHERNET,
                port: InterfaceId(0),
                direction: Direction::Unknown,
                length: bytes.len() as u32,
            };
            batch.decode_copy(&mut decoder, frame, bytes);
        });
        engine.handle(&batch.iter().collect::<Vec<_>>());
        if std::mem::replace(&mut revision, engine.get_revision()) != revision {
            simulation.net.firewall.set_blocks(engine.get_blocks());
            engine.set_enforced(|_| true);
        }
    }
    engine.finish();
    engine.poll_events()
}

/// The events and labels of one run, by device.
pub struct Trial<'a> {
    labels: BTreeMap<&'a str, Vec<&'a Label>>,
    events: BTreeMap<&'a str, Vec<&'a Event>>,
}

impl<'a> Trial<'a> {
    /// Indexes `labels` and `events` by device.
    pub fn new(labels: &'a [Label], events: &'a [Event]) -> Self {
        let mut trial = Self {
            labels: BTreeMap::new(),
            events: BTreeMap::new(),
        };
        for label in labels {
            trial.labels.entry(&label.device).or_default().push(label);
        }
        for event in events {
            trial.events.entry(&event.device).or_default().push(event);
        }
        trial
    }

    /// Returns the event with the verdict that `label` expects. For a repeated attack it may be a
    /// quarantine that is still active.
    pub fn find_verdict(&self, label: &Label) -> Option<&'a Event> {
        let events = self.events.get(label.device.as_str())?;
        let fits = |event: &&&Event| match label.truth {
            Truth::Harmful => event.event == EventKind::Quarantined,
            Truth::Restrictable => event.event == EventKind::Restricted,
            Truth::Containable => event.event.is_containment(),
            Truth::Unusual => event.event <= EventKind::Suspect,
            Truth::Silent => event.event == EventKind::Silent,
            Truth::Harmless => false,
        };
        let is_repeated = self.labels[label.device.as_str()].len() > 1;
        let previous = events.iter().rfind(|event| event.time < label.start);
        previous
            .filter(|event| is_repeated && fits(event))
            .or_else(|| {
                events
                    .iter()
                    .filter(|event| {
                        (label.start..label.end + VERDICT_GRACE_SECONDS).contains(&event.time)
                    })
                    .find(fits)
            })
            .copied()
    }

    /// Returns the quarantines and restrictions of devices with no earlier label that justifies them.
    pub fn find_wrong_containments(&self) -> impl Iterator<Item = &'a Event> {
        let is_justified = |event: &Event| {
            self.get_labels(event)
                .filter(|label| event.time >= label.start)
                .any(|label| {
                    matches!(label.truth, Truth::Harmful | Truth::Containable)
                        || label.truth == Truth::Restrictable
                            && event.event == EventKind::Restricted
                })
        };
        self.events
            .values()
            .flatten()
            .copied()
            .filter(move |event| event.event.is_containment() && !is_justified(event))
    }

    /// Returns the `suspect` and `silent` events of devices with no earlier label that justifies
    /// them.
    pub fn find_false_alerts(&self) -> impl Iterator<Item = &'a Event> {
        let is_justified = |event: &Event| {
            self.get_labels(event)
                .any(|label| label.truth != Truth::Harmless && event.time >= label.start)
        };
        self.events
            .values()
            .flatten()
            .copied()
            .filter(move |event| {
                matches!(event.event, EventKind::Suspect | EventKind::Silent)
                    && !is_justified(event)
            })
    }

    /// Returns the total time in which harmful devices attacked while not quarantined.
    pub fn sum_attack_seconds(&self) -> f64 {
        let free_seconds = |label: &&Label| {
            let changes = self.events.get(label.device.as_str()).into_iter().flatten();
            let mut since = Some(label.start);
            let mut free = 0.0;
            for (event, time) in
                changes.map(|event| (event.event, event.time.clamp(label.start, label.end)))
            {
                match event {
                    EventKind::Quarantined => {
                        free += since.take().map_or(0.0, |since| time - since)
                    }
                    EventKind::Released => since = Some(time),
                    _ => {}
                }
            }
            free + since.map_or(0.0, |since| label.end - since)
        };
        self.labels
            .values()
            .flatten()
            .filter(|label| label.truth == Truth::Harmful)
            .map(free_seconds)
            .sum()
    }

    fn get_labels(&self, event: &Event) -> impl Iterator<Item = &&'a Label> {
        self.labels.get(event.device.as_str()).into_iter().flatten()
    }
}

/// Totals over any number of runs.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Score {
    /// Labels that expect a verdict.
    pub cases: usize,
    /// Labels that got the expected verdict.
    pub caught: usize,
    /// Quarantines that no label justifies.
    pub wrong_quarantines: usize,
    /// Restrictions that no label justifies.
    pub wrong_restrictions: usize,
    /// Unjustified `suspect` and `silent` events.
    pub false_alerts: usize,
    /// Simulated time, summed over devices.
    pub device_days: f64,
    /// Attack time outside quarantine.
    pub attack_seconds: f64,
    /// The first wrong containments and false alerts.
    pub mistakes: Vec<Event>,
    #[serde(skip)]
    delays: Vec<f32>,
}

impl Score {
    /// Scores the `events` of one run.
    pub fn of(simulation: &Simulation, events: &[Event]) -> Self {
        let trial = Trial::new(&simulation.labels, events);
        let cases = || {
            simulation
                .labels
                .iter()
                .filter(|label| label.truth != Truth::Harmless)
        };
        let delays: Vec<f64> = cases()
            .filter_map(|label| Some(trial.find_verdict(label)?.time - label.start))
            .collect();
        let count_wrong = |kind| {
            trial
                .find_wrong_containments()
                .filter(|event| event.event == kind)
                .count()
        };
        Self {
            cases: cases().count(),
            caught: delays.len(),
            wrong_quarantines: count_wrong(EventKind::Quarantined),
            wrong_restrictions: count_wrong(EventKind::Restricted),
            false_alerts: trial.find_false_alerts().count(),
            device_days: f64::from(simulation.devices)
                * simulation
                    .span
                    .end
                    .since(simulation.span.start)
                    .as_secs_f64()
                / 86_400.0,
            attack_seconds: trial.sum_attack_seconds(),
            mistakes: trial
                .find_wrong_containments()
                .chain(trial.find_false_alerts())
                .take(MAX_MISTAKES)
                .cloned()
                .collect(),
            delays: delays
                .into_iter()
                .filter(|delay| *delay >= 0.0)
                .map(|delay| delay as f32)
                .collect(),
        }
    }

    /// Adds the totals of `other`.
    #[must_use]
    pub fn merge(mut self, other: Self) -> Self {
        self.cases += other.cases;
        self.caught += other.caught;
        self.wrong_quarantines += other.wrong_quarantines;
        self.wrong_restrictions += other.wrong_restrictions;
        self.false_alerts += other.false_alerts;
        self.device_days += other.device_days;
        self.attack_seconds += other.attack_seconds;
        self.delays.extend(other.delays);
        self.mistakes.extend(other.mistakes);
        self.mistakes.sort_by_key(|event| event.event);
        self.mistakes.truncate(MAX_MISTAKES);
        self
    }

    /// Returns `caught / cases`, or `None` without cases.
    pub fn get_detection_rate(&self) -> Option<f64> {
        (self.cases > 0).then(|| self.caught as f64 / self.cases as f64)
    }

    /// Returns the median detection delay in seconds.
    pub fn get_median_delay(&self) -> Option<f32> {
        (!self.delays.is_empty())
            .then(|| crate::model::robust_stats::median(&mut self.delays.clone()))
    }

    /// Returns the maximum detection delay in seconds.
    pub fn get_max_delay(&self) -> Option<f32> {
        self.delays.iter().copied().max_by(f32::total_cmp)
    }
}
