//! Prometheus metrics. They are rebuilt for each scrape, so a device's series end when it is no
//! longer among the least trusted.

use std::collections::BinaryHeap;
use std::time::Duration;

use prometheus::TextEncoder;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};
use strum::VariantArray;

use super::StateCounts;
use crate::engine::{DeviceMetrics, DeviceScore, Engine, EventKind, Overview};
use crate::trust::State;
use crate::types::device_id::DeviceId;

/// A device that is not contained loses its series after this long without a packet.
const SERIES_IDLE_TIMEOUT: Duration = Duration::from_secs(86_400);

/// The values of the metrics that do not come from the engine.
#[derive(Clone, Debug, Default)]
pub struct Health {
    /// Frames that were lost before processing.
    pub dropped_count: u64,
    /// The age of the oldest packet in the latest round.
    pub lag: Duration,
    /// The number of running captures.
    pub interface_count: usize,
    /// Whether no firewall backend has an error.
    pub is_firewall_up: bool,
    /// Failed firewall changes.
    pub firewall_error_count: u64,
    /// Table rewrites after a ruleset change by another process.
    pub firewall_repair_count: u64,
    /// Whether the latest save succeeded.
    pub is_state_saved: bool,
    /// Whether the latest reload succeeded.
    pub is_config_loaded: bool,
    /// Events, indexed by [`EventKind`].
    pub event_counts: [u64; EventKind::VARIANTS.len()],
    /// Events that did not reach the log or the webhook.
    pub lost_event_count: u64,
    /// `None` without a fleet.
    pub is_fleet_connected: Option<bool>,
    /// Fleet messages that were not used.
    pub fleet_ignored: IgnoredCounts,
    /// `None` without a broker subscription.
    pub is_broker_connected: Option<bool>,
}

/// The number of ignored fleet messages, by cause.
#[derive(Clone, Copy, Debug, Default)]
pub struct IgnoredCounts {
    /// The key or the value was invalid.
    pub malformed: u64,
    /// The timestamp was too old, or in the future.
    pub stale: u64,
    /// The message was valid, but a protection, a limit or the login policy rejected it.
    pub refused: u64,
}

/// The values of one scrape.
pub struct Metrics {
    overview: Overview,
    health: Health,
    gateways: Vec<(String, f32)>,
    is_enforcing: bool,
    max_devices: usize,
    max_series: usize,
    state_counts: StateCounts,
    blocked_count: usize,
    enforced_restriction_count: usize,
    /// The least trusted devices so far. The bits of a non-negative `f32` sort as its value does.
    candidates: BinaryHeap<(u32, DeviceId)>,
    series: Vec<DeviceMetrics>,
}

impl Metrics {
    /// Collects all values in one step.
    pub fn new(engine: &Engine, health: Health) -> Self {
        let mut metrics = Self::without_devices(engine, health);
        for slice in 0..engine.get_view_slice_count() {
            metrics.add_scores(engine.get_device_scores(slice));
        }
        metrics.series = engine.get_metrics_by_id(&metrics.take_series_ids());
        metrics
    }

    /// Collects the values that need no pass over the device table.
    pub fn without_devices(engine: &Engine, health: Health) -> Self {
        let config = engine.config();
        Self {
            overview: engine.get_overview(),
            health,
            gateways: engine.get_gateways(),
            is_enforcing: config.enforce,
            max_devices: config.max_devices,
            max_series: config.http.max_device_series,
            state_counts: StateCounts::default(),
            blocked_count: 0,
            enforced_restriction_count: 0,
            candidates: BinaryHeap::new(),
            series: Vec::new(),
        }
    }

