//! Matches requests with their responses, as outcomes for the service check.

use std::time::Duration;

use super::Monitor;
use crate::check::Outcome;
use crate::check::service::{RequestFeatures, Service};
use crate::flow::{Flow, FlowTransition, PendingRequest};
use crate::packet::{PacketKind, PacketRef};
use crate::protocol::MessageKind;
use crate::types::device_id::DeviceId;
use crate::types::time::Time;

/// A request that has waited for longer has failed.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(3);
/// The services that are modeled for one provider.
pub const MAX_SERVICES: usize = 8;

/// The parts of a flow that identify a service and its client.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ServiceFlow {
    /// A side has a device only if that owns the side's address, so a router provides nothing.
    devices: [Option<DeviceId>; 2],
    is_tcp: bool,
    port: u16,
}

impl From<&mut Flow> for ServiceFlow {
    fn from(flow: &mut Flow) -> Self {
        Self {
            devices: [0, 1].map(|side| flow.devices[side].filter(|_| flow.owns_address(side))),
            is_tcp: flow.kind == PacketKind::Tcp,
            port: flow.service_port,
        }
    }
}

/// Takes the request of `flow` if that has timed out.
#[inline]
pub(super) fn take_overdue_request(
    flow: &mut Flow,
    now: Time,
) -> Option<(ServiceFlow, PendingRequest)> {
    let request = flow
        .pending
        .take_if(|request| now.since(request.since) > RESPONSE_TIMEOUT)?;
    matches!(flow.kind, PacketKind::Tcp | PacketKind::Udp).then(|| (flow.into(), request))
}

impl Monitor<'_> {
    /// Handles a message of `kind` in `flow`.
    pub fn match_transaction(
        &mut self,
        flow: &mut Flow,
        transition: FlowTransition,
        kind: MessageKind,
        packet: PacketRef<'_>,
        now: Time,
    ) {
        let from_initiator = transition.from_initiator;
        let is_overdue = |request: &PendingRequest| now.since(request.since) > RESPONSE_TIMEOUT;
        let is_answered = |request: &PendingRequest| {
            kind != MessageKind::Request && request.from_initiator != from_initiator
        };
        if let Some(request) = flow
            .pending
            .take_if(|request| is_answered(request) || is_overdue(request))
        {
            self.record_request_outcome(
                flow.into(),
                request,
                kind == MessageKind::Response && !is_overdue(&request),
            );
        }
        let provider_side = usize::from(from_initiator);
        if kind == MessageKind::Request && flow.owns_address(provider_side) {
            let load = self.count_request(flow, provider_side, now);
            let size = packet.payload_length.min(u16::MAX.into()) as u16;
            flow.pending.get_or_insert(PendingRequest {
                since: now,
                size,
                load,
                from_initiator,
            });
        }
    }

    /// Counts a request, and returns the requests a second that the device on `provider_side` now has.
    pub(super) fn count_request(&mut self, flow: &Flow, provider_side: usize, now: Time) -> u16 {
        let stats = flow.devices[provider_side].and_then(|id| self.state.find_stats_mut(id));
        match stats.and_then(|stats| {
            stats
                .services
                .iter_mut()
                .find(|service| service.port == flow.service_port)
        }) {
            Some(service) if flow.owns_address(provider_side) => {
                service.count_request(now).min(u16::MAX.into()) as u16
            }
            _ => 1,
        }
    }

    /// A port becomes a service with its first good response, so a closed port counts against nobody.
    pub(super) fn record_request_outcome(
        &mut self,
        flow: ServiceFlow,
        request: PendingRequest,
        is_good: bool,
    ) {
        let since = request.since;
        let provider_side = usize::from(request.from_initiator);
        let client = self.check_id(flow.devices[1 - provider_side]);
        let Some(provider) = self.check_id(flow.devices[provider_side]) else {
            return;
        };
        let was_blocked = |id| {
            self.is_blocked(Some(id))
                || self
                    .state
                    .get_stats(id)
                    .is_some_and(|stats| since < stats.unblocked_at)
        };
        if !is_good && since <= self.state.losses.get_last_loss()
            || client.is_some_and(was_blocked)
            || was_blocked(provider)
        {
            return;
        }
        let client_peers = client
            .map(|client| self.state.get_stats_mut(client).peer_sets)
            .unwrap_or_default();
        let stats = self.state.get_stats_mut(provider);
        let index = match stats
            .services
            .iter()
            .position(|service| service.port == flow.port)
        {
            Some(index) => index,
            None if !is_good || stats.services.len() >= MAX_SERVICES => return,
            None => {
                let transport = if flow.is_tcp { "tcp" } else { "udp" };
                stats.services.push(Service::new(
                    format!("{transport}/{}", flow.port),
                    flow.port,
                ));
                stats.services.len() - 1
            }
        };
        let features = RequestFeatures::new(
            request.size.into(),
            request.load.into(),
            &client_peers,
            &stats.peer_sets,
        );
        stats.services[index].record(features, is_good, 1.0);
        self.state.mark_served(provider);
        if let Some(client) = client {
            self.state
                .get_stats_mut(client)
                .peer_sets
                .record_outcome(is_good);
        }
    }

    /// Records the `overdue` requests, and evaluates each provider that has new outcomes by its worst service.
    pub(super) fn evaluate_services(
        &mut self,
        mut overdue: Vec<(ServiceFlow, PendingRequest)>,
    ) -> Vec<(DeviceId, Outcome)> {
        overdue.sort_unstable_by_key(|(flow, request)| (request.since, *flow, request.size));
        for (flow, request) in overdue {
            self.record_request_outcome(flow, request, false);
        }
        let mut providers = std::mem::take(&mut self.state.served);
        providers.retain(|&id| self.devices.get(id).is_some());
        providers.sort_unstable();
        let get_priority = |outcome: &Outcome| match outcome {
            Outcome::Abstain => 0,
            Outcome::Clear(_) => 1,
            Outcome::Found(_) => 2,
        };
        let evaluate_provider = |id| {
            let stats = self.state.get_stats_mut(id);
            stats.has_new_outcomes = false;
            Some((
                id,
                stats
                    .services
                    .iter_mut()
                    .map(Service::evaluate)
                    .max_by_key(get_priority)?,
            ))
        };
        providers
            .into_iter()
            .filter_map(evaluate_provider)
            .collect()
    }
}
