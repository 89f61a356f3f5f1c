//! Read-only descriptions of the engine's state.

use std::cmp::Ordering;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::device_state::DeviceState;
use super::sharding::DEVICES_PER_SHARD;
use super::{CommandError, Engine};
use crate::device::Device;
use crate::policy::{Protection, find_protection};
use crate::trust::State;
use crate::types::containment::Containment;
use crate::types::device_id::DeviceId;
use crate::types::endpoint::ProfileStatus;
use crate::types::time::{Time, format_duration};

/// A live agent warns about the quarantine limit for this long after it was last exceeded.
const LIMIT_WARNING_DURATION: Duration = Duration::from_secs(600);
/// The share of packets in unopened tunnels above which a warning is given.
const MAX_OPAQUE_TUNNEL_PERCENT: u64 = 20;

/// One row of the device list. The field names are the documented JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceView {
    /// The MAC, or the address if there is none. A secondary record's id has a suffix.
    pub id: String,
    /// The link address.
    pub mac: Option<String>,
    /// The digits of a mobile subscriber's IMSI or SUPI.
    #[serde(default)]
    pub imsi: Option<String>,
    /// The IP addresses.
    pub addresses: Vec<String>,
    /// `device` or `infrastructure`.
    pub role: String,
    /// The state.
    pub state: State,
    /// Whether the firewall has confirmed its containment.
    pub enforced: bool,
    /// The trust score, rounded to three decimals.
    pub trust: f32,
    /// The number of frames that it has sent.
    pub packets: u64,
    /// Their total length on the wire.
    pub bytes: u64,
    /// The number of sensor readings that it has sent.
    pub readings: u64,
    /// The configured name, or else the self-assigned one.
    pub name: Option<String>,
    /// The name that it announces.
    #[serde(default)]
    pub host_name: Option<String>,
    /// The name of its type.
    #[serde(default, rename = "type")]
    pub device_type: Option<Arc<str>>,
    /// The model that it announces.
    #[serde(default)]
    pub model: Option<String>,
    /// The status of its endpoint profile.
    #[serde(default)]
    pub profile: ProfileStatus,
    /// Filled in by the shell, from the system's OUI list.
    pub vendor: Option<String>,
    /// The interface that it is attached to.
    pub interface: Option<String>,
    /// Why it is never contained automatically.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub protection: Option<String>,
    /// Why it is in its state, unless that is `learning` or `trusted`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The time of its first packet, in Unix seconds.
    #[serde(default)]
    pub first_seen: f64,
    /// The time of its last packet, in Unix seconds.
    pub last_seen: f64,
    /// The earliest end of its containment, in Unix seconds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quarantined_until: Option<f64>,
    /// The reporting gateway, for a row that comes from the fleet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gateway: Option<String>,
}

impl DeviceView {
    pub(super) fn role(is_infrastructure: bool) -> String {
        let role = if is_infrastructure {
            "infrastructure"
        } else {
            "device"
        };
        role.into()
    }

    /// Whether it is quarantined or restricted.
    pub fn is_contained(&self) -> bool {
        self.state <= State::Restricted
    }

    /// Returns its first IPv4 address, or else its first address.
    pub fn get_main_address(&self) -> Option<&str> {
        self.addresses
            .iter()
            .map(String::as_str)
            .min_by_key(|address| address.contains(':'))
    }

    /// Returns what it is, such as `door lock from Acme at 10.0.1.7`.
    pub fn format_description(&self) -> String {
        let mut text = String::from(
            self.device_type
                .as_deref()
                .unwrap_or("a device of unknown type"),
        );
        if let Some(vendor) = &self.vendor {
            text += &format!(" from {vendor}");
        }
        if let Some(address) = self.get_main_address() {
            text += &format!(" at {address}");
        }
        text
    }

