//! The `[events]` table and its destinations.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{ConfigError, settings};
use crate::types::duration;
use crate::types::event_severity::EventSeverity;

const MAX_DESTINATIONS: usize = 16;
const SYSLOG_PORT: u16 = 514;
const MQTT_PORT: u16 = 1883;
const MQTT_TLS_PORT: u16 = 8883;

settings! {
    /// The `[events]` table.
    pub struct Events {
        /// The URL that each event is posted to.
        webhook: Option<String> = None,
        /// The disk budget for evidence captures.
        evidence_megabytes: u64 = 32,
        /// Repeats of an event within this time are delivered as one. Zero disables that.
        #[serde(with = "duration")]
        repeat_window: Duration = Duration::from_secs(600),
        /// The `[[events.destination]]` entries.
        #[serde(rename = "destination", skip_serializing_if = "Vec::is_empty")]
        destinations: Vec<Destination> = Vec::new(),
    }
}

settings! {
    /// A receiver of events.
    pub struct Destination {
        /// The transport and address; see [`Destination::parse_url`].
        url: String = String::new(),
        /// The message format. `None` selects text for syslog, and otherwise JSON.
        format: Option<MessageFormat> = None,
        /// Events of a lower severity are not delivered.
        min_severity: EventSeverity = EventSeverity::Notice,
        /// A file of `Name: value` lines that a webhook request carries.
        headers_file: Option<PathBuf> = None,
        /// A file that contains an MQTT broker's `USER:PASSWORD`.
        credentials_file: Option<PathBuf> = None,
        /// An MQTT broker's CA certificates in PEM format. `None` selects the system's.
        ca_file: Option<PathBuf> = None,
    }
}

/// The format of a delivered event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum MessageFormat {
    /// The event's JSON.
    Json,
    /// One line of text.
    Text,
    /// The body of a Slack incoming webhook.
    Slack,
    /// Text, with ntfy's title and priority headers.
    Ntfy,
    /// ArcSight Common Event Format.
    Cef,
}

/// A host name or address, and a port.
pub type HostPort = (String, u16);

/// The parsed URL of a destination.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DestinationUrl {
    /// `http://` or `https://`.
    Webhook,
    /// `syslog://`.
    SyslogTcp(HostPort),
    /// `syslog+udp://`.
    SyslogUdp(HostPort),
    /// `mqtt://` or `mqtts://`.
    Mqtt {
        /// The broker.
        server: HostPort,
        /// Whether the connection uses TLS.
        is_tls: bool,
        /// The URL's path.
        topic: String,
    },
}

impl Destination {
    /// Parses `url`. An error does not repeat it, because it may contain a secret.
    pub fn parse_url(&self) -> Result<DestinationUrl, &'static str> {
        const SCHEME_ERROR: &str =
            "url must start with http://, https://, syslog://, syslog+udp://, mqtt:// or mqtts://";
        let (scheme, rest) = self.url.split_once("://").ok_or(SCHEME_ERROR)?;
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        match scheme {
            "http" | "https" => Ok(DestinationUrl::Webhook),
            "syslog" => Ok(DestinationUrl::SyslogTcp(parse_authority(
                authority,
                SYSLOG_PORT,
            )?)),
            "syslog+udp" => Ok(DestinationUrl::SyslogUdp(parse_authority(
                authority,
                SYSLOG_PORT,
            )?)),
            "mqtt" | "mqtts" if !cfg!(feature = "mqtt") => {
                Err("this binary was built without the `mqtt` feature")
            }
            "mqtt" | "mqtts" if path.is_empty() || path.contains(['+', '#']) => Err(
                "an MQTT url must end in a topic without wildcards, as in mqtt://HOST/edgetrust/events",
            ),
            "mqtt" | "mqtts" => {
                let is_tls = scheme == "mqtts";
                let server =
                    parse_authority(authority, if is_tls { MQTT_TLS_PORT } else { MQTT_PORT })?;
                Ok(DestinationUrl::Mqtt {
                    server,
                    is_tls,
                    topic: path.into(),
                })
            }
            _ => Err(SCHEME_ERROR),
        }
    }

    /// Returns the format in effect.
    pub fn get_format(&self) -> MessageFormat {
        let default = if self.url.starts_with("syslog") {
            MessageFormat::Text
        } else {
            MessageFormat::Json
        };
        self.format.unwrap_or(default)
    }

    /// Returns the scheme and host, which hold no secret.
    pub fn format_origin(&self) -> String {
        let (scheme, rest) = self.url.split_once("://").unwrap_or_default();
        let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
        format!(
            "{scheme}://{}",
            authority.rsplit('@').next().unwrap_or_default()
        )
    }

    fn validate(&self) -> Result<(), &'static str> {
        let url = self.parse_url()?;
        let needs_http = matches!(
            self.get_format(),
            MessageFormat::Slack | MessageFormat::Ntfy
        ) || self.headers_file.is_some();
        match url {
            DestinationUrl::Webhook if self.url.parse::<ureq::http::Uri>().is_err() => {
                Err("url is not a valid URL")
            }
            _ if needs_http && url != DestinationUrl::Webhook => {
                Err("headers-file and the formats slack and ntfy need an http:// or https:// url")
            }
            DestinationUrl::Mqtt { is_tls, .. } if is_tls || self.ca_file.is_none() => Ok(()),
            _ if self.ca_file.is_some() => Err("ca-file needs an mqtts:// url"),
            _ if self.credentials_file.is_some() => {
                Err("credentials-file needs an MQTT url; a webhook takes headers-file")
            }
            _ => Ok(()),
        }
    }
}

