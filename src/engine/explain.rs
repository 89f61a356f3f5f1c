//! Why one device has its score.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use strum::VariantArray;

use super::advice::describe_meaning;
use super::{CommandError, DeviceRef, DeviceView, Engine, borrow_window_context};
use crate::check::{CheckId, CheckSummary};
use crate::device::LookupError;
use crate::model::opinion::Opinion;
use crate::peers::PeerSample;
use crate::types::time::{Time, format_duration};

/// Everything about one device. The field names are the documented JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Explanation {
    /// Its row in the device list.
    #[serde(flatten)]
    pub device: DeviceView,
    /// Its finding in plain words.
    pub meaning: Option<String>,
    /// The commands and settings that would accept its behavior.
    pub accept: Vec<String>,
    /// The path of its latest capture, which the agent fills in.
    pub evidence: Option<PathBuf>,
    /// The combined opinion of all checks.
    pub opinion: OpinionView,
    /// Its trust without evidence, by its reputation.
    pub base_rate: f32,
    /// The `good` count of its reputation.
    pub good_hours: f32,
    /// The `bad` count of its reputation.
    pub offences: f32,
    /// Each check's values.
    pub checks: Vec<CheckView>,
    /// Its values in the Random Neural Network.
    pub network: String,
    /// Its peer group.
    pub peers: String,
    /// Its expected trust in each of the latest windows, newest first.
    pub history: Vec<f32>,
    /// The changes of its trust since the agent started, as Unix seconds and the new score.
    pub trust_history: Vec<(f64, f32)>,
    /// Its sensor streams.
    pub streams: Vec<StreamView>,
    /// Its endpoint profile.
    pub endpoints: Vec<super::EndpointView>,
    /// The aggregate of other gateways' reports.
    pub fleet: Option<String>,
    /// What would end its containment.
    pub ending: Option<String>,
}

/// The three parts of an opinion, which sum to 1.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct OpinionView {
    pub belief: f32,
    pub disbelief: f32,
    pub uncertainty: f32,
}

impl From<Opinion> for OpinionView {
    fn from(opinion: Opinion) -> Self {
        Self {
            belief: opinion.belief,
            disbelief: opinion.disbelief(),
            uncertainty: opinion.uncertainty,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CheckView {
    pub check: CheckId,
    #[serde(flatten)]
    pub account: CheckSummary,
    /// `None` while it abstains.
    pub opinion: Option<OpinionView>,
}

/// One sensor stream.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StreamView {
    /// Its label.
    pub stream: String,
    /// Its latest reading.
    pub latest: f32,
    /// The number of its readings.
    pub readings: u32,
    /// Whether the content check evaluates it.
    pub judged: bool,
    /// Its latest readings, oldest first.
    pub recent: Vec<f32>,
    /// The current readings of the same quantity, if enough devices report it.
    pub peers: Option<PeerRange>,
}

/// The median of a peer sample, and two robust standard deviations around it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PeerRange {
    pub count: usize,
    pub median: f32,
    pub low: f32,
    pub high: f32,
}

impl PeerRange {
    /// Describes `sample` in the unit of `stream`.
    fn new(sample: &PeerSample, stream: &crate::check::content::Stream) -> Self {
        let level = &sample.level;
        Self {
            count: sample.len(),
            median: stream.convert_from_base_unit(level.median),
            low: stream.convert_from_base_unit(level.median - 2.0 * level.sigma),
            high: stream.convert_from_base_unit(level.median + 2.0 * level.sigma),
        }
    }
}

impl Engine {
    /// Describes the device that `text` names.
    pub fn explain(&self, text: &str) -> Result<Explanation, CommandError> {
        let id = self.tracker.devices.resolve(&self.config, text)?;
        let device = self
            .get_device(id)
            .ok_or_else(|| LookupError::Unknown(self.get_device_id(id).unwrap_or_default()))?;
        let trust = &device.state.trust;
        let history = trust
            .history
            .newest_first()
            .iter()
            .take(self.config.trust.history_frames);
        Ok(Explanation {
            device: device.build_view(&[]),
            meaning: device
                .get_finding_kind()
                .map(|kind| describe_meaning(kind).into()),
            accept: device.list_accepting_steps(),
            evidence: None,
            trust_history: device.build_metrics().score_history,
            opinion: trust.opinion.into(),
            base_rate: trust.get_base_rate(),
            good_hours: trust.reputation.record.good,
            offences: trust.reputation.record.bad,
            checks: CheckId::VARIANTS
                .iter()
                .map(|&check| device.describe_check(check))
                .collect(),
            network: device.state.checks.heartbeat.describe_network(
                self.population
                    .fields
                    .get(id.index())
                    .copied()
                    .unwrap_or_default(),
            ),
            peers: device.describe_peers(),
            history: history
                .map(|opinion| opinion.expectation(trust.get_base_rate()))
                .collect(),
            streams: device.describe_streams(),
            endpoints: device.describe_endpoints(),
            fleet: trust.remote.as_ref().map(|remote| {
                format!(
                    "{} other gateways, discounted, give it {:.2} and {:.1} offences",
                    remote.gateways,
                    remote.consensus.opinion().expectation(0.8),
                    remote.record.bad
                )
            }),
            ending: device.describe_ending(),
        })
    }
}

impl DeviceRef<'_> {
    fn describe_check(&self, check: CheckId) -> CheckView {
        let Self { engine, state, .. } = *self;
        let shared = borrow_window_context!(engine);
        let summary = if engine.config.trust.disabled_checks.contains(&check) {
            CheckSummary::abstain("the config disables it")
        } else {
            let window = state.build_window(&state.traffic, &shared);
            state
                .checks
                .summarize(check, &window, engine.tracker.monitor.get_stats(state.id))
        };
        CheckView {
            check,
            account: summary,
            opinion: state.trust.get_check_opinion(check).map(OpinionView::from),
        }
    }

