//! Parsing of the config text, and validation of its values.

use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::{Config, FirewallKind, Selector};
use crate::model::history::MAX_HISTORY_WINDOWS;

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(86_400);
const YEAR: Duration = Duration::from_secs(365 * 86_400);
const MAX_FLEET_NAME_BYTES: usize = 63;

/// An invalid setting. The message is one line that gives the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub String);

type ValidationResult = Result<(), ConfigError>;

impl Config {
    /// Parses a config file. Call [`Self::validate`] after applying command-line overrides.
    pub fn parse(text: &str) -> Result<Self, ConfigError> {
        toml::from_str(text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            let preceding = text.get(..offset).unwrap_or_default();
            let line_index = preceding.matches('\n').count();
            let message = error.message().trim().replace('\n', "; ");
            let line = text.lines().nth(line_index).unwrap_or_default();
            let hint = find_misplaced_key_hint(line, preceding, &message).unwrap_or_default();
            ConfigError(format!("line {}: {message}{hint}", line_index + 1))
        })
    }

    /// Checks value ranges and constraints between settings.
    pub fn validate(&self) -> ValidationResult {
        self.validate_ranges()?;
        self.validate_selectors()?;
        self.validate_types()?;
        self.events.validate()?;
        self.validate_broker()?;
        self.validate_fleet()?;
        let trust = &self.trust;
        require(
            trust.quarantine_below < trust.suspect_below
                && trust.suspect_below < trust.recover_above,
            "trust thresholds must increase: quarantine-below < suspect-below < recover-above",
        )?;
        require(
            self.frames.length.subsec_nanos() == 0,
            "frames.length must be whole seconds",
        )?;
        require(
            self.firewall.kind != FirewallKind::Hook || !self.firewall.hook.is_empty(),
            "firewall.kind is \"hook\", so firewall.hook must name a program",
        )?;
        for name in &self.interfaces {
            require(
                !self.mirrors.contains(name),
                &format!("{name} is in both interfaces and mirrors; list it once"),
            )?;
        }
        let is_http = |url: &String| url.starts_with("http://") || url.starts_with("https://");
        require(
            self.events.webhook.as_ref().is_none_or(is_http),
            "events.webhook must start with http:// or https://",
        )
    }

    fn validate_broker(&self) -> ValidationResult {
        let broker = &self.broker;
        require(
            cfg!(feature = "mqtt") || broker.host.is_none(),
            "broker.host is set, but this binary was built without the `mqtt` feature",
        )?;
        let has_one_device_level = |topic: &String| {
            let device_levels = topic.split('/').filter(|level| *level == "{device}");
            device_levels.count() == 1
        };
        require(
            broker.topics.iter().all(has_one_device_level)
                && (broker.host.is_none() || !broker.topics.is_empty()),
            "broker.topics needs filters with one {device} level, such as \"plant/{device}/#\"",
        )
    }

    fn validate_fleet(&self) -> ValidationResult {
        require(
            cfg!(feature = "fleet") || self.fleet.url.is_none(),
            "fleet.url is set, but this binary was built without the `fleet` feature",
        )?;
        #[cfg(feature = "fleet")]
        for url in self.fleet.get_server_urls() {
            let server = url.parse::<async_nats::ServerAddr>();
            require(
                server.is_ok_and(|server| !server.has_user_pass()),
                "fleet.url must have the form nats://HOST:PORT, with any password in fleet.credentials-file",
            )?;
        }
        let is_token_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        for name in self.fleet.name.iter().chain(&self.fleet.realm) {
            require(
                (1..=MAX_FLEET_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_token_byte),
                &format!(
                    "fleet.name and fleet.realm must be 1 to {MAX_FLEET_NAME_BYTES} letters, digits, - or _, but one is {name:?}"
                ),
            )?;
        }
        require_range("fleet.replicas", self.fleet.replicas, 0..=5)
    }

    #[rustfmt::skip]
    fn validate_ranges(&self) -> ValidationResult {
        let Self { frames, learning, trust, quarantine, firewall, .. } = self;
        require_range("threads", self.threads, 0..=256)?;
        require_range("max-devices", self.max_devices, 1..=16_000_000)?;
        require_range("forget-after", self.forget_after, HOUR..=10 * YEAR)?;
        require_range("frames.length", frames.length, SECOND..=10 * MINUTE)?;
        require_range("frames.slots", frames.slots, 2..=256)?;
        require_range("learning.frames", learning.frames, 3..=100_000)?;
        require_range("learning.readings", learning.readings, 48..=1_000_000)?;
        require_range("trust.quarantine-below", trust.quarantine_below, 0.15..=0.7)?;
        require_range("trust.suspect-below", trust.suspect_below, 0.15..=0.75)?;
        require_range("trust.recover-above", trust.recover_above, 0.15..=0.9)?;
        require_range("trust.history-frames", trust.history_frames, 1..=MAX_HISTORY_WINDOWS)?;
        require_range("quarantine.max-percent", quarantine.max_percent, 0.0..=100.0)?;
        require_range("quarantine.first-term", quarantine.first_term, SECOND..=YEAR)?;
        require_range("quarantine.longest-term", quarantine.max_term, quarantine.first_term..=YEAR)?;
        require_range("quarantine.release-grace", quarantine.release_grace, Duration::ZERO..=YEAR)?;
        require_range("firewall.command-timeout", firewall.command_timeout, SECOND..=MINUTE)?;
        require_range("firewall.block-timeout", firewall.block_timeout, 3 * SECOND..=DAY)?;
        require_range("the number of groups", self.groups.len(), 0..=200)?;
        for interval in self.groups.iter().filter_map(|group| group.heartbeat) {
            require_range("group.heartbeat", interval, SECOND..=YEAR)?;
        }
        Ok(())
    }

    /// Rejects names that are not in `[names]`. A mistyped MAC parses as a name, and would
    /// otherwise match no device without an error.
    fn validate_selectors(&self) -> ValidationResult {
        let grouped = self.groups.iter().flat_map(|group| &group.devices);
        let exempt = self.excuses.iter().flat_map(|exemption| &exemption.devices);
        for selector in self.protect.iter().chain(grouped).chain(exempt) {
            if let Selector::Name(name) = selector {
                let mut known_names = self.names.values();
                require(
                    known_names.any(|known| known.eq_ignore_ascii_case(name)),
                    &format!(
                        "`{name}` is not a MAC, an address, a range, vlan:ID, interface:NAME or a name from [names]"
                    ),
                )?;
            }
        }
        Ok(())
    }
}

