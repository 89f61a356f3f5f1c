//! Generates `nft` scripts from typed values. No text from a device reaches them.
//!
//! Each port has an ingress chain that jumps to `classify`, which looks the sender up in the sets
//! of contained devices. Only the elements of those sets have the block timeout, so blocks expire
//! if the agent stops renewing them.

mod link_layer;
mod quarantine;
mod restriction;
mod script;
mod syntax;
mod tunnel;

use std::collections::BTreeSet;
use std::time::Duration;

pub use self::quarantine::SEVERED_TIMEOUT;
pub use self::script::{UpdateMode, render_removal};
use self::syntax::{Family, Sender};
use super::desired_state::get_scope;
use super::{BackendKind, DesiredState};
use crate::engine::{Block, Target};

/// Precedes defragmentation, connection tracking and the usual netdev chains.
const INGRESS_PRIORITY: i32 = -500;

/// The contents of the table.
#[derive(Debug, Default)]
pub struct Ruleset {
    sets: Vec<Set>,
    chains: Vec<Chain>,
    elements: BTreeSet<Element>,
    /// The timeout of each element.
    pub timeout: Duration,
    /// Whether every TCP segment is looked up in the sets of severed connections.
    pub checks_severed: bool,
}

#[derive(Debug)]
struct Set {
    name: String,
    definition: String,
    kind: SetKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum SetKind {
    /// A set that the agent fills.
    Static,
    /// A verdict map that the agent fills.
    Map,
    /// A set that the packet path fills. Its elements must survive a repair.
    Dynamic,
}

#[derive(Debug, PartialEq)]
struct Chain {
    name: String,
    /// The device of a base chain.
    port_name: Option<String>,
    is_egress: bool,
    rules: Vec<String>,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Element {
    set: String,
    key: String,
    /// The target of an element of a verdict map.
    chain: Option<String>,
}

/// Returns true if nft reads the quoted interface `name` without escapes or wildcards.
pub fn is_literal_name(name: &str) -> bool {
    name.bytes()
        .all(|byte| byte.is_ascii_graphic() && !b"\"\\*".contains(&byte))
}

impl Ruleset {
    /// Builds the table for the blocks of `desired` that are assigned to nftables.
    /// `checks_severed` must be true until [`SEVERED_TIMEOUT`] after the latest quarantine.
    pub fn new(desired: &DesiredState, checks_severed: bool) -> Self {
        let mut ruleset = Self {
            checks_severed,
            timeout: desired.settings.block_timeout,
            ..Self::default()
        };
        let mut has_tunnels = desired.has_tunnel_peers;
        let mut has_remote_core = false;
        for block in desired.get_blocks(BackendKind::Nftables) {
            let mut chain = None;
            for target in block.iter_targets() {
                if let Target::Tunnel { receiver, .. } = target {
                    has_tunnels = true;
                    has_remote_core |= !desired.network.gateway_addresses.contains(&receiver);
                }
                ruleset.add_block(block, target, &mut chain);
            }
        }
        quarantine::add_chains(&mut ruleset, desired);
        link_layer::add_chain(&mut ruleset);
        restriction::add_shared_chains(&mut ruleset);
        tunnel::add_chains(&mut ruleset);
        ruleset.add_classifier(has_tunnels);
        for port in &desired.network.ports {
            if is_literal_name(&port.name) {
                ruleset.chains.push(Chain {
                    name: format!("port{}", port.index),
                    port_name: Some(port.name.clone()),
                    is_egress: false,
                    rules: vec!["jump classify".into()],
                });
                // On a base station the uplink leaves the machine. The egress hook needs Linux 5.16.
                if has_remote_core {
                    ruleset.chains.push(Chain {
                        name: format!("port{}_egress", port.index),
                        port_name: Some(port.name.clone()),
                        is_egress: true,
                        rules: tunnel::format_classifier_rules(),
                    });
                }
            }
        }
        ruleset
    }

    /// Returns true if the table has elements that need renewal.
    pub fn has_elements(&self) -> bool {
        !self.elements.is_empty()
    }

