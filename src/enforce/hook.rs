//! The backend that runs `firewall.hook` once per block, with JSON on its standard input.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::desired_state::get_scope;
use super::{Backend, BackendKind, BackendStatus, DesiredState, subprocess};
use crate::config;
use crate::engine::{Block, Target};
use crate::platform::clock;
use crate::policy::{DefaultAction, Restriction, Rule};
use crate::types::time::Time;

const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// After running hooks for this long, the backend reports its status and checks for an update.
const TIME_SLICE: Duration = Duration::from_millis(200);

/// A block's target and interface, and the command that applies it. After `firewall.hook`
/// changes, the old command has entries of its own until it has released them.
type Key = (Target, Option<String>, Vec<String>);

pub struct Hook {
    entries: BTreeMap<Key, Entry>,
}

struct Entry {
    block: Block,
    settings: config::Firewall,
    /// When the block stopped being desired. `None` while it is desired.
    released_at: Option<Time>,
    /// Whether the latest call for the current input succeeded.
    is_applied: bool,
    error: Option<String>,
    next_call_at: Time,
}

impl Hook {
    /// Assumes that the restored blocks are still in force, so that an agent that starts without
    /// `enforce` releases them.
    pub fn resume(desired: &DesiredState) -> Self {
        let mut hook = Self {
            entries: BTreeMap::new(),
        };
        hook.update_entries(&DesiredState {
            enforce: true,
            ..desired.clone()
        });
        hook
    }

    fn update_entries(&mut self, desired: &DesiredState) {
        let now = clock::get_uptime();
        let settings = &desired.settings;
        let mut blocks = BTreeMap::<Key, Block>::new();
        for block in desired.get_blocks(BackendKind::Hook) {
            for target in block.iter_targets() {
                let key = (
                    target,
                    get_scope(block).map(String::from),
                    settings.hook.clone(),
                );
                blocks.insert(
                    key,
                    Block {
                        target,
                        other_tunnels: Vec::new(),
                        ..block.clone()
                    },
                );
            }
        }
        let contained_imsis = BTreeSet::from_iter(blocks.values().filter_map(|block| block.imsi));
        for (key, entry) in &mut self.entries {
            if entry.is_desired() && !blocks.contains_key(key) {
                // The end of one tunnel must not tell a core to readmit the subscriber.
                entry
                    .block
                    .imsi
                    .take_if(|imsi| contained_imsis.contains(imsi));
                entry.released_at = Some(now);
                entry.is_applied = false;
                entry.error = None;
                entry.next_call_at = now;
            }
        }
        for (key, block) in blocks {
            let is_current = self.entries.get(&key).is_some_and(|entry| {
                entry.is_desired() && entry.block == block && entry.settings == *settings
            });
            if !is_current {
                let entry = Entry {
                    block,
                    settings: settings.clone(),
                    released_at: None,
                    is_applied: false,
                    error: None,
                    next_call_at: now,
                };
                self.entries.insert(key, entry);
            }
        }
    }

    /// Calls the hook for due entries during one time slice. Returns true if only renewals and
    /// retries remain.
    fn call_due_entries(&mut self, desired: &DesiredState, status: &mut BackendStatus) -> bool {
        let started_at = clock::get_uptime();
        let mut due: Vec<&mut Entry> = self
            .entries
            .values_mut()
            .filter(|entry| entry.next_call_at <= started_at)
            .collect();
        // Releases precede new blocks, which may have the same target. Then come renewals.
        due.sort_by_key(|entry| (entry.error.is_some(), entry.is_desired(), entry.is_applied));
        for entry in due {
            if clock::get_uptime().since(started_at) >= TIME_SLICE {
                return entry.error.is_some() || entry.is_applied;
            }
            let result = entry.run_hook();
            entry.is_applied = result.is_ok();
            entry.error = None;
            entry.next_call_at = clock::get_uptime() + desired.get_renewal_interval();
            if let Err(error) = result {
                let device = &entry.block.device;
                entry.error = Some(format!("the hook failed for {device}: {error:#}"));
                entry.next_call_at = clock::get_uptime() + RETRY_INTERVAL;
                status.failure_count += 1;
            }
        }
        true
    }

    /// Removes completed releases, and those that a replaced hook has failed for a whole block
    /// timeout.
    fn remove_released_entries(&mut self, desired: &DesiredState) {
        let now = clock::get_uptime();
        let removed = self.entries.extract_if(.., |_, entry| {
            let Some(released_at) = entry.released_at else {
                return false;
            };
            let is_replaced = entry.settings.hook != desired.settings.hook;
            let is_expired = now.since(released_at) >= entry.settings.block_timeout;
            entry.is_applied || is_replaced && is_expired && entry.error.is_some()
        });
        let removed_keys: Vec<Key> = removed.map(|(key, _)| key).collect();
        // The old and the new hook may share rules, so a late release can undo the new block.
        for (target, scope, _) in removed_keys {
            let key = (target, scope, desired.settings.hook.clone());
            if let Some(entry) = self.entries.get_mut(&key) {
                entry.next_call_at = now;
            }
        }
    }
}

