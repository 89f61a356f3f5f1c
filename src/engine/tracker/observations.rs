//! Runs the protocol parsers on a packet, and passes each observation to its consumer.

use super::{Rules, Tracker};
use crate::check::monitor::{Monitor, PacketContext};
use crate::device::DeviceTable;
use crate::flow::{FirstPacketKind, Flow, INITIATOR};
use crate::packet::{Packet, PacketKind};
use crate::protocol::{FlowInfo, Interest};

use crate::types::device_id::DeviceId;

/// Whether the inspector needs `packet`, if it is still interested in the packet's flow.
#[inline]
pub(super) fn is_inspectable(packet: &Packet) -> bool {
    match packet.kind {
        PacketKind::Tcp => packet.payload_length > 0 || packet.flags.ends_connection(),
        PacketKind::Udp => packet.payload_length > 0,
        _ => false,
    }
}

/// Describes the flow of `packet` to the inspector. `flow` is `None` if the table had no room for it.
fn describe_flow(packet: &Packet, flow: Option<&Flow>) -> FlowInfo {
    match flow {
        Some(flow) => FlowInfo {
            from_initiator: flow.get_side(packet) == INITIATOR,
            service_port: flow.service_port,
            is_midstream: flow.first_packet != FirstPacketKind::Request,
        },
        None => FlowInfo {
            from_initiator: true,
            service_port: packet.dst_port.min(packet.src_port),
            is_midstream: true,
        },
    }
}

/// Returns the sender, unless it may only have forwarded the packet.
#[inline]
pub(super) fn find_origin(devices: &DeviceTable, context: &PacketContext<'_>) -> Option<DeviceId> {
    let id = context.sender?;
    (context.owns_source || devices.get_role(devices.get(id)?).is_none()).then_some(id)
}

impl Tracker {
    /// Parses the packet in `context`, and handles its observations.
    pub(super) fn inspect_packet(
        &mut self,
        context: PacketContext<'_>,
        mut flow: Option<&mut Flow>,
        rules: Rules<'_>,
    ) -> Interest {
        let mut monitor = Monitor {
            state: &mut self.monitor,
            devices: &mut self.devices,
            flows: &mut self.flows,
            ports: &self.ports,
            containments: rules.containments,
            config: rules.config,
        };
        self.inspector.inspect(
            context.packet,
            describe_flow(&context.packet, flow.as_deref()),
            context.now,
            |observation| {
                if let Some(id) = find_origin(monitor.devices, &context) {
                    self.fingerprints.record_observation(
                        id,
                        &observation,
                        &context.packet,
                        context.now,
                    );
                }
                monitor.handle_observation(&observation, flow.as_deref_mut(), context);
            },
        )
    }
}
