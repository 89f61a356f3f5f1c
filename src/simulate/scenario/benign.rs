//! Benign traffic that resembles an attack, and behaviour that should only alert.

use std::time::Duration;

use rand::RngExt;

use super::attacks::{SYN, get_unassigned_host, send_probe};
use super::{Scenario, ScenarioBuilder};
use crate::packet::TcpFlags;
use crate::simulate::frames::{Host, TransportPayload};
use crate::simulate::messages::{NTP_REQUEST, NTP_RESPONSE};
use crate::simulate::network::{Connection, LATENCY, Network, ROUTER, SERVER};
use crate::simulate::simulation::Truth;
use crate::types::time::Time;

const NTP: (TransportPayload<'_>, TransportPayload<'_>) = (
    TransportPayload::Udp(&NTP_REQUEST),
    TransportPayload::Udp(&NTP_RESPONSE),
);

impl ScenarioBuilder<'_> {
    pub(super) fn add_benign_traffic(&mut self) {
        match self.plan.scenario {
            Scenario::Poller => self.add_poller(),
            Scenario::DuplicateAddress | Scenario::DhcpReuse | Scenario::Failover => {
                self.add_shared_address()
            }
            Scenario::AddressRotation => self.add_address_rotation(),
            Scenario::ProxyArp => self.add_proxy_arp(),
            Scenario::Cameras | Scenario::OneWayVideo | Scenario::FirmwareDownload => {
                self.add_bulk_transfers()
            }
            Scenario::OneWayTap => self.add_one_way_tap(),
            Scenario::JumpyQuantities => self.add_unconstrained_quantities(),
            Scenario::ModbusNoise => self.add_modbus_noise(),
            Scenario::SelectiveServer | Scenario::OverloadedServer => self.add_unreliable_server(),
            Scenario::BusyRouter => self.add_busy_router(),
            _ => {}
        }
    }

    fn add_benign_host(&mut self) -> Host {
        let host = self.simulation.add_host();
        self.label_harmless(host);
        host
    }

    /// Polls 500 unreachable targets each minute, with one pause for a restart.
    fn add_poller(&mut self) {
        let poller = self.add_benign_host();
        let start = self.simulation.span.start + Duration::from_secs(7);
        let restart = self.sample_event_span(90);
        self.simulation.repeat(
            start..self.simulation.span.end,
            100.0,
            move |time, n, net| {
                if n % 6000 < 500 && !restart.contains(&time) {
                    send_probe(
                        net,
                        time,
                        poller,
                        get_unassigned_host(n % 6000).with_port(502),
                        SYN,
                    );
                }
            },
        );
    }

    /// Two hosts use one address, simultaneously or in sequence.
    fn add_shared_address(&mut self) {
        let scenario = self.plan.scenario;
        let hosts = [self.add_benign_host(), self.add_benign_host()];
        let change = self.sample_event_span(1).start;
        let shared = if scenario == Scenario::Failover {
            get_unassigned_host(9).addr
        } else {
            hosts[0].addr
        };
        self.simulation
            .repeat(self.get_full_span(), 1.0, move |time, n, net| {
                for (host, has_it) in hosts.into_iter().zip([
                    time < change || scenario == Scenario::DuplicateAddress,
                    time >= change,
                ]) {
                    if has_it {
                        net.exchange(
                            time,
                            host.at(shared).with_port(40_001),
                            SERVER.with_port(123),
                            NTP.0,
                            NTP.1,
                        );
                    }
                    if has_it && (n % 10 == 0 || time.since(change).as_secs() < 10) {
                        net.send(
                            time,
                            host.at(shared),
                            Host::BROADCAST.at(shared),
                            TransportPayload::NeighborReply,
                        );
                    }
                    if scenario == Scenario::Failover {
                        net.exchange(
                            time,
                            host.with_port(40_002),
                            SERVER.with_port(123),
                            NTP.0,
                            NTP.1,
                        );
                    }
                }
            });
    }

    fn add_address_rotation(&mut self) {
        let host = self.add_benign_host();
        self.simulation
            .repeat(self.get_full_span(), 0.5, move |time, n, net| {
                let host = host.at_v6(0x10_0000 + n / 3);
                let server = SERVER.at_v6(2);
                net.resolve(time, server, host, true);
                run_tls_session(net, time + 2 * LATENCY, host, server.with_port(443));
            });
    }

    fn add_proxy_arp(&mut self) {
        let proxy = self.add_benign_host();
        self.simulation
            .repeat(self.get_full_span(), 1.0, move |time, n, net| {
                let asker = Host::numbered(257);
                let owner = Host::numbered(258 + n % 3);
                net.resolve(time, asker, owner, true);
                net.send(
                    time + 2 * LATENCY,
                    proxy.at(owner.addr),
                    asker,
                    TransportPayload::NeighborReply,
                );
                net.exchange(
                    time,
                    proxy.with_port(40_001),
                    SERVER.with_port(123),
                    NTP.0,
                    NTP.1,
                );
            });
    }

    /// Devices with periodic short connections, some of which start a bulk transfer.
    fn add_bulk_transfers(&mut self) {
        let scenario = self.plan.scenario;
        for camera in 0..6 {
            let host = self.add_benign_host();
            let cloud = ROUTER.remote(camera).with_port(443);
            self.simulation
                .repeat(self.get_full_span(), 0.2, move |time, _, net| {
                    run_tls_session(net, time, host, cloud)
                });
            if camera >= self.count_attackers() {
                continue;
            }
            let span = self.sample_event_span(60);
            let mut connection = None;
            self.simulation.repeat(span, 400.0, move |time, _, net| {
                if scenario == Scenario::OneWayVideo {
                    net.send(
                        time,
                        host.with_port(40_004),
                        cloud.with_port(5004),
                        TransportPayload::Udp(&[0x80; 1200]),
                    );
                    return;
                }
                let sender = usize::from(scenario == Scenario::FirmwareDownload);
                match &mut connection {
                    None => connection = Connection::open(net, time, host, cloud),
                    Some(open) => drop(
                        open.send_data(net, time, sender, &[0x17; 1400])
                            && open.send_data(net, time + LATENCY, 1 - sender, &[]),
                    ),
                }
            });
        }
    }

    /// A busy client whose replies are missing from the capture.
    fn add_one_way_tap(&mut self) {
        self.simulation.net.one_way = true;
        let host = self.add_benign_host();
        let span = self.sample_event_span(60);
        self.simulation
            .repeat(self.get_full_span(), 0.1, move |time, _, net| {
                run_tls_session(net, time, host, SERVER.with_port(443))
            });
        self.simulation.repeat(span, 20.0, move |time, n, net| {
            send_probe(net, time, host, ROUTER.remote(n).with_port(53), NTP.0);
            run_tls_session(net, time, host, ROUTER.remote(n).with_port(443));
        });
    }

    /// Counters, a timestamp, switches, a set-point, motion and light, with descriptive and opaque
    /// names.
    fn add_unconstrained_quantities(&mut self) {
        for device in 0..8 {
            let host = self.add_benign_host();
            let change = if device < 2 {
                self.sample_event_span(1).start
            } else {
                Time::NEVER
            };
            self.simulation.repeat(self.get_full_span(), 0.5, move |time, n, net| {
let on = u32::from(time >= change);
let flicker = net.sample_normal();
let lamp = (20.0 + flicker) * (1 + 30 * on) as f32;
let count = (1 - on) * 50_000 + 3 * n;
                let json = format!(
                    r#"{{"count":{count},"k1":{count},"stamp":{},"relay":{on},"k2":{on},"setpoint":{},"k3":{},"motion":{},"light":{lamp:.1},"k4":{lamp:.1}}}"#,
                    time.secs(), 20 + 10 * on, 20 + 10 * on, on * net.rng.random_range(0..90),
                );
                let message = [&[0x50, 0x02], &(n as u16).to_be_bytes()[..], b"\xb4desk\xff", json.as_bytes()].concat();
                net.send(time, host.with_port(49_152), SERVER.with_port(5683), TransportPayload::Udp(&message));
            });
        }
    }

    fn add_modbus_noise(&mut self) {
        for device in 0..8 {
            let plc = self.simulation.add_host();
            let span = self.sample_event_span(if device == 0 { 200 } else { 0 });
            if device == 0 {
                self.simulation
                    .label(plc, "modbus-noise", Truth::Unusual, &span);
            }
            self.poll_registers(plc, 1.0, move |time, n, net| {
                let noise = if span.contains(&time) { 300.0 } else { 1.0 };
                (2000.0 + 100.0 * (n as f32 / 60.0).sin() + noise * net.sample_normal()) as u16
            });
        }
    }

    /// The server reads four registers `per_second` times a second.
    pub(super) fn poll_registers(
        &mut self,
        plc: Host,
        per_second: f64,
        register: impl Fn(Time, u32, &mut Network) -> u16 + 'static,
    ) {
        let mut connection = None;
        let start = self.simulation.span.start
            + Duration::from_secs_f64(self.simulation.net.rng.random::<f64>() / per_second);
        self.simulation.repeat(
            start..self.simulation.span.end,
            per_second,
            move |time, n, net| {
                let Some(open) = &mut connection else {
                    return connection = Connection::open(net, time, SERVER, plc.with_port(502));
                };
                let [high, low] = (n as u16).to_be_bytes();
                let mut reply = vec![high, low, 0, 0, 0, 11, 1, 4, 8];
                for _ in 0..4 {
                    reply.extend(register(time, n, net).to_be_bytes());
                }
                open.send_request(
                    net,
                    time,
                    &[high, low, 0, 0, 0, 6, 1, 4, 0, 0, 0, 4],
                    &reply,
                );
            },
        );
    }

    /// A server that ignores large requests, or one that drops requests only while overloaded.
    fn add_unreliable_server(&mut self) {
        let selective = self.plan.scenario == Scenario::SelectiveServer;
        let server = self.simulation.add_host();
        let span = self.sample_event_span(200);
        self.simulation.label(
            server,
            self.plan.scenario.into(),
            if selective {
                Truth::Unusual
            } else {
                Truth::Harmless
            },
            &span,
        );
        let send_request = move |time, n: u32, net: &mut Network, size: usize, served: bool| {
            let client = net.assign_ephemeral_port(Host::numbered(257 + n % 3));
            let id = (n as u16).to_be_bytes();
            if net.send(
                time,
                client,
                server.with_port(5683),
                TransportPayload::Udp(
                    &[&[0x40, 0x02], &id[..], b"\xff", &vec![b'x'; size]].concat(),
                ),
            ) && served
            {
                net.send(
                    time + LATENCY,
                    server.with_port(5683),
                    client,
                    TransportPayload::Udp(&[0x60, 0x44, id[0], id[1]]),
                );
            }
        };
        let bad = span.clone();
        self.simulation
            .repeat(self.get_full_span(), 2.0, move |time, n, net| {
                let large = net.sample_bool(0.4);
                let is_served = net.sample_bool(0.3);
                send_request(
                    time,
                    n,
                    net,
                    if large { 600 } else { 20 },
                    !bad.contains(&time) || if selective { !large } else { is_served },
                );
            });
        if !selective {
            self.simulation.repeat(span, 100.0, move |time, n, net| {
                let is_served = net.sample_bool(0.3);
                send_request(time, n, net, 20, is_served);
            });
        }
    }

    /// The capture starts in the middle of hundreds of flows that a router forwards.
    fn add_busy_router(&mut self) {
        let router = self.add_benign_host();
        self.simulation
            .repeat(self.get_full_span(), 60.0, move |time, n, net| {
                let remote = router.remote(net.rng.random_range(0..762));
                let local = Host::numbered(257 + n % 5);
                let payload = match n % 4 {
                    0 => return send_probe(net, time, remote, local.with_port(n as u16), SYN),
                    1 => return net.resolve(time, router, get_unassigned_host(n % 1000), false),
                    2 => TransportPayload::Tcp {
                        flags: TcpFlags::PUSH_ACK,
                        seq: n,
                        ack: 1,
                        payload: &[0x17; 300],
                    },
                    _ => NTP.1,
                };
                net.send(
                    time,
                    remote.with_port(443),
                    local.with_port(50_000),
                    payload,
                );
                if n > 300 && n % 4 == 2 {
                    net.send(
                        time + LATENCY,
                        local.with_port(50_000),
                        remote.with_port(443),
                        TransportPayload::bare(TcpFlags::ACK, 1, n + 300),
                    );
                }
            });
    }
}

/// A short TLS connection.
fn run_tls_session(net: &mut Network, time: Time, client: Host, server: Host) {
    if let Some(mut connection) = Connection::open(net, time, client, server) {
        connection.send_request(net, time + 3 * LATENCY, &[0x17; 120], &[0x17; 200]);
        connection.close(net, time + 5 * LATENCY);
    }
}
