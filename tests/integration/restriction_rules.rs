//! The nftables rules for restrictions, given directly to the enforcer in a real kernel.

use std::net::IpAddr;
use std::sync::mpsc::{self, Receiver};

use edgetrust::enforce::{BackendKind, BackendStatus, DesiredState, Enforcer, Network, Port};
use edgetrust::engine::{Block, Target};
use edgetrust::packet::TcpFlags;
use edgetrust::platform::clock::get_uptime;
use edgetrust::policy::{DefaultAction, Restriction, Rule};
use edgetrust::simulate::frames::{self, Host, TransportPayload};
use edgetrust::types::device_id::DeviceId;
use edgetrust::types::endpoint::EndpointDirection::{self, In, Out};
use edgetrust::types::endpoint::Transport::{self, Icmp, Tcp, Udp};

use crate::support::engine_harness::frame;
use crate::support::frame_probe::{FrameProbe, add_vlan_tag, build_host, build_tcp, build_udp};
use crate::support::netns::Node;
use crate::support::{sleep_ms, wait_until};

const TEID: u32 = 0x101;
const SYN: TransportPayload<'_> = TransportPayload::bare(TcpFlags::SYN, 1, 0);
const ACK: TransportPayload<'_> = TransportPayload::bare(TcpFlags::ACK, 1, 1);
const DATAGRAM: TransportPayload<'_> = TransportPayload::Udp(b"probe payload");

/// A gateway with a routed server, and a device and a neighbor on its bridge.
struct Site {
    gateway: Node,
    server: Node,
    device: Node,
    neighbor: Node,
    enforcer: Enforcer,
    statuses: Receiver<BackendStatus>,
}

impl Site {
    fn new() -> Self {
        let gateway = Node::gateway();
        let server = gateway.attach_uplink();
        let device = gateway.attach_device(10);
        let neighbor = gateway.attach_device(11);
        let desired = DesiredState {
            enforce: true,
            network: Network {
                ports: vec![Port {
                    index: 1,
                    name: "p10".into(),
                }],
                gateway_addresses: vec![gateway.v4.into(), gateway.v6.into()],
                gateway_macs: vec![gateway.host().mac],
                ..Network::default()
            },
            ..DesiredState::default()
        };
        let (sender, statuses) = mpsc::channel();
        let on_status = move |backend, status| {
            if backend == BackendKind::Nftables {
                let _ = sender.send(status);
            }
        };
        let enforcer = gateway.run_in_namespace(|| Enforcer::start(desired, on_status).unwrap());
        Self {
            gateway,
            server,
            device,
            neighbor,
            enforcer,
            statuses,
        }
    }

    /// Makes `restriction` of `target` the only block, and waits for its confirmation.
    fn apply_restriction(&mut self, target: Target, restriction: Restriction) {
        let block = Block {
            other_tunnels: Vec::new(),
            imsi: None,
            id: DeviceId::from_index(1),
            device: "device".into(),
            target,
            interface: Some("p10".into()),
            everywhere: false,
            addresses: vec![self.device.v4.into(), self.device.v6.into()],
            is_encapsulated: false,
            has_packets: true,
            reason: String::new(),
            restriction: Some(restriction),
        };
        let mut desired = self.enforcer.get_desired_state().clone();
        desired.blocks = vec![block.clone()];
        self.enforcer.set_desired_state(desired);
        let revision = self.enforcer.get_revision();
        let status = self
            .statuses
            .iter()
            .find(|status| status.revision == revision)
            .unwrap();
        assert!(
            status.is_confirmed(&block) && status.repair_count == 0,
            "{status:?}"
        );
    }

    fn restrict_mac(&mut self, restriction: Restriction) {
        self.apply_restriction(Target::Mac(self.device.host().mac), restriction);
    }

    /// Returns each kind of target for the device at `address`.
    fn get_targets(&self, address: IpAddr) -> [Target; 4] {
        let to_tunnel = |receiver: IpAddr| Target::Tunnel {
            receiver: receiver.into(),
            teid: TEID,
        };
        [
            Target::Mac(self.device.host().mac),
            Target::Address(address.into()),
            to_tunnel(self.gateway.v4),
            to_tunnel(self.gateway.v6),
        ]
    }

