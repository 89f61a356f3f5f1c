//! The text of `explain`: plain lines first, and the models' values only on request.

use std::io::Write;

use anyhow::Result;

use super::tables::write_table;
use crate::check::CheckId;
use crate::engine::Explanation;
use crate::types::text::format_number;
use crate::types::time::Time;

pub fn write_explanation(
    output: &mut dyn Write,
    explanation: &Explanation,
    is_verbose: bool,
) -> Result<()> {
    write_opening(output, explanation)?;
    let device = &explanation.device;
    let format_time = |seconds| Some(format!("{} UTC", Time::from_secs_f64(seconds)));
    writeln!(output)?;
    write_fields(
        output,
        [
            (
                "Addresses",
                Some(device.addresses.join(" ")).filter(|text| !text.is_empty()),
            ),
            ("Host name", device.host_name.clone()),
            ("Model", device.model.clone()),
            ("Interface", device.interface.clone()),
            ("Protected", device.protection.clone()),
            ("Profile", Some(device.profile.to_string())),
            ("First seen", format_time(device.first_seen)),
            ("Last seen", format_time(device.last_seen)),
            ("Peers", Some(explanation.peers.clone())),
            ("Fleet", explanation.fleet.clone()),
        ],
    )?;
    write_endpoints(output, explanation)?;
    write_streams(output, explanation)?;
    if is_verbose {
        write_model_values(output, explanation)?;
    }
    write_checks(output, explanation, is_verbose)
}

fn write_opening(output: &mut dyn Write, explanation: &Explanation) -> Result<()> {
    let device = &explanation.device;
    let blocked = match (device.is_contained(), device.enforced) {
        (false, _) => "",
        (true, true) => ", and blocked",
        (true, false) => ", but not blocked",
    };
    let description = Vec::from_iter(
        device
            .name
            .iter()
            .cloned()
            .chain([device.format_description()]),
    );
    writeln!(
        output,
        "{} is {}{blocked}, with a trust of {:.2}",
        device.id, device.state, device.trust
    )?;
    write_fields(
        output,
        [
            ("Device", Some(description.join(": "))),
            ("Why", explanation.meaning.clone()),
            ("Reason", device.reason.clone()),
            ("Ends with", explanation.ending.clone()),
            (
                "Evidence",
                explanation
                    .evidence
                    .as_ref()
                    .map(|path| path.display().to_string()),
            ),
        ],
    )?;
    write_fields(
        output,
        explanation
            .accept
            .iter()
            .map(|step| ("To accept", Some(step.clone()))),
    )
}

fn write_fields<'a>(
    output: &mut dyn Write,
    fields: impl IntoIterator<Item = (&'a str, Option<String>)>,
) -> Result<()> {
    for (name, value) in fields {
        if let Some(value) = value {
            writeln!(output, "{name:<10} {value}")?;
        }
    }
    Ok(())
}

fn write_endpoints(output: &mut dyn Write, explanation: &Explanation) -> Result<()> {
    if explanation.endpoints.is_empty() {
        return Ok(());
    }
    writeln!(output)?;
    let rows = explanation.endpoints.iter().map(|endpoint| {
        let notes = endpoint
            .pending
            .then_some("not approved")
            .into_iter()
            .chain(endpoint.operations.iter().map(String::as_str));
        vec![
            endpoint.get_peer().into(),
            endpoint.format_service(),
            endpoint.direction.to_string(),
            endpoint.bytes_sent.to_string(),
            endpoint.bytes_received.to_string(),
            Vec::from_iter(notes).join(", "),
        ]
    });
    write_table(
        output,
        &[
            "ENDPOINT",
            "SERVICE",
            "DIRECTION",
            "SENT",
            "RECEIVED",
            "NOTES",
        ],
        rows,
    )
}

fn write_streams(output: &mut dyn Write, explanation: &Explanation) -> Result<()> {
    if explanation.streams.is_empty() {
        return Ok(());
    }
    writeln!(output)?;
    let rows = explanation.streams.iter().map(|stream| {
        vec![
            stream.stream.clone(),
            format_number(stream.latest),
            stream
                .peers
                .map_or("-".into(), |peers| format_number(peers.median)),
            stream.readings.to_string(),
            if stream.judged { "yes" } else { "no" }.into(),
        ]
    });
    write_table(
        output,
        &["STREAM", "LATEST", "PEERS", "READINGS", "JUDGED"],
        rows,
    )
}

fn write_model_values(output: &mut dyn Write, explanation: &Explanation) -> Result<()> {
    let Explanation {
        opinion,
        base_rate,
        good_hours,
        offences,
        ..
    } = explanation;
    let history = Vec::from_iter(
        explanation
            .history
            .iter()
            .rev()
            .map(|trust| format!("{trust:.2}")),
    );
    writeln!(output)?;
    write_fields(
        output,
        [
            (
                "Opinion",
                Some(format!(
                    "belief {:.2}, disbelief {:.2}, uncertainty {:.2}",
                    opinion.belief, opinion.disbelief, opinion.uncertainty
                )),
            ),
            (
                "Record",
                Some(format!(
                    "{good_hours:.1} good hours and {offences:.1} offences, so a base rate of {base_rate:.2}"
                )),
            ),
            (
                "History",
                Some(format!("{} (oldest first)", history.join(" "))),
            ),
            ("Network", Some(explanation.network.clone())),
        ],
    )
}

fn write_checks(output: &mut dyn Write, explanation: &Explanation, is_verbose: bool) -> Result<()> {
    const OPINION_COLUMN: usize = 1;
    let mut headings = vec!["CHECK", "OBSERVED"];
    if is_verbose {
        headings.insert(OPINION_COLUMN, "B    D    U");
    }
    // The pattern check observes only a model's residual.
    let checks = explanation
        .checks
        .iter()
        .filter(|check| is_verbose || check.check != CheckId::Pattern);
    let rows = checks.map(|check| {
        let expected = match check.account.expected.as_str() {
            "" => String::new(),
            text => format!(" (expected {text})"),
        };
        let mut row = vec![
            check.check.to_string(),
            format!("{}{expected}", check.account.observed),
        ];
        if is_verbose {
            let opinion = check.opinion.map_or("-".into(), |opinion| {
                format!(
                    "{:.2} {:.2} {:.2}",
                    opinion.belief, opinion.disbelief, opinion.uncertainty
                )
            });
            row.insert(OPINION_COLUMN, opinion);
        }
        row
    });
    writeln!(output)?;
    write_table(output, &headings, rows)
}
