//! Applies the engine's blocks to simulated packets.

use std::collections::{BTreeMap, BTreeSet};

use super::frames::{Host, TransportPayload};
use crate::engine::{Block, Target};
use crate::policy::{DefaultAction, Restriction, Rule};
use crate::types::address::{Addr, Mac};
use crate::types::endpoint::Transport;
use crate::types::time::Time;

/// The blocks in force, and the state of their rate limits.
#[derive(Default)]
pub struct Firewall {
    /// A quarantine has no restriction.
    blocks: BTreeMap<Mac, Option<Restriction>>,
    /// The current second of each limit, and its packets. A device's throttle has no rule.
    counters: BTreeMap<(Mac, Option<Rule>), (u64, u32)>,
    /// The destinations that a throttle has admitted.
    admitted: BTreeSet<(Mac, Addr)>,
}

impl Firewall {
    /// Replaces the blocks.
    pub fn set_blocks(&mut self, blocks: Vec<Block>) {
        let get_entry = |block: Block| match block.target {
            Target::Mac(mac) => Some((mac, block.restriction)),
            Target::Tunnel { teid, .. } => {
                Some((super::mobile::get_subscriber_mac(teid), block.restriction))
            }
            Target::Address(_) | Target::Imsi(_) => None,
        };
        self.blocks = blocks.into_iter().filter_map(get_entry).collect();
    }

    /// Returns whether a packet passes.
    pub fn filter_packet(
        &mut self,
        time: Time,
        from: Host,
        to: Host,
        payload: TransportPayload<'_>,
    ) -> bool {
        let restriction = match self.blocks.get(&from.mac) {
            None => return true,
            Some(None) => return false,
            Some(Some(restriction)) => restriction,
        };
        let transport = match payload {
            TransportPayload::Tcp { .. } => Transport::Tcp,
            TransportPayload::Udp(_) => Transport::Udp,
            TransportPayload::Echo { .. } => Transport::Icmp,
            TransportPayload::NeighborQuery | TransportPayload::NeighborReply => {
                return restriction.neighbors.contains(&to.addr);
            }
            TransportPayload::RouterAdvertisement => return false,
        };
        let is_match = |rule: &&Rule| rule.matches(transport, from.port, (to.addr, to.port));
        let mut count_packet = |rule: Option<Rule>, limit: u32| {
            let (second, count) = self.counters.entry((from.mac, rule)).or_default();
            *count = if std::mem::replace(second, time.secs()) == time.secs() {
                *count + 1
            } else {
                1
            };
            *count <= limit
        };
        if let Some(rule) = restriction.allowed.iter().find(is_match) {
            return rule
                .max_packets_per_second
                .is_none_or(|limit| count_packet(Some(*rule), limit));
        }
        if restriction.default == DefaultAction::Drop
            || restriction.denied.iter().any(|rule| is_match(&rule))
        {
            return false;
        }
        let key = (from.mac, to.addr);
        self.admitted.contains(&key) || count_packet(None, 1) && self.admitted.insert(key)
    }
}
