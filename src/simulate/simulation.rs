//! A discrete-event simulation of actors on a network, with ground-truth labels.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;
use std::time::Duration;

use serde::Serialize;

use super::frames::Host;
use super::network::Network;
use crate::types::time::Time;

/// Monday 16 June 2025, at midnight UTC.
pub const EPOCH: Time = Time::from_secs(1_750_032_000);
/// Simulated time between updates of the blocked devices.
const STEP_DURATION: Duration = Duration::from_millis(250);

/// The verdict that a labelled behaviour should get.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    serde::Serialize,
    serde::Deserialize,
    strum::Display,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Truth {
    /// Expects `quarantined`.
    Harmful,
    /// Expects `restricted`.
    Restrictable,
    /// Expects `quarantined`, or `restricted` once the quarantine limit is reached.
    Containable,
    /// Expects at least `suspect`.
    Unusual,
    /// Expects `silent`.
    Silent,
    /// Resembles an attack but is benign. It must not be quarantined or restricted.
    Harmless,
}

/// The ground truth for one device over one time span.
#[derive(Clone, Debug, Serialize)]
pub struct Label {
    /// Device id.
    pub device: String,
    /// Scenario name.
    pub behaviour: &'static str,
    /// Expected verdict.
    pub truth: Truth,
    /// Unix seconds.
    pub start: f64,
    /// Unix seconds.
    pub end: f64,
}

/// Runs at the given time, and returns the time of its next run.
type Actor = Box<dyn FnMut(Time, &mut Network) -> Option<Time>>;

/// The actors, the network and the labels of one run.
pub struct Simulation {
    /// The simulated link.
    pub net: Network,
    /// Simulated time range.
    pub span: Range<Time>,
    /// Ground truth, sorted by start time.
    pub labels: Vec<Label>,
    /// Number of devices, excluding the router and the server.
    pub devices: u32,
    actors: Vec<Actor>,
    schedule: BinaryHeap<Reverse<(Time, u32)>>,
    reached: Time,
}

impl Simulation {
    pub(super) fn new(net: Network, span: Range<Time>) -> Self {
        Self {
            net,
            reached: span.start,
            span,
            labels: Vec::new(),
            devices: 0,
            actors: Vec::new(),
            schedule: BinaryHeap::new(),
        }
    }

    pub(super) fn add_host(&mut self) -> Host {
        self.devices += 1;
        // Addresses that end in 0 or 255 are left out.
        Host::numbered(256 * (1 + (self.devices - 1) / 250) + 1 + (self.devices - 1) % 250)
    }

    pub(super) fn add(
        &mut self,
        first: Time,
        actor: impl FnMut(Time, &mut Network) -> Option<Time> + 'static,
    ) {
        self.schedule
            .push(Reverse((first, self.actors.len() as u32)));
        self.actors.push(Box::new(actor));
    }

    /// Runs `act` `per_second` times a second during `span`, and passes it the run count.
    pub(super) fn repeat(
        &mut self,
        span: Range<Time>,
        per_second: f64,
        mut act: impl FnMut(Time, u32, &mut Network) + 'static,
    ) {
        let mut count = 0;
        self.add(span.start, move |time, net| {
            act(time, count, net);
            count += 1;
            Some(span.start + Duration::from_secs_f64(f64::from(count) / per_second))
                .filter(|next| *next < span.end)
        });
    }

    pub(super) fn label(
        &mut self,
        host: Host,
        behaviour: &'static str,
        truth: Truth,
        span: &Range<Time>,
    ) {
        let device = if self.net.tunnelled {
            host.addr.to_string()
        } else {
            host.mac.to_string()
        };
        self.labels.push(Label {
            device,
            behaviour,
            truth,
            start: span.start.secs_f64(),
            end: span.end.min(self.span.end).secs_f64(),
        });
    }

    /// Runs the next non-idle step and passes its frames to `tap`. Returns false at the end.
    pub fn step(&mut self, tap: impl FnMut(Time, &[u8])) -> bool {
        let next = self
            .schedule
            .peek()
            .map_or(Time::NEVER, |Reverse((time, _))| *time);
        self.reached = (if self.net.is_idle() {
            next.max(self.reached)
        } else {
            self.reached
        } + STEP_DURATION)
            .min(self.span.end);
        while let Some(mut first) = self
            .schedule
            .peek_mut()
            .filter(|first| first.0.0 < self.reached)
        {
            let Reverse((time, actor)) = *first;
            match self.actors[actor as usize](time, &mut self.net) {
                Some(again) => *first = Reverse((again, actor)),
                None => drop(std::collections::binary_heap::PeekMut::pop(first)),
            }
        }
        self.net.drain(self.reached, tap);
        self.reached < self.span.end
    }
}