    /// Counts and ranks one slice of devices.
    pub fn add_scores(&mut self, scores: Vec<DeviceScore>) {
        for score in scores {
            let is_quarantined = score.state == State::Quarantined;
            self.state_counts.add_device(score.state);
            self.blocked_count += usize::from(is_quarantined && score.is_enforced);
            let is_restricted = score.state == State::Restricted;
            self.enforced_restriction_count += usize::from(is_restricted && score.is_enforced);
            if is_quarantined || is_restricted || score.idle_time <= SERIES_IDLE_TIMEOUT {
                self.candidates.push((score.trust.to_bits(), score.id));
            }
            if self.candidates.len() > self.max_series {
                self.candidates.pop();
            }
        }
    }

    /// Returns the devices that get their own series, lowest trust first.
    pub fn take_series_ids(&mut self) -> Vec<DeviceId> {
        let candidates = std::mem::take(&mut self.candidates).into_sorted_vec();
        candidates.into_iter().map(|(_, id)| id).collect()
    }

    /// Adds the series of some of those devices.
    pub fn add_series(&mut self, devices: Vec<DeviceMetrics>) {
        self.series.extend(devices);
    }

    /// Encodes the values in Prometheus's text format.
    pub fn render(&self) -> prometheus::Result<String> {
        let mut families = Families::default();
        self.add_scalars(&mut families);
        self.add_labeled_counts(&mut families);
        self.add_device_series(&mut families);
        TextEncoder::new().encode_to_string(&families.0)
    }

    #[rustfmt::skip]
    fn add_scalars(&self, families: &mut Families) {
        let Self { overview, health, .. } = self;
        let table_ratio = overview.devices as f64 / self.max_devices as f64;
        for (name, value, help) in [
            ("packets_total", overview.packets as f64, "Frames captured."),
            ("bytes_total", overview.bytes as f64, "The length of those frames on the wire."),
            ("readings_total", overview.readings as f64, "Readings parsed from the payloads of known devices."),
            ("capture_dropped_total", health.dropped_count as f64, "Frames lost before they could be scored."),
            ("lag_seconds", health.lag.as_secs_f64(), "The delay between capture and scoring."),
            ("interfaces", health.interface_count as f64, "Interfaces being captured."),
            ("blocked_devices", self.blocked_count as f64, "Quarantined devices whose block the firewall has confirmed."),
            ("enforced_restrictions", self.enforced_restriction_count as f64, "Restricted devices whose rules the firewall has confirmed."),
            ("pause_remaining_seconds", overview.paused_seconds as f64, "The remaining time of a maintenance pause."),
            ("events_lost_total", health.lost_event_count as f64, "Events that did not reach the log or the webhook."),
            ("quarantines_over_limit_total", overview.over_limit_count as f64, "Automatic quarantines that the limit prevented."),
            ("device_table_ratio", table_ratio, "The occupancy of the device table."),
            ("flows", overview.flows as f64, "Entries in the flow table."),
            ("firewall_errors_total", health.firewall_error_count as f64, "Failed changes to the firewall."),
            ("firewall_repairs_total", health.firewall_repair_count as f64, "Table rewrites after another process changed the ruleset."),
            ("ratings_total", overview.ratings as f64, "Ratings that applications have submitted."),
        ] {
            families.add_family(name, help, None, [("", value)]);
        }
        for (name, flag, help) in [
            ("enforcing", Some(self.is_enforcing), "Whether quarantines are enforced."),
            ("firewall_up", Some(health.is_firewall_up), "Whether the latest change to the firewall succeeded."),
            ("state_saved", Some(health.is_state_saved), "Whether the latest attempt to save state succeeded."),
            ("config_loaded", Some(health.is_config_loaded), "Whether the latest attempt to load the config succeeded."),
            ("broker_connected", health.is_broker_connected, "Whether the subscription to the broker is up."),
            ("fleet_connected", health.is_fleet_connected, "Whether the fleet's store can be reached."),
        ] {
            families.add_family(name, help, None, flag.map(|flag| ("", f64::from(flag))));
        }
    }

