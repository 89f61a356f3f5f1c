//! What is known of each tunnel peer: the link that it sends from, and whether it is a mobile core.

use std::time::Duration;

use ahash::{HashMap, HashSet};

use crate::config::Config;
use crate::packet::{InterfaceId, TunnelId};
use crate::types::address::{Addr, Mac, Subnet};
use crate::types::time::Time;

const MAX_ENDPOINTS: usize = 4096;
/// A peer's address can move to another link source after this much silence.
const BINDING_TIMEOUT: Duration = Duration::from_secs(120);
/// An endpoint with this score is a core beyond the effect of one tunnel's evidence.
const MIN_CORE_SCORE: u32 = 3;
const EVIDENCE_WEIGHT: u32 = 2;
const GUESS_WEIGHT: u32 = 1;

/// Where a frame came from: its source MAC, or its interface if the link has no addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LinkSource {
    Mac(Mac),
    Interface(InterfaceId),
}

/// The tunnel peers that have been seen.
#[derive(Default)]
pub(super) struct TunnelEndpoints {
    peers: Vec<Subnet>,
    configured_cores: Vec<Subnet>,
    endpoints: HashMap<Addr, Endpoint>,
    /// The tunnels that have contributed to a score. Each does so once.
    scored_tunnels: HashSet<TunnelId>,
    max_scored_tunnels: usize,
}

#[derive(Clone, Copy, Default)]
struct Endpoint {
    source: Option<LinkSource>,
    last_sent: Time,
    /// The destination MAC of the latest tunnel packet from another peer to this one.
    delivery_mac: Mac,
    /// The weighted count of tunnels that showed it to be their core end.
    core_score: u32,
    sends_uplink: bool,
    receives_uplink: bool,
    /// The inner source and destination of the first packet in its latest tunnel.
    latest_addresses: (Addr, Addr),
}

/// What one packet in a tunnel without a known subscriber suggests about the tunnel's direction.
pub(super) struct DirectionEvidence {
    pub sender: Addr,
    pub tunnel: TunnelId,
    pub inner_src: Addr,
    pub inner_dst: Addr,
    /// True if only the inner source is a site address, and false if only the destination is.
    pub is_source_local: Option<bool>,
    /// The core of the subscriber that has the inner destination, unless the source is a subscriber too.
    pub destination_core: Option<Addr>,
    /// Whether the inner packet looks like a client's.
    pub is_request: bool,
}

/// The result of [`TunnelEndpoints::infer_direction`].
pub(super) struct Inference {
    pub is_uplink: bool,
    /// A base station that was taken for a core until now.
    pub demoted_core: Option<Addr>,
}

impl TunnelEndpoints {
    pub fn configure(&mut self, config: &Config) {
        self.peers.clone_from(&config.tunnel_peers);
        self.configured_cores.clone_from(&config.subscribers.cores);
        self.max_scored_tunnels = 4 * config.max_devices;
    }

    pub fn is_peer(&self, addr: Addr) -> bool {
        self.peers.iter().any(|subnet| subnet.contains(addr))
    }

    fn get(&self, addr: Addr) -> Endpoint {
        self.endpoints.get(&addr).copied().unwrap_or_default()
    }

    #[inline]
    fn get_or_insert(&mut self, addr: Addr) -> Option<&mut Endpoint> {
        if self.endpoints.len() >= MAX_ENDPOINTS {
            return self.endpoints.get_mut(&addr);
        }
        Some(self.endpoints.entry(addr).or_default())
    }

    pub fn remove_expired(&mut self, now: Time) {
        if self.endpoints.len() >= MAX_ENDPOINTS {
            self.endpoints
                .retain(|_, endpoint| now.since(endpoint.last_sent) < BINDING_TIMEOUT);
        }
    }

    /// Returns whether `source` sent as the peer `addr` last, or is where other peers deliver the traffic
    /// for `addr`. If so, records that it is sending.
    #[inline]
    pub fn renew_source(&mut self, addr: Addr, source: LinkSource, now: Time) -> bool {
        let Some(endpoint) = self.endpoints.get_mut(&addr) else {
            return false;
        };
        let is_known =
            endpoint.source == Some(source) || source == LinkSource::Mac(endpoint.delivery_mac);
        if is_known {
            endpoint.source = Some(source);
            endpoint.last_sent = now;
        }
        is_known
    }

    /// Records that `source` sends as the peer `addr`.
    pub fn bind_source(&mut self, addr: Addr, source: LinkSource, now: Time) {
        if let Some(endpoint) = self.get_or_insert(addr) {
            endpoint.source = Some(source);
            endpoint.last_sent = now;
        }
    }

    /// Whether some source has recently sent as the peer `addr`.
    pub fn is_in_use(&self, addr: Addr, now: Time) -> bool {
        let endpoint = self.get(addr);
        endpoint.source.is_some() && now.since(endpoint.last_sent) < BINDING_TIMEOUT
    }

    /// Records that a frame for the peer `addr` went to `mac`. An unauthorized sender counts only while
    /// nobody sends as that peer, which lets two routers between the peers confirm each other.
    #[inline]
    pub fn record_delivery(&mut self, addr: Addr, mac: Mac, is_authorized: bool, now: Time) {
        if mac.is_unicast()
            && (is_authorized || !self.is_in_use(addr, now))
            && let Some(endpoint) = self.get_or_insert(addr)
        {
            endpoint.delivery_mac = mac;
        }
    }

