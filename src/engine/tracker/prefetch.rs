//! Prefetches what a packet will need in three stages, while earlier packets are processed: its
//! summary, its flow, and the device that the flow names.
//!
//! Each stage handles a group of packets at once, so that their memory latencies overlap.

use super::Tracker;
use crate::flow::Hint;
use crate::packet::PacketRef;
use crate::types::device_id::DeviceId;
use crate::types::prefetch::prefetch;

const GROUP_SIZE: usize = 16;
/// The groups that are in the pipeline.
const GROUP_COUNT: usize = 4;
const PAYLOAD_PREFETCH_BYTES: usize = 128;

/// The probable results of a packet's lookups. Each is verified before use.
#[derive(Clone, Copy, Default)]
pub struct LookupHint {
    pub flow: Hint,
    pub sender: Option<DeviceId>,
}

pub struct Prefetcher<'a> {
    packets: &'a [PacketRef<'a>],
    hints: [[LookupHint; GROUP_SIZE]; GROUP_COUNT],
}

impl<'a> Prefetcher<'a> {
    pub fn new(packets: &'a [PacketRef<'a>]) -> Self {
        Self {
            packets,
            hints: Default::default(),
        }
    }

    /// Must be called for each `index` in order.
    #[inline]
    pub fn get_hint(&mut self, tracker: &Tracker, index: usize) -> LookupHint {
        if index.is_multiple_of(GROUP_SIZE) {
            self.advance_pipeline(tracker, index / GROUP_SIZE);
        }
        self.hints[index / GROUP_SIZE % GROUP_COUNT][index % GROUP_SIZE]
    }

    #[inline(never)]
    fn advance_pipeline(&mut self, tracker: &Tracker, group: usize) {
        let get_group = |offset: usize| {
            self.packets
                .chunks(GROUP_SIZE)
                .nth(group + offset)
                .unwrap_or_default()
        };
        for packet in get_group(3) {
            packet.prefetch();
        }
        for (packet, hint) in get_group(2)
            .iter()
            .zip(&mut self.hints[(group + 2) % GROUP_COUNT])
        {
            hint.flow = tracker.flows.prefetch(packet.flow);
            prefetch(packet.payload(), 0, PAYLOAD_PREFETCH_BYTES);
        }
        let next_hints = &mut self.hints[(group + 1) % GROUP_COUNT];
        for (packet, hint) in get_group(1).iter().zip(&mut *next_hints) {
            hint.sender = tracker.flows.find_sender(packet, &mut hint.flow);
        }
        for id in next_hints.iter().filter_map(|hint| hint.sender) {
            tracker.devices.prefetch(id);
        }
    }
}