    fn add_labeled_counts(&self, families: &mut Families) {
        let states = self.state_counts.iter();
        families.add_family(
            "devices",
            "Devices in each state.",
            Some("state"),
            states.map(|(state, count)| (state.into(), count as f64)),
        );
        let events = EventKind::VARIANTS.iter().zip(self.health.event_counts);
        families.add_family(
            "events_total",
            "Changes of state, and releases.",
            Some("event"),
            events.map(|(kind, count)| (kind.into(), count as f64)),
        );
        let tables = self.overview.rejected_count.iter();
        families.add_family(
            "turned_away_total",
            "Insertions that each bounded table rejected.",
            Some("table"),
            tables.map(|&(table, count)| (table, count as f64)),
        );
        let ignored = self.health.fleet_ignored;
        families.add_family(
            "fleet_ignored_total",
            "Messages from the fleet that were not used.",
            Some("why"),
            [
                ("malformed", ignored.malformed as f64),
                ("stale", ignored.stale as f64),
                ("refused", ignored.refused as f64),
            ],
        );
        let gateways = self.gateways.iter();
        families.add_family(
            "gateway_credibility",
            "The weight of each other gateway's reports.",
            Some("gateway"),
            gateways.map(|(name, credibility)| (name.as_str(), round_score(*credibility))),
        );
    }

    fn add_device_series(&self, families: &mut Families) {
        let mut add_family = |name, help, get_value: fn(&DeviceMetrics) -> Option<f32>| {
            let devices = self.series.iter();
            let samples = devices
                .filter_map(|device| Some((device.id.as_str(), round_score(get_value(device)?))));
            families.add_family(name, help, Some("device"), samples);
        };
        add_family(
            "device_trust",
            "The trust of the least trusted devices.",
            |device| Some(device.trust),
        );
        add_family(
            "device_uncertainty",
            "The uncertainty of the opinion behind that trust.",
            |device| Some(device.uncertainty),
        );
        add_family(
            "device_reputation",
            "The base rate from the device's long-term record.",
            |device| Some(device.reputation),
        );
        add_family(
            "device_rnn_trust",
            "The device's q in the Random Neural Network.",
            |device| Some(device.rnn_trust),
        );
        add_family(
            "device_service_trust",
            "The predicted success rate of the device's worst service.",
            |device| device.service,
        );
    }
}

fn round_score(score: f32) -> f64 {
    (f64::from(score) * 1000.0).round() / 1000.0
}

#[derive(Default)]
struct Families(Vec<MetricFamily>);

impl Families {
    /// Adds a family unless it has no `samples`, which are pairs of a label value and a number. A
    /// `name` that ends in `_total` makes it a counter.
    fn add_family<'a>(
        &mut self,
        name: &str,
        help: &str,
        label_name: Option<&str>,
        samples: impl IntoIterator<Item = (&'a str, f64)>,
    ) {
        let metric_type = if name.ends_with("_total") {
            MetricType::COUNTER
        } else {
            MetricType::GAUGE
        };
        let metrics: Vec<Metric> = samples
            .into_iter()
            .map(|(label_value, value)| build_metric(metric_type, label_name, label_value, value))
            .collect();
        if metrics.is_empty() {
            return;
        }
        let mut family = MetricFamily::default();
        family.set_name(format!("edgetrust_{name}"));
        family.set_help(help.into());
        family.set_field_type(metric_type);
        family.set_metric(metrics);
        self.0.push(family);
    }
}

fn build_metric(
    metric_type: MetricType,
    label_name: Option<&str>,
    label_value: &str,
    value: f64,
) -> Metric {
    let mut metric = Metric::default();
    if metric_type == MetricType::COUNTER {
        let mut counter = Counter::default();
        counter.set_value(value);
        metric.set_counter(counter);
    } else {
        let mut gauge = Gauge::default();
        gauge.set_value(value);
        metric.set_gauge(gauge);
    }
    if let Some(name) = label_name {
        let mut label = LabelPair::default();
        label.set_name(name.into());
        label.set_value(label_value.into());
        metric.set_label(vec![label]);
    }
    metric
}