    /// Orders by state, trust and id, so that the worst device is first.
    pub fn compare_severity(&self, other: &Self) -> Ordering {
        let key = get_sort_key(self.state, self.trust, &self.id);
        key.cmp(&get_sort_key(other.state, other.trust, &other.id))
    }
}

/// Returns a key that sorts the worst device first.
pub(super) fn get_sort_key<Id: Ord>(state: State, trust: f32, id: Id) -> (State, u32, Id) {
    (state, round_trust(trust).to_bits(), id)
}

fn round_trust(trust: f32) -> f32 {
    (trust * 1000.0).round() / 1000.0
}

/// Totals, and the state of the bounded tables.
#[derive(Clone, Debug, Default)]
pub struct Overview {
    /// The number of captured frames.
    pub packets: u64,
    /// Their total length on the wire.
    pub bytes: u64,
    /// The number of sensor readings.
    pub readings: u64,
    /// The number of entries in the device table.
    pub devices: usize,
    /// The number of entries in the flow table.
    pub flows: usize,
    /// The number of submitted ratings.
    pub ratings: u64,
    /// The remaining time of a pause.
    pub paused_seconds: u64,
    /// The number of automatic quarantines that the limit prevented.
    pub over_limit_count: u64,
    /// Each table's name, and the number of insertions that it rejected.
    pub rejected_count: [(&'static str, u64); 5],
    /// Conditions that need an operator's attention.
    pub warnings: Vec<String>,
}

/// One device's values for charts and metrics.
#[derive(Clone, Debug)]
pub struct DeviceMetrics {
    /// See [`DeviceView::id`].
    pub id: String,
    /// The trust score.
    pub trust: f32,
    /// The uncertainty of the fused opinion.
    pub uncertainty: f32,
    /// The base rate from its long-term record.
    pub reputation: f32,
    /// Its q in the Random Neural Network.
    pub rnn_trust: f32,
    /// The predicted success rate of its worst service.
    pub service: Option<f32>,
    /// Its peer group.
    pub group: Option<u8>,
    /// Its usual packets per window, and bytes per packet.
    pub traffic: [f32; 2],
    /// Unix seconds, and its trust from that time on.
    pub score_history: Vec<(f64, f32)>,
}

/// A read-only handle to one device.
#[derive(Clone, Copy)]
pub struct DeviceRef<'a> {
    pub(super) engine: &'a Engine,
    pub(super) device: &'a Device,
    pub(super) state: &'a DeviceState,
}

impl<'a> DeviceRef<'a> {
    pub(super) fn get_containment(&self) -> Option<&'a Containment> {
        self.engine.policy.containments().get(self.device.id)
    }

    pub(super) fn find_protection(&self) -> Option<Protection> {
        find_protection(
            &self.engine.tracker.devices,
            &self.engine.config,
            self.device,
        )
    }

    /// Returns its id in results and events.
    pub fn format_id(&self) -> String {
        self.engine.tracker.devices.format_id(self.device)
    }

    /// Returns the state that users see.
    pub fn get_state(&self) -> State {
        self.engine
            .policy
            .get_state(self.device.id, &self.state.trust)
    }

    /// Whether the firewall has confirmed its containment.
    pub fn is_enforced(&self) -> bool {
        self.get_containment()
            .is_some_and(|containment| containment.is_enforced)
    }

    /// Whether it has a row in lists. A secondary record has one only if it is suspect or worse.
    pub fn is_listed(&self) -> bool {
        self.device.packets > 0 && self.device.primary_id.is_none() && !self.device.is_alias
            || self.get_state() <= State::Suspect
    }

    /// Returns why it is in its state, unless that is a good one.
    pub(super) fn get_reason(&self) -> Option<String> {
        match self.get_containment() {
            Some(containment) => Some(containment.reason.clone()),
            None if self.state.trust.state <= State::Silent => self
                .state
                .trust
                .finding
                .as_ref()
                .map(|finding| finding.format_reason()),
            None => None,
        }
    }