impl Backend for Hook {
    fn reconcile_state(
        &mut self,
        desired: &DesiredState,
        is_new: bool,
        status: &mut BackendStatus,
    ) -> bool {
        if is_new {
            self.update_entries(desired);
        }
        let is_finished = self.call_due_entries(desired, status);
        self.remove_released_entries(desired);
        status.confirmed = self
            .entries
            .values()
            .filter(|entry| entry.is_desired() && entry.is_applied)
            .flat_map(|entry| super::iter_confirmation_keys(&entry.block))
            .collect();
        status.error = self.entries.values().find_map(|entry| entry.error.clone());
        is_finished
    }
}

impl Entry {
    fn is_desired(&self) -> bool {
        self.released_at.is_none()
    }

    fn run_hook(&self) -> Result<()> {
        // A subscriber without a session has nothing to block, so only its final release is reported.
        if matches!(self.block.target, Target::Imsi(_))
            && (self.is_desired() || self.block.imsi.is_none())
        {
            return Ok(());
        }
        let command = &self.settings.hook;
        let (program, arguments) = command.split_first().context("firewall.hook is empty")?;
        let input = format!("{}\n", self.build_input());
        let timeout = self.settings.command_timeout;
        subprocess::run_program(program, arguments, input.as_bytes(), timeout)
    }

    fn build_input(&self) -> Value {
        let block = &self.block;
        let addresses: Vec<String> = block.addresses.iter().map(ToString::to_string).collect();
        let event = match block.restriction {
            _ if !self.is_desired() => "released",
            Some(_) => "restricted",
            None => "quarantined",
        };
        let mut input = json!({
            "event": event,
            "device": block.device,
            "mac": null,
            "address": null,
            "tunnel": null,
            "interface": get_scope(block),
            "addresses": addresses,
            "timeout_seconds": self.settings.block_timeout.as_secs(),
            "reason": block.reason,
        });
        if let Some(imsi) = block.imsi {
            input["imsi"] = imsi.to_string().into();
        }
        match block.target {
            Target::Imsi(_) => {}
            Target::Mac(mac) => input["mac"] = mac.to_string().into(),
            Target::Address(address) => input["address"] = address.to_string().into(),
            Target::Tunnel { receiver, teid } => {
                input["tunnel"] = json!({ "receiver": receiver.to_string(), "teid": teid });
            }
        }
        if let Some(restriction) = &block.restriction
            && self.is_desired()
        {
            input["restriction"] = encode_restriction(restriction);
        }
        input
    }
}

