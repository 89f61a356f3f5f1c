//! The command line.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::export::SortKey;
use crate::simulate::Scenario;
use crate::trust::State;
use crate::types::address::Subnet;
use crate::types::duration::parse_duration;

const MIN_DURATION: Duration = Duration::from_millis(1);
const MAX_DURATION: Duration = Duration::from_secs(10 * 366 * 86_400);

/// Scores the trust of IoT devices from their traffic, and quarantines those that do harm
#[derive(Parser)]
#[command(
    name = "edgetrust",
    version,
    after_help = "Exit codes: 0 done, 1 failed, 2 bad usage or config, 3 a quarantine or restriction under --fail-on-quarantine."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: GlobalArgs,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Shared options")]
pub struct GlobalArgs {
    /// Settings. The agent and its client commands read /etc/edgetrust/edgetrust.toml by default
    #[arg(long, global = true, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// How results are printed
    #[arg(long, global = true, value_enum, default_value = "table")]
    pub format: Format,
    /// A range of local addresses, besides those that are found
    #[arg(long, global = true, value_name = "CIDR")]
    pub lan: Vec<Subnet>,
    /// Endpoints between which tunnels are opened
    #[arg(long, global = true, value_name = "CIDR")]
    pub tunnel_peer: Vec<Subnet>,
    /// Threads for scoring [default: one for each core]
    #[arg(long, global = true, value_name = "N")]
    pub threads: Option<usize>,
    /// The size of the device table [default: 65536]
    #[arg(long, global = true, value_name = "N")]
    pub max_devices: Option<usize>,
    /// Automatic quarantines stop at this share of the devices, but never under 5 [default: 10]
    #[arg(long, global = true, value_name = "PERCENT", value_parser = parse_percent)]
    pub max_quarantined: Option<f64>,
    /// The agent's control socket [default: /run/edgetrust/control.sock]
    #[arg(long, global = true, value_name = "PATH")]
    pub socket: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Json,
    /// For status, events and replay
    Csv,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Verdict {
    Good,
    Bad,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a built-in plant, with attacks, through the engine
    Demo(DemoArgs),
    /// Run captures through the engine, on their own clock
    Replay(ReplayArgs),
    /// Watch interfaces, and with --enforce block harmful devices
    Run(RunArgs),
    /// List the running agent's devices, worst first
    Status(StatusArgs),
    /// Show why a device has its score
    Explain {
        /// A MAC, an address or a name
        device: String,
        /// Also show each check's and model's values
        #[arg(long, short)]
        verbose: bool,
    },
    /// List stored events, oldest first
    Events {
        /// Only events of this age or less
        #[arg(long, value_name = "TIME", value_parser = parse_positive_duration)]
        since: Option<Duration>,
        /// Only the events of this device
        #[arg(long, value_name = "DEVICE")]
        device: Option<String>,
        /// Only the latest N events
        #[arg(long, value_name = "N")]
        limit: Option<usize>,
    },
    /// Print a URL that logs you in to the web console
    Console {
        /// First revoke every token and browser session
        #[arg(long)]
        rotate: bool,
    },
    /// Block devices
    Quarantine {
        /// MACs, addresses or names
        #[arg(required = true, value_name = "DEVICE")]
        devices: Vec<String>,
        /// The duration [default: until released]
        #[arg(long = "for", value_name = "TIME", value_parser = parse_positive_duration)]
        duration: Option<Duration>,
    },
    /// Confine devices to the endpoints that they have used so far
    Restrict {
        /// MACs, addresses or names
        #[arg(required = true, value_name = "DEVICE")]
        devices: Vec<String>,
        /// The duration [default: until released]
        #[arg(long = "for", value_name = "TIME", value_parser = parse_positive_duration)]
        duration: Option<Duration>,
    },
    /// Accept new devices, or their pending endpoints and operations
    Approve {
        /// MACs, addresses or names
        #[arg(required = true, value_name = "DEVICE")]
        devices: Vec<String>,
    },
    /// End quarantines and restrictions, and accept what the devices now do as normal
    Release {
        /// MACs, addresses or names
        #[arg(required_unless_present = "all", value_name = "DEVICE")]
        devices: Vec<String>,
        /// Release every device
        #[arg(long, conflicts_with = "devices")]
        all: bool,
    },
    /// Suspend new automatic quarantines during maintenance
    Pause {
        /// The duration
        #[arg(long = "for", value_name = "TIME", default_value = "1h", value_parser = parse_positive_duration)]
        duration: Duration,
    },
    /// End a pause
    Resume,
    /// Report that a device served well or badly
    Rate(RateArgs),
    /// List a service's providers by how well they are predicted to answer
    Rank(RankArgs),
    /// Write a labelled capture
    Simulate(SimulateArgs),
    /// Measure detection, wrong quarantines and delay over scenarios
    Evaluate(EvaluateArgs),
    /// Validate the settings, and print those in effect
    CheckConfig {
        /// The same as --config
        file: Option<PathBuf>,
    },
    /// Write the manual pages and shell completions into a directory
    #[command(hide = true)]
    Manual { directory: PathBuf },
}

#[derive(Args)]
pub struct ServeArgs {
    /// Then serve the console, read-only, until interrupted
    #[arg(long)]
    pub serve: bool,
    /// Where to serve it [default: a free port on 127.0.0.1]
    #[arg(long, value_name = "ADDR:PORT", requires = "serve")]
    pub listen: Option<SocketAddr>,
}

#[derive(Args)]
pub struct DemoArgs {
    #[command(flatten)]
    pub console: ServeArgs,
    /// Also write a page with charts
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
    /// Sensors in the plant
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..=2_000_000))]
    pub devices: u32,
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
}

