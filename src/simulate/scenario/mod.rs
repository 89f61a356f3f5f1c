//! The scenarios. Each consists of healthy devices and one attack, fault or benign event.

mod attacks;
mod benign;
mod cloud;
mod compromises;
mod sensors;
mod site;
mod tls_fleet;
mod workloads;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use rand::RngExt;

use super::dialect::{Dialect, TemperatureUnit};
use super::mobile::{self, Link};
use super::network::Network;
use super::recording::Recording;
use super::simulation::{EPOCH, Simulation};
use crate::types::time::Time;

/// The time after which the endpoint profiles of a site are stable.
const STABLE_PROFILE_TIME: Duration = Duration::from_hours(26);

/// A named scenario. The position of a variant is part of its random seed.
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
    clap::ValueEnum,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Scenario {
    Plant,
    Noise,
    FaintNoise,
    FalseData,
    Swapped,
    OnOff,
    ReportFlood,
    Scan,
    SlowScan,
    PortScan,
    UdpScan,
    PingSweep,
    ArpScan,
    NdpScan,
    ForgedSource,
    ArpTakeover,
    NdpTakeover,
    SynFlood,
    UdpFlood,
    #[serde(rename = "password-guessing")]
    #[strum(serialize = "password-guessing")]
    #[value(name = "password-guessing")]
    Guessing,
    Bias,
    Drift,
    Frozen,
    Replayed,
    LoneSensor,
    ModbusNoise,
    SelectiveServer,
    Silence,
    Healthy,
    Poller,
    DuplicateAddress,
    DhcpReuse,
    AddressRotation,
    ProxyArp,
    Failover,
    Cameras,
    OneWayVideo,
    FirmwareDownload,
    OneWayTap,
    Backlog,
    FleetUpdate,
    HeatUp,
    JumpyQuantities,
    OverloadedServer,
    BusyRouter,
    SensorFault,
    RemoteSweep,
    Worm,
    ServerScan,
    HubScan,
    ScanWave,
    RouterScan,
    DnsTunnel,
    AnsweredFlood,
    KnownServerFlood,
    FirstSweep,
    Upload,
    Beacon,
    NewEndpoint,
    NewOperation,
    RogueDhcp,
    RogueRouter,
    Hub,
    Laptop,
    Logins,
    Outage,
    VendorUpdate,
    MixedSite,
    TlsFlood,
    TlsExhaustion,
    TlsReflection,
    TlsPulses,
    TlsSleepless,
    TlsFleet,
    Subscribers,
    Elephant,
    RandomFlood,
    Tls,
    LargeJson,
    Modbus,
    MixedTraffic,
    ManyEndpoints,
}

/// The healthy devices that a scenario starts from.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Background {
    Sensors,
    Site,
    TlsFleet,
    Workload,
}

impl Scenario {
    fn get_background(self) -> Background {
        match self {
            _ if self < Self::RemoteSweep || self == Self::Subscribers => Background::Sensors,
            _ if self < Self::TlsFlood => Background::Site,
            _ if self < Self::Subscribers => Background::TlsFleet,
            _ => Background::Workload,
        }
    }

    /// Returns false for the benchmark workloads, which are `subscribers` and later variants.
    pub fn is_evaluated(self) -> bool {
        self < Self::Subscribers
    }
}

/// The parameters of one simulation.
#[derive(Clone)]
pub struct Plan {
    pub scenario: Scenario,
    /// Number of sensors.
    pub devices: u32,
    /// Fraction of devices, from 0 to 1, that the scenario affects. At least one device is
    /// affected.
    pub attackers: f64,
    pub seed: u64,
    /// Time between readings. `None` means 2 s, or the timestamps of a recording.
    pub interval: Option<Duration>,
    /// Simulated time. `None` selects the scenario's default.
    pub duration: Option<Duration>,
    /// The firmware that the sensors imitate.
    pub dialect: Dialect,
    /// The unit of their temperatures.
    pub unit: TemperatureUnit,
    /// With more than one, each device is a hub, and the scenario affects one of its sensors.
    pub sensors_per_device: u32,
    /// How the devices are connected.
    pub link: Link,
    /// Recordings that the sensors replay.
    pub recordings: Vec<Arc<Recording>>,
    /// Recordings that the `swapped` scenario substitutes.
    pub other_recordings: Vec<Arc<Recording>>,
}

/// Adds a scenario's actors to a simulation.
struct ScenarioBuilder<'a> {
    plan: &'a Plan,
    simulation: Simulation,
    /// Earliest start of the scenario's events, after the learning period.
    event_start: Time,
}

