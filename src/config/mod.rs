//! Settings. `config/edgetrust.toml` documents each one, and a test keeps the two consistent.

mod agent;
mod events;
mod label;
mod response;
mod selector;
mod validate;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::agent::{Broker, Firewall, FirewallKind, Fleet, Http, parse_credentials};
pub use self::events::{Destination, DestinationUrl, Events, HostPort, MessageFormat};
pub use self::label::{MAX_LABEL_CHARS, is_valid_label};
pub use self::response::{Confinement, Response};
pub use self::selector::Selector;
pub use self::validate::ConfigError;
use crate::check::CheckId;
use crate::model::history::Curve;
use crate::types::address::{Identity, Subnet};
use crate::types::duration;
use crate::types::finding_kind::FindingKind;

/// Declares a table of settings, each with its default beside it.
macro_rules! settings {
    ($(#[$meta:meta])* pub struct $name:ident {
        $($(#[$attribute:meta])* $field:ident: $type:ty = $default:expr,)*
    }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
        pub struct $name { $($(#[$attribute])* pub $field: $type,)* }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }
    };
}
use settings;

settings! {
    /// The whole config file.
    pub struct Config {
        /// The interfaces that face the devices. A bridge stands for its ports.
        interfaces: Vec<String> = Vec::new(),
        /// Interfaces on a switch's mirror port.
        mirrors: Vec<String> = Vec::new(),
        /// Applies blocks. Otherwise the agent only observes.
        enforce: bool = false,
        /// Whether new devices are restricted until an operator approves them.
        admission: bool = false,
        /// Local address ranges, in addition to the detected ones.
        lan: Vec<Subnet> = Vec::new(),
        /// Tunnels are decapsulated only between endpoints in these ranges.
        tunnel_peers: Vec<Subnet> = Vec::new(),
        /// Devices that are never blocked.
        protect: Vec<Selector> = Vec::new(),
        /// The number of scoring threads. Zero selects one per core.
        threads: usize = 0,
        /// The capacity of the device table.
        max_devices: usize = 65_536,
        /// The idle time after which a device is removed.
        #[serde(with = "duration")]
        forget_after: Duration = Duration::from_secs(30 * 86_400),
        /// The directory for state files, events and evidence.
        state_dir: PathBuf = "/var/lib/edgetrust".into(),
        /// The path of the control socket.
        socket: PathBuf = "/run/edgetrust/control.sock".into(),
        /// The operator's names for devices.
        names: BTreeMap<Identity, String> = BTreeMap::new(),
        /// The operator's types for devices. Devices with matching fingerprints get them too.
        types: BTreeMap<Identity, String> = BTreeMap::new(),
        /// The `[frames]` table.
        frames: Frames = Frames::default(),
        /// The `[learning]` table.
        learning: Learning = Learning::default(),
        /// The `[trust]` table.
        trust: Trust = Trust::default(),
        /// The `[quarantine]` table.
        quarantine: Quarantine = Quarantine::default(),
        /// The strongest response to each kind of finding, where that is lower than usual.
        max_response: BTreeMap<FindingKind, Response> = BTreeMap::new(),
        /// The `[subscribers]` table.
        subscribers: Subscribers = Subscribers::default(),
        /// The `[readings]` table.
        readings: Readings = Readings::default(),
        /// The `[[group]]` entries.
        #[serde(rename = "group", skip_serializing_if = "Vec::is_empty")]
        groups: Vec<Group> = Vec::new(),
        /// The `[[excuse]]` entries.
        #[serde(rename = "excuse", skip_serializing_if = "Vec::is_empty")]
        excuses: Vec<Exemption> = Vec::new(),
        /// The `[firewall]` table.
        firewall: Firewall = Firewall::default(),
        /// The `[http]` table.
        http: Http = Http::default(),
        /// The `[events]` table.
        events: Events = Events::default(),
        /// The `[broker]` table.
        broker: Broker = Broker::default(),
        /// The `[fleet]` table.
        fleet: Fleet = Fleet::default(),
    }
}

settings! {
    /// The window over which statistics are computed. Config keys call a window a frame.
    pub struct Frames {
        /// The length of a window.
        #[serde(with = "duration")]
        length: Duration = Duration::from_secs(10),
        /// The number of slots in a window.
        slots: usize = 10,
    }
}

settings! {
    /// The minimum history before a statistical check produces findings.
    pub struct Learning {
        /// The number of windows with traffic.
        frames: u32 = 30,
        /// The number of readings of one stream.
        readings: u32 = 300,
    }
}

settings! {
    /// Thresholds and smoothing of the trust score.
    pub struct Trust {
        /// A device is quarantined below this score.
        quarantine_below: f64 = 0.4,
        /// A device is suspect below this score.
        suspect_below: f64 = 0.55,
        /// A suspect device is trusted again above this score.
        recover_above: f64 = 0.7,
        /// Requires evidence of harm for a quarantine. `false` gives the published model's plain
        /// threshold rule.
        require_harm: bool = true,
        /// The number of windows over which the score is smoothed.
        history_frames: usize = 10,
        /// The weights of those windows.
        history_curve: Curve = Curve::Geometric,
        /// Checks that do not run.
        disabled_checks: Vec<CheckId> = Vec::new(),
    }
}

settings! {
    /// Limits and durations of automatic quarantines.
    pub struct Quarantine {
        /// The maximum share of established devices in automatic quarantine.
        max_percent: f64 = 10.0,
        /// The duration for a first offense.
        #[serde(with = "duration")]
        first_term: Duration = Duration::from_secs(600),
        /// The maximum duration.
        #[serde(rename = "longest-term", with = "duration")]
        max_term: Duration = Duration::from_secs(86_400),
        /// The time after a release during which findings are ignored.
        #[serde(with = "duration")]
        release_grace: Duration = Duration::from_secs(600),
    }
}

settings! {
    /// What cannot be inferred about a mobile network without PFCP.
    pub struct Subscribers {
        /// The tunnel peers that receive uplinks. Empty infers them from the traffic.
        cores: Vec<Subnet> = Vec::new(),
        /// Whether two subscribers of one core can have the same address.
        overlapping_pools: bool = false,
    }
}

settings! {
    /// The ports and streams that sensor readings are taken from.
    pub struct Readings {
        /// Ports that carry MQTT.
        mqtt_ports: Vec<u16> = vec![1883],
        /// Ports that carry CoAP.
        coap_ports: Vec<u16> = vec![5683],
        /// Ports that carry Modbus/TCP.
        modbus_ports: Vec<u16> = vec![502],
        /// Ports that carry BACnet/IP.
        bacnet_ports: Vec<u16> = vec![47_808],
        /// Ports that carry those protocols under TLS or DTLS.
        encrypted_ports: Vec<u16> = vec![8883, 5684, 802],
        /// Glob patterns of the streams to read. Empty selects all.
        include: Vec<String> = Vec::new(),
        /// Glob patterns of the streams to skip.
        exclude: Vec<String> = Vec::new(),
    }
}

/// A peer group that the operator defines.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Group {
    /// The group's name in output.
    pub name: String,
    /// The members.
    pub devices: Vec<Selector>,
    /// A fixed reporting interval, which overrides the learned one.
    #[serde(
        default,
        with = "duration::optional",
        skip_serializing_if = "Option::is_none"
    )]
    pub heartbeat: Option<Duration>,
    /// Treats anomalous readings as harmful without contradicting peers, and in Modbus registers.
    #[serde(default)]
    pub strict_readings: bool,
    /// Restricts the members permanently.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub confine: Option<Confinement>,
    /// Restricts a member that sends an industrial operation for the first time.
    #[serde(default)]
    pub restrict_new_operations: bool,
}

/// Exempts devices from finding kinds, such as an inventory scanner from `scan`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Exemption {
    /// The exempt devices.
    pub devices: Vec<Selector>,
    /// The finding kinds that are ignored for them.
    pub from: Vec<FindingKind>,
    /// Limits it to traffic to these ranges.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub destinations: Vec<Subnet>,
    /// Limits it to traffic to these ports.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<u16>,
}