    fn describe_streams(&self) -> Vec<StreamView> {
        let streams = self.state.checks.content.iter_labelled();
        streams
            .map(|(label, stream)| StreamView {
                stream: label.into(),
                latest: stream.latest(),
                readings: stream.count,
                judged: stream.is_evaluated(),
                recent: stream.list_recent_readings(),
                peers: self
                    .engine
                    .population
                    .peer_samples
                    .get(stream.get_quantity_id(self.state.settings.group))
                    .filter(|sample| sample.has_quorum())
                    .map(|sample| PeerRange::new(sample, stream)),
            })
            .collect()
    }

    fn describe_peers(&self) -> String {
        let Self { engine, state, .. } = *self;
        let Some(group) = state.get_group() else {
            return "none yet, so it is compared only with its own history".into();
        };
        let name = match state.settings.get_group(&engine.config) {
            Some(group) => format!("in the group {}", group.name),
            None => "with similar traffic".into(),
        };
        let peer_count = engine
            .shards
            .iter()
            .flat_map(|shard| shard.iter_states())
            .filter(|other| other.get_group() == Some(group) && other.id != state.id)
            .count();
        let remark = match engine.population.groups.baselines(Some(group)) {
            Some(_) => "",
            None => ", too few for a comparison",
        };
        format!("{peer_count} devices {name}{remark}")
    }

    fn describe_ending(&self) -> Option<String> {
        let containment = self.get_containment()?;
        let now = self.engine.clock.now();
        let remaining = format_duration(containment.end.since(now));
        let harm_timeout = format_duration(self.engine.parameters.harm_timeout);
        Some(if containment.end == Time::NEVER {
            "`edgetrust release`".into()
        } else if !containment.is_automatic() {
            format!("{remaining} more, or `edgetrust release`")
        } else if now < containment.end {
            format!(
                "{remaining} more, the last {harm_timeout} of it without harm, or `edgetrust release`"
            )
        } else {
            format!(
                "its term is over, but the harm continues: {harm_timeout} without it, or `edgetrust release`"
            )
        })
    }
}