    /// Describes it, together with the secondary records that have no row of their own.
    pub fn build_view(&self, secondaries: &[&Device]) -> DeviceView {
        let Self {
            engine,
            device,
            state,
        } = *self;
        let iter_records = || std::iter::once(device).chain(secondaries.iter().copied());
        let mut addresses = Vec::with_capacity(1);
        for (index, entry) in iter_records().flat_map(|record| record.addresses.iter().enumerate())
        {
            let text = entry.addr.to_string();
            let is_shown =
                index == 0 || entry.owned || entry.sourced != Time::ZERO && !device.is_subscriber();
            if is_shown && !addresses.contains(&text) {
                addresses.push(text);
            }
        }
        let protection = self.find_protection();
        let end = self
            .get_containment()
            .map(|containment| containment.end)
            .filter(|end| *end != Time::NEVER);
        let last_seen = iter_records()
            .map(|record| record.last_seen)
            .fold(Time::ZERO, Time::max);
        DeviceView {
            id: self.format_id(),
            mac: device.mac().map(|mac| mac.to_string()),
            imsi: device.get_imsi().map(|imsi| imsi.to_string()),
            addresses,
            role: DeviceView::role(protection.is_some()),
            state: self.get_state(),
            enforced: self.is_enforced(),
            trust: round_trust(state.trust.score),
            packets: iter_records().map(|record| record.packets).sum(),
            bytes: iter_records().map(|record| record.bytes).sum(),
            readings: iter_records()
                .filter_map(|record| engine.shards.get_state(record.id))
                .map(|state| state.checks.content.readings)
                .sum(),
            name: device.get_display_name(&engine.config),
            host_name: device.name.as_deref().map(String::from),
            device_type: self.get_type_name().cloned(),
            model: self.get_model().map(String::from),
            first_seen: engine.clock.wall(device.first_seen).secs_f64(),
            profile: self.get_profile_status(),
            vendor: None,
            interface: engine
                .tracker
                .devices
                .topology
                .port(device)
                .map(|interface| interface.name.clone()),
            protection: protection.map(|protection| protection.to_string()),
            reason: self.get_reason(),
            last_seen: engine.clock.wall(last_seen).secs_f64(),
            quarantined_until: end.map(|end| engine.clock.wall(end).secs_f64()),
            gateway: None,
        }
    }

    /// Returns its values for charts and metrics.
    pub fn build_metrics(&self) -> DeviceMetrics {
        let Self {
            engine,
            device,
            state,
        } = *self;
        let usual = state.checks.outlier.usual;
        let services = engine
            .tracker
            .monitor
            .get_stats(device.id)
            .map_or(&[][..], |stats| &stats.services);
        let field = engine
            .population
            .fields
            .get(device.id.index())
            .copied()
            .unwrap_or_default();
        DeviceMetrics {
            id: self.format_id(),
            trust: state.trust.score,
            uncertainty: state.trust.opinion.uncertainty,
            reputation: state.trust.get_base_rate(),
            rnn_trust: field.q(state.checks.heartbeat.weight.value),
            service: services
                .iter()
                .filter_map(|service| service.get_success_probability())
                .min_by(f32::total_cmp),
            group: state.get_group().map(|group| group.0),
            traffic: [usual[0].exp_m1(), usual[1].exp_m1()],
            score_history: state
                .score_history
                .points(engine.clock.now())
                .map(|(time, trust)| (engine.clock.wall(time).secs_f64(), trust))
                .collect(),
        }
    }
}

impl Engine {
    /// Returns the id of the device that `text` names.
    pub fn resolve_device(&self, text: &str) -> Result<String, CommandError> {
        let devices = &self.tracker.devices;
        Ok(devices.format_id(&devices[devices.resolve(&self.config, text)?]))
    }

