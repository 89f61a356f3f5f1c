//! PFCP sessions. They tie uplink tunnels and addresses to a subscriber's record, which follows the IMSI.

use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64;

use super::session_table::{MAX_RULES, PeerKey, Session, SessionRecord};
use super::tunnel_endpoints::LinkSource;
use super::{AddressUse, Attachment, DeviceTable};
use crate::packet::{InterfaceId, PacketRef, TunnelId};
use crate::protocol::{DetectionRule, PfcpMessage, PfcpProcedure};
use crate::types::address::{Addr, Identity};
use crate::types::containment::ContainmentTable;
use crate::types::device_id::DeviceId;
use crate::types::time::Time;

const MAX_PENDING_REQUESTS: usize = 4096;
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);
const SESSIONS_PER_DEVICE: usize = 4;
/// A session that has no subscriber after this long is removed.
const UNBOUND_SESSION_TIMEOUT: Duration = Duration::from_secs(600);

impl DeviceTable {
    /// Whether the control plane shows IMSIs, so that one that is named in advance will be recognized.
    pub fn has_seen_imsi(&self) -> bool {
        self.subscribers.sessions.has_seen_imsi
    }

    /// Applies a PFCP `message` from `sender`. Only an accepted exchange between tunnel peers has an effect.
    pub fn handle_pfcp(
        &mut self,
        message: &PfcpMessage,
        packet: PacketRef<'_>,
        sender: Option<DeviceId>,
        containments: &ContainmentTable,
        now: Time,
    ) {
        let endpoints = &self.subscribers.endpoints;
        let is_from_subscriber = packet.tunnel().is_some_and(|tunnel| tunnel.gtp.is_some());
        if is_from_subscriber || !endpoints.is_peer(packet.src) || !endpoints.is_peer(packet.dst) {
            return;
        }
        let source = if packet.src_mac.is_unicast() {
            LinkSource::Mac(packet.src_mac)
        } else {
            LinkSource::Interface(packet.port)
        };
        let is_authorized = self.authorize_peer(packet.src, source, sender, now);
        self.subscribers
            .endpoints
            .record_delivery(packet.dst, packet.dst_mac, is_authorized, now);
        if !is_authorized || message.procedure == PfcpProcedure::Other {
            return;
        }
        let pending = &mut self.subscribers.sessions.pending;
        let sequence_number = message.sequence_number.into();
        if !message.is_response {
            if pending.len() >= MAX_PENDING_REQUESTS {
                pending.pop_first();
            }
            pending.insert(
                (packet.src, packet.dst, sequence_number),
                (now, message.clone()),
            );
        } else if let Some((sent_at, request)) =
            pending.remove(&(packet.dst, packet.src, sequence_number))
            && request.procedure == message.procedure
            && now.since(sent_at) <= RESPONSE_TIMEOUT
            && message.is_accepted
        {
            let key = (packet.dst, packet.src, message.session_id);
            self.apply_exchange(key, [&request, message], packet.port, containments, now);
        }
    }

    fn apply_exchange(
        &mut self,
        key: PeerKey,
        [request, response]: [&PfcpMessage; 2],
        port: InterfaceId,
        containments: &ContainmentTable,
        now: Time,
    ) {
        let session = match request.procedure {
            PfcpProcedure::Modification => self.subscribers.sessions.remove(key),
            procedure => {
                self.close_session(key);
                let has_capacity =
                    self.subscribers.sessions.sessions.len() < SESSIONS_PER_DEVICE * self.limit;
                (procedure == PfcpProcedure::Establishment && has_capacity).then(|| Session {
                    dnn_hash: xxh3_64(&request.dnn),
                    ..Session::default()
                })
            }
        };
        let Some(mut session) = session else {
            return;
        };
        session.apply_message(request);
        session.apply_message(response);
        session.updated_at = now;
        self.subscribers.sessions.has_seen_imsi |= request.imsi.is_some();
        session.device = session.device.filter(|&id| self.get(id).is_some());
        if session.device.is_none() && session.identity.is_none() && session.addresses.is_empty() {
            // An LTE serving gateway knows no address. Its session forwards into the subscriber's own.
            let mut bindings = request
                .forwarding_tunnels
                .iter()
                .filter_map(|&tunnel| self.subscribers.sessions.find_binding(tunnel));
            session.device = bindings
                .next()
                .map(|binding| binding.device)
                .filter(|&id| self.get(id).is_some());
        }
        if session.device.is_some() || session.identity.is_some() || !session.addresses.is_empty() {
            self.close_superseded_sessions(key, &session);
        }
        if session.device.is_none() {
            session.device = self.find_or_insert_subscriber(&session, port, containments, now);
        }
        let device = session.device;
        let addresses = session.addresses.clone();
        self.subscribers.sessions.insert(key, session, false);
        if let Some(id) = device {
            self.update_attachment(id, port);
            for addr in addresses {
                self.assign_address(id, addr, now);
            }
        }
    }

