//! `edgetrust demo`.

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use super::args::{DemoArgs, GlobalArgs};
use super::{load_config, print_result, replay, tables};
use crate::engine::{Engine, Event};
use crate::export::{Inventory, Summary, Vendors};
use crate::simulate::{self, Label, Plan, Scenario, Trial};
use crate::types::time::{Time, format_duration};

/// The simulated time between the last containment and the moment that `--serve` shows.
const SERVE_DELAY: Duration = Duration::from_secs(60);

#[derive(Serialize)]
struct DemoResult<'a> {
    #[serde(flatten)]
    summary: &'a Summary<Inventory<'a>>,
    truth: &'a [Label],
}

pub fn run(args: &DemoArgs, global: &GlobalArgs) -> Result<()> {
    let config = load_config::load_offline_config(global)?;
    let mut engine = Engine::new(config.clone(), load_config::create_pool(&config)?);
    let mut simulation = Plan::new(Scenario::Plant, args.devices, args.seed).build();
    let events = simulate::run_simulation(&mut simulation, &mut engine);
    let vendors = Vendors::default();
    let summary = Summary::new(&engine, events, &vendors);
    if let Some(path) = &args.report {
        replay::write_report(path, &engine, &summary)?;
    }
    let result = DemoResult {
        summary: &summary,
        truth: &simulation.labels,
    };
    print_result(global.format, &result, |output| {
        let duration = format_duration(simulation.span.end.since(simulation.span.start));
        writeln!(
            output,
            "{} sensors reported for {duration}, in {} packets. The engine saw the packets, and never the truth.\n",
            simulation.devices, summary.packets
        )?;
        write_comparison(output, &simulation.labels, &summary.events)
    })?;
    if args.console.serve {
        // The quarantines have ended by the end of the run, so the console shows an earlier moment.
        let last_containment = summary
            .events
            .iter()
            .rfind(|event| event.event.is_containment());
        let mut simulation = Plan::new(Scenario::Plant, args.devices, args.seed).build();
        if let Some(event) = last_containment {
            simulation.span.end = Time::from_secs_f64(event.time) + SERVE_DELAY;
        }
        engine = Engine::new(config.clone(), load_config::create_pool(&config)?);
        let events = simulate::run_simulation(&mut simulation, &mut engine);
        replay::serve_console(&mut engine, events, &[], &args.console)?;
    }
    Ok(())
}

/// Writes each label beside the engine's verdict.
fn write_comparison(output: &mut dyn Write, labels: &[Label], events: &[Event]) -> Result<()> {
    let trial = Trial::new(labels, events);
    let rows = labels.iter().map(|label| {
        let verdict = match trial.find_verdict(label) {
            Some(event) => format!(
                "{} at {}, after {:.0} s",
                event.event,
                format_time_of_day(event.time),
                event.time - label.start
            ),
            None => "missed".into(),
        };
        let truth = format!(
            "{} from {}",
            label.behaviour,
            format_time_of_day(label.start)
        );
        vec![label.device.clone(), truth, verdict]
    });
    tables::write_table(output, &["DEVICE", "TRUTH", "VERDICT"], rows)?;
    writeln!(output, "\nWhy:")?;
    let verdicts = labels.iter().filter_map(|label| trial.find_verdict(label));
    for event in verdicts.chain(trial.find_wrong_containments()) {
        writeln!(output, "{}  {}", event.device, event.reason)?;
    }
    let wrong_count = trial.find_wrong_containments().count();
    Ok(writeln!(
        output,
        "\nHonest devices quarantined: {wrong_count}"
    )?)
}

fn format_time_of_day(unix_seconds: f64) -> String {
    let text = Time::from_secs_f64(unix_seconds).to_string();
    text.split_once(' ')
        .map_or(&*text, |(_date, time)| time)
        .into()
}
