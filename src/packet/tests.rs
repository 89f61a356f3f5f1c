//! Tests of the decoder across layers.

use super::*;
use crate::simulate::frames::{self, Host, TransportPayload};
use crate::types::time::Time;

const DEVICE: Host = Host::numbered(257).with_port(40_000);
const SERVER: Host = Host::numbered(2).with_port(5683);
const IP_OFFSET: usize = 14;
const TRANSPORT_OFFSET: usize = 34;

fn build_frame(from: Host, to: Host, payload: TransportPayload<'_>) -> Vec<u8> {
    let mut frame = Vec::new();
    frames::build(&mut frame, from, to, payload);
    frame
}

fn build_metadata(link: LinkType, wire_length: usize) -> FrameMetadata {
    FrameMetadata {
        time: Time::ZERO,
        link,
        port: InterfaceId(0),
        direction: Direction::Unknown,
        length: wire_length as u32,
    }
}

fn decode_frames(mut decoder: Decoder, link: LinkType, frames: &[Vec<u8>]) -> Batch {
    let mut batch = Batch::default();
    for frame in frames {
        batch.decode_copy(&mut decoder, build_metadata(link, frame.len()), frame);
    }
    batch
}

fn decode_ethernet(frames: &[Vec<u8>]) -> Batch {
    decode_frames(Decoder::default(), LinkType::ETHERNET, frames)
}

fn get_last_packet(batch: &Batch) -> PacketRef<'_> {
    batch.iter().next_back().unwrap()
}

/// Builds a fragment with the bytes at `range` of a 40-byte UDP datagram.
fn build_fragment(from: Host, id: u16, range: std::ops::Range<usize>, has_more: bool) -> Vec<u8> {
    let whole = build_frame(from, SERVER, TransportPayload::Udp(&[b'x'; 32]));
    let (headers, datagram) = whole.split_at(TRANSPORT_OFFSET);
    let total_length = 20 + range.len() as u16;
    let position = u16::from(has_more) << 13 | (range.start / 8) as u16;
    let mut frame = [headers, &datagram[range]].concat();
    let fields = [total_length, id, position].map(u16::to_be_bytes);
    frame[IP_OFFSET + 2..IP_OFFSET + 8].copy_from_slice(fields.as_flattened());
    frame
}

#[test]
fn both_directions_share_a_flow_key() {
    let payload = TransportPayload::Udp(b"x");
    let batch = decode_ethernet(&[
        build_frame(DEVICE, SERVER, payload),
        build_frame(SERVER, DEVICE, payload),
        build_frame(DEVICE.with_port(40_001), SERVER, payload),
    ]);
    let [request, response, other] = batch.packets() else {
        panic!("expected 3 packets");
    };
    assert_eq!(request.flow, response.flow);
    assert_ne!(request.from_lower, response.from_lower);
    assert_ne!(request.flow, other.flow);
}

#[test]
fn ethernet_padding_is_not_payload() {
    let mut frame = build_frame(DEVICE, SERVER, TransportPayload::Udp(b"21"));
    frame.resize(64, 0);
    let batch = decode_ethernet(&[frame]);
    assert_eq!(get_last_packet(&batch).payload(), b"21");
    assert_eq!(get_last_packet(&batch).payload_length, 2);
}

#[test]
fn truncation_keeps_wire_length_and_snap_length() {
    let frame = build_frame(DEVICE, SERVER, TransportPayload::Udp(&[1; 1000]));
    let metadata = build_metadata(LinkType::ETHERNET, frame.len());
    let mut batch = Batch::default();
    batch.decode_copy(&mut Decoder::default(), metadata, &frame[..50]);
    batch.decode_truncated(&mut Decoder::default(), metadata, &frame, |_, _| 300);
    let lengths = batch
        .iter()
        .map(|packet| (packet.payload().len(), packet.payload_length));
    assert_eq!(Vec::from_iter(lengths), [(8, 1000), (300, 1000)]);
}

#[test]
fn link_headers_are_skipped() {
    let frame = build_frame(DEVICE, SERVER, TransportPayload::Udp(b"x"));
    let with_macs = |rest: &[u8]| [&frame[..12], rest].concat();
    for (link, header) in [
        (LinkType::RAW, vec![]),
        (LinkType::NULL, vec![2, 0, 0, 0]),
        (LinkType::PPP, vec![0xff, 3, 0, 0x21]),
        (
            LinkType::SLL,
            vec![0, 0, 0, 1, 0, 6, 2, 0, 0, 0, 1, 1, 0, 0, 8, 0],
        ),
        (LinkType::ETHERNET, with_macs(&[0x81, 0, 0, 20, 8, 0])),
        (LinkType::ETHERNET, with_macs(&[0x88, 0x47, 0, 1, 1, 64])),
        (
            LinkType::ETHERNET,
            with_macs(&[0x88, 0x64, 0x11, 0, 0, 1, 0, 31, 0, 0x21]),
        ),
    ] {
        let bytes = [&header, &frame[IP_OFFSET..]].concat();
        let batch = decode_frames(Decoder::default(), link, &[bytes]);
        let packet = get_last_packet(&batch);
        assert_eq!(
            (packet.src, packet.payload()),
            (DEVICE.addr, &b"x"[..]),
            "{header:?}"
        );
    }
}