impl Plan {
    /// Returns a plan with default parameters.
    pub fn new(scenario: Scenario, devices: u32, seed: u64) -> Self {
        Self {
            scenario,
            devices,
            attackers: 0.1,
            seed,
            interval: None,
            duration: None,
            dialect: Dialect::default(),
            unit: TemperatureUnit::default(),
            sensors_per_device: 1,
            link: Link::default(),
            recordings: Vec::new(),
            other_recordings: Vec::new(),
        }
    }

    /// The usual time between two readings.
    pub fn get_interval(&self) -> Duration {
        let recorded = self.recordings.first().and_then(|room| {
            Some((room.times.last()? - room.times.first()?) / (room.times.len() - 1).max(1) as f64)
        });
        self.interval
            .or(recorded
                .filter(|seconds| *seconds > 0.0)
                .map(Duration::from_secs_f64))
            .unwrap_or(Duration::from_secs(2))
    }

    /// Builds the simulation.
    pub fn build(&self) -> Simulation {
        let mut net = Network::new(self.seed ^ (self.scenario as u64) << 32);
        net.link = self.link;
        net.tunnelled = self.scenario == Scenario::Subscribers;
        let background = self.scenario.get_background();
        // The traffic checks learn per window, so a short interval must not shorten the warm-up.
        let interval = self.get_interval();
        let learning_interval = self.get_interval().max(Duration::from_millis(1500));
        let whole_recording = self
            .recordings
            .iter()
            .map(|room| interval * room.rows() as u32)
            .max()
            .filter(|_| self.scenario == Scenario::Healthy);
        let (warm_up, event_duration) = match self.scenario {
            Scenario::Plant => (learning_interval * 360, learning_interval * 540),
            Scenario::OnOff => (learning_interval * 360, Duration::from_secs(6 * 3600)),
            Scenario::Drift | Scenario::Replayed | Scenario::Backlog | Scenario::SlowScan => {
                (learning_interval * 360, learning_interval * 440)
            }
            Scenario::MixedSite => (
                STABLE_PROFILE_TIME,
                Duration::from_hours(5 * 24) - STABLE_PROFILE_TIME,
            ),
            _ if background == Background::Site => (STABLE_PROFILE_TIME, Duration::from_hours(3)),
            _ if background == Background::TlsFleet => {
                (Duration::from_mins(70), Duration::from_mins(5))
            }
            _ => (learning_interval * 360, learning_interval * 160),
        };
        let length = self
            .duration
            .or(whole_recording)
            .unwrap_or(warm_up + event_duration);
        let start = EPOCH + Duration::from_secs(net.rng.random_range(0..86_400));
        let event_start = start
            + length
                .saturating_sub(event_duration)
                .max(warm_up.min(length / 2));
        let mut builder = ScenarioBuilder {
            plan: self,
            simulation: Simulation::new(net, start..start + length),
            event_start,
        };
        match background {
            Background::Sensors => {
                builder.add_sensors();
                builder.add_attack();
                builder.add_benign_traffic();
            }
            Background::Site => {
                let hosts = builder.add_site();
                builder.add_compromise(hosts);
            }
            Background::TlsFleet => builder.add_tls_fleet(),
            Background::Workload => builder.add_workload(),
        }
        builder
            .simulation
            .labels
            .sort_by(|a, b| a.start.total_cmp(&b.start));
        if self.link != Link::Ethernet {
            for label in &mut builder.simulation.labels {
                if let Ok(mac) = label.device.parse() {
                    label.device = mobile::get_subscriber_address(mac).to_string();
                }
            }
        }
        builder.simulation
    }
}

impl ScenarioBuilder<'_> {
    fn count_attackers(&self) -> u32 {
        ((f64::from(self.plan.devices) * self.plan.attackers).round() as u32)
            .clamp(1, self.plan.devices.max(1))
    }

    /// Returns a span of `length` that starts at a random time within `spread` of `event_start`.
    fn sample_span(&mut self, spread: Duration, length: Duration) -> Range<Time> {
        let start = self.event_start + spread.mul_f64(self.simulation.net.rng.random());
        start..start + length
    }

    /// Returns the whole span, less a random part of its first `period`.
    fn sample_phase(&mut self, period: Duration) -> Range<Time> {
        let Range { start, end } = self.simulation.span;
        start + period.mul_f64(self.simulation.net.rng.random())..end
    }

    fn sample_event_span(&mut self, length: u64) -> Range<Time> {
        self.sample_span(Duration::from_secs(20), Duration::from_secs(length))
    }
}