    /// Builds a packet of the device, inside a tunnel if `target` is one.
    fn build_packet(
        &self,
        target: Target,
        source_port: u16,
        to: (IpAddr, u16),
        payload: TransportPayload<'_>,
    ) -> Vec<u8> {
        let get_source = |is_v4| {
            if is_v4 {
                self.device.v4
            } else {
                self.device.v6
            }
        };
        let from = build_host(&self.device, get_source(to.0.is_ipv4()), source_port);
        let to = build_host(&self.gateway, to.0, to.1);
        let Target::Tunnel { receiver, teid } = target else {
            return frame(from, to, payload);
        };
        let carriers = (
            build_host(&self.device, get_source(receiver.is_v4()), 0),
            self.gateway.host().at(receiver),
        );
        let mut bytes = Vec::new();
        frames::build_in_gtp(
            &mut bytes,
            carriers,
            teid,
            receiver.is_v4(),
            (from, to, payload),
        );
        bytes
    }
}

fn build_rule(
    peer: Option<IpAddr>,
    transport: Transport,
    port: Option<u16>,
    direction: EndpointDirection,
) -> Rule {
    Rule {
        peer: peer.map(Into::into),
        transport,
        port,
        direction,
        max_packets_per_second: None,
    }
}

fn build_restriction(allowed: Vec<Rule>, default: DefaultAction) -> Restriction {
    Restriction {
        allowed,
        allowed_subnets: Vec::new(),
        denied: Vec::new(),
        neighbors: Vec::new(),
        default,
    }
}

