//! Renders a [`Ruleset`], or the difference between two, as one `nft` transaction.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::{Chain, Element, INGRESS_PRIORITY, Ruleset, Set, SetKind};

const TABLE: &str = "netdev edgetrust";

/// How much of the installed table an update rewrites. All modes keep the dynamic sets' contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UpdateMode {
    /// Only the chains and elements that differ.
    Incremental,
    /// Also every element, which restarts its timeout.
    Renew,
    /// Everything, because another process may have changed the table.
    Repair,
}

/// Returns a script that deletes the table, whether or not it exists.
pub fn render_removal() -> String {
    format!("add table {TABLE}\ndelete table {TABLE}\n")
}

impl Ruleset {
    /// Returns a script that replaces any existing table.
    pub fn render_replacement(&self) -> String {
        render_removal() + &self.render_update(&Self::default(), UpdateMode::Repair)
    }

    /// Returns a script that turns `installed` into this ruleset. It is empty if nothing changes.
    pub fn render_update(&self, installed: &Self, mode: UpdateMode) -> String {
        let mut script = String::new();
        if mode == UpdateMode::Repair {
            let _ = writeln!(script, "add table {TABLE}");
            for Set {
                name,
                definition,
                kind,
            } in &self.sets
            {
                let keyword = if *kind == SetKind::Map { "map" } else { "set" };
                let _ = writeln!(script, "add {keyword} {TABLE} {name} {{ {definition} }}");
            }
        }
        if mode == UpdateMode::Incremental {
            // Deleting an element that has expired is an error, so it is added first.
            let removed: Vec<&Element> = installed.elements.difference(&self.elements).collect();
            self.write_additions(&mut script, &removed);
            write_elements(&mut script, "delete", &removed, |element| {
                element.key.clone()
            });
        } else {
            for Set { name, kind, .. } in &self.sets {
                let _ = match kind {
                    SetKind::Static => writeln!(script, "flush set {TABLE} {name}"),
                    SetKind::Map => writeln!(script, "flush map {TABLE} {name}"),
                    SetKind::Dynamic => Ok(()),
                };
            }
        }
        self.write_chain_changes(&mut script, installed, mode);
        let added: Vec<&Element> = match mode {
            UpdateMode::Incremental => self.elements.difference(&installed.elements).collect(),
            _ => self.elements.iter().collect(),
        };
        self.write_additions(&mut script, &added);
        script
    }

    fn write_chain_changes(&self, script: &mut String, installed: &Self, mode: UpdateMode) {
        let old_chains = installed.index_chains();
        let new_chains = self.index_chains();
        let mut removed = old_chains.clone();
        removed.retain(|key, _| !new_chains.contains_key(key));
        // The kernel may have deleted the chain of a removed interface, so it is added first.
        for chain in removed.values() {
            let _ = writeln!(script, "add chain {TABLE} {}", chain.name);
            let _ = writeln!(script, "flush chain {TABLE} {}", chain.name);
        }
        for chain in removed.values() {
            let _ = writeln!(script, "delete chain {TABLE} {}", chain.name);
        }
        let mut changed = new_chains;
        if mode != UpdateMode::Repair {
            changed.retain(|key, chain| old_chains.get(key) != Some(chain));
        }
        for chain in changed.values() {
            let _ = write!(script, "add chain {TABLE} {}", chain.name);
            if let Some(name) = &chain.port_name {
                let hook = if chain.is_egress { "egress" } else { "ingress" };
                let _ = write!(
                    script,
                    " {{ type filter hook {hook} device \"{name}\" priority {INGRESS_PRIORITY}; policy accept; }}"
                );
            }
            let _ = writeln!(script, "\nflush chain {TABLE} {}", chain.name);
        }
        for chain in changed.values() {
            for rule in &chain.rules {
                let _ = writeln!(script, "add rule {TABLE} {} {rule}", chain.name);
            }
        }
    }

    /// The key includes the port's name, because an ingress chain cannot change its device.
    fn index_chains(&self) -> BTreeMap<(&str, Option<&str>), &Chain> {
        self.chains
            .iter()
            .map(|chain| ((chain.name.as_str(), chain.port_name.as_deref()), chain))
            .collect()
    }

    fn write_additions(&self, script: &mut String, elements: &[&Element]) {
        write_elements(script, "add", elements, |element| {
            let verdict = element
                .chain
                .as_ref()
                .map(|chain| format!(" : goto {chain}"));
            let seconds = self.timeout.as_secs();
            format!(
                "{} timeout {seconds}s{}",
                element.key,
                verdict.unwrap_or_default()
            )
        });
    }
}

/// Writes one statement per set. `elements` must be sorted.
fn write_elements(
    script: &mut String,
    verb: &str,
    elements: &[&Element],
    format_element: impl Fn(&Element) -> String,
) {
    for group in elements.chunk_by(|left, right| left.set == right.set) {
        let items: Vec<String> = group
            .iter()
            .map(|element| format_element(element))
            .collect();
        let set = &group[0].set;
        let _ = writeln!(
            script,
            "{verb} element {TABLE} {set} {{ {} }}",
            items.join(", ")
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::enforce::desired_state::tests::*;

    fn create_blocking_ruleset() -> Ruleset {
        Ruleset::new(&create_state(vec![create_mac_block()]), true)
    }

    #[test]
    fn incremental_update_of_an_equal_ruleset_is_empty() {
        let ruleset = create_blocking_ruleset();
        assert_eq!(ruleset.render_update(&ruleset, UpdateMode::Incremental), "");
    }

    #[test]
    fn release_adds_an_element_before_deleting_it() {
        let script = Ruleset::new(&create_state(Vec::new()), true)
            .render_update(&create_blocking_ruleset(), UpdateMode::Incremental);
        let find_statement = |verb| script.find(&format!("{verb} element {TABLE} quarantined_mac"));
        assert!(find_statement("add").unwrap() < find_statement("delete").unwrap());
        assert!(!script.contains("@quarantined_mac "), "{script}");
    }

    #[test]
    fn further_block_changes_no_chain() {
        let second = create_block(crate::engine::Target::Mac(
            "02:00:00:00:00:77".parse().unwrap(),
        ));
        let script = Ruleset::new(&create_state(vec![create_mac_block(), second]), true)
            .render_update(&create_blocking_ruleset(), UpdateMode::Incremental);
        assert!(
            script.contains("02:00:00:00:00:77") && !script.contains("chain"),
            "{script}"
        );
    }

    #[test]
    fn repair_keeps_severed_connections() {
        let ruleset = create_blocking_ruleset();
        let script = ruleset.render_update(&ruleset, UpdateMode::Repair);
        assert!(script.contains(&format!("add set {TABLE} severed_")));
        assert!(!script.contains(&format!("flush set {TABLE} severed_")));
    }

    #[test]
    fn renamed_port_gets_a_new_chain() {
        let mut desired = create_state(Vec::new());
        let installed = Ruleset::new(&desired, true);
        desired.network.ports[0].name = "p2".into();
        let script =
            Ruleset::new(&desired, true).render_update(&installed, UpdateMode::Incremental);
        let deletion = script.find(&format!("delete chain {TABLE} port7")).unwrap();
        assert!(deletion < script.find("device \"p2\"").unwrap());
    }
}
