//! What one device has sent in the current window, by slot.

use smallvec::SmallVec;

/// The packets of one window, and the bytes of its busy slots. Most slots of most devices are empty.
#[derive(Clone, Debug, Default)]
pub struct WindowCounters {
    pub packets: u32,
    /// Those of `packets` that answer a client.
    pub served_packets: u32,
    /// Pairs of a slot and its bytes.
    latest_slot: Option<(u16, u32)>,
    earlier_slots: SmallVec<(u16, u32), 5>,
}

impl WindowCounters {
    /// Counts packets in `slot`, or in the latest slot if that is later.
    #[inline]
    pub fn add(&mut self, slot: u16, (packets, bytes): (u32, u32)) {
        self.packets = self.packets.saturating_add(packets);
        match &mut self.latest_slot {
            Some((latest, sum)) if *latest >= slot => *sum = sum.saturating_add(bytes),
            latest_slot => self
                .earlier_slots
                .extend(latest_slot.replace((slot, bytes))),
        }
    }

    /// Whether clients, and not the device, decided how much it sent.
    #[inline]
    pub fn is_mostly_served(&self) -> bool {
        self.served_packets > self.packets / 2
    }

    /// Starts a new window.
    pub fn clear(&mut self) {
        self.packets = 0;
        self.served_packets = 0;
        self.latest_slot = None;
        self.earlier_slots.clear();
    }

    /// Iterates over the busy slots and their bits.
    #[inline]
    pub fn bits(&self) -> impl Iterator<Item = (usize, f32)> {
        let slots = self.earlier_slots.iter().chain(&self.latest_slot);
        slots.map(|&(slot, bytes)| (usize::from(slot), 8.0 * bytes as f32))
    }

    /// Returns the packet count, the mean packet length, and the mean and standard deviation of the bits in a slot.
    #[inline]
    pub fn features(&self, slot_count: usize) -> [f32; 4] {
        let mut sum = 0.0;
        let mut square_sum = 0.0;
        for (_, bits) in self.bits() {
            sum += bits;
            square_sum += bits * bits;
        }
        let packets = self.packets as f32;
        let mean = sum / slot_count as f32;
        let variance = square_sum / slot_count as f32 - mean * mean;
        [
            packets,
            sum / 8.0 / packets.max(1.0),
            mean,
            variance.max(0.0).sqrt(),
        ]
    }
}
