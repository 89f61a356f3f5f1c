//! CSV output that is safe to open in a spreadsheet.

use std::borrow::Cow;
use std::io::{self, Write};

use crate::engine::{DeviceView, Event};
use crate::types::time::Time;

/// Prefixes an apostrophe wherever a spreadsheet could read the start of a formula: at the start of
/// `text`, and after a semicolon, which separates cells in some locales.
pub fn escape_formula(text: &str) -> Cow<'_, str> {
    let is_formula = |cell: &str| {
        cell.trim_start_matches([' ', '"'])
            .starts_with(['=', '+', '-', '@', '\t', '\r'])
    };
    let has_operator = text
        .bytes()
        .any(|byte| matches!(byte, b'=' | b'+' | b'-' | b'@' | b'\t' | b'\r'));
    if !has_operator || !text.split(';').any(is_formula) {
        return text.into();
    }
    let cells = text.split(';').map(|cell| {
        if is_formula(cell) {
            format!("'{cell}")
        } else {
            cell.into()
        }
    });
    Vec::from_iter(cells).join(";").into()
}

fn write_rows<const N: usize>(
    output: impl Write,
    headings: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> io::Result<()> {
    // The conversion of the `csv` crate would hide a broken pipe.
    let convert_error = |error: csv::Error| match error.into_kind() {
        csv::ErrorKind::Io(error) => error,
        kind => io::Error::other(format!("{kind:?}")),
    };
    let mut writer = csv::Writer::from_writer(output);
    writer.write_record(headings).map_err(convert_error)?;
    for row in rows {
        for cell in &row {
            writer
                .write_field(&*escape_formula(cell))
                .map_err(convert_error)?;
        }
        writer.write_record(None::<&[u8]>).map_err(convert_error)?;
    }
    writer.flush()
}

fn format_time(unix_seconds: f64) -> String {
    Time::from_secs_f64(unix_seconds).to_string()
}

/// Writes one row for each device. Times are UTC.
pub fn write_devices_csv(
    output: impl Write,
    devices: impl Iterator<Item = DeviceView>,
) -> io::Result<()> {
    let headings = [
        "id",
        "mac",
        "addresses",
        "name",
        "host_name",
        "vendor",
        "type",
        "model",
        "role",
        "state",
        "enforced",
        "trust",
        "first_seen",
        "last_seen",
        "packets",
        "bytes",
        "interface",
        "gateway",
        "reason",
    ];
    let rows = devices.map(|device| {
        [
            device.id,
            device.mac.unwrap_or_default(),
            device.addresses.join(" "),
            device.name.unwrap_or_default(),
            device.host_name.unwrap_or_default(),
            device.vendor.unwrap_or_default(),
            device.device_type.as_deref().unwrap_or_default().into(),
            device.model.unwrap_or_default(),
            device.role,
            device.state.to_string(),
            device.enforced.to_string(),
            device.trust.to_string(),
            format_time(device.first_seen),
            format_time(device.last_seen),
            device.packets.to_string(),
            device.bytes.to_string(),
            device.interface.unwrap_or_default(),
            device.gateway.unwrap_or_default(),
            device.reason.unwrap_or_default(),
        ]
    });
    write_rows(output, headings, rows)
}

/// Writes one row for each event. Times are UTC.
pub fn write_events_csv<'a>(
    output: impl Write,
    events: impl Iterator<Item = &'a Event>,
) -> io::Result<()> {
    let headings = [
        "id",
        "time",
        "device",
        "name",
        "address",
        "type",
        "event",
        "severity",
        "enforced",
        "actor",
        "acknowledged_by",
        "reason",
    ];
    let rows = events.map(|event| {
        let details = event.details().clone();
        [
            event.get_id().to_string(),
            format_time(event.time),
            event.device.clone(),
            details.name.unwrap_or_default(),
            details.address.unwrap_or_default(),
            details.device_type.as_deref().unwrap_or_default().into(),
            event.event.to_string(),
            event.severity.to_string(),
            event.enforced.to_string(),
            details.actor.unwrap_or_default(),
            details.acknowledged_by.unwrap_or_default(),
            event.reason.to_string(),
        ]
    });
    write_rows(output, headings, rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formulas_are_escaped_and_other_text_is_unchanged() {
        for (text, expected) in [
            ("=1+1", "'=1+1"),
            (" @a", "' @a"),
            ("a;-1", "a;'-1"),
            ("a-b; c", "a-b; c"),
            ("", ""),
        ] {
            assert_eq!(escape_formula(text), expected);
        }
    }
}