/// Returns a hint if the invalid `line` sets a key that belongs to another table. In TOML, a key
/// that is appended to a file joins the last table.
fn find_misplaced_key_hint(line: &str, preceding: &str, message: &str) -> Option<String> {
    let key = line.split_once('=')?.0.trim().trim_matches(['"', '\'']);
    let first_segment = key.split('.').next()?.trim();
    let last_header = preceding
        .lines()
        .map(|line| line.trim_start_matches('\u{feff}').trim())
        .rfind(|line| line.starts_with('['));
    let is_in_names = last_header.is_some_and(|header| header.starts_with("[names]"));
    if !message.starts_with("unknown field") && !is_in_names {
        return None;
    }
    // Unlike TOML, JSON keeps the keys whose default is `None`.
    let defaults = serde_json::to_value(Config::default()).ok()?;
    let top_level = defaults.as_object()?;
    if top_level.contains_key(first_segment) {
        return Some(format!(
            "; `{key}` is a top-level key, so move it above the first [table] header"
        ));
    }
    let tables: Vec<String> = top_level
        .iter()
        .filter(|(_, table)| table.get(key).is_some())
        .map(|(name, _)| format!("[{name}]"))
        .collect();
    (!tables.is_empty()).then(|| format!("; move `{key}` under {}", tables.join(" or ")))
}

fn require(condition: bool, message: &str) -> ValidationResult {
    if condition {
        Ok(())
    } else {
        Err(ConfigError(message.into()))
    }
}

fn require_range<T: PartialOrd + Debug>(
    key: &str,
    value: T,
    range: RangeInclusive<T>,
) -> ValidationResult {
    require(
        range.contains(&value),
        &format!(
            "{key} is {value:?}, but must be from {:?} to {:?}",
            range.start(),
            range.end()
        ),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get_parse_error(text: &str) -> String {
        Config::parse(text).unwrap_err().to_string()
    }

    #[test]
    fn top_level_key_after_a_table_gets_a_hint() {
        for text in [
            "[fleet]\nenforce = true",
            "\u{feff}[names]\r\n  interfaces = ['br0']\r\n",
            "[names]\nstate-dir = '/srv'",
            "[[excuse]]\ndevices = []\nfrom = []\n\"protect\" = []",
            "[trust]\nfirewall.ssh-port = 0",
        ] {
            let error = get_parse_error(text);
            assert!(error.contains("move it above the first [table]"), "{error}");
        }
    }

    #[test]
    fn key_of_another_table_gets_a_hint() {
        assert!(get_parse_error("[fleet]\nwebhook = 'x'").ends_with("under [events]"));
        assert!(get_parse_error("ca-file = 'x'").ends_with("under [broker] or [fleet]"));
    }

    #[test]
    fn misspelled_key_and_wrong_type_get_no_hint() {
        for text in ["[trust]\nenforse = true", "enforce = 'yes'"] {
            assert!(!get_parse_error(text).contains("move"), "{text}");
        }
    }
}
