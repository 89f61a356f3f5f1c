//! The system clocks. Live packets are timestamped with the uptime, which cannot be set.

use rustix::time::{ClockId, clock_gettime};

use crate::types::time::Time;

/// Returns the time since boot, including suspension.
pub fn get_uptime() -> Time {
    read_clock(ClockId::Boottime)
}

/// Returns the Unix time.
pub fn get_wall_time() -> Time {
    read_clock(ClockId::Realtime)
}

fn read_clock(clock: ClockId) -> Time {
    let time = clock_gettime(clock);
    Time::from_micros((time.tv_sec * 1_000_000 + time.tv_nsec / 1000) as u64)
}
