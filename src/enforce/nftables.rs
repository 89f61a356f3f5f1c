//! The backend that reconciles the table `netdev edgetrust`.

use anyhow::Result;

use super::generation::GenerationReader;
use super::ruleset::{self, Ruleset, UpdateMode};
use super::{Backend, BackendKind, BackendStatus, DesiredState, TableLock, subprocess};
use crate::platform::clock;
use crate::types::time::Time;

#[derive(Default)]
pub struct Nftables {
    generation_reader: GenerationReader,
    /// Held from the first attempt to install the table until its removal.
    lock: Option<TableLock>,
    installed: Option<InstalledTable>,
    /// Whether no table of this agent exists, not even one left by a crash.
    is_removed: bool,
    /// Until then the kernel may hold connections that a quarantine has severed.
    severed_until: Time,
}

struct InstalledTable {
    ruleset: Ruleset,
    /// When the oldest element's timeout started.
    renewed_at: Time,
    /// The expected ruleset generation. Another value means that another process made a change.
    generation: Option<u32>,
}

impl Backend for Nftables {
    fn reconcile_state(
        &mut self,
        desired: &DesiredState,
        is_new: bool,
        status: &mut BackendStatus,
    ) -> bool {
        let result = if desired.uses_nftables() {
            self.update_table(desired, is_new, status)
        } else {
            status.confirmed.clear();
            self.remove_table(desired)
        };
        status.error = None;
        if let Err(error) = result {
            status.confirmed.clear();
            status.failure_count += 1;
            status.error = Some(format!("cannot update nftables: {error:#}"));
        }
        true
    }
}

impl Nftables {
    fn remove_table(&mut self, desired: &DesiredState) -> Result<()> {
        if self.is_removed {
            return Ok(());
        }
        // If the lock is taken, the table belongs to another agent.
        if self.acquire_lock().is_ok() {
            let result = run_nft(desired, &ruleset::render_removal());
            // An agent that only observes may lack nft, or the capability to use it.
            if self.installed.is_some() {
                result?;
            }
        }
        self.lock = None;
        self.installed = None;
        self.is_removed = true;
        Ok(())
    }

    fn acquire_lock(&mut self) -> Result<()> {
        if self.lock.is_none() {
            self.lock = Some(TableLock::acquire()?);
        }
        Ok(())
    }

    fn update_table(
        &mut self,
        desired: &DesiredState,
        is_new: bool,
        status: &mut BackendStatus,
    ) -> Result<()> {
        self.acquire_lock()?;
        self.is_removed = false;
        let now = clock::get_uptime();
        let generation = self.generation_reader.read().ok();
        if desired
            .get_blocks(BackendKind::Nftables)
            .any(|block| block.restriction.is_none())
        {
            self.severed_until = now + ruleset::SEVERED_TIMEOUT;
        }
        let checks_severed = now < self.severed_until;
        let mode = match &self.installed {
            None => UpdateMode::Repair,
            Some(table) if generation.is_none() || generation != table.generation => {
                status.repair_count += 1;
                UpdateMode::Repair
            }
            Some(table) if table.is_renewal_due(desired, now) => UpdateMode::Renew,
            Some(table) if is_new || table.ruleset.checks_severed != checks_severed => {
                UpdateMode::Incremental
            }
            Some(_) => return Ok(()),
        };
        let ruleset = Ruleset::new(desired, checks_severed);
        let previous = self.installed.take();
        let script = previous
            .as_ref()
            .map(|table| ruleset.render_update(&table.ruleset, mode));
        let is_unchanged = script.as_ref().is_some_and(String::is_empty);
        let is_updated =
            is_unchanged || script.is_some_and(|script| run_nft(desired, &script).is_ok());
        if !is_updated {
            // This also removes conflicting objects, at the cost of the dynamic sets' contents.
            run_nft(desired, &ruleset.render_replacement())?;
        }
        status.confirmed = desired
            .get_blocks(BackendKind::Nftables)
            .filter(|block| desired.find_gap(block).is_none())
            .flat_map(super::iter_confirmation_keys)
            .collect();
        let renewed_at = match previous {
            Some(table) if mode == UpdateMode::Incremental && table.ruleset.has_elements() => {
                table.renewed_at
            }
            _ => now,
        };
        self.installed = Some(InstalledTable {
            ruleset,
            renewed_at,
            generation: generation.map(|number| number.wrapping_add(u32::from(!is_unchanged))),
        });
        Ok(())
    }
}

impl InstalledTable {
    fn is_renewal_due(&self, desired: &DesiredState, now: Time) -> bool {
        let has_new_timeout = self.ruleset.timeout != desired.settings.block_timeout;
        let is_old = now.since(self.renewed_at) >= desired.get_renewal_interval();
        self.ruleset.has_elements() && (has_new_timeout || is_old)
    }
}

fn run_nft(desired: &DesiredState, script: &str) -> Result<()> {
    let timeout = desired.settings.command_timeout;
    subprocess::run_program("nft", &["-f", "-"], script.as_bytes(), timeout)
}
