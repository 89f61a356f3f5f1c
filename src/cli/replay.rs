//! `edgetrust replay`.

use std::fs::File;
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};

use super::args::{GlobalArgs, ReplayArgs, ServeArgs};
use super::explanation::write_explanation;
use super::{create_progress_bar, load_config, log_warnings, print_result, tables};
use crate::agent::Store;
use crate::capture::FileSet;
use crate::engine::{Engine, Event, EventKind};
use crate::export::{Inventory, Page, Summary, Vendors, escape_formula};

/// The exit code under `--fail-on-quarantine`.
const EXIT_CONTAINED: u8 = 3;

pub fn run(args: &ReplayArgs, global: &GlobalArgs) -> Result<ExitCode> {
    let config = load_config::load_offline_config(global)?;
    // Running inside the pool saves one thread wakeup for each parallel step.
    match load_config::create_pool(&config)? {
        Some(pool) => {
            pool.install(|| replay_files(Engine::new(config, Some(pool.clone())), args, global))
        }
        None => replay_files(Engine::new(config, None), args, global),
    }
}

fn replay_files(mut engine: Engine, args: &ReplayArgs, global: &GlobalArgs) -> Result<ExitCode> {
    let mut files = FileSet::open(&args.files)?;
    let store = args.save_state.as_deref().map(Store::create).transpose()?;
    let mut readings_file = match &args.readings {
        Some(path) => Some(ReadingsFile::create(path, &mut engine)?),
        None => None,
    };
    let bar = create_progress_bar(files.bytes, "{wide_bar} {bytes}/{total_bytes}, {eta} left");
    let tunnel_peers = engine.config().tunnel_peers.clone();
    if let Some(file) = &mut readings_file {
        files.play(tunnel_peers, &bar, |packets| {
            engine.handle(packets);
            file.write_readings(&mut engine);
            false
        })?;
    } else {
        engine.handle_stream(|handle_batch| files.play(tunnel_peers, &bar, handle_batch))?;
    }
    drop(bar);
    engine.finish();
    if let Some(file) = readings_file {
        file.finish(&mut engine)?;
    }
    let events = engine.poll_events();
    let vendors = Vendors::default();
    let mut summary = Summary::new(&engine, events, &vendors);
    summary.warnings.splice(..0, files.warnings);
    log_warnings(&summary.warnings);
    if let Some(path) = &args.report {
        write_report(path, &engine, &summary)?;
    }
    if let Some(store) = store {
        store.save_learned(&engine)?;
    }
    if let Some(device) = &args.explain {
        let mut explanation = engine.explain(device)?;
        vendors.fill_vendor(&mut explanation.device);
        print_result(global.format, &explanation, |output| {
            write_explanation(output, &explanation, args.verbose)
        })?;
    } else {
        print_result(global.format, &summary, |output| {
            tables::write_summary(output, &summary, global.format)
        })?;
    }
    let has_containment = summary
        .events
        .iter()
        .any(|event| matches!(event.event, EventKind::Quarantined | EventKind::Restricted));
    if args.console.serve {
        let Summary {
            events, warnings, ..
        } = summary;
        serve_console(&mut engine, events, &warnings, &args.console)?;
        return Ok(ExitCode::SUCCESS);
    }
    // The process is about to exit, and freeing a million small records would delay that.
    std::mem::forget(summary);
    std::mem::forget(engine);
    Ok(if has_containment && args.fail_on_quarantine {
        ExitCode::from(EXIT_CONTAINED)
    } else {
        ExitCode::SUCCESS
    })
}

/// Serves the console until the process is terminated.
pub fn serve_console(
    engine: &mut Engine,
    events: Vec<Event>,
    warnings: &[String],
    args: &ServeArgs,
) -> Result<()> {
    let address = args.listen.unwrap_or((Ipv4Addr::LOCALHOST, 0).into());
    crate::api::serve_replay(engine, events, warnings, address, |url| {
        eprintln!("The console is at {url}\nPress Ctrl-C to stop.");
    })
}

pub fn write_report(path: &Path, engine: &Engine, summary: &Summary<Inventory<'_>>) -> Result<()> {
    let page = Page::new(engine, summary).render()?;
    std::fs::write(path, page).with_context(|| format!("cannot write {}", path.display()))
}

/// The CSV output of `--readings`. The first write error is kept until [`Self::finish`].
struct ReadingsFile<'a> {
    path: &'a Path,
    writer: csv::Writer<File>,
    result: csv::Result<()>,
}

impl<'a> ReadingsFile<'a> {
    fn create(path: &'a Path, engine: &mut Engine) -> Result<Self> {
        let mut writer = csv::Writer::from_path(path)
            .with_context(|| format!("cannot write {}", path.display()))?;
        engine.enable_reading_log();
        Ok(Self {
            path,
            result: writer.write_record(["time", "device", "stream", "value"]),
            writer,
        })
    }

    fn write_readings(&mut self, engine: &mut Engine) {
        for (device, reading) in engine.poll_readings() {
            let stream = escape_formula(&reading.stream);
            if self.result.is_ok() {
                self.result =
                    self.writer
                        .serialize((reading.time.secs_f64(), device, stream, reading.value));
            }
        }
    }

    fn finish(mut self, engine: &mut Engine) -> Result<()> {
        self.write_readings(engine);
        self.result
            .and_then(|()| Ok(self.writer.flush()?))
            .with_context(|| format!("cannot write {}", self.path.display()))
    }
}
