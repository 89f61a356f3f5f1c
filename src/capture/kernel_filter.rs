//! The socket filter that selects frames, and truncates bulk data before the kernel copies it.
//!
//! One download would otherwise fill the ring with merged 64 KB frames. The filter has no flow
//! state, so it truncates only long TCP and UDP frames, by their ports and first payload bytes.

use libc::{
    BPF_ABS, BPF_ADD, BPF_ALU, BPF_AND, BPF_B, BPF_H, BPF_IMM, BPF_IND, BPF_JEQ, BPF_JGE, BPF_JGT,
    BPF_JSET, BPF_LD, BPF_LDX, BPF_LEN, BPF_LSH, BPF_MISC, BPF_RET, BPF_RSH, BPF_TAX, BPF_TXA,
    BPF_W, BPF_X,
};
use socket2::SockFilter;

use super::bpf::{Assembler, Label};
use crate::config;
use crate::packet::{Direction, LinkType};
use crate::protocol::SnapPolicy;
use crate::types::ports;

/// The snap length of a frame that is not truncated.
pub const MAX_FRAME_BYTES: u32 = 65_535 + 64;
/// A shorter frame is never truncated.
const MIN_BULK_FRAME_BYTES: u32 = 1200;
/// Ethernet with a VLAN tag, and the longest IPv4 and TCP headers.
const MAX_HEADER_BYTES: u32 = 18 + 60 + 60;
/// With more ranges of interface indices than this, the filter selects by link type only, which
/// keeps it within the kernel's size limit.
const MAX_INTERFACE_RANGES: usize = 128;
/// With more ports than this, nothing is truncated, for the same reason.
const MAX_WHOLE_PAYLOAD_PORTS: usize = 128;

const ETHER_TYPE_OFFSET: u32 = 12;
const ETHERNET_HEADER_BYTES: u32 = 14;
const VLAN_TAG_BYTES: u32 = 4;
const IPV4_FRAGMENT_OFFSET: u32 = 6;
/// The more-fragments flag and the fragment offset.
const IPV4_FRAGMENT_MASK: u32 = 0x3fff;
const IPV4_PROTOCOL_OFFSET: u32 = 9;
const IPV6_NEXT_HEADER_OFFSET: u32 = 6;
const IPV6_HEADER_BYTES: u32 = 40;
const DESTINATION_PORT_OFFSET: u32 = 2;
const TCP_DATA_OFFSET: u32 = 12;
const UDP_HEADER_BYTES: u32 = 8;
const TLS_HANDSHAKE: u32 = 0x1603;
const TLS_APPLICATION_DATA: u32 = 0x1703;
const QUIC_LONG_HEADER: u32 = 0x80;
const NON_ASCII_BITS: u32 = 0x8080_8080;

/// The frames that a filter accepts.
#[derive(Clone, Copy)]
pub enum Selection<'a> {
    /// One direction of the interface that the socket is bound to.
    Direction(Direction),
    /// Both directions of the Ethernet interfaces with these sorted indices.
    Interfaces(&'a [u32]),
}

/// The ends of the program, by the number of bytes that they keep.
#[derive(Clone, Copy)]
struct Outcomes {
    keep_whole: Label,
    keep_message_head: Label,
    keep_headers: Label,
}