#[rustfmt::skip]
#[test]
#[ignore = "needs root"]
fn rules_apply_to_every_target_kind_and_family() {
    let mut site = Site::new();
    let mut probe = FrameProbe::new(&site.device, &site.gateway);
    for (own, known, other, subnet) in [
        (site.device.v4, site.server.v4, site.gateway.v4, "10.77.0.0/24"),
        (site.device.v6, site.server.v6, site.gateway.v6, "fd77::/64"),
    ] {
        for target in site.get_targets(own) {
            eprintln!("{target:?} to {known}");
            let allowed = vec![
                build_rule(Some(known), Tcp, Some(1883), Out),
                build_rule(None, Udp, Some(123), Out),
                build_rule(None, Tcp, Some(80), In),
                build_rule(Some(known), Icmp, None, Out),
            ];
            let mut restriction = build_restriction(allowed, DefaultAction::Drop);
            site.apply_restriction(target, restriction.clone());
            let build = |source_port, to, payload| site.build_packet(target, source_port, to, payload);
            let echo = TransportPayload::Echo { reply: false };
            probe.assert_passes(true, &[
                ("known endpoint", build(4000, (known, 1883), SYN)),
                ("known endpoint, tagged", add_vlan_tag(build(4000, (known, 1883), ACK))),
                ("known port", build(4000, (other, 123), DATAGRAM)),
                ("response to a client", build(80, (other, 5000), ACK)),
                ("echo", build(0, (known, 0), echo)),
            ]);
            let to_other = [("other peer", build(4000, (other, 1883), SYN))];
            let to_other_port = [("other port", build(4000, (known, 23), SYN))];
            probe.assert_passes(false, &to_other);
            probe.assert_passes(false, &to_other_port);
            probe.assert_passes(false, &[
                ("other transport", build(4000, (known, 1883), DATAGRAM)),
                ("SYN from the service port", build(80, (other, 23), SYN)),
                ("known port as the source", build(123, (other, 5000), DATAGRAM)),
                ("echo to another peer", build(0, (other, 0), echo)),
            ]);
            restriction.allowed_subnets.push(subnet.parse().unwrap());
            site.apply_restriction(target, restriction);
            probe.assert_passes(true, &to_other);
            probe.assert_passes(false, &to_other_port);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn throttle_and_rate_limit_bound_new_destinations_and_floods() {
    let mut site = Site::new();
    let mut probe = FrameProbe::new(&site.device, &site.gateway);
    let server = site.server.v4;
    let mut limited = build_rule(Some(server), Udp, Some(5683), Out);
    limited.max_packets_per_second = Some(20);
    let mut restriction = build_restriction(vec![limited], DefaultAction::Throttle);
    restriction
        .denied
        .push(build_rule(None, Tcp, Some(23), Out));
    for target in &site.get_targets(site.device.v4)[..3] {
        site.apply_restriction(*target, restriction.clone());
        let build = |port, payload| site.build_packet(*target, 4000, (server, port), payload);
        probe.assert_passes(false, &[("denied port", build(23, SYN))]);
        let scan = Vec::from_iter((1000..1200).map(|port| build(port, SYN)));
        let flood = vec![build(5683, DATAGRAM); 200];
        for (frames, burst, rate) in [(&scan, 5, 1.0), (&flood, 20, 20.0)] {
            let started_at = get_uptime();
            let passed_count = probe.count_passed(frames);
            let refill_count = (rate * get_uptime().since(started_at).as_secs_f64()).ceil();
            let expected = burst..=burst + refill_count as usize;
            assert!(
                expected.contains(&passed_count),
                "{target:?}: {passed_count}"
            );
        }
        let admitted = vec![build(1000, ACK); 50];
        assert_eq!(probe.count_passed(&admitted), 50, "{target:?}");
    }
}

#[rustfmt::skip]
#[test]
#[ignore = "needs root"]
fn restricted_device_resolves_only_known_neighbors_and_claims_only_its_own_addresses() {
    use TransportPayload::{NeighborQuery, NeighborReply};
    let mut site = Site::new();
    let stranger = site.gateway.attach_device(12);
    let mut restriction = build_restriction(vec![build_rule(None, Icmp, None, Out), build_rule(None, Icmp, None, In)], DefaultAction::Drop);
    restriction.neighbors = vec![site.neighbor.v4.into(), site.neighbor.v6.into()];
    site.restrict_mac(restriction);
    let Site { gateway, device, neighbor, server, .. } = &site;
    device.run("ip neighbour flush all");
    assert!(!device.can_ping(stranger.v4) && !device.can_ping(stranger.v6));
    for address in [neighbor.v4, neighbor.v6, server.v4, server.v6] {
        wait_until("a known neighbor is resolved", || device.can_ping(address));
    }
    for address in [device.v4, device.v6] {
        wait_until("the device answers for its address", || stranger.can_ping(address));
    }
    let from = |address| build_host(device, address, 68);
    let to = |address| build_host(neighbor, address, 67);
    let mut probe = FrameProbe::new(device, gateway);
    probe.assert_passes(true, &[("DHCP", build_udp(from(device.v4), gateway.host().with_port(67)))]);
    probe.assert_passes(false, &[
        ("ARP reply as the gateway", frame(from(gateway.v4), to(neighbor.v4), NeighborReply)),
        ("ARP request as the gateway", frame(from(gateway.v4), to(neighbor.v4), NeighborQuery)),
        ("advertisement as the gateway", frame(from(gateway.v6), to(neighbor.v6), NeighborReply)),
        ("advertisement past the uplink", frame(from(device.v6), to(server.v6), NeighborReply)),
        ("SSH", build_tcp(device.host(), Host { port: 22, ..gateway.host() }, TcpFlags::SYN)),
    ]);
}

#[test]
#[ignore = "needs root"]
fn fragments_pass_only_with_an_allowed_first_fragment() {
    let mut site = Site::new();
    let allowed = vec![build_rule(None, Udp, Some(5683), Out)];
    wait_until("IPv6 is routed", || site.device.can_ping(site.server.v6));
    site.restrict_mac(build_restriction(allowed, DefaultAction::Drop));
    let count_received = || {
        let path = "/sys/class/net/br0/statistics/rx_bytes";
        site.gateway
            .run(&format!("cat {path}"))
            .trim()
            .parse::<u64>()
            .unwrap()
    };
    let client = site
        .device
        .run_in_namespace(|| std::net::UdpSocket::bind("[::]:0").unwrap());
    let server = site
        .server
        .run_in_namespace(|| std::net::UdpSocket::bind("[::]:5683").unwrap());
    server.set_nonblocking(true).unwrap();
    for address in [site.server.v4, site.server.v6] {
        wait_until("a large datagram arrives", || {
            client.send_to(&[0; 4000], (address, 5683)).unwrap();
            sleep_ms(20);
            server
                .recv(&mut [0; 8000])
                .is_ok_and(|length| length == 4000)
        });
        let bytes_before = count_received();
        client.send_to(&[0; 8000], (address, 5684)).unwrap();
        assert!(count_received() - bytes_before < 1000, "{address}");
    }
}
