//! The message formats. Each escapes the text that devices control.

use std::fmt::Write;

use crate::config::MessageFormat;
use crate::engine::Event;
use crate::types::address::Mac;
use crate::types::event_severity::EventSeverity;

/// The syslog facility of system daemons.
const SYSLOG_FACILITY: u8 = 3;

/// Returns the message body for `event`.
pub fn format_message(event: &Event, format: MessageFormat) -> String {
    match format {
        MessageFormat::Json => serde_json::to_string(event).unwrap_or_default(),
        MessageFormat::Text | MessageFormat::Ntfy => format_text(event),
        MessageFormat::Cef => format_cef(event),
        MessageFormat::Slack => {
            let text = format_text(event)
                .replace('&', "&amp;")
                .replace('<', "&lt;")
                .replace('>', "&gt;");
            serde_json::json!({"text": text, "mrkdwn": false, "unfurl_links": false}).to_string()
        }
    }
}

/// Returns the kind, and for a containment whether it is in force.
pub fn format_outcome(event: &Event) -> String {
    match (event.event.is_containment(), event.enforced) {
        (false, _) => event.event.to_string(),
        (true, true) => format!("{} (enforced)", event.event),
        (true, false) => format!("{} (not enforced)", event.event),
    }
}

/// Returns one line that starts with the device's id.
pub fn format_text(event: &Event) -> String {
    let details = event.details();
    let mut text = format!(
        "{} {}: {}",
        event.device,
        format_outcome(event),
        event.reason
    );
    let repeats = details.repeats.map(|count| count.to_string());
    let fields = [
        ("name", details.name.as_deref()),
        ("address", details.address.as_deref()),
        ("type", details.device_type.as_deref()),
        ("gateway", details.gateway.as_deref()),
        ("user", details.actor.as_deref()),
        ("repeats", repeats.as_deref()),
    ];
    let fields = Vec::from_iter(
        fields
            .iter()
            .filter_map(|(key, value)| Some(format!("{key} {}", (*value)?))),
    );
    if !fields.is_empty() {
        let _ = write!(text, " [{}]", fields.join(", "));
    }
    text.trim_start().replace(char::is_control, " ")
}

fn format_cef(event: &Event) -> String {
    let details = event.details();
    let severity = match event.severity {
        EventSeverity::Info => 1,
        EventSeverity::Notice => 3,
        EventSeverity::Warning => 6,
        EventSeverity::Critical => 9,
    };
    let mut text = format!(
        "CEF:0|edgetrust|edgetrust|{}|{}|{}|{severity}|rt={:.0}",
        env!("CARGO_PKG_VERSION"),
        event.event,
        format_outcome(event),
        event.time * 1000.0
    );
    let address = details.address.as_deref().unwrap_or_default();
    let mac = event.device.parse::<Mac>().ok().map(|mac| mac.to_string());
    let id = event.get_id().to_string();
    let repeats = details.repeats.map(|count| count.to_string());
    let fields = [
        ("externalId", Some(id.as_str())),
        ("dvchost", details.gateway.as_deref()),
        ("smac", mac.as_deref()),
        (
            if address.contains(':') { "c6a2" } else { "src" },
            details.address.as_deref(),
        ),
        ("shost", details.name.as_deref()),
        ("suser", details.actor.as_deref()),
        ("cnt", repeats.as_deref()),
        (
            "act",
            Some(if event.enforced { "blocked" } else { "alerted" }),
        ),
        ("cs1Label", Some("device")),
        ("cs1", Some(event.device.as_str())),
        ("cs2Label", details.device_type.as_ref().map(|_| "type")),
        ("cs2", details.device_type.as_deref()),
        ("msg", Some(&*event.reason)),
    ];
    for (key, value) in fields {
        if let Some(value) = value {
            let escaped = value
                .replace('\\', "\\\\")
                .replace('=', "\\=")
                .replace(char::is_control, " ");
            let _ = write!(text, " {key}={escaped}");
        }
    }
    text
}

/// Prepends the header of RFC 5424 to `body`.
pub fn format_syslog(event: &Event, body: &str) -> String {
    let severity = match event.severity {
        EventSeverity::Critical => 2,
        EventSeverity::Warning => 4,
        EventSeverity::Notice => 5,
        EventSeverity::Info => 6,
    };
    let timestamp =
        jiff::Timestamp::from_millisecond((event.time * 1000.0) as i64).unwrap_or_default();
    let host = event.details().gateway.as_deref().unwrap_or("-");
    format!(
        "<{}>1 {timestamp:.3} {host} edgetrust - {} - {body}",
        SYSLOG_FACILITY * 8 + severity,
        event.event
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::EventKind;
    use crate::types::time::Time;

    fn build_event() -> Event {
        let device = "02:00:00:00:01:01".into();
        let mut event = Event::new(
            Time::from_secs(86_400),
            device,
            EventKind::Quarantined,
            "scan: 9 ports",
        );
        event.details_mut().name = Some("<!channel> a\\ act=blocked\n".into());
        event
    }

    #[test]
    fn device_text_is_escaped() {
        let cef = format_message(&build_event(), MessageFormat::Cef);
        assert!(
            cef.contains(r"shost=<!channel> a\\ act\=blocked  act=alerted"),
            "{cef}"
        );
        let slack = format_message(&build_event(), MessageFormat::Slack);
        assert!(
            slack.contains("&lt;!channel&gt;") && !slack.contains('<'),
            "{slack}"
        );
    }

    #[test]
    fn observed_containment_is_marked_as_not_enforced() {
        assert!(
            format_text(&build_event())
                .starts_with("02:00:00:00:01:01 quarantined (not enforced): scan")
        );
    }

    #[test]
    fn syslog_header_follows_rfc_5424() {
        assert_eq!(
            format_syslog(&build_event(), "x"),
            "<26>1 1970-01-02T00:00:00.000Z - edgetrust - quarantined - x"
        );
    }
}