/// Builds the filter for frames of `link`. With `has_tunnel_peers`, tunnels are not truncated.
pub fn build_filter(
    selection: Selection<'_>,
    link: LinkType,
    readings: &config::Readings,
    has_tunnel_peers: bool,
) -> Vec<SockFilter> {
    let mut whole_ports = SnapPolicy::get_whole_payload_ports(readings);
    if has_tunnel_peers {
        whole_ports.extend((1..=u16::MAX).filter(|&port| ports::is_tunnel_port(port)));
    }
    let mut program = Assembler::default();
    let outcomes = Outcomes {
        keep_whole: program.create_label(),
        keep_message_head: program.create_label(),
        keep_headers: program.create_label(),
    };
    let is_ethernet = link == LinkType::ETHERNET;
    let is_raw_ip = [LinkType::RAW, LinkType::RAW_LINUX].contains(&link);
    let head_bytes = MAX_HEADER_BYTES + SnapPolicy::get_max_bounded_length() as u32;
    emit_selection(&mut program, selection);
    if (is_ethernet || is_raw_ip) && whole_ports.len() <= MAX_WHOLE_PAYLOAD_PORTS {
        program.emit(BPF_LD | BPF_W | BPF_LEN, 0);
        program.jump_unless(BPF_JGE, MIN_BULK_FRAME_BYTES, outcomes.keep_whole);
        let (tcp, udp) = emit_header_parsing(&mut program, is_ethernet, outcomes.keep_whole);
        program.bind_label(tcp);
        emit_port_checks(&mut program, &whole_ports, outcomes.keep_whole);
        emit_tcp_checks(&mut program, head_bytes, outcomes);
        program.bind_label(udp);
        emit_port_checks(&mut program, &whole_ports, outcomes.keep_whole);
        program.emit(BPF_LD | BPF_B | BPF_IND, UDP_HEADER_BYTES);
        program.jump_if(BPF_JSET, QUIC_LONG_HEADER, outcomes.keep_message_head);
        emit_text_check(&mut program, UDP_HEADER_BYTES, outcomes);
    }
    for (label, length) in [
        (outcomes.keep_whole, MAX_FRAME_BYTES),
        (outcomes.keep_message_head, head_bytes),
        (
            outcomes.keep_headers,
            MAX_HEADER_BYTES + SnapPolicy::MIN_LENGTH as u32,
        ),
    ] {
        program.bind_label(label);
        program.emit(BPF_RET, length);
    }
    program.finish()
}

/// libpcap's own direction filter would lose the first block, which it filters again in user space.
fn emit_selection(program: &mut Assembler, selection: Selection<'_>) {
    let selected = program.create_label();
    let outgoing = libc::PACKET_OUTGOING.into();
    match selection {
        Selection::Direction(direction) => {
            load_metadata(program, libc::SKF_AD_PKTTYPE);
            if direction == Direction::Out {
                program.jump_if(BPF_JEQ, outgoing, selected);
            } else {
                program.jump_unless(BPF_JEQ, outgoing, selected);
            }
        }
        Selection::Interfaces(indices) => {
            let ranges: Vec<&[u32]> = indices.chunk_by(|left, right| left + 1 == *right).collect();
            let rejected = program.create_label();
            if ranges.len() > MAX_INTERFACE_RANGES {
                load_metadata(program, libc::SKF_AD_HATYPE);
                program.jump_if(BPF_JEQ, libc::ARPHRD_ETHER.into(), selected);
            } else {
                load_metadata(program, libc::SKF_AD_IFINDEX);
                for range in ranges {
                    program.jump_unless(BPF_JGE, range[0], rejected);
                    program.jump_unless(BPF_JGT, range[range.len() - 1], selected);
                }
            }
            program.bind_label(rejected);
        }
    }
    program.emit(BPF_RET, 0);
    program.bind_label(selected);
}

