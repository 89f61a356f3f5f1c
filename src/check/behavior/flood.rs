//! Detects a high rate of unanswered packets to one host.
//!
//! Volume alone is no evidence: a healthy camera sends more than many floods do.

use smallvec::SmallVec;

use super::Target;
use crate::types::address::Addr;
use crate::types::time::Time;

/// The weighted packets a second that are a flood if they last, and that are one at once.
const SUSTAINED_RATE: f32 = 150.0;
const SUSTAINED_SECONDS: u8 = 3;
const IMMEDIATE_RATE: f32 = 1000.0;
const MAX_HOSTS: usize = 4;
/// A client in a tight loop is refused very often while its server restarts.
const REFUSED_WEIGHT: f32 = 0.1;
/// Telemetry and video also travel one way, and video uses large packets.
const SMALL_DATA_WEIGHT: f32 = 0.1;
const LARGE_DATA_WEIGHT: f32 = 0.03;
const MEDIA_WEIGHT: f32 = 0.0075;
const LARGE_PAYLOAD_BYTES: u32 = 200;

/// What a run of unanswered packets consists of.
#[derive(Clone, Copy, Debug)]
pub enum Unanswered {
    /// Connection attempts or echo requests.
    Requests,
    /// Connection attempts that were refused.
    Refusals,
    /// Datagrams or segments with this payload length.
    Data(u32),
    /// Large RTP or MPEG-TS packets whose sequence numbers advance.
    Media,
}

impl Unanswered {
    fn get_weight(self) -> f32 {
        match self {
            Self::Requests => 1.0,
            Self::Refusals => REFUSED_WEIGHT,
            Self::Data(..LARGE_PAYLOAD_BYTES) => SMALL_DATA_WEIGHT,
            Self::Data(_) => LARGE_DATA_WEIGHT,
            Self::Media => MEDIA_WEIGHT,
        }
    }
}

/// A flood in progress.
#[derive(Clone, Copy, Debug)]
pub struct Flood {
    /// The latest target.
    pub target: Target,
    /// The packets so far in this second.
    pub packet_count: u32,
    pub seconds: u8,
    /// Whether its rate is beyond that of any retry loop.
    pub is_extreme: bool,
    pub has_one_port: bool,
}

#[derive(Clone, Copy, Debug, Default)]
struct HostCounter {
    host: Addr,
    second: u64,
    weight: f32,
    packet_count: u32,
    first_port: u16,
    has_other_ports: bool,
    /// The consecutive earlier seconds that were over [`SUSTAINED_RATE`].
    run_length: u8,
}

#[derive(Clone, Debug, Default)]
pub(super) struct FloodDetector(SmallVec<HostCounter, 1>);

impl FloodDetector {
    /// Counts `packet_count` packets. Returns a flood when this second's count crosses a threshold.
    pub fn record_packets(
        &mut self,
        target: Target,
        kind: Unanswered,
        packet_count: u32,
        now: Time,
    ) -> Option<Flood> {
        let counter = self.get_counter(target, now.secs())?;
        let previous_weight = counter.weight;
        counter.weight += kind.get_weight() * packet_count as f32;
        counter.packet_count = counter.packet_count.saturating_add(packet_count);
        counter.has_other_ports |= counter.first_port != target.port;
        let crosses = |rate| previous_weight < rate && counter.weight >= rate;
        // A burst of data may be a key frame, so that must always last.
        let is_sustained = counter.run_length >= SUSTAINED_SECONDS - 1;
        let is_extreme =
            crosses(IMMEDIATE_RATE) && (is_sustained || matches!(kind, Unanswered::Requests));
        (is_extreme || is_sustained && crosses(SUSTAINED_RATE)).then_some(Flood {
            target,
            packet_count: counter.packet_count,
            seconds: counter.run_length.saturating_add(1),
            is_extreme,
            has_one_port: !counter.has_other_ports,
        })
    }

    fn get_counter(&mut self, target: Target, second: u64) -> Option<&mut HostCounter> {
        let host = target.addr;
        if self.0.len() < MAX_HOSTS && self.0.iter().all(|counter| counter.host != host) {
            self.0.push(HostCounter {
                host,
                ..HostCounter::default()
            });
        }
        let get_priority = |counter: &HostCounter| {
            (counter.second + 1 >= second).then_some((counter.run_length, counter.packet_count))
        };
        let index = (self.0.iter().position(|counter| counter.host == host))
            .or_else(|| (0..self.0.len()).min_by_key(|&index| get_priority(&self.0[index])))?;
        let counter = &mut self.0[index];
        if counter.host != host || counter.second < second {
            let continues = counter.host == host
                && counter.second + 1 == second
                && counter.weight >= SUSTAINED_RATE;
            *counter = HostCounter {
                host,
                second,
                first_port: target.port,
                run_length: if continues {
                    counter.run_length.saturating_add(1)
                } else {
                    0
                },
                ..HostCounter::default()
            };
        }
        Some(counter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::packet::PacketKind;

    /// Returns the second of the first flood in ten seconds of `rate` packets.
    fn find_flood(kind: Unanswered, rate: u64) -> Option<u64> {
        let mut detector = FloodDetector::default();
        let target = Target::new(Addr::v4(1), PacketKind::Udp, 9);
        let time = (0..10 * rate)
            .map(|number| Time::from_micros(100_000_000 + number * 1_000_000 / rate))
            .find(|&now| detector.record_packets(target, kind, 1, now).is_some())?;
        Some(time.secs() - 100)
    }

    #[test]
    fn threshold_depends_on_kind_of_packet() {
        assert_eq!(find_flood(Unanswered::Requests, 100), None);
        assert_eq!(find_flood(Unanswered::Requests, 200), Some(2));
        assert_eq!(find_flood(Unanswered::Requests, 2000), Some(0));
        assert_eq!(find_flood(Unanswered::Data(1200), 2000), None);
        assert_eq!(find_flood(Unanswered::Data(100), 2000), Some(2));
        assert_eq!(find_flood(Unanswered::Media, 10_000), None);
    }
}
