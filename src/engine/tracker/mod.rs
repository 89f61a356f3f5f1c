//! The part of the packet path that concerns more than one device. It attributes a packet, finds its
//! flow, passes what changed to the monitor, and decides which shards must see it.

mod observations;
mod prefetch;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use self::prefetch::LookupHint;
pub(super) use self::prefetch::Prefetcher;
use super::queue::{Delivery, DeliveryKind};
use crate::check::monitor::{Monitor, MonitorState, PacketContext, SenderMatch};
use crate::config::Config;
use crate::device::{Attribution, DeviceTable, FingerprintTable};
use crate::flow::{ConnectionState, Flow, FlowFlag, FlowTable, Hint, RESPONDER};
use crate::packet::{FlowKey, PacketKind, PacketRef, TcpFlags};
use crate::protocol::{Inspector, Interest, MessageKind, Protocol, ProtocolPortMap};
use crate::types::containment::ContainmentTable;
use crate::types::device_id::DeviceId;
use crate::types::ports;
use crate::types::time::Time;

/// The flow table holds this many flows for each entry of the device table.
const FLOWS_PER_DEVICE: usize = 4;
const MIN_FLOWS: usize = 65_536;

/// What the tracker reads from the rest of the engine.
#[derive(Clone, Copy)]
pub(super) struct Rules<'a> {
    pub config: &'a Config,
    pub containments: &'a ContainmentTable,
}

pub(super) struct Tracker {
    pub devices: DeviceTable,
    pub flows: FlowTable,
    pub fingerprints: FingerprintTable,
    pub monitor: MonitorState,
    pub inspector: Inspector,
    ports: ProtocolPortMap,
    pub packet_count: u64,
    /// The packets that have no IP address, including those of unsupported link types.
    pub non_ip_count: u64,
    pub byte_count: u64,
    /// Packets that looked like tunnels, but were not between tunnel peers.
    pub closed_tunnel_count: u64,
}

impl Tracker {
    pub fn new(config: &Config) -> Self {
        Self {
            devices: DeviceTable::default(),
            flows: FlowTable::default(),
            fingerprints: FingerprintTable::default(),
            monitor: MonitorState::default(),
            inspector: Inspector::new(config),
            ports: ProtocolPortMap::new(&config.readings),
            packet_count: 0,
            non_ip_count: 0,
            byte_count: 0,
            closed_tunnel_count: 0,
        }
    }

    pub fn configure(&mut self, config: &Config) {
        self.devices.configure(config);
        self.flows
            .set_limit((FLOWS_PER_DEVICE * config.max_devices).max(MIN_FLOWS));
        self.inspector.configure(config);
        self.ports = ProtocolPortMap::new(&config.readings);
    }

    #[inline]
    pub fn borrow_monitor<'a>(&'a mut self, rules: Rules<'a>) -> Monitor<'a> {
        Monitor {
            state: &mut self.monitor,
            devices: &mut self.devices,
            flows: &mut self.flows,
            ports: &self.ports,
            containments: rules.containments,
            config: rules.config,
        }
    }

    /// Calls `deliver` for each device whose shard must see the packet.
    #[inline]
    pub fn handle_packet(
        &mut self,
        packet: PacketRef<'_>,
        hint: LookupHint,
        rules: Rules<'_>,
        now: Time,
        mut deliver: impl FnMut(DeviceId, Delivery),
    ) {
        let (sender, owns_source) =
            match self
                .devices
                .attribute(packet, hint.sender, rules.containments, now)
            {
                Attribution::Device { id, owns_source } => (Some(id), owns_source),
                Attribution::Unknown => (None, true),
                Attribution::Duplicate => return,
                Attribution::Ignored => {
                    self.packet_count += 1;
                    self.byte_count += u64::from(packet.length);
                    return;
                }
            };
        self.packet_count += 1;
        self.byte_count += u64::from(packet.length);
        let context = PacketContext {
            packet,
            now,
            sender,
            owns_source,
        };
        let mut delivery = Delivery {
            kind: DeliveryKind::Sent,
            protocol: None,
            connection: packet.flow.0,
        };
        match packet.kind {
            PacketKind::NotIp => self.non_ip_count += 1,
            PacketKind::OtherIp | PacketKind::Unreachable => {}
            PacketKind::OpaqueTunnel => self.closed_tunnel_count += 1,
            PacketKind::RouterAdvertisement => self
                .borrow_monitor(rules)
                .handle_router_advertisement(context),
            _ => {
                let class = self.ports.classify(&packet);
                if let Some(receiver) = self.track_flow(context, class, hint.flow, rules, &mut delivery)
                    && let Some((protocol, to_server)) = class
                    && protocol.is_read_request(packet.payload(), to_server)
                    // The receiver needs the request to interpret its reply, so it gets a record now.
                    && let Some(id) = receiver.filter(|&id| self.devices.get(id).is_some()).or_else(|| self.devices.find_or_insert_receiver(packet, rules.containments, now))
                {
                    deliver(
                        id,
                        Delivery {
                            kind: DeliveryKind::Requested,
                            protocol: Some(protocol),
                            ..delivery
                        },
                    );
                }
            }
        }
        if let Some(id) = sender {
            deliver(id, delivery);
        }
    }