#[derive(Args)]
pub struct ReplayArgs {
    /// pcap or pcapng, gzipped or not; a directory of them; or - for standard input
    #[arg(required = true, value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// Exit with 3 if any device was quarantined or restricted
    #[arg(long)]
    pub fail_on_quarantine: bool,
    /// Also write a page with charts
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
    /// Save what was learned, for a later `run --state-dir DIR`
    #[arg(long, value_name = "DIR")]
    pub save_state: Option<PathBuf>,
    /// Print why this device has its score at the end, instead of the list
    #[arg(long, value_name = "DEVICE")]
    pub explain: Option<String>,
    /// With --explain, also show each check's and model's values
    #[arg(long, short, requires = "explain")]
    pub verbose: bool,
    #[command(flatten)]
    pub console: ServeArgs,
    /// Also write every reading, as CSV
    #[arg(long, value_name = "FILE")]
    pub readings: Option<PathBuf>,
}

#[derive(Args, Clone, Default)]
pub struct RunArgs {
    /// An interface that faces the devices. A bridge stands for its ports
    #[arg(long, short, value_name = "IF", num_args = 1..)]
    pub interface: Vec<String>,
    /// An interface on a switch's mirror port
    #[arg(long, value_name = "IF", num_args = 1..)]
    pub mirror: Vec<String>,
    /// Drop the traffic of quarantined devices
    #[arg(long)]
    pub enforce: bool,
    /// Where to serve metrics, the API and the console [default: 127.0.0.1:9477]
    #[arg(long, value_name = "ADDR:PORT")]
    pub listen: Option<SocketAddr>,
    /// Where state and evidence are kept [default: /var/lib/edgetrust]
    #[arg(long, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// Share opinions and decisions through NATS; separate several servers with commas
    #[arg(long, value_name = "nats://HOST:PORT")]
    pub fleet: Option<String>,
    /// This gateway's name in the fleet [default: the host name]
    #[arg(long, value_name = "GATEWAY")]
    pub name: Option<String>,
}

#[derive(Args)]
pub struct StatusArgs {
    /// Only devices in this state
    #[arg(long)]
    pub state: Vec<State>,
    /// Only devices whose id, address, name, type, vendor or interface contains this
    #[arg(long, value_name = "TEXT")]
    pub find: Option<String>,
    /// Only devices of this type
    #[arg(long = "type", value_name = "TYPE")]
    pub device_type: Option<String>,
    /// The order of the list
    #[arg(long, value_name = "KEY", value_enum, default_value_t)]
    pub sort: SortKey,
    /// Only the first N devices
    #[arg(long, value_name = "N")]
    pub limit: Option<usize>,
    /// Also list what the fleet's other gateways see
    #[arg(long)]
    pub all_gateways: bool,
}