#[test]
fn tunnel_is_decapsulated_only_between_peers() {
    let peers = (Host::numbered(3), Host::numbered(4));
    let mut frame = Vec::new();
    let inner = (DEVICE, SERVER, TransportPayload::Udp(b"x"));
    frames::build_in_gtp(&mut frame, peers, 77, true, inner);
    for (subnet, expected_src, expected_teid) in [
        ("10.0.0.0/24", DEVICE.addr, Some(77)),
        ("10.0.0.4", peers.0.addr, None),
    ] {
        let decoder = Decoder::new(vec![subnet.parse().unwrap()]);
        let batch = decode_frames(decoder, LinkType::ETHERNET, &[frame.clone()]);
        let packet = get_last_packet(&batch);
        let teid = packet
            .tunnel()
            .and_then(|tunnel| tunnel.gtp)
            .map(|gtp| gtp.teid);
        assert_eq!((packet.src, teid), (expected_src, expected_teid));
    }
}

#[test]
fn fragments_are_reassembled_in_any_order() {
    let batch = decode_ethernet(&[
        build_fragment(DEVICE, 1, 24..40, false),
        build_fragment(DEVICE, 1, 0..16, true),
        build_fragment(DEVICE, 1, 16..24, true),
    ]);
    assert_eq!(batch.packets()[1].kind, PacketKind::OtherIp);
    assert_eq!(get_last_packet(&batch).payload(), [b'x'; 32]);
}

#[test]
fn fragment_from_another_mac_does_not_complete_datagram() {
    let batch = decode_ethernet(&[
        build_fragment(DEVICE, 1, 0..16, true),
        build_fragment(Host::numbered(9).at(DEVICE.addr), 1, 16..40, false),
    ]);
    assert_eq!(get_last_packet(&batch).kind, PacketKind::OtherIp);
}

#[test]
fn fragments_with_a_hole_are_not_a_datagram() {
    let batch = decode_ethernet(&[
        build_fragment(DEVICE, 1, 0..16, true),
        build_fragment(DEVICE, 1, 32..40, true),
        build_fragment(DEVICE, 1, 24..32, false),
    ]);
    assert_eq!(get_last_packet(&batch).kind, PacketKind::OtherIp);
}

#[test]
fn fragment_flood_does_not_evict_other_senders() {
    let mut frames = vec![build_fragment(DEVICE, 1, 0..16, true)];
    for id in 0..500 {
        let forged = Host::numbered(9).at(Addr::v4(id.into()));
        frames.push(build_fragment(forged, id, 0..16, true));
    }
    frames.push(build_fragment(DEVICE, 1, 16..40, false));
    assert_eq!(
        get_last_packet(&decode_ethernet(&frames)).kind,
        PacketKind::Udp
    );
}

#[test]
fn tcp_header_fields_are_decoded() {
    let segment = TransportPayload::bare(TcpFlags::SYN_ACK, 7, 9);
    let batch = decode_ethernet(&[build_frame(DEVICE, SERVER, segment)]);
    let packet = get_last_packet(&batch);
    assert_eq!(
        (packet.flags, packet.seq, packet.ack),
        (TcpFlags::SYN_ACK, 7, 9)
    );
}

/// Builds a frame with an ICMP or ICMPv6 `message`, by overwriting a UDP datagram.
fn build_icmp_frame(from: Host, to: Host, message: &[u8]) -> Vec<u8> {
    let mut frame = build_frame(from, to, TransportPayload::Udp(&message[8..]));
    let (protocol_offset, protocol) = if from.addr.is_v4() { (9, 1) } else { (6, 58) };
    frame[IP_OFFSET + protocol_offset] = protocol;
    frame.truncate(frame.len() - message.len());
    [&frame, message].concat()
}

#[test]
fn unreachable_message_has_flow_key_of_quoted_packet() {
    for (device, server, icmp_type, quoted_bytes) in [
        (DEVICE, SERVER, 3, 28),
        (DEVICE.at_v6(1), SERVER.at_v6(2), 1, 48),
    ] {
        for payload in [
            TransportPayload::bare(TcpFlags::SYN, 1, 0),
            TransportPayload::Udp(b"x"),
            TransportPayload::Echo { reply: false },
        ] {
            let request = build_frame(device, server, payload);
            let header = [icmp_type, 1, 0, 0, 0, 0, 0, 0];
            let message = [&header, &request[IP_OFFSET..][..quoted_bytes]].concat();
            let batch = decode_ethernet(&[request, build_icmp_frame(server, device, &message)]);
            let quoted = get_last_packet(&batch).parse_quoted_packet().unwrap();
            let request = &batch.packets()[0];
            assert_eq!(
                (quoted.flow, quoted.from_lower),
                (request.flow, request.from_lower)
            );
            assert_eq!((quoted.dst, quoted.icmp_code), (server.addr, 1));
        }
    }
}

#[test]
fn router_advertisement_has_lifetime() {
    let message = [134, 0, 0, 0, 64, 0, 0, 90, 0, 0, 0, 0, 0, 0, 0, 0];
    let batch = decode_ethernet(&[build_icmp_frame(SERVER.at_v6(2), DEVICE.at_v6(1), &message)]);
    let lifetime = get_last_packet(&batch).get_router_lifetime();
    assert_eq!(lifetime, Some(std::time::Duration::from_secs(90)));
}
