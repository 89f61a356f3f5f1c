//! The commands. Results go to standard output, and everything else to standard error.

mod args;
mod check_config;
mod client;
mod demo;
mod evaluate;
mod explanation;
mod load_config;
mod replay;
mod simulate;
mod tables;

use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, ValueEnum};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use self::args::{Cli, Command, Format, GlobalArgs};
use crate::config::ConfigError;

const EXIT_INVALID_CONFIG: u8 = 2;
const OUTPUT_BUFFER_BYTES: usize = 1 << 16;

/// Parses the command line and runs the command.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    // The journal adds its own timestamps, and short commands need none.
    init_logging(
        matches!(cli.command, Command::Run(_)) && std::env::var_os("JOURNAL_STREAM").is_none(),
    );
    match run_command(cli.command, cli.global) {
        Ok(code) => code,
        Err(error) if is_broken_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "edgetrust: {error:#}");
            if error.is::<ConfigError>() {
                ExitCode::from(EXIT_INVALID_CONFIG)
            } else {
                ExitCode::FAILURE
            }
        }
    }
}

fn init_logging(has_timestamps: bool) {
    let builder = tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .log_internal_errors(false)
        .with_target(false);
    let filter = Targets::new().with_target(env!("CARGO_CRATE_NAME"), tracing::Level::INFO);
    if has_timestamps {
        builder.finish().with(filter).init();
    } else {
        builder.without_time().finish().with(filter).init();
    }
}

fn run_command(command: Command, mut global: GlobalArgs) -> Result<ExitCode> {
    let has_csv = match &command {
        Command::Status(_) | Command::Events { .. } => true,
        Command::Replay(args) => args.explain.is_none(),
        _ => false,
    };
    if global.format == Format::Csv && !has_csv {
        return Err(ConfigError(
            "--format csv is only for the lists of status, events and replay".into(),
        )
        .into());
    }
    match command {
        Command::Replay(args) => return replay::run(&args, &global),
        Command::Demo(args) => demo::run(&args, &global)?,
        Command::Simulate(args) => simulate::run(&args, &global)?,
        Command::Evaluate(args) => evaluate::run(&args, &global)?,
        Command::Run(args) => crate::agent::run(
            || load_config::load_agent_config(&global, &args),
            load_config::create_pool,
        )?,
        Command::CheckConfig { file } => {
            global.config = file.or(global.config);
            check_config::run(&global)?;
        }
        Command::Manual { directory } => write_manual(&directory)
            .with_context(|| format!("cannot write to {}", directory.display()))?,
        command => client::run(command, &global)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Prints `value` as JSON, or calls `write_table`, which also writes any CSV. A reader that closes the pipe early is not an
/// error, so the caller still determines the exit code.
fn print_result(
    format: Format,
    value: &impl Serialize,
    write_table: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let mut output = io::BufWriter::with_capacity(OUTPUT_BUFFER_BYTES, io::stdout().lock());
    let result = match format {
        Format::Table | Format::Csv => write_table(&mut output),
        Format::Json => write_json(&mut output, value),
    };
    match result.and_then(|()| Ok(output.flush()?)) {
        Err(error) if is_broken_pipe(&error) => Ok(()),
        result => result,
    }
}

fn write_json(output: &mut impl Write, value: &impl Serialize) -> Result<()> {
    serde_json::to_writer(&mut *output, value).map_err(io::Error::from)?;
    Ok(writeln!(output)?)
}

/// Returns true for a bare broken pipe. An error with context concerns a named file.
fn is_broken_pipe(error: &anyhow::Error) -> bool {
    let outermost = error
        .chain()
        .next()
        .and_then(|error| error.downcast_ref::<io::Error>());
    outermost.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

fn log_warnings(warnings: &[String]) {
    for warning in warnings {
        tracing::warn!("{warning}");
    }
}

/// Creates a progress bar, which is hidden unless standard error is a terminal.
fn create_progress_bar(length: u64, template: &str) -> ProgressBar {
    if !io::stderr().is_terminal() {
        return ProgressBar::hidden();
    }
    let style =
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(length)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear)
}

fn write_manual(directory: &Path) -> io::Result<()> {
    std::fs::create_dir_all(directory)?;
    clap_mangen::generate_to(Cli::command(), directory)?;
    for &shell in clap_complete::Shell::value_variants() {
        clap_complete::generate_to(shell, &mut Cli::command(), "edgetrust", directory)?;
    }
    Ok(())
}