fn parse_authority(authority: &str, default_port: u16) -> Result<HostPort, &'static str> {
    const ERROR: &str = "url must have the form SCHEME://HOST or SCHEME://HOST:PORT, with any password in credentials-file";
    let parsed: ureq::http::uri::Authority = authority.parse().map_err(|_| ERROR)?;
    let host = parsed.host();
    let port = match authority.strip_prefix(host).ok_or(ERROR)? {
        "" => default_port,
        suffix => suffix.trim_start_matches(':').parse().map_err(|_| ERROR)?,
    };
    if host.is_empty() || port == 0 {
        return Err(ERROR);
    }
    Ok((host.trim_matches(['[', ']']).into(), port))
}

impl Events {
    /// Returns all destinations, including `webhook`.
    pub fn get_destinations(&self) -> Vec<Destination> {
        let webhook = self.webhook.iter().map(|url| Destination {
            url: url.clone(),
            min_severity: EventSeverity::Info,
            ..Destination::default()
        });
        webhook.chain(self.destinations.iter().cloned()).collect()
    }

    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        if self.destinations.len() > MAX_DESTINATIONS {
            return Err(ConfigError(format!(
                "there must be at most {MAX_DESTINATIONS} events.destination entries"
            )));
        }
        let mut keys = Vec::from_iter(self.webhook.iter().map(|url| (url, MessageFormat::Json)));
        for (index, destination) in self.destinations.iter().enumerate() {
            let key = (&destination.url, destination.get_format());
            let result = if keys.contains(&key) {
                Err("its url and format are listed twice")
            } else {
                destination.validate()
            };
            result.map_err(|reason| {
                ConfigError(format!("events.destination number {}: {reason}", index + 1))
            })?;
            keys.push(key);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_destination(url: &str) -> Destination {
        Destination {
            url: url.into(),
            ..Destination::default()
        }
    }

    #[test]
    fn parse_url_applies_default_ports() {
        let parse = |url| build_destination(url).parse_url();
        assert_eq!(
            parse("syslog://logs"),
            Ok(DestinationUrl::SyslogTcp(("logs".into(), 514)))
        );
        assert_eq!(
            parse("syslog+udp://[::1]:5514"),
            Ok(DestinationUrl::SyslogUdp(("::1".into(), 5514)))
        );
        for url in [
            "",
            "logs:514",
            "syslog://",
            "syslog://logs:99999",
            "mqtt://u:p@host/t",
            "mqtt://host",
            "mqtt://host/a/#",
        ] {
            assert!(parse(url).is_err(), "{url}");
        }
    }

    #[test]
    fn origin_omits_secrets() {
        let destination =
            build_destination("https://user:secret@example.com/hooks/secret?key=secret");
        assert_eq!(destination.format_origin(), "https://example.com");
    }
}