    /// Records an uplink tunnel that is in use. `is_stated` says that its direction was not inferred.
    pub fn record_uplink(&mut self, sender: Addr, receiver: Addr, is_stated: bool) {
        if let Some(endpoint) = self.get_or_insert(sender) {
            endpoint.sends_uplink = true;
        }
        if let Some(endpoint) = self.get_or_insert(receiver) {
            endpoint.receives_uplink = true;
            if is_stated {
                endpoint.core_score = endpoint.core_score.saturating_add(MIN_CORE_SCORE);
            }
        }
    }

    /// Whether `addr` is a core by more than a guess.
    pub fn is_confirmed_core(&self, addr: Addr) -> bool {
        self.get(addr).core_score != GUESS_WEIGHT
    }

    /// Whether uplink packets to `addr` have been seen.
    pub fn receives_uplink(&self, addr: Addr) -> bool {
        self.get(addr).receives_uplink
    }

    /// Whether `addr` has sent uplink packets and received none.
    pub fn is_base_station(&self, addr: Addr) -> bool {
        let endpoint = self.get(addr);
        endpoint.sends_uplink && !endpoint.receives_uplink
    }

    /// Returns whether a tunnel is an uplink according to `subscribers.cores`, if that is set.
    pub fn get_configured_direction(&self, sender: Addr, receiver: Addr) -> Option<bool> {
        let is_core = |addr| {
            self.configured_cores
                .iter()
                .any(|subnet| subnet.contains(addr))
        };
        match (is_core(sender), is_core(receiver)) {
            _ if self.configured_cores.is_empty() => None,
            (true, true) => None,
            (_, is_uplink) => Some(is_uplink),
        }
    }

    /// Infers the direction of a tunnel from the scores of its endpoints, which `evidence` updates.
    pub fn infer_direction(&mut self, evidence: &DirectionEvidence) -> Inference {
        let demoted_core = self.score_tunnel(evidence);
        let sender = self.get(evidence.sender);
        let receiver = self.get(evidence.tunnel.receiver);
        let is_established_uplink = sender.sends_uplink
            && receiver.core_score >= MIN_CORE_SCORE
            && receiver.core_score > sender.core_score;
        // Outside an established uplink, traffic towards the site comes from another core, or is
        // forwarded between base stations during a handover.
        let is_towards_subscriber = evidence.destination_core.is_some() && demoted_core.is_none()
            || evidence.is_source_local == Some(false);
        let is_uplink = if is_established_uplink {
            true
        } else if is_towards_subscriber {
            false
        } else if receiver.core_score == sender.core_score {
            evidence.is_source_local.unwrap_or(evidence.is_request)
        } else {
            receiver.core_score > sender.core_score
        };
        Inference {
            is_uplink,
            demoted_core,
        }
    }

    /// Adds to the score of the end that a new tunnel shows to be the core. Returns the other
    /// end, if that had the higher score until now.
    fn score_tunnel(&mut self, evidence: &DirectionEvidence) -> Option<Addr> {
        if self.scored_tunnels.len() >= self.max_scored_tunnels {
            self.scored_tunnels.clear();
        }
        let is_forwarded = evidence
            .destination_core
            .is_some_and(|core| core != evidence.sender);
        if is_forwarded || !self.scored_tunnels.insert(evidence.tunnel) {
            return None;
        }
        let addresses = (evidence.inner_src, evidence.inner_dst);
        let sender = self.get_or_insert(evidence.sender)?;
        let previous = std::mem::replace(&mut sender.latest_addresses, addresses);
        // Each tunnel has one subscriber, so an address that two tunnels share is a server's.
        let is_server_destination = match (previous.0 == addresses.0, previous.1 == addresses.1) {
            (false, true) => Some(true),
            (true, false) => Some(false),
            _ => None,
        };
        let has_scores = sender.core_score > 0 || self.get(evidence.tunnel.receiver).core_score > 0;
        let (is_uplink, weight) = match evidence.is_source_local.or(is_server_destination) {
            Some(is_uplink) => (is_uplink, EVIDENCE_WEIGHT),
            None if has_scores => return None,
            None => (evidence.is_request, GUESS_WEIGHT),
        };
        let (core, base_station) = if is_uplink {
            (evidence.tunnel.receiver, evidence.sender)
        } else {
            (evidence.sender, evidence.tunnel.receiver)
        };
        let rival_score = self.get(base_station).core_score;
        let endpoint = self.get_or_insert(core)?;
        // Two cores in a chain both have high scores, and neither is a base station.
        let was_behind =
            (1..MIN_CORE_SCORE).contains(&rival_score) && endpoint.core_score <= rival_score;
        endpoint.core_score = endpoint.core_score.saturating_add(weight);
        if !was_behind || endpoint.core_score <= rival_score {
            return None;
        }
        endpoint.sends_uplink = false;
        self.get_or_insert(base_station)?.receives_uplink = false;
        Some(base_station)
    }
}