/// Returns the labels that are reached for TCP and UDP, with the transport header's offset in the
/// index register. Fragments and other packets go to `other`.
fn emit_header_parsing(program: &mut Assembler, is_ethernet: bool, other: Label) -> (Label, Label) {
    let [ipv4, ipv6, tcp, udp] = [(); 4].map(|()| program.create_label());
    if is_ethernet {
        for tag_bytes in [0, VLAN_TAG_BYTES] {
            program.emit(BPF_LDX | BPF_IMM, ETHERNET_HEADER_BYTES + tag_bytes);
            program.emit(BPF_LD | BPF_H | BPF_ABS, ETHER_TYPE_OFFSET + tag_bytes);
            program.jump_if(BPF_JEQ, libc::ETH_P_IP as u32, ipv4);
            program.jump_if(BPF_JEQ, libc::ETH_P_IPV6 as u32, ipv6);
            program.jump_unless(BPF_JEQ, libc::ETH_P_8021Q as u32, other);
        }
    } else {
        program.emit(BPF_LDX | BPF_IMM, 0);
        load_metadata(program, libc::SKF_AD_PROTOCOL);
        program.jump_if(BPF_JEQ, libc::ETH_P_IP as u32, ipv4);
        program.jump_if(BPF_JEQ, libc::ETH_P_IPV6 as u32, ipv6);
    }
    program.jump(other);

    let dispatch = program.create_label();
    program.bind_label(ipv4);
    program.emit(BPF_LD | BPF_H | BPF_IND, IPV4_FRAGMENT_OFFSET);
    program.jump_if(BPF_JSET, IPV4_FRAGMENT_MASK, other);
    program.emit(BPF_LD | BPF_B | BPF_IND, IPV4_PROTOCOL_OFFSET);
    program.emit(libc::BPF_ST, 0);
    // The low four bits of the first byte are the header length in 32-bit words.
    program.emit(BPF_LD | BPF_B | BPF_IND, 0);
    program.emit(BPF_ALU | BPF_AND, 0x0f);
    program.emit(BPF_ALU | BPF_LSH, 2);
    program.emit(BPF_ALU | BPF_ADD | BPF_X, 0);
    program.jump(dispatch);

    program.bind_label(ipv6);
    program.emit(BPF_LD | BPF_B | BPF_IND, IPV6_NEXT_HEADER_OFFSET);
    program.emit(libc::BPF_ST, 0);
    program.emit(BPF_MISC | BPF_TXA, 0);
    program.emit(BPF_ALU | BPF_ADD, IPV6_HEADER_BYTES);

    // The accumulator has the transport header's offset, and scratch word 0 has the protocol.
    program.bind_label(dispatch);
    program.emit(BPF_MISC | BPF_TAX, 0);
    program.emit(BPF_LD | libc::BPF_MEM, 0);
    program.jump_if(BPF_JEQ, libc::IPPROTO_TCP as u32, tcp);
    program.jump_if(BPF_JEQ, libc::IPPROTO_UDP as u32, udp);
    program.jump(other);
    (tcp, udp)
}

fn emit_port_checks(program: &mut Assembler, ports: &[u16], on_match: Label) {
    for offset in [0, DESTINATION_PORT_OFFSET] {
        program.emit(BPF_LD | BPF_H | BPF_IND, offset);
        for &port in ports {
            program.jump_if(BPF_JEQ, port.into(), on_match);
        }
    }
}

fn emit_tcp_checks(program: &mut Assembler, head_bytes: u32, outcomes: Outcomes) {
    // A received segment may continue a ClientHello, which starts with arbitrary bytes.
    let check_payload = program.create_label();
    load_metadata(program, libc::SKF_AD_PKTTYPE);
    program.jump_if(BPF_JEQ, libc::PACKET_OUTGOING.into(), check_payload);
    program.emit(BPF_LD | BPF_W | BPF_LEN, 0);
    program.jump_unless(BPF_JGT, head_bytes, outcomes.keep_whole);

    // The high four bits of this byte are the header length in 32-bit words.
    program.bind_label(check_payload);
    program.emit(BPF_LD | BPF_B | BPF_IND, TCP_DATA_OFFSET);
    program.emit(BPF_ALU | BPF_AND, 0xf0);
    program.emit(BPF_ALU | BPF_RSH, 2);
    program.emit(BPF_ALU | BPF_ADD | BPF_X, 0);
    program.emit(BPF_MISC | BPF_TAX, 0);
    program.emit(BPF_LD | BPF_H | BPF_IND, 0);
    program.jump_if(BPF_JEQ, TLS_HANDSHAKE, outcomes.keep_whole);
    program.jump_if(BPF_JEQ, TLS_APPLICATION_DATA, outcomes.keep_headers);
    emit_text_check(program, 0, outcomes);
}

