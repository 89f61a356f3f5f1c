//! No device can exempt itself, frame a neighbor, or exhaust a shared table.

use edgetrust::packet::{LinkType, TcpFlags};
use edgetrust::simulate::frames::{Host, TransportPayload};
use edgetrust::trust::State;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::support::engine_harness::{SERVER, frame};
use crate::support::frame_probe::add_vlan_tag;
use crate::support::site::{DEVICES, OFFENDER, ROUTER, run_port_scan, run_rounds, start_site};

const PROTECT: &str = "protect = ['vlan:20', '10.0.9.0/24']";

/// A run of frames that differ in one field.
#[derive(Clone, Debug)]
struct Burst {
    source: Host,
    destination: Host,
    payload_kind: u8,
    flags: u8,
    bytes: Vec<u8>,
    varied_field: u8,
    frame_count: u16,
    has_vlan_tag: bool,
    mutation: Option<(Index, u8)>,
}

fn generate_port() -> impl Strategy<Value = u16> {
    prop_oneof![
        select(vec![
            22, 23, 53, 67, 68, 123, 443, 1883, 2152, 5353, 5683, 8883
        ]),
        any::<u16>()
    ]
}

fn generate_host() -> impl Strategy<Value = Host> {
    let others = [
        OFFENDER,
        ROUTER,
        SERVER,
        ROUTER.remote(1),
        Host::numbered(0x905),
        Host::numbered(200),
        Host::BROADCAST,
    ];
    (
        select([&DEVICES[..], &others].concat()),
        generate_port(),
        select(vec![1, 63, 64, 255]),
    )
        .prop_map(|(host, port, hop_limit)| Host {
            port,
            hop_limit,
            ..host
        })
}

prop_compose! {
    fn generate_burst()(
        hosts in (generate_host(), generate_host()),
        content in (0..6_u8, any::<u8>(), vec(any::<u8>(), 0..40)),
        repetition in (0..5_u8, 1..120_u16),
        has_vlan_tag in prop::bool::weighted(0.1),
        mutation in prop::option::weighted(0.2, any::<(Index, u8)>()),
    ) -> Burst {
        Burst {
            source: Host { mac: OFFENDER.mac, ..hosts.0 },
            destination: hosts.1,
            payload_kind: content.0,
            flags: content.1,
            bytes: content.2,
            varied_field: repetition.0,
            frame_count: repetition.1,
            has_vlan_tag,
            mutation,
        }
    }
}

