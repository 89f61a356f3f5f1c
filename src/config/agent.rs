//! Settings of the running agent, which the engine never reads.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::settings;
use crate::types::duration;

/// The backend that applies blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FirewallKind {
    /// nftables, with the hook as a fallback for devices that nftables cannot match.
    Nftables,
    /// The hook alone.
    Hook,
}

settings! {
    /// The `[firewall]` table.
    pub struct Firewall {
        /// The backend that applies blocks.
        kind: FirewallKind = FirewallKind::Nftables,
        /// A program and its arguments.
        hook: Vec<String> = Vec::new(),
        /// Sends `restricted` events to the hook.
        hook_supports_restricted: bool = false,
        /// The time limit of one run of `nft` or the hook.
        #[serde(with = "duration")]
        command_timeout: Duration = Duration::from_secs(10),
        /// The time after which a block expires unless the agent renews it.
        #[serde(with = "duration")]
        block_timeout: Duration = Duration::from_secs(300),
        /// The gateway port that a blocked device may still reach. Zero disables the exemption.
        ssh_port: u16 = 22,
        /// Allows enforcement on an interface that carries a default route.
        allow_default_route: bool = false,
    }
}

settings! {
    /// The `[http]` table.
    pub struct Http {
        /// The address of the HTTP server.
        listen: SocketAddr = (Ipv4Addr::LOCALHOST, 9477).into(),
        /// The number of devices, lowest trust first, that have their own metric series.
        max_device_series: usize = 500,
        /// Serves the console to browsers that are not on loopback.
        publish_page: bool = false,
        /// Host names under which the console and the API answer, besides addresses and `localhost`.
        hosts: Vec<String> = Vec::new(),
    }
}

settings! {
    /// The `[broker]` table: an MQTT subscription, for readings that are encrypted on the wire.
    pub struct Broker {
        /// The broker's host name or address. `None` disables the subscription.
        host: Option<String> = None,
        /// The broker's TCP port.
        port: u16 = 8883,
        /// Connects with TLS.
        tls: bool = true,
        /// CA certificates in PEM format. `None` selects the system's.
        ca_file: Option<PathBuf> = None,
        /// A file that contains `USER:PASSWORD`.
        credentials_file: Option<PathBuf> = None,
        /// Topic filters in which one level is `{device}`.
        topics: Vec<String> = Vec::new(),
        /// Lets readings from the subscription cause a quarantine.
        may_quarantine: bool = false,
    }
}

settings! {
    /// The `[fleet]` table.
    pub struct Fleet {
        /// Comma-separated NATS server URLs. `None` disables the fleet.
        url: Option<String> = None,
        /// This gateway's name. `None` selects the host name.
        name: Option<String> = None,
        /// The address space in which devices without a MAC are shared.
        realm: Option<String> = None,
        /// This gateway's login: a NATS `.creds` file, or `USER:PASSWORD`.
        credentials_file: Option<PathBuf> = None,
        /// The login that publishes operators' decisions.
        operator_credentials_file: Option<PathBuf> = None,
        /// Applies operators' decisions from a server that accepts anonymous connections.
        allow_anonymous_decisions: bool = false,
        /// CA certificates in PEM format. Setting it requires TLS.
        ca_file: Option<PathBuf> = None,
        /// The replica count of a new bucket. Zero selects 3 in a cluster, and otherwise 1.
        replicas: usize = 0,
    }
}

impl Fleet {
    /// Splits [`Self::url`] into server URLs.
    pub fn get_server_urls(&self) -> Vec<&str> {
        let urls = self.url.iter().flat_map(|urls| urls.split(','));
        urls.map(str::trim).collect()
    }
}

/// Parses a credentials file whose first line is `USER:PASSWORD`.
pub fn parse_credentials(text: &str) -> Option<(String, String)> {
    let first_line = text.trim_start_matches('\u{feff}').lines().next()?;
    let (user, password) = first_line.split_once(':')?;
    Some((user.into(), password.into()))
}
