//! The inputs that all shards share within one window.

use std::time::Duration;

use crate::check::Context;
use crate::check::monitor::CaptureLosses;
use crate::device::DeviceTable;
use crate::model::random_neural_network::Field;
use crate::trust::TrustParameters;
use crate::types::containment::ContainmentTable;
use crate::types::time::Time;

/// Maps a packet's time to its slot in the current window.
#[derive(Clone, Copy)]
pub(super) struct SlotTiming {
    window_start: Time,
    slots_per_second: f32,
    last_slot: u16,
    pub capture_gap_end: Time,
}

impl SlotTiming {
    pub fn new(
        window_end: Time,
        window_length: Duration,
        slot_count: usize,
        capture_gap_end: Time,
    ) -> Self {
        let slot_length =
            Duration::from_micros(window_length.as_micros() as u64 / slot_count as u64);
        Self {
            window_start: window_end - window_length,
            slots_per_second: 1.0 / slot_length.as_secs_f32(),
            last_slot: slot_count as u16 - 1,
            capture_gap_end,
        }
    }

    #[inline]
    pub fn get_slot(&self, time: Time) -> u16 {
        ((time.secs_since(self.window_start) * self.slots_per_second) as u16).min(self.last_slot)
    }
}

/// The inputs of the evaluation at the end of a window.
pub(super) struct WindowContext<'a> {
    pub context: Context<'a>,
    pub parameters: &'a TrustParameters,
    pub devices: &'a DeviceTable,
    pub containments: &'a ContainmentTable,
    /// Indexed by device.
    pub fields: &'a [Field],
    pub losses: &'a CaptureLosses,
    pub is_paused: bool,
    /// Whether the uplink is down.
    pub is_outage: bool,
}
