//! Loads the config file, and applies the command-line overrides.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::args::{GlobalArgs, RunArgs};
use crate::config::{Config, ConfigError};

const SYSTEM_CONFIG_PATH: &str = "/etc/edgetrust/edgetrust.toml";

/// Loads the config of a command that runs its own engine. It reads a file only with `--config`.
pub fn load_offline_config(global: &GlobalArgs) -> Result<Config, ConfigError> {
    Ok(Config {
        enforce: false,
        mirrors: Vec::new(),
        ..load_config(global.config.as_deref(), global, &RunArgs::default())?
    })
}

/// Loads the agent's config.
pub fn load_agent_config(global: &GlobalArgs, args: &RunArgs) -> Result<Config, ConfigError> {
    load_config(find_agent_config(global), global, args)
}

/// Returns the path from `--config`, or else the system's config file if it exists.
pub fn find_agent_config(global: &GlobalArgs) -> Option<&Path> {
    let system_path = Path::new(SYSTEM_CONFIG_PATH);
    global
        .config
        .as_deref()
        .or(system_path.exists().then_some(system_path))
}

/// Creates the scoring threads. Returns `None` if the calling thread does all the work.
pub fn create_pool(config: &Config) -> Result<Option<Arc<ThreadPool>>> {
    let thread_count = match config.threads {
        0 => std::thread::available_parallelism().map_or(1, usize::from),
        count => count,
    };
    if thread_count == 1 {
        return Ok(None);
    }
    let pool = ThreadPoolBuilder::new()
        .num_threads(thread_count)
        .thread_name(|index| format!("score-{index}"))
        .build()?;
    Ok(Some(Arc::new(pool)))
}

fn load_config(
    path: Option<&Path>,
    global: &GlobalArgs,
    args: &RunArgs,
) -> Result<Config, ConfigError> {
    let mut config = match path {
        Some(path) => read_config(path)?,
        None => Config::default(),
    };
    config.lan.extend(&global.lan);
    config.tunnel_peers.extend(&global.tunnel_peer);
    config.threads = global.threads.unwrap_or(config.threads);
    config.max_devices = global.max_devices.unwrap_or(config.max_devices);
    config.quarantine.max_percent = global
        .max_quarantined
        .unwrap_or(config.quarantine.max_percent);
    config.socket = global.socket.clone().unwrap_or(config.socket);
    if !args.interface.is_empty() || !args.mirror.is_empty() {
        config.interfaces = args.interface.clone();
        config.mirrors = args.mirror.clone();
    }
    config.enforce |= args.enforce;
    config.http.listen = args.listen.unwrap_or(config.http.listen);
    config.state_dir = args.state_dir.clone().unwrap_or(config.state_dir);
    config.fleet.url = args.fleet.clone().or(config.fleet.url);
    config.fleet.name = args.name.clone().or(config.fleet.name);
    config.validate()?;
    Ok(config)
}

fn read_config(path: &Path) -> Result<Config, ConfigError> {
    let name = path.display();
    let text = std::fs::read_to_string(path).map_err(|error| match error.kind() {
        ErrorKind::InvalidData => {
            ConfigError(format!("{name} is not UTF-8 text; save it as UTF-8"))
        }
        _ => ConfigError(format!("cannot read {name}: {error}")),
    })?;
    Config::parse(&text).map_err(|error| ConfigError(format!("{name}, {error}")))
}