#[derive(Args)]
pub struct RateArgs {
    /// The author of the rating: a device, or the name of an application
    pub reporter: String,
    /// The device that gave the service
    pub device: String,
    /// The quality of the service
    pub verdict: Verdict,
    /// The service, such as tcp/502 or a name of your own
    #[arg(long, default_value = "general")]
    pub service: String,
    #[command(flatten)]
    pub request: RequestArgs,
}

#[derive(Args)]
pub struct RankArgs {
    /// Such as tcp/502, or a name that ratings use [default: all]
    pub service: Option<String>,
    /// Predict for requests from this device
    #[arg(long, value_name = "DEVICE")]
    pub client: Option<String>,
    #[command(flatten)]
    pub request: RequestArgs,
}

#[derive(Args)]
pub struct RequestArgs {
    /// The size of the request
    #[arg(long, value_name = "BYTES")]
    pub size: Option<u32>,
    /// The provider's requests a second
    #[arg(long, value_name = "RATE")]
    pub load: Option<u32>,
}

#[derive(Args)]
pub struct SimulateArgs {
    pub scenario: Scenario,
    /// The capture to write, or - for standard output [default: SCENARIO.pcap]
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Where to write the truth, as JSON [default: beside the capture]
    #[arg(long, value_name = "FILE")]
    pub labels: Option<PathBuf>,
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..=2_000_000))]
    pub devices: u32,
    /// The share of devices that attack; at least one does
    #[arg(long, value_name = "PERCENT", default_value = "10", value_parser = parse_percent)]
    pub attackers: f64,
    #[command(flatten)]
    pub simulation: SimulationArgs,
}

#[derive(Args)]
pub struct EvaluateArgs {
    /// [default: all, and the experiment on service ratings]
    #[arg(value_name = "SCENARIO", hide_possible_values = true)]
    pub scenarios: Vec<Scenario>,
    #[arg(long, default_value = "20", value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..=2_000_000))]
    pub devices: Vec<u32>,
    /// Shares of devices that attack
    #[arg(long, value_name = "PERCENT", default_value = "10", value_delimiter = ',', value_parser = parse_percent)]
    pub attackers: Vec<f64>,
    /// Runs of each, with consecutive seeds
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u64).range(1..=100_000))]
    pub runs: u64,
    /// Leave out the comparisons with the plain threshold rule and without each check
    #[arg(long)]
    pub quick: bool,
    #[command(flatten)]
    pub simulation: SimulationArgs,
}

#[derive(Args)]
pub struct SimulationArgs {
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// Take readings from these CSV files, gzipped or not, or from directories of them
    #[arg(long, value_name = "FILE", num_args = 1..)]
    pub csv: Vec<PathBuf>,
    /// Recordings from another climate, for the scenario `swapped`
    #[arg(long, value_name = "FILE", num_args = 1..)]
    pub other_csv: Vec<PathBuf>,
    /// The time between readings [default: 2s, or a recording's own]
    #[arg(long, value_name = "TIME", value_parser = parse_positive_duration)]
    pub interval: Option<Duration>,
    /// How long the plant runs. What happens in it comes at the end [default: long enough]
    #[arg(long, value_name = "TIME", value_parser = parse_positive_duration)]
    pub duration: Option<Duration>,
    /// The firmware whose topics and payloads the sensors use
    #[arg(long, default_value_t)]
    pub dialect: crate::simulate::Dialect,
    /// The unit of the sensors' temperatures
    #[arg(long, default_value_t)]
    pub unit: crate::simulate::TemperatureUnit,
    /// Make each device a hub of this many sensors, one of which the scenario affects
    #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=1000))]
    pub sensors_per_device: u32,
    /// How the devices are connected. Replay a mobile capture with --tunnel-peer 172.31.0.0/24
    #[arg(long, value_enum, default_value_t)]
    pub link: crate::simulate::mobile::Link,
}

fn parse_percent(text: &str) -> Result<f64, String> {
    match text.trim().trim_end_matches('%').parse() {
        Ok(percent) if (0.0..=100.0).contains(&percent) => Ok(percent),
        _ => Err("expected a number from 0 to 100".into()),
    }
}

fn parse_positive_duration(text: &str) -> Result<Duration, String> {
    let duration = parse_duration(text).map_err(|error| error.to_string())?;
    if (MIN_DURATION..=MAX_DURATION).contains(&duration) {
        Ok(duration)
    } else {
        Err("expected a duration from 1ms to 10 years".into())
    }
}