    /// Ends the sessions, and the inferred attachments, that have one of the tunnels or addresses of `session`.
    fn close_superseded_sessions(&mut self, key: PeerKey, session: &Session) {
        for &addr in &session.addresses {
            if let Some(&other) =
                self.subscribers
                    .sessions
                    .by_address
                    .get(&(key.1, session.dnn_hash, addr))
            {
                self.close_session(other);
            }
        }
        for (_, tunnel) in session.iter_uplinks() {
            let own_tunnel = session
                .device
                .and_then(|id| self[id].attachment.get_tunnel());
            if own_tunnel != Some(tunnel)
                || self.subscribers.sessions.find_binding(tunnel).is_some()
            {
                self.vacate_tunnel(tunnel);
            }
        }
    }

    /// Makes `tunnel` available to another subscriber.
    pub(super) fn vacate_tunnel(&mut self, tunnel: TunnelId) {
        if let Some(binding) = self.subscribers.sessions.find_binding(tunnel) {
            self.close_session(binding.session);
        }
        // A tunnel's key in the index has neither the identity nor the interface.
        let attachment = Attachment::from_tunnel(tunnel, InterfaceId::default());
        if let Some(id) = self.find(Identity::Address(Addr::NONE), attachment) {
            self.attach(id, Attachment::Unattached);
        }
    }

    fn find_or_insert_subscriber(
        &mut self,
        session: &Session,
        port: InterfaceId,
        containments: &ContainmentTable,
        now: Time,
    ) -> Option<DeviceId> {
        let identity =
            session
                .identity
                .or(session.addresses.first().copied().map(Identity::Address))?;
        let attachment = Attachment::from_tunnel(session.iter_uplinks().next()?.1, port);
        let Some(id) = self.find_primary(identity) else {
            return self.insert_device(identity, attachment, containments, now);
        };
        let has_session = self.subscribers.sessions.has_session(id);
        if session.identity.is_some() {
            if !has_session {
                self.remove_addresses(id, |_| true);
            }
            return Some(id);
        }
        // Without an IMSI, the same address in two open sessions means two subscribers.
        if has_session
            || matches!(
                self[id].attachment,
                Attachment::Interface(_) | Attachment::Gateway
            )
        {
            return self.insert_device(identity, attachment, containments, now);
        }
        self.check_reassignment(id, now);
        Some(id)
    }

    /// Attaches the subscriber `id` to one of its sessions' tunnels, or detaches it if it has none.
    fn update_attachment(&mut self, id: DeviceId, port: InterfaceId) {
        let attachment = self[id].attachment;
        let tunnels = Vec::from_iter(self.subscribers.sessions.iter_tunnels(id));
        if attachment
            .get_tunnel()
            .is_none_or(|tunnel| !tunnels.contains(&tunnel))
        {
            let port = attachment.port().unwrap_or(port);
            self.attach(
                id,
                tunnels.first().map_or(Attachment::Unattached, |&tunnel| {
                    Attachment::from_tunnel(tunnel, port)
                }),
            );
        }
        self.mark_changed(id);
    }

    /// Gives `addr` to the subscriber `id`. It becomes the owner unless another open session has the address.
    fn assign_address(&mut self, id: DeviceId, addr: Addr, now: Time) {
        let previous = self
            .find_owner(addr)
            .filter(|owner| owner.id != id && owner.mac().is_none());
        let previous = previous.map(|owner| (owner.id, owner.get_imsi().is_some()));
        let is_shared =
            previous.is_some_and(|(owner_id, _)| self.subscribers.sessions.has_session(owner_id));
        if let Some((owner_id, true)) = previous
            && !is_shared
        {
            self.remove_addresses(owner_id, |entry| entry.addr == addr);
        }
        if is_shared {
            if self[id].addresses.get(addr).is_none() {
                let evicted = self[id].addresses.insert(AddressUse::new(addr, now));
                self.remove_ownership(evicted);
            }
        } else {
            self.record_lease(id, addr, now);
            if previous.is_some() {
                self.transfer_ownership(id, addr);
            }
        }
        if let Some(entry) = self[id].addresses.get_mut(addr) {
            entry.last = now;
            entry.is_leased = true;
            entry.is_established = true;
        }
    }