    /// Advances the packet's flow, and completes the `delivery` for its sender. Returns `None` if the
    /// packet is in no flow, and otherwise the flow's other device, if it has one.
    #[inline]
    fn track_flow(
        &mut self,
        context: PacketContext<'_>,
        class: Option<(Protocol, bool)>,
        mut hint: Hint,
        rules: Rules<'_>,
        delivery: &mut Delivery,
    ) -> Option<Option<DeviceId>> {
        let PacketContext {
            packet,
            now,
            sender,
            owns_source,
        } = context;
        self.closed_tunnel_count +=
            u64::from(packet.kind == PacketKind::Udp && ports::is_tunnel_port(packet.dst_port));
        let mut key = packet.flow;
        if self
            .flows
            .find(key, &mut hint)
            .is_some_and(|flow| flow.devices[flow.get_side(&packet)] != sender)
        {
            key = self.resolve_flow_key(context, rules)?;
        }
        delivery.protocol = class.and_then(|(protocol, to_server)| {
            protocol.carries_readings(to_server).then_some(protocol)
        });
        // The parsers keep state by addresses and ports, which a foreign segment must not disturb.
        let is_inspectable = observations::is_inspectable(&packet)
            && (key == packet.flow || packet.kind == PacketKind::Udp);
        let Some((flow, transition)) = self.flows.track_packet(key, hint, &packet, sender, now)
        else {
            if is_inspectable && packet.kind == PacketKind::Udp {
                self.inspect_packet(context, None, rules);
            }
            return None;
        };
        let side = usize::from(!transition.from_initiator);
        flow.devices[side] = sender;
        let is_first_reply =
            side == RESPONDER && transition.previous_state == ConnectionState::Unanswered;
        if (transition.is_new || is_first_reply)
            && let Some(id) = observations::find_origin(&self.devices, &context)
        {
            self.fingerprints
                .record_flow(id, &packet, flow.service_port);
        }
        if side == RESPONDER && flow.has(FlowFlag::Remote) && !packet.flags.has(TcpFlags::RST) {
            self.monitor.outages.record_remote_reply(now);
        }
        if side == flow.get_client_side() {
            // The responses to a forged source may never pass this tap.
            let is_request =
                transition.previous_state == ConnectionState::Established || !owns_source;
            if is_request && packet.payload_length > 0 {
                self.monitor.record_request(flow, packet.payload_length);
            }
        } else if side == RESPONDER {
            delivery.kind = DeliveryKind::Served;
        }
        let mut message_kind = match class {
            Some((protocol, to_server)) if packet.payload_length > 0 => {
                protocol.classify_message(packet.payload(), to_server)
            }
            _ => None,
        };
        if message_kind.is_some_and(|kind| kind != MessageKind::Request) {
            if side == RESPONDER || flow.has(FlowFlag::ReplySeen) && flow.pending.is_some() {
                delivery.kind = DeliveryKind::Solicited;
            }
            message_kind.take_if(|_| flow.pending.is_none());
        }
        let is_notable = Monitor::is_notable(flow, transition, &packet);
        let needs_inspection = is_inspectable && !flow.has(FlowFlag::InspectionDone);
        let get_receiver =
            |flow: &Flow| flow.devices[1 - side].filter(|_| flow.owns_address(1 - side));
        let mut receiver = get_receiver(flow);
        if is_notable || needs_inspection || message_kind.is_some() {
            let mut flow = flow.clone();
            let mut monitor = self.borrow_monitor(rules);
            if is_notable {
                monitor.handle_flow_transition(&mut flow, transition, context);
            }
            if let Some(message_kind) = message_kind {
                monitor.match_transaction(&mut flow, transition, message_kind, packet, now);
            }
            if needs_inspection {
                let interest = self.inspect_packet(context, Some(&mut flow), rules);
                flow.set_flag(FlowFlag::InspectionDone, interest == Interest::Done);
            }
            receiver = get_receiver(&flow);
            self.flows.write_back(flow);
        }
        if let Some(id) = sender
            && !owns_source
            && packet.tunnel().is_some()
        {
            self.borrow_monitor(rules).check_subscriber(id, packet, now);
        }
        Some(receiver)
    }

    /// Returns the key under which to track a packet whose flow has had another sender, or `None`
    /// for a forwarded copy.
    #[inline(never)]
    fn resolve_flow_key(
        &mut self,
        context: PacketContext<'_>,
        rules: Rules<'_>,
    ) -> Option<FlowKey> {
        let key = context.packet.flow;
        let flow = self.flows.get(key)?.clone();
        match self.borrow_monitor(rules).match_sender(&flow, context) {
            SenderMatch::Member => {}
            SenderMatch::Owner => self.flows.remove(key),
            SenderMatch::Copy => return None,
            SenderMatch::Foreign => {
                let variant =
                    2 * context.sender?.index() as u64 + u64::from(context.packet.from_lower);
                return Some(FlowKey(xxh3_64_with_seed(&key.0.to_le_bytes(), variant)));
            }
        }
        Some(key)
    }
}
