//! The table of open PFCP sessions, indexed by tunnel, address and subscriber.

use std::collections::{BTreeMap, BTreeSet};

use ahash::HashMap;
use serde::{Deserialize, Serialize};

use crate::packet::TunnelId;
use crate::protocol::{DetectionRule, PfcpMessage};
use crate::types::address::{Addr, Identity};
use crate::types::device_id::DeviceId;
use crate::types::time::Time;

pub(super) const MAX_RULES: usize = 64;
const MAX_SESSION_ADDRESSES: usize = 4;

/// A control plane's address, a user plane's address, and a session id or a sequence number.
pub(super) type PeerKey = (Addr, Addr, u64);
/// A user plane's address, the hash of a DNN, and a subscriber's address.
pub(super) type PoolKey = (Addr, u64, Addr);

/// The open sessions, with their indexes.
#[derive(Default)]
pub(super) struct SessionTable {
    pub(super) pending: BTreeMap<PeerKey, (Time, PfcpMessage)>,
    pub(super) sessions: BTreeMap<PeerKey, Session>,
    pub(super) by_tunnel: HashMap<TunnelId, Binding>,
    pub(super) by_address: HashMap<PoolKey, PeerKey>,
    pub(super) by_device: BTreeSet<(DeviceId, PeerKey)>,
    pub(super) has_seen_imsi: bool,
}

/// The subscriber of an uplink tunnel.
#[derive(Clone, Copy)]
pub(super) struct Binding {
    pub device: DeviceId,
    /// Whether the session comes from saved state, and so may have ended unobserved.
    pub is_restored: bool,
    pub(super) session: PeerKey,
}

#[derive(Default)]
pub(super) struct Session {
    pub(super) device: Option<DeviceId>,
    pub(super) identity: Option<Identity>,
    pub(super) dnn_hash: u64,
    pub(super) addresses: Vec<Addr>,
    pub(super) rules: Vec<DetectionRule>,
    pub(super) updated_at: Time,
}

/// The stored form of a session.
#[derive(Serialize, Deserialize)]
pub struct SessionRecord {
    pub(super) key: PeerKey,
    pub(super) dnn_hash: u64,
    pub(super) addresses: Vec<Addr>,
    /// The rule id, the receiver and the TEID of each uplink tunnel.
    pub(super) uplinks: Vec<(u16, Addr, u32)>,
}

impl Session {
    pub fn apply_message(&mut self, message: &PfcpMessage) {
        self.identity = self.identity.or(message.imsi.map(Identity::Imsi));
        for &addr in &message.addresses {
            if !self.addresses.contains(&addr) && self.addresses.len() < MAX_SESSION_ADDRESSES {
                self.addresses.push(addr);
            }
        }
        self.rules
            .retain(|rule| !message.removed_rule_ids.contains(&rule.id));
        for update in &message.rules {
            if let Some(rule) = self.rules.iter_mut().find(|rule| rule.id == update.id) {
                rule.is_access = update.is_access.or(rule.is_access);
                if !update.tunnels.is_empty() {
                    rule.tunnels.clone_from(&update.tunnels);
                }
            } else if self.rules.len() < MAX_RULES {
                self.rules.push(update.clone());
            }
        }
    }

    /// Iterates over the rule id and the tunnel of each uplink.
    pub fn iter_uplinks(&self) -> impl Iterator<Item = (u16, TunnelId)> {
        let rules = self
            .rules
            .iter()
            .filter(|rule| rule.is_access == Some(true));
        rules.flat_map(|rule| rule.tunnels.iter().map(|&tunnel| (rule.id, tunnel)))
    }
}

impl SessionTable {
    #[inline]
    pub fn find_binding(&self, tunnel: TunnelId) -> Option<Binding> {
        self.by_tunnel.get(&tunnel).copied()
    }

    pub fn iter_sessions(&self, device: DeviceId) -> impl Iterator<Item = &Session> {
        let entries = self.by_device.range((device, PeerKey::default())..);
        entries
            .take_while(move |entry| entry.0 == device)
            .map(|entry| &self.sessions[&entry.1])
    }

    /// Iterates over the distinct uplink tunnels of all sessions of `device`.
    pub fn iter_tunnels(&self, device: DeviceId) -> impl Iterator<Item = TunnelId> {
        let uplinks = self.iter_sessions(device).flat_map(Session::iter_uplinks);
        BTreeSet::from_iter(uplinks.map(|(_, tunnel)| tunnel)).into_iter()
    }

    pub fn has_session(&self, device: DeviceId) -> bool {
        self.iter_sessions(device).next().is_some()
    }

    pub fn insert(&mut self, key: PeerKey, session: Session, is_restored: bool) {
        if let Some(device) = session.device {
            self.by_device.insert((device, key));
            for (_, tunnel) in session.iter_uplinks() {
                self.by_tunnel.insert(
                    tunnel,
                    Binding {
                        device,
                        is_restored,
                        session: key,
                    },
                );
            }
            for &addr in &session.addresses {
                self.by_address.insert((key.1, session.dnn_hash, addr), key);
            }
        }
        self.sessions.insert(key, session);
    }

    pub fn remove(&mut self, key: PeerKey) -> Option<Session> {
        let session = self.sessions.remove(&key)?;
        if let Some(device) = session.device {
            self.by_device.remove(&(device, key));
            for (_, tunnel) in session.iter_uplinks() {
                self.by_tunnel.remove(&tunnel);
            }
            for &addr in &session.addresses {
                self.by_address.remove(&(key.1, session.dnn_hash, addr));
            }
        }
        Some(session)
    }
}
