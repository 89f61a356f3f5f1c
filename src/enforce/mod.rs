//! Applies blocks through nftables and through the operator's hook.
//!
//! Each backend has a thread that receives the whole desired state, reconciles the firewall with
//! it, and reports which blocks it has confirmed. A failure is retried, and is never reported as
//! success.

mod desired_state;
mod generation;
mod hook;
mod nftables;
mod ruleset;
mod subprocess;
mod table_lock;

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};

pub use self::desired_state::{BackendKind, DesiredState, EnforcementGap, Network, Port};
use self::hook::Hook;
use self::nftables::Nftables;
pub use self::table_lock::TableLock;
use crate::engine::{Block, Target};
use crate::types::containment::Action;
use crate::types::device_id::DeviceId;

/// The interval at which an idle backend checks the firewall and retries failures.
const RECONCILE_INTERVAL: Duration = Duration::from_millis(500);

/// The result of a backend's reconciliation.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BackendStatus {
    /// The latest revision of the desired state that the backend has finished processing.
    pub revision: u64,
    /// The blocks that are in force.
    confirmed: BTreeSet<ConfirmationKey>,
    /// The current failure.
    pub error: Option<String>,
    /// The number of failed changes.
    pub failure_count: u64,
    /// The number of rewrites that followed a ruleset change by another process.
    pub repair_count: u64,
}

impl BackendStatus {
    /// Returns true if the action of `block` is in force for its device.
    pub fn is_confirmed(&self, block: &Block) -> bool {
        iter_confirmation_keys(block).all(|key| self.confirmed.contains(&key))
    }

    /// Returns the fields that change whenever the status does, without copying `confirmed`.
    fn get_change_key(&self) -> (u64, usize, u64, u64, Option<String>) {
        (
            self.revision,
            self.confirmed.len(),
            self.failure_count,
            self.repair_count,
            self.error.clone(),
        )
    }
}

/// A device, an action, and the target and the interface that the firewall matches. A block in which
/// any of these has changed is not in force until its backend has applied it again.
type ConfirmationKey = (DeviceId, Action, Target, Option<String>);

/// Iterates over the keys of all targets of `block`.
fn iter_confirmation_keys(block: &Block) -> impl Iterator<Item = ConfirmationKey> {
    let action = match block.restriction {
        Some(_) => Action::Restrict,
        None => Action::Quarantine,
    };
    let scope = desired_state::get_scope(block);
    block
        .iter_targets()
        .map(move |target| (block.id, action, target, scope.map(String::from)))
}

trait Backend: Send + 'static {
    /// Reconciles the firewall with `desired`. `is_new` is true on the first call for a revision.
    /// Returns true when no change is pending.
    fn reconcile_state(
        &mut self,
        desired: &DesiredState,
        is_new: bool,
        status: &mut BackendStatus,
    ) -> bool;
}

/// A revision number, and the desired state of that revision.
type Update = (u64, Arc<DesiredState>);

struct Worker {
    updates: Sender<Update>,
    thread: JoinHandle<()>,
}

/// The handle of the backend threads.
pub struct Enforcer {
    workers: Vec<Worker>,
    desired: Arc<DesiredState>,
    revision: u64,
}

impl Enforcer {
    /// Starts the backends. `desired` holds the restored blocks, which a hook may still have in
    /// force. `on_status` is called from the backend threads.
    pub fn start(
        desired: DesiredState,
        on_status: impl Fn(BackendKind, BackendStatus) + Clone + Send + 'static,
    ) -> io::Result<Self> {
        let workers = vec![
            spawn_worker(
                BackendKind::Nftables,
                Nftables::default(),
                on_status.clone(),
            )?,
            spawn_worker(BackendKind::Hook, Hook::resume(&desired), on_status)?,
        ];
        let mut enforcer = Self {
            workers,
            desired: Arc::default(),
            revision: 0,
        };
        enforcer.set_desired_state(desired);
        Ok(enforcer)
    }

    /// Returns the latest desired state.
    pub fn get_desired_state(&self) -> &DesiredState {
        &self.desired
    }

    /// Returns the revision of the latest desired state.
    pub fn get_revision(&self) -> u64 {
        self.revision
    }

    /// Sends `desired` to the backends, if it differs from the latest desired state.
    pub fn set_desired_state(&mut self, desired: DesiredState) {
        if self.revision > 0 && desired == *self.desired {
            return;
        }
        self.desired = Arc::new(desired);
        self.revision += 1;
        for worker in &self.workers {
            let _ = worker.updates.send((self.revision, self.desired.clone()));
        }
    }

    /// Removes every block, and waits for the backends to exit.
    pub fn stop(mut self) {
        self.set_desired_state(DesiredState {
            enforce: false,
            ..(*self.desired).clone()
        });
        for worker in self.workers {
            drop(worker.updates);
            let _ = worker.thread.join();
        }
    }
}

fn spawn_worker(
    kind: BackendKind,
    backend: impl Backend,
    on_status: impl Fn(BackendKind, BackendStatus) + Send + 'static,
) -> io::Result<Worker> {
    let (updates, receiver) = crossbeam_channel::unbounded();
    let thread = std::thread::Builder::new()
        .name("firewall".into())
        .spawn(move || run_worker(backend, &receiver, |status| on_status(kind, status)))?;
    Ok(Worker { updates, thread })
}

fn run_worker(
    mut backend: impl Backend,
    updates: &Receiver<Update>,
    on_status: impl Fn(BackendStatus),
) {
    let Ok((mut revision, mut desired)) = updates.recv() else {
        return;
    };
    let mut status = BackendStatus::default();
    let mut is_new = true;
    loop {
        let previous_key = status.get_change_key();
        let previous_error = status.error.clone();
        let is_finished = backend.reconcile_state(&desired, is_new, &mut status);
        if is_finished {
            status.revision = revision;
        }
        if let Some(error) = &status.error
            && status.error != previous_error
        {
            tracing::error!("{error}");
        }
        if status.get_change_key() != previous_key {
            on_status(status.clone());
        }
        let timeout = if is_finished {
            RECONCILE_INTERVAL
        } else {
            Duration::ZERO
        };
        is_new = match updates.recv_timeout(timeout) {
            Ok(update) => {
                (revision, desired) = updates.try_iter().last().unwrap_or(update);
                true
            }
            Err(RecvTimeoutError::Disconnected) if is_finished => return,
            Err(_) => false,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::desired_state::tests::*;
    use super::*;

    #[test]
    fn confirmation_ends_when_the_port_or_a_target_changes() {
        let block = create_mac_block();
        let status = BackendStatus {
            confirmed: iter_confirmation_keys(&block).collect(),
            ..BackendStatus::default()
        };
        assert!(status.is_confirmed(&block));
        let receiver = parse_address("10.0.0.1");
        for changed in [
            Block {
                interface: Some("renamed".into()),
                ..block.clone()
            },
            Block {
                everywhere: true,
                ..block.clone()
            },
            Block {
                target: Target::Address(receiver),
                ..block.clone()
            },
            Block {
                other_tunnels: vec![crate::packet::TunnelId { receiver, teid: 2 }],
                ..block.clone()
            },
        ] {
            assert!(!status.is_confirmed(&changed), "{changed:?}");
        }
    }
}