    /// Adds one `target` of `block`. All targets of a restriction share one `chain`.
    fn add_block(&mut self, block: &Block, target: Target, chain: &mut Option<String>) {
        let (suffix, key) = match target {
            Target::Imsi(_) => return,
            Target::Mac(mac) => (Sender::Mac.get_suffix(), mac.to_string()),
            Target::Address(address) => {
                let sender = Sender::Address(Family::of(address));
                (sender.get_suffix(), address.to_string())
            }
            Target::Tunnel { receiver, teid } => tunnel::format_key(receiver, teid),
        };
        // A tunnel id is unique at its receiver, and a handover can move the tunnel to another port.
        let is_tunnel = matches!(target, Target::Tunnel { .. });
        let scope = if is_tunnel { None } else { get_scope(block) };
        let (suffix, key) = match scope {
            None => (format!("{suffix}_anywhere"), key),
            Some(name) if is_literal_name(name) => (suffix.into(), format!("\"{name}\" . {key}")),
            Some(_) => return,
        };
        quarantine::add_own_addresses(self, block);
        let Some(restriction) = &block.restriction else {
            self.add_element(format!("quarantined_{suffix}"), key);
            return;
        };
        let mut element = Element {
            set: format!("restricted_{suffix}"),
            key,
            chain: None,
        };
        // Two verdicts for one key would make the whole transaction fail.
        let next = self.elements.range(&element..).next();
        if next.is_none_or(|next| next.set != element.set || next.key != element.key) {
            chain.get_or_insert_with(|| restriction::add_device_chain(self, block, restriction));
            element.chain.clone_from(chain);
            self.elements.insert(element);
        }
    }

    /// Adds the chain that every packet traverses. A quarantine takes precedence over a restriction.
    fn add_classifier(&mut self, has_tunnels: bool) {
        let mut rules = Vec::new();
        let mut restriction_rules = Vec::new();
        for sender in Sender::ALL {
            let suffix = sender.get_suffix();
            rules.extend(self.add_quarantine_lookups(suffix, sender.get_expression()));
            restriction_rules.extend(self.add_restriction_lookups(suffix, sender.get_expression()));
        }
        if self.checks_severed {
            rules.extend(quarantine::format_classifier_rules());
        }
        if has_tunnels {
            rules.extend(tunnel::format_classifier_rules());
        }
        rules.extend(restriction_rules);
        self.add_chain("classify", rules);
    }

    /// Declares the sets of quarantined senders whose identity is the expression `key`. Returns the
    /// rules that send their packets to the chain `quarantine_{suffix}`.
    fn add_quarantine_lookups(&mut self, suffix: &str, key: &str) -> Vec<String> {
        let mut rules = Vec::new();
        for (name, key) in get_scoped_keys(&format!("quarantined_{suffix}"), key) {
            if self.is_populated(&name) {
                rules.push(format!("{key} @{name} goto quarantine_{suffix}"));
            }
            self.add_static_set(name, &key);
        }
        rules
    }

    /// Declares the maps from restricted senders to their chains, and returns the lookup rules.
    fn add_restriction_lookups(&mut self, suffix: &str, key: &str) -> Vec<String> {
        let mut rules = Vec::new();
        for (name, key) in get_scoped_keys(&format!("restricted_{suffix}"), key) {
            if self.is_populated(&name) {
                rules.push(format!("{key} vmap @{name}"));
            }
            self.sets.push(Set {
                name,
                definition: format!("typeof {key} : verdict; flags timeout;"),
                kind: SetKind::Map,
            });
        }
        rules
    }

    /// An empty set gets no lookup rule, since every packet would pay for it.
    fn is_populated(&self, set: &str) -> bool {
        let first = Element {
            set: set.into(),
            key: String::new(),
            chain: None,
        };
        self.elements
            .range(first..)
            .next()
            .is_some_and(|element| element.set == set)
    }

    /// Declares a set that the agent fills, with the type of the expression `key`.
    fn add_static_set(&mut self, name: String, key: &str) {
        self.sets.push(Set {
            name,
            definition: format!("typeof {key}; flags timeout;"),
            kind: SetKind::Static,
        });
    }

    /// Declares a set that the packet path fills, unless it is declared already. `key_type` starts
    /// with `type` or `typeof`.
    fn add_dynamic_set(&mut self, name: String, key_type: &str, timeout: Duration, size: u32) {
        if self.sets.iter().any(|set| set.name == name) {
            return;
        }
        self.sets.push(Set {
            name,
            definition: format!(
                "{key_type}; flags dynamic,timeout; timeout {}s; size {size};",
                timeout.as_secs()
            ),
            kind: SetKind::Dynamic,
        });
    }