    /// Whether the firewall has confirmed the containment of the device with the id `text`.
    pub fn is_enforced(&self, text: &str) -> bool {
        let id = self.tracker.devices.resolve(&self.config, text);
        id.is_ok_and(|id| self.policy.containments().get_enforced(id).is_some())
    }

    pub(super) fn get_device(&self, id: DeviceId) -> Option<DeviceRef<'_>> {
        Some(DeviceRef {
            engine: self,
            device: self.tracker.devices.get(id)?,
            state: self.shards.get_state(id)?,
        })
    }

    /// Returns the number of slices of the device table. The shell reads a large table a few slices
    /// at a time, and processes packets in between.
    pub fn get_slice_count(&self) -> usize {
        self.shards.len()
    }

    /// Iterates over the devices of one slice.
    pub fn iter_slice(&self, slice: usize) -> impl Iterator<Item = DeviceRef<'_>> {
        let indices = slice * DEVICES_PER_SHARD..(slice + 1) * DEVICES_PER_SHARD;
        indices.filter_map(|index| self.get_device(self.tracker.devices.at(index)?.id))
    }

    pub(super) fn iter_devices(&self) -> impl Iterator<Item = DeviceRef<'_>> {
        (0..self.get_slice_count()).flat_map(|slice| self.iter_slice(slice))
    }

    /// Returns the totals and the warnings.
    pub fn get_overview(&self) -> Overview {
        let tracker = &self.tracker;
        let mut overview = Overview {
            packets: tracker.packet_count,
            bytes: tracker.byte_count,
            readings: self.shards.iter().map(|shard| shard.budget.readings).sum(),
            devices: tracker.devices.len(),
            flows: tracker.flows.len(),
            ratings: self.ratings.count,
            paused_seconds: self
                .policy
                .get_pause_end()
                .since(self.clock.now())
                .as_secs_f64()
                .ceil() as u64,
            over_limit_count: self.policy.limit().exceeded_count,
            rejected_count: [
                ("devices", tracker.devices.rejected_count),
                ("flows", tracker.flows.rejected_count),
                (
                    "streams",
                    self.shards
                        .iter()
                        .map(|shard| shard.budget.rejected_count)
                        .sum(),
                ),
                (
                    "buffers",
                    self.shards.iter().map(|shard| shard.overflow_count).sum(),
                ),
                ("quantities", self.population.peer_samples.rejected_count),
            ],
            warnings: Vec::new(),
        };
        overview.warnings = self.get_warnings(&overview);
        overview
    }

    fn get_warnings(&self, overview: &Overview) -> Vec<String> {
        let tracker = &self.tracker;
        let mut warnings = Vec::new();
        if tracker.closed_tunnel_count > tracker.packet_count * MAX_OPAQUE_TUNNEL_PERCENT / 100 {
            let share = 100 * tracker.closed_tunnel_count / tracker.packet_count;
            warnings.push(format!(
                "{share}% of the packets are in tunnels that were not opened; name their endpoints with --tunnel-peer"
            ));
        } else if tracker.packet_count > tracker.non_ip_count && tracker.devices.is_empty() {
            warnings.push("there is traffic, but none from a local device; name the devices' ranges with --lan".into());
        }
        if tracker.devices.rejected_count > 0 {
            warnings.push(format!(
                "{} packets came from devices that did not fit in the table; raise --max-devices",
                tracker.devices.rejected_count
            ));
        }
        if self.policy.limit().last_exceeded.is_some_and(|time| {
            tracker.devices.topology.gateway.is_none()
                || self.clock.now().since(time) < LIMIT_WARNING_DURATION
        }) {
            warnings.push("automatic quarantines reached their limit, so harmful devices are only suspect; review them, or raise --max-quarantined".into());
        }
        if overview.paused_seconds > 0 {
            warnings.push(format!(
                "automatic quarantines are paused for {}",
                format_duration(Duration::from_secs(overview.paused_seconds))
            ));
        }
        warnings
    }
}