impl Burst {
    fn build_frame(&self, index: u16) -> Vec<u8> {
        let (mut source, mut destination) = (self.source, self.destination);
        let address = Host::numbered(300 + u32::from(index)).addr;
        match self.varied_field {
            0 => source.port = source.port.wrapping_add(index),
            1 => destination.port = destination.port.wrapping_add(index),
            2 => source.addr = address,
            3 => destination.addr = address,
            _ => {}
        }
        let payload = match self.payload_kind {
            0 => TransportPayload::bare(TcpFlags::SYN, 1, 0),
            1 => TransportPayload::Tcp {
                flags: TcpFlags(self.flags),
                seq: 2,
                ack: 2,
                payload: &self.bytes,
            },
            2 => TransportPayload::Udp(&self.bytes),
            3 => TransportPayload::Echo {
                reply: self.flags.is_multiple_of(2),
            },
            4 => TransportPayload::NeighborQuery,
            _ => TransportPayload::NeighborReply,
        };
        let mut bytes = frame(source, destination, payload);
        if let Some((index, byte)) = self.mutation {
            *index.get_mut(&mut bytes[12..]) = byte;
        }
        if self.has_vlan_tag {
            add_vlan_tag(bytes)
        } else {
            bytes
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 500,
        ..ProptestConfig::default()
    })]

    #[test]
    fn arbitrary_frames_block_no_other_device_and_earn_no_role(bursts in vec(generate_burst(), 1..30)) {
        let mut harness = start_site(PROTECT);
        for burst in &bursts {
            for index in 0..burst.frame_count {
                let bytes = burst.build_frame(index);
                harness.feed(LinkType::ETHERNET, &bytes, bytes.len());
                harness.advance_ms(5);
            }
            run_rounds(&mut harness, 1, 1000);
            for block in harness.engine.get_blocks() {
                prop_assert!(block.device.starts_with(&OFFENDER.mac.to_string()), "{}: {}", block.device, block.reason);
            }
            let offender = harness.device(OFFENDER);
            prop_assert_eq!((offender.role.as_str(), offender.protection), ("device", None));
        }
    }

    #[test]
    fn offender_is_contained_whatever_its_header_fields(
        hop_limit in 1..=255_u8,
        source_port in generate_port(),
        flags in any::<Option<u8>>(),
        first_byte in prop_oneof![Just(0x80), Just(0x47), any::<u8>()],
        is_flood in any::<bool>(),
    ) {
        let mut harness = start_site("");
        run_rounds(&mut harness, 10, 10_000);
        let source = Host { hop_limit, ..OFFENDER.with_port(source_port) };
        let bytes = [first_byte; 64];
        let payload = match flags {
            Some(flags) => TransportPayload::Tcp { flags: TcpFlags(flags), seq: 1, ack: 1, payload: &[] },
            None => TransportPayload::Udp(&bytes),
        };
        for step in 1..=500 {
            if is_flood {
                (0..50).for_each(|_| harness.send(source, DEVICES[0].with_port(9000), payload));
            } else {
                harness.send(source, DEVICES[0].with_port(step), payload);
            }
            harness.advance_ms(10);
        }
        harness.advance_ms(1000);
        prop_assert!(harness.device(OFFENDER).is_contained());
        prop_assert_eq!(harness.engine.get_blocks().len(), 1);
    }
}

#[test]
fn vlan_tag_or_address_claim_ends_no_quarantine() {
    let mut harness = start_site(PROTECT);
    harness
        .engine
        .quarantine(&OFFENDER.mac.to_string(), None, |_| Ok(()))
        .unwrap();
    let claimant = OFFENDER.at(Host::numbered(0x905).addr);
    let claim = frame(
        claimant,
        Host::BROADCAST.at(claimant.addr),
        TransportPayload::NeighborQuery,
    );
    for bytes in [claim.clone(), add_vlan_tag(claim)] {
        harness.feed(LinkType::ETHERNET, &bytes, bytes.len());
        run_rounds(&mut harness, 3, 10_000);
        let offender = harness.device(OFFENDER);
        assert_eq!(
            (offender.state, offender.protection),
            (State::Quarantined, None)
        );
    }
}

#[test]
fn server_role_expires_without_clients() {
    let mut harness = start_site("");
    assert_eq!(harness.device(SERVER).role, "infrastructure");
    for port in 30_000..30_000 + 26 * 6 {
        harness.connect(SERVER.with_port(port), ROUTER.remote(1).with_port(443));
        harness.advance_ms(600_000);
    }
    assert_eq!(harness.device(SERVER).role, "device");
}

#[test]
fn full_flow_table_does_not_hide_another_devices_scan() {
    let mut harness = start_site("max-devices = 64");
    for index in 0..300_000_u32 {
        let client = DEVICES[1].with_port(1024 + (index % 60_000) as u16);
        harness.connect(client, ROUTER.remote(index / 60_000).with_port(443));
    }
    run_port_scan(&mut harness, OFFENDER);
    assert_eq!(harness.device(OFFENDER).state, State::Quarantined);
}

#[test]
fn full_device_table_evicts_idle_macs() {
    let mut harness = start_site("max-devices = 64");
    for number in 1000..1200 {
        (0..3).for_each(|_| {
            harness.send(
                Host::numbered(number),
                ROUTER,
                TransportPayload::Echo { reply: false },
            )
        });
    }
    run_rounds(&mut harness, 12, 10_000);
    let scanner = Host::numbered(77);
    run_port_scan(&mut harness, scanner);
    assert!(harness.device(scanner).is_contained());
    assert!(harness.device(DEVICES[0]).packets > 50);
}
