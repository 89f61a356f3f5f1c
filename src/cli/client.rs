//! The commands that send a request to the running agent.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};

use super::args::{Command, GlobalArgs, RunArgs, Verdict};
use super::explanation::write_explanation;
use super::{load_config, log_warnings, print_result, tables};
use crate::api::{Confirmation, EventQuery, Reply, Request, StatusQuery, socket};
use crate::engine::Rating;

/// A decision about more devices than this is reported as a count.
const MAX_LISTED_DEVICES: usize = 20;

pub fn run(command: Command, global: &GlobalArgs) -> Result<()> {
    let format = global.format;
    let is_verbose = matches!(command, Command::Explain { verbose: true, .. });
    let request = build_request(command)?;
    match socket::send_request(&find_socket(global)?, &request)? {
        Reply::Status(summary) => {
            print_result(format, &summary, |output| {
                tables::write_summary(output, &summary, format)
            })?;
            log_warnings(&summary.warnings);
        }
        Reply::Explanation(explanation) => {
            print_result(format, &explanation, |output| {
                write_explanation(output, &explanation, is_verbose)
            })?;
        }
        Reply::Events(list) => {
            print_result(format, &list, |output| {
                tables::write_events(output, &list.events, format)
            })?;
        }
        Reply::Login(login) => {
            print_result(format, &login, |output| {
                Ok(writeln!(output, "{}", login.url)?)
            })?;
        }
        Reply::Providers(providers) => {
            print_result(format, &providers, |output| {
                tables::write_providers(output, &providers)
            })?;
        }
        Reply::Done(confirmation) => {
            let line = format_confirmation(&request, &confirmation);
            print_result(format, &confirmation, |output| {
                Ok(writeln!(output, "{line}")?)
            })?;
            log_warnings(&confirmation.warnings);
        }
        Reply::Error(message) => bail!(message),
    }
    Ok(())
}

/// An invalid system config falls back to the default path, so a running agent stays reachable.
fn find_socket(global: &GlobalArgs) -> Result<PathBuf> {
    if let Some(path) = &global.socket {
        return Ok(path.clone());
    }
    match load_config::load_agent_config(global, &RunArgs::default()) {
        Err(error) if global.config.is_some() => Err(error.into()),
        config => Ok(config.unwrap_or_default().socket),
    }
}

fn build_request(command: Command) -> Result<Request> {
    let to_seconds = |duration: Duration| duration.as_secs_f64().ceil() as u32;
    Ok(match command {
        Command::Status(args) => Request::Status(StatusQuery {
            states: args.state,
            find: args.find,
            limit: args.limit,
            all_gateways: args.all_gateways,
            device_type: args.device_type,
            sort: args.sort,
            ..StatusQuery::default()
        }),
        Command::Explain { device, .. } => Request::Explain { device },
        Command::Events {
            since,
            device,
            limit,
        } => Request::Events(EventQuery {
            seconds: since.map(|since| since.as_secs_f64()),
            device,
            limit,
        }),
        Command::Console { rotate } => Request::Console { rotate },
        Command::Quarantine { devices, duration } => Request::Quarantine {
            devices,
            seconds: duration.map(to_seconds),
        },
        Command::Restrict { devices, duration } => Request::Restrict {
            devices,
            seconds: duration.map(to_seconds),
        },
        Command::Approve { devices } => Request::Approve { devices },
        Command::Release { all: true, .. } => Request::ReleaseAll,
        Command::Release { devices, .. } => Request::Release { devices },
        Command::Pause { duration } => Request::Pause {
            seconds: to_seconds(duration),
        },
        Command::Resume => Request::Pause { seconds: 0 },
        Command::Rate(args) => Request::Rate(Rating {
            reporter: args.reporter,
            device: args.device,
            good: args.verdict == Verdict::Good,
            service: args.service,
            size: args.request.size.unwrap_or(0),
            load: args.request.load.unwrap_or(0),
        }),
        Command::Rank(args) => Request::Rank {
            service: args.service,
            client: args.client,
            size: args.request.size,
            load: args.request.load,
        },
        _ => bail!("this command sends no request to the agent"),
    })
}

fn format_confirmation(request: &Request, confirmation: &Confirmation) -> String {
    let Confirmation {
        message, devices, ..
    } = confirmation;
    match devices.len() {
        0 if matches!(request, Request::ReleaseAll) => {
            "no device was quarantined or restricted".into()
        }
        0 => message.clone(),
        1..=MAX_LISTED_DEVICES => format!("{}: {message}", devices.join(", ")),
        count => format!("{count} devices: {message}"),
    }
}