    fn remove_addresses(&mut self, id: DeviceId, is_removed: impl Fn(&AddressUse) -> bool) {
        let removed = self[id].addresses.remove_if(is_removed);
        self.remove_ownership(removed);
        self.mark_changed(id);
    }

    /// Ends a session. A detached subscriber keeps its last addresses until they are reassigned.
    fn close_session(&mut self, key: PeerKey) {
        let Some(session) = self.subscribers.sessions.remove(key) else {
            return;
        };
        let Some(id) = session.device.filter(|&id| self.get(id).is_some()) else {
            return;
        };
        let sessions = self.subscribers.sessions.iter_sessions(id);
        let remaining =
            Vec::from_iter(sessions.flat_map(|session| session.addresses.iter().copied()));
        if !remaining.is_empty() && self[id].get_imsi().is_some() {
            self.remove_addresses(id, |entry| {
                session.addresses.contains(&entry.addr) && !remaining.contains(&entry.addr)
            });
        }
        self.update_attachment(id, InterfaceId::default());
    }

    pub(super) fn prune_sessions(&mut self, now: Time) {
        let table = &self.subscribers.sessions;
        let stale = table
            .sessions
            .iter()
            .filter(|(_, session)| match session.device {
                Some(id) => self.get(id).is_none(),
                None => now.since(session.updated_at) > UNBOUND_SESSION_TIMEOUT,
            });
        for key in Vec::from_iter(stale.map(|(&key, _)| key)) {
            self.subscribers.sessions.remove(key);
        }
        self.subscribers
            .sessions
            .pending
            .retain(|_, (sent_at, _)| now.since(*sent_at) <= RESPONSE_TIMEOUT);
    }

    /// Iterates over the stored form of the sessions of the subscriber `id`.
    pub fn iter_session_records(&self, id: DeviceId) -> impl Iterator<Item = SessionRecord> {
        let table = &self.subscribers.sessions;
        let entries = table.by_device.range((id, PeerKey::default())..);
        entries
            .take_while(move |entry| entry.0 == id)
            .map(|&(_, key)| {
                let session = &table.sessions[&key];
                let uplinks = session
                    .iter_uplinks()
                    .map(|(id, tunnel)| (id, tunnel.receiver, tunnel.teid));
                SessionRecord {
                    key,
                    dnn_hash: session.dnn_hash,
                    addresses: session.addresses.clone(),
                    uplinks: uplinks.collect(),
                }
            })
    }

    /// Moves a subscriber with an IMSI to the `attachment` of a saved decision, which is later than its baselines.
    pub fn restore_subscriber_attachment(&mut self, identity: Identity, attachment: Attachment) {
        let (Identity::Imsi(_), Some(tunnel)) = (identity, attachment.get_tunnel()) else {
            return;
        };
        let id = self.find_primary(identity);
        let is_current = id.is_some_and(|id| {
            self[id].attachment == attachment
                || self
                    .subscribers
                    .sessions
                    .find_binding(tunnel)
                    .is_some_and(|binding| binding.device == id)
        });
        if !is_current {
            self.vacate_tunnel(tunnel);
        }
        if let Some(id) = id {
            self.attach(id, attachment);
        }
    }

    /// Restores a session of the subscriber `id`.
    pub fn restore_session(&mut self, id: DeviceId, record: SessionRecord, now: Time) {
        let mut rules = Vec::<DetectionRule>::new();
        for (rule_id, receiver, teid) in record.uplinks.into_iter().take(MAX_RULES) {
            let tunnel = TunnelId { receiver, teid };
            match rules.last_mut() {
                Some(rule) if rule.id == rule_id => rule.tunnels.push(tunnel),
                _ => rules.push(DetectionRule {
                    id: rule_id,
                    is_access: Some(true),
                    tunnels: vec![tunnel],
                }),
            }
        }
        let identity = self[id].get_imsi().map(Identity::Imsi);
        let session = Session {
            device: Some(id),
            identity,
            dnn_hash: record.dnn_hash,
            addresses: record.addresses,
            rules,
            updated_at: now,
        };
        self.subscribers.sessions.remove(record.key);
        self.subscribers.sessions.has_seen_imsi |= identity.is_some();
        self.subscribers.sessions.insert(record.key, session, true);
    }
}
