//! `edgetrust check-config`.

use anyhow::Result;

use super::args::{GlobalArgs, RunArgs};
use super::{load_config, print_result};
use crate::agent::check_interfaces;
use crate::platform::Links;

/// Prints the effective settings. A problem with the interfaces is only a warning, because the
/// file may be for another machine, and an interface may appear later.
pub fn run(global: &GlobalArgs) -> Result<()> {
    let config = load_config::load_agent_config(global, &RunArgs::default())?;
    print_result(global.format, &config, |output| {
        Ok(write!(output, "{}", toml::to_string(&config)?)?)
    })?;
    let subject = match load_config::find_agent_config(global) {
        Some(path) => path.display().to_string(),
        None => "there is no config file, and the default config".into(),
    };
    match Links::read().and_then(|links| check_interfaces(&config, &links)) {
        Ok(()) => tracing::info!("{subject} is valid, and its interfaces exist"),
        Err(error) => tracing::warn!(
            "{subject} is valid, but the agent cannot start with it alone: {error:#}"
        ),
    }
    Ok(())
}
