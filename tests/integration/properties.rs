//! Seeded property tests of the packet path.

use std::sync::LazyLock;

use edgetrust::packet::{LinkType, TcpFlags};
use edgetrust::simulate::frames::{Host, TransportPayload};
use edgetrust::simulate::{Plan, Scenario};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::support::engine_harness::{EngineHarness, SERVER};

/// Longer than the idle timeout of an established flow.
const FLOW_EXPIRY_MS: u64 = 1_000_000;

static FRAMES: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let mut frames = Vec::new();
    for scenario in [
        Scenario::Plant,
        Scenario::Subscribers,
        Scenario::Modbus,
        Scenario::LargeJson,
        Scenario::NdpTakeover,
    ] {
        let mut simulation = Plan {
            duration: Some(std::time::Duration::from_secs(30)),
            ..Plan::new(scenario, 4, 1)
        }
        .build();
        while simulation.step(|_, bytes| frames.push(bytes.to_vec())) {}
    }
    frames
});

fn build_publish(value: u32) -> Vec<u8> {
    let body = format!(
        "\0\x01t{{\"x\":{value},\"pad\":\"{}\"}}",
        "0-".repeat(value as usize % 90)
    );
    let length = if body.len() < 128 {
        vec![body.len() as u8]
    } else {
        vec![body.len() as u8 | 0x80, 1]
    };
    [&[0x30], &length[..], body.as_bytes()].concat()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn corrupted_frames_are_counted_and_tables_stay_bounded(
        mutations in vec((any::<Index>(), vec(any::<(Index, u8)>(), 0..4), any::<Option<Index>>(), 0..3000_u64), 300),
    ) {
        let mut harness = EngineHarness::new("tunnel-peers = ['0.0.0.0/0']\nmax-devices = 16");
        for (frame_index, changes, split_index, delay_ms) in &mutations {
            let mut bytes = frame_index.get(&FRAMES).clone();
            for (index, byte) in changes {
                *index.get_mut(&mut bytes) = *byte;
            }
            harness.feed(LinkType::ETHERNET, &bytes[..split_index.map_or(bytes.len(), |at| at.index(bytes.len()))], bytes.len());
            harness.advance_ms(*delay_ms);
        }
        let overview = harness.engine.get_overview();
        prop_assert_eq!(overview.packets, 300);
        prop_assert!(overview.devices <= 16);
        prop_assert!(overview.flows > 0);
        // Every flow expires once the traffic has stopped.
        harness.advance_ms(FLOW_EXPIRY_MS);
        // Flows are removed at the end of a window with traffic, so two new flows remain.
        harness.post(Host::numbered(257), "t", b"1");
        harness.post(SERVER, "t", b"1");
        harness.advance_ms(11_000);
        prop_assert!(harness.engine.get_overview().flows <= 2);
    }

    #[test]
    fn tcp_segmentation_does_not_change_readings(
        values in vec(0..100_000_u32, 1..30),
        split_indices in vec(any::<Index>(), 0..25),
        swaps in vec(any::<(Index, Index, bool)>(), 0..8),
        initial_seq in prop_oneof![any::<u32>(), Just(u32::MAX - 100)],
    ) {
        let stream = Vec::from_iter(b"\x10\x0d\0\x04MQTT\x04\x02\0\x3c\0\x01c".iter().copied().chain(values.iter().flat_map(|&value| build_publish(value))));
        let mut boundaries = Vec::from_iter(split_indices.iter().map(|split_index| split_index.index(stream.len())).chain([0, stream.len()]));
        boundaries.sort_unstable();
        let mut segments = Vec::from_iter(boundaries.windows(2).map(|pair| pair[0]..pair[1]));
        for (a, b, repeat) in swaps {
            let a = a.index(segments.len());
            let b = b.index(segments.len());
            if repeat { segments.insert(a, segments[b].clone()) } else { segments.swap(a, b) }
        }
        let mut harness = EngineHarness::new("");
        let client = Host::numbered(257).with_port(40_000);
        let broker = SERVER.with_port(1883);
        harness.engine.enable_reading_log();
        harness.send(client, broker, TransportPayload::bare(TcpFlags::SYN, initial_seq, 0));
        for range in segments {
            let seq = initial_seq.wrapping_add(1 + range.start as u32);
            harness.send(client, broker, TransportPayload::Tcp { flags: TcpFlags::PUSH_ACK, seq, ack: 1, payload: &stream[range] });
        }
        let actual = Vec::from_iter(harness.engine.poll_readings().into_iter().map(|(_, reading)| reading.value as u32));
        prop_assert_eq!(actual, values);
    }

    #[test]
    fn readings_resume_midstream_and_after_gap(skipped in 1..200_usize, lost in 1..8_usize) {
        let mut harness = EngineHarness::new("");
        let client = Host::numbered(257).with_port(40_000);
        let mut seq = 0;
        harness.engine.enable_reading_log();
        for (index, message) in (89..99).map(build_publish).enumerate() {
            let payload = &message[if index == 0 { skipped.min(message.len() - 1) } else { 0 }..];
            if index != lost {
                harness.send(client, SERVER.with_port(1883), TransportPayload::Tcp { flags: TcpFlags::PUSH_ACK, seq, ack: 1, payload });
            }
            seq += payload.len() as u32;
        }
        harness.engine.finish();
        let actual = Vec::from_iter(harness.engine.poll_readings().into_iter().map(|(_, reading)| reading.value as usize - 89));
        prop_assert_eq!(actual, Vec::from_iter((1..10).filter(|index| *index != lost)));
    }
}