fn encode_restriction(restriction: &Restriction) -> Value {
    let encode_rule = |rule: &Rule| {
        json!({
            "peer": rule.peer.map(|peer| peer.to_string()),
            "protocol": rule.transport,
            "port": rule.port,
            "direction": rule.direction,
            "max_packets_per_second": rule.max_packets_per_second,
        })
    };
    json!({
        "allowed": Vec::from_iter(restriction.allowed.iter().map(encode_rule)),
        "allowed_subnets": Vec::from_iter(restriction.allowed_subnets.iter().map(ToString::to_string)),
        "denied": Vec::from_iter(restriction.denied.iter().map(encode_rule)),
        "neighbors": Vec::from_iter(restriction.neighbors.iter().map(ToString::to_string)),
        "default": match restriction.default {
            DefaultAction::Drop => "drop",
            DefaultAction::Throttle => "throttle",
        },
    })
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::config::FirewallKind;
    use crate::enforce::desired_state::tests::*;

    /// Returns a state whose hook appends its input to `log`.
    fn create_hook_state(log: &Path, blocks: Vec<Block>) -> DesiredState {
        let mut desired = create_state(blocks);
        desired.settings.kind = FirewallKind::Hook;
        desired.settings.hook = vec!["tee".into(), "-a".into(), log.display().to_string()];
        desired
    }

    fn apply_state(hook: &mut Hook, desired: &DesiredState) -> BackendStatus {
        let mut status = BackendStatus::default();
        let mut is_new = true;
        while !hook.reconcile_state(desired, is_new, &mut status) {
            is_new = false;
        }
        status
    }

    fn read_inputs(log: &Path) -> Vec<Value> {
        let text = std::fs::read_to_string(log).unwrap();
        text.lines().map(|line| line.parse().unwrap()).collect()
    }

    #[test]
    fn input_matches_release_0_1() {
        let log = tempfile::NamedTempFile::new().unwrap();
        let address = parse_address("10.9.0.10");
        let mut by_address = create_block(Target::Address(address));
        by_address.everywhere = true;
        let by_tunnel = create_block(Target::Tunnel {
            receiver: address,
            teid: 257,
        });
        let blocks = vec![create_mac_block(), by_address, by_tunnel];
        let desired = create_hook_state(log.path(), blocks);
        apply_state(&mut Hook::resume(&desired), &desired);
        let build_expected = |mac: Value, address: Value, tunnel: Value, interface: Value| {
            json!({
                "event": "quarantined", "device": DEVICE_MAC, "mac": mac, "address": address,
                "tunnel": tunnel, "interface": interface, "addresses": ["10.0.0.10"],
                "timeout_seconds": 300, "reason": "scan: example",
            })
        };
        let tunnel = json!({ "receiver": "10.9.0.10", "teid": 257 });
        let expected = [
            build_expected(json!(DEVICE_MAC), json!(null), json!(null), json!("p1")),
            build_expected(json!(null), json!("10.9.0.10"), json!(null), json!(null)),
            build_expected(json!(null), json!(null), tunnel, json!("p1")),
        ];
        assert_eq!(read_inputs(log.path()), expected);
    }

    #[test]
    fn imsi_is_released_only_when_the_containment_ends() {
        let log = tempfile::NamedTempFile::new().unwrap();
        let imsi = "imsi:001010000000001".parse().unwrap();
        let receiver = parse_address("10.9.0.10");
        let detached = Block {
            imsi: Some(imsi),
            ..create_block(Target::Imsi(imsi))
        };
        let attached = Block {
            target: Target::Tunnel { receiver, teid: 1 },
            other_tunnels: vec![crate::packet::TunnelId { receiver, teid: 2 }],
            ..detached.clone()
        };
        let mut hook = Hook::resume(&create_hook_state(log.path(), Vec::new()));
        for (blocks, target_count) in [(vec![attached], 2), (vec![detached], 1), (Vec::new(), 0)] {
            let desired = create_hook_state(log.path(), blocks);
            let status = apply_state(&mut hook, &desired);
            assert!(
                desired
                    .blocks
                    .iter()
                    .all(|block| status.is_confirmed(block))
            );
            assert_eq!(status.confirmed.len(), target_count);
        }
        let summarize = |input: &Value| {
            format!(
                "{} {} {}",
                input["event"], input["tunnel"]["teid"], input["imsi"]
            )
        };
        let expected = [
            r#""quarantined" 1 "001010000000001""#,
            r#""quarantined" 2 "001010000000001""#,
            r#""released" 1 null"#,
            r#""released" 2 null"#,
            r#""released" null "001010000000001""#,
        ];
        assert_eq!(
            Vec::from_iter(read_inputs(log.path()).iter().map(summarize)),
            expected
        );
    }

    #[test]
    fn restriction_is_sent_only_after_opting_in() {
        let log = tempfile::NamedTempFile::new().unwrap();
        let mut desired = create_hook_state(log.path(), vec![create_restricted_block()]);
        let mut hook = Hook::resume(&desired);
        assert!(apply_state(&mut hook, &desired).confirmed.is_empty());
        assert!(read_inputs(log.path()).is_empty());

        desired.settings.hook_supports_restricted = true;
        let status = apply_state(&mut hook, &desired);
        assert!(status.is_confirmed(&desired.blocks[0]));
        assert!(!status.is_confirmed(&create_mac_block()));
        let input = &read_inputs(log.path())[0];
        let rule = json!({
            "peer": "10.0.0.2", "protocol": "tcp", "port": 1883, "direction": "out",
            "max_packets_per_second": null,
        });
        let expected = json!({
            "allowed": [rule], "allowed_subnets": [], "denied": [],
            "neighbors": ["10.0.0.2"], "default": "drop",
        });
        assert_eq!(input["event"], "restricted");
        assert_eq!(input["restriction"], expected);
    }

    #[test]
    fn replaced_hook_receives_the_release() {
        let old_log = tempfile::NamedTempFile::new().unwrap();
        let new_log = tempfile::NamedTempFile::new().unwrap();
        let old_state = create_hook_state(old_log.path(), vec![create_mac_block()]);
        let new_state = create_hook_state(new_log.path(), vec![create_mac_block()]);
        let mut hook = Hook::resume(&old_state);
        apply_state(&mut hook, &old_state);
        assert_eq!(apply_state(&mut hook, &new_state).confirmed.len(), 1);
        assert_eq!(read_inputs(old_log.path())[1]["event"], "released");
        assert_eq!(read_inputs(new_log.path())[0]["event"], "quarantined");
    }

    #[test]
    fn failed_call_is_not_confirmed() {
        let desired = create_hook_state(Path::new("/dev/null/log"), vec![create_mac_block()]);
        let status = apply_state(&mut Hook::resume(&desired), &desired);
        assert!(status.confirmed.is_empty());
        assert!(status.error.unwrap().contains("tee failed"));
    }
}
