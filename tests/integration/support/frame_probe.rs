//! Sends crafted frames from a test device, and detects which of them pass the gateway's port.

use std::net::IpAddr;

use edgetrust::packet::TcpFlags;
use edgetrust::simulate::frames::{Host, TransportPayload};
use pcap::{Active, Capture};

use super::engine_harness::frame;
use super::netns::Node;
use super::sleep_ms;

pub struct FrameProbe {
    sender: Capture<Active>,
    /// A promiscuous capture on the bridge sees local, routed and bridged frames.
    sniffer: Capture<Active>,
}

impl FrameProbe {
    pub fn new(device: &Node, gateway: &Node) -> Self {
        let open_sniffer = || {
            let capture = Capture::from_device("br0").unwrap();
            let capture = capture.promisc(true).immediate_mode(true).snaplen(256);
            capture.open().unwrap().setnonblock().unwrap()
        };
        Self {
            sender: device.open_raw_socket(),
            sniffer: gateway.run_in_namespace(open_sniffer),
        }
    }

    /// Sends `frames`, and returns the number that passed.
    pub fn count_passed(&mut self, frames: &[Vec<u8>]) -> usize {
        for frame in frames {
            self.sender.sendpacket(&frame[..]).unwrap();
        }
        sleep_ms(20);
        let mut passed_count = 0;
        while let Ok(packet) = self.sniffer.next_packet() {
            passed_count += usize::from(frames.iter().any(|frame| frame == packet.data));
        }
        passed_count
    }

    /// Asserts for each named frame whether it passes.
    #[track_caller]
    pub fn assert_passes(&mut self, expected: bool, cases: &[(&str, Vec<u8>)]) {
        let mut mismatches = Vec::new();
        for (name, frame) in cases {
            if self.count_passed(std::slice::from_ref(frame)) != usize::from(expected) {
                mismatches.push(name);
            }
        }
        assert!(
            mismatches.is_empty(),
            "expected passes={expected}: {mismatches:?}"
        );
    }
}

/// Returns the host with the MAC of `next_hop`, and `address` and `port`.
pub fn build_host(next_hop: &Node, address: IpAddr, port: u16) -> Host {
    next_hop.host().at(address.into()).with_port(port)
}

pub fn build_tcp(from: Host, to: Host, flags: TcpFlags) -> Vec<u8> {
    frame(from, to, TransportPayload::bare(flags, 1, 1))
}

pub fn build_udp(from: Host, to: Host) -> Vec<u8> {
    frame(from, to, TransportPayload::Udp(b"probe payload"))
}

/// Inserts a tag with VLAN id 7.
pub fn add_vlan_tag(mut frame: Vec<u8>) -> Vec<u8> {
    frame.splice(12..12, [0x81, 0, 0, 7]);
    frame
}
