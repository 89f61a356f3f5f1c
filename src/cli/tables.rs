//! Results as text tables.

use std::io::Write;
use std::ops::Deref;

use anyhow::Result;

use super::args::Format;
use crate::engine::{DeviceView, Event, Provider};
use crate::export::{Devices, Summary, format_outcome, write_devices_csv, write_events_csv};
use crate::types::event_severity::EventSeverity;
use crate::types::time::Time;

/// Writes aligned columns. The last is not padded, so a long reason does not widen other rows.
pub fn write_table(
    output: &mut dyn Write,
    headings: &[&str],
    rows: impl Iterator<Item = Vec<String>>,
) -> Result<()> {
    let mut table = tabwriter::TabWriter::new(output).padding(2);
    writeln!(table, "{}", headings.join("\t"))?;
    for row in rows {
        writeln!(table, "{}", row.join("\t"))?;
    }
    Ok(table.flush()?)
}

pub fn write_summary(
    output: &mut dyn Write,
    summary: &Summary<impl Devices>,
    format: Format,
) -> Result<()> {
    if format == Format::Csv {
        return Ok(write_devices_csv(output, summary.devices.iter_views())?);
    }
    let Summary {
        mode,
        packets,
        bytes,
        device_counts,
        ..
    } = summary;
    let state_counts = device_counts
        .iter()
        .filter(|(_, count)| *count > 0)
        .map(|(state, count)| format!(", {count} {state}"));
    writeln!(
        output,
        "Mode {mode}: {packets} packets, {bytes} bytes, {} devices{}\n",
        device_counts.get_total(),
        String::from_iter(state_counts)
    )?;
    let rows = summary.devices.iter_views().map(|device| {
        let id = match &device.gateway {
            Some(gateway) => format!("{} at {gateway}", device.id),
            None => device.id.clone(),
        };
        let format_text = |text: Option<&str>| text.unwrap_or("-").to_owned();
        vec![
            id,
            format_addresses(&device),
            device.role.clone(),
            format_state(&device, summary.is_enforcing()),
            format!("{:.2}", device.trust),
            device.packets.to_string(),
            device.readings.to_string(),
            format_text(device.name.as_deref()),
            format_text(device.device_type.as_deref()),
            format_text(device.vendor.as_deref()),
        ]
    });
    let headings = [
        "DEVICE", "ADDRESS", "ROLE", "STATE", "TRUST", "PACKETS", "READINGS", "NAME", "TYPE",
        "VENDOR",
    ];
    write_table(output, &headings, rows)?;
    let notable = Vec::from_iter(
        summary
            .events
            .iter()
            .filter(|event| event.severity > EventSeverity::Info),
    );
    if !notable.is_empty() {
        writeln!(output)?;
        write_events(output, &notable, format)?;
    }
    Ok(())
}

pub fn write_events(
    output: &mut dyn Write,
    events: &[impl Deref<Target = Event>],
    format: Format,
) -> Result<()> {
    if format == Format::Csv {
        return Ok(write_events_csv(output, events.iter().map(Deref::deref))?);
    }
    let rows = events.iter().map(|event| {
        let details = event.details();
        let device = if event.device.is_empty() {
            "-"
        } else {
            &event.device
        };
        let actor = details.actor.as_ref().map(|actor| format!(" ({actor})"));
        vec![
            Time::from_secs_f64(event.time).to_string(),
            device.into(),
            details.name.clone().unwrap_or("-".into()),
            format_outcome(event),
            format!("{}{}", event.reason, actor.unwrap_or_default()),
        ]
    });
    write_table(
        output,
        &["TIME (UTC)", "DEVICE", "NAME", "EVENT", "REASON"],
        rows,
    )
}

fn format_state(device: &DeviceView, is_enforcing: bool) -> String {
    if device.is_contained() && is_enforcing && !device.enforced && device.gateway.is_none() {
        format!("{}, NOT BLOCKED", device.state)
    } else {
        device.state.to_string()
    }
}

fn format_addresses(device: &DeviceView) -> String {
    let address = device.get_main_address().unwrap_or("-");
    match device.addresses.len() {
        ..2 => address.into(),
        count => format!("{address} +{}", count - 1),
    }
}

pub fn write_providers(output: &mut dyn Write, providers: &[Provider]) -> Result<()> {
    let rows = providers.iter().map(|provider| {
        vec![
            provider.service.clone(),
            provider.id.clone(),
            format!("{:.2}", provider.predicted),
            format!("{:.0}", provider.outcomes),
            provider.state.to_string(),
            provider.name.clone().unwrap_or("-".into()),
        ]
    });
    write_table(
        output,
        &[
            "SERVICE",
            "PROVIDER",
            "PREDICTED",
            "OUTCOMES",
            "STATE",
            "NAME",
        ],
        rows,
    )
}