    /// Adds a regular chain. It may refer to any other chain.
    fn add_chain(&mut self, name: impl Into<String>, rules: Vec<String>) {
        self.chains.push(Chain {
            name: name.into(),
            port_name: None,
            is_egress: false,
            rules,
        });
    }

    fn add_element(&mut self, set: String, key: String) {
        self.elements.insert(Element {
            set,
            key,
            chain: None,
        });
    }
}

/// Returns the set names and keys for blocks on one port, and for blocks on every port.
fn get_scoped_keys(name: &str, key: &str) -> [(String, String); 2] {
    [
        (name.into(), format!("iifname . {key}")),
        (format!("{name}_anywhere"), key.into()),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::enforce::desired_state::tests::*;

    fn render_table(blocks: Vec<Block>) -> String {
        Ruleset::new(&create_state(blocks), true).render_replacement()
    }

    #[test]
    fn automatic_block_is_limited_to_its_port() {
        let mut block = create_mac_block();
        let expected = format!("quarantined_mac {{ \"p1\" . {DEVICE_MAC} timeout 300s }}");
        assert!(render_table(vec![block.clone()]).contains(&expected));
        block.everywhere = true;
        let expected = format!("quarantined_mac_anywhere {{ {DEVICE_MAC} timeout 300s }}");
        assert!(render_table(vec![block]).contains(&expected));
    }

    #[test]
    fn every_element_belongs_to_a_declared_set() {
        let mut blocks = vec![create_mac_block()];
        for receiver in ["10.9.0.1", "fd00::1"].map(parse_address) {
            blocks.push(create_block(Target::Address(receiver)));
            blocks.push(create_block(Target::Tunnel { receiver, teid: 1 }));
        }
        for mut block in blocks.clone() {
            block.interface = None;
            blocks.push(block);
        }
        for mut block in blocks.clone() {
            let mut restriction = create_restricted_block().restriction.unwrap();
            restriction.allowed_subnets =
                vec!["10.0.0.0/8".parse().unwrap(), "fd00::/8".parse().unwrap()];
            restriction.neighbors.push(parse_address("fd00::2"));
            block.addresses.push(parse_address("fd00::10"));
            block.restriction = Some(restriction);
            blocks.push(block);
        }
        let ruleset = Ruleset::new(&create_state(blocks), true);
        assert!(ruleset.elements.len() > 20);
        for element in &ruleset.elements {
            let is_declared = ruleset.sets.iter().any(|set| set.name == element.set);
            assert!(is_declared, "{element:?}");
        }
    }

    #[test]
    fn idle_table_has_no_rule_in_the_packet_path() {
        let render_idle = |checks_severed| {
            Ruleset::new(&create_state(Vec::new()), checks_severed).render_replacement()
        };
        let prefix = "add rule netdev edgetrust classify ";
        assert!(!render_idle(false).contains(prefix));
        assert!(render_idle(true).contains(prefix));
    }

    #[test]
    fn tunnel_block_is_matched_without_tunnel_peers() {
        let receiver = parse_address("10.0.0.1");
        let block = create_block(Target::Tunnel { receiver, teid: 1 });
        let rule = tunnel::format_classifier_rules().pop().unwrap();
        assert!(render_table(vec![block]).contains(&rule));
        assert!(!render_table(Vec::new()).contains(&rule));
    }

    #[test]
    fn egress_is_hooked_only_for_a_core_on_another_machine() {
        for (receiver, expected) in [("10.0.0.1", false), ("10.0.0.99", true)] {
            let block = create_block(Target::Tunnel {
                receiver: parse_address(receiver),
                teid: 1,
            });
            assert_eq!(render_table(vec![block]).contains("hook egress"), expected);
        }
    }

    #[test]
    fn untrusted_text_does_not_reach_the_script() {
        let mut block = create_mac_block();
        block.device = "injected".into();
        block.reason = "injected".into();
        block.interface = Some("\"injected".into());
        assert!(!render_table(vec![block]).contains("injected"));
    }
}
