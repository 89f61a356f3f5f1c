//! Applies a changed config to the running agent.

use anyhow::Result;

use super::{Agent, check_interfaces};
use crate::config::{Config, ConfigError, FirewallKind, Http};
use crate::enforce::TableLock;
use crate::platform::Links;

impl Agent {
    /// Applies `loaded`. If it is invalid, the current config stays in force.
    pub(super) fn reload_config(&mut self, loaded: Result<Config, ConfigError>) {
        let new = match self.validate_reload(loaded) {
            Ok(config) => config,
            Err(error) => {
                let message = format!(
                    "the new config was rejected, and the old one stays in force: {error:#}"
                );
                tracing::error!("{message}");
                self.reload_error = Some(message);
                return;
            }
        };
        let applied = keep_startup_settings(self.engine.config().clone(), new.clone());
        if applied != new {
            tracing::warn!(
                "changes to frames, threads, state-dir, socket, http, broker and fleet take effect at the next start"
            );
        }
        if let Err(error) = self.event_sink.configure(&applied.events) {
            tracing::error!("cannot start the delivery of events: {error}");
        }
        self.engine.reconfigure(applied);
        self.refresh_links();
        self.reload_error = None;
        self.synced_revision = None;
        tracing::info!("reloaded the config");
    }

    fn validate_reload(&self, loaded: Result<Config, ConfigError>) -> Result<Config> {
        let new = loaded?;
        let old = self.engine.config();
        // A reload must still work while an unchanged interface is temporarily missing.
        if new.interfaces != old.interfaces
            || new.mirrors != old.mirrors
            || new.enforce != old.enforce
        {
            check_interfaces(&new, &Links::read()?)?;
        }
        let needs_table = new.enforce && new.firewall.kind == FirewallKind::Nftables;
        if needs_table && !self.enforcer.get_desired_state().uses_nftables() {
            TableLock::acquire()?;
        }
        Ok(new)
    }
}

/// Returns `new` with the settings of `old` that cannot change without a restart.
fn keep_startup_settings(old: Config, new: Config) -> Config {
    Config {
        frames: old.frames,
        threads: old.threads,
        state_dir: old.state_dir,
        socket: old.socket,
        http: Http {
            max_device_series: new.http.max_device_series,
            ..old.http
        },
        broker: old.broker,
        fleet: old.fleet,
        ..new
    }
}