/// Keeps the head of a payload that may be a message of a text protocol, such as HTTP.
fn emit_text_check(program: &mut Assembler, payload_offset: u32, outcomes: Outcomes) {
    program.emit(BPF_LD | BPF_W | BPF_IND, payload_offset);
    program.jump_if(BPF_JSET, NON_ASCII_BITS, outcomes.keep_headers);
    program.jump_if(BPF_JEQ, 0, outcomes.keep_headers);
    program.jump(outcomes.keep_message_head);
}

fn load_metadata(program: &mut Assembler, field: libc::c_int) {
    program.emit(BPF_LD | BPF_W | BPF_ABS, (libc::SKF_AD_OFF + field) as u32);
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;
    use crate::packet::TcpFlags;
    use crate::simulate::frames::{self, Host, TransportPayload};

    const PAYLOAD_BYTES: usize = 20_000;

    /// Returns how many payload bytes the kernel keeps of a received frame.
    fn count_kept_bytes(
        hosts: (Host, Host),
        transport: TransportPayload<'_>,
        payload_length: usize,
        is_tagged: bool,
    ) -> usize {
        let mut frame = Vec::new();
        frames::build(&mut frame, hosts.0, hosts.1, transport);
        if is_tagged {
            frame.splice(12..12, [0x81, 0, 0, 7]);
        }
        let selection = Selection::Direction(Direction::In);
        let filter = build_filter(selection, LinkType::ETHERNET, &Default::default(), true);
        let (sender, receiver) = UnixDatagram::pair().unwrap();
        socket2::SockRef::from(&receiver)
            .attach_filter(&filter)
            .unwrap();
        receiver.set_nonblocking(true).unwrap();
        sender.send(&frame).unwrap();
        receiver.recv(&mut vec![0; frame.len()]).unwrap() - (frame.len() - payload_length)
    }

    #[test]
    fn filter_keeps_what_the_parsers_need_and_truncates_bulk_data() {
        let headers_only = SnapPolicy::MIN_LENGTH..256;
        let head = SnapPolicy::get_max_bounded_length()..PAYLOAD_BYTES / 2;
        let whole = PAYLOAD_BYTES..PAYLOAD_BYTES + 1;
        for (is_tcp, port, prefix, length, expected) in [
            (true, 5201, &b"\x9c\x01"[..], PAYLOAD_BYTES, &headers_only),
            (true, 5201, b"\0\0\0\0", PAYLOAD_BYTES, &headers_only),
            (true, 443, b"\x17\x03\x03\x40", PAYLOAD_BYTES, &headers_only),
            (true, 8443, b"\x16\x03\x01", PAYLOAD_BYTES, &whole),
            (true, 8443, b"\x9c\x01", 2900, &(2900..2901)),
            (true, 8080, b"POST /", PAYLOAD_BYTES, &head),
            (true, ports::MQTT, b"\x9c\x01", PAYLOAD_BYTES, &whole),
            (true, ports::DNS, b"\x9c\x01", PAYLOAD_BYTES, &whole),
            (false, 443, b"\x41\x9c", 1400, &headers_only),
            (false, 443, b"\xc3\0\0\0\x01", PAYLOAD_BYTES, &head),
            (false, ports::GTP_U, b"\x30\xff", PAYLOAD_BYTES, &whole),
            (false, ports::COAP, b"\x50\x9c", PAYLOAD_BYTES, &whole),
        ] {
            let mut payload = prefix.to_vec();
            payload.resize(length, 0xaa);
            let transport = if is_tcp {
                TransportPayload::Tcp {
                    flags: TcpFlags::ACK,
                    seq: 1,
                    ack: 1,
                    payload: &payload,
                }
            } else {
                TransportPayload::Udp(&payload)
            };
            let client = Host::numbered(257).with_port(40_000);
            let server = Host::numbered(2).with_port(port);
            for (hosts, is_tagged) in [
                ((client, server), false),
                ((server, client), true),
                ((client.at_v6(257), server.at_v6(2)), false),
            ] {
                let kept_bytes = count_kept_bytes(hosts, transport, length, is_tagged);
                assert!(
                    expected.contains(&kept_bytes),
                    "{port} {prefix:?}: {kept_bytes}"
                );
            }
        }
    }
}
