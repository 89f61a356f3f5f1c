//! Network attacks by sensors that continue to report.

use std::ops::Range;

use rand::RngExt;

use super::{Scenario, ScenarioBuilder};
use crate::packet::TcpFlags;
use crate::simulate::frames::{Host, TransportPayload};
use crate::simulate::network::{Connection, LATENCY, Network, ROUTER, SERVER};
use crate::simulate::sensor::Sensor;
use crate::simulate::signal_source::SignalSource;
use crate::simulate::simulation::Truth;
use crate::types::address::Addr;
use crate::types::time::Time;

pub(super) const SYN: TransportPayload<'_> = TransportPayload::bare(TcpFlags::SYN, 1, 0);
pub(super) const RESET: TransportPayload<'_> = TransportPayload::bare(TcpFlags::RST_ACK, 0, 2);

/// One step of an attack. The arguments are the time, the step index and the attacker.
type AttackStep = fn(Time, u32, Host, &mut Network);

/// Returns the `n`th unassigned address of the local network.
pub(super) fn get_unassigned_host(n: u32) -> Host {
    ROUTER.at(Addr::v4(0x0aff_0000 + 256 * (n / 250) + 1 + n % 250))
}

impl ScenarioBuilder<'_> {
    pub(super) fn add_attack(&mut self) {
        let Some((per_second, seconds, step)) = get_attack_profile(self.plan.scenario) else {
            return;
        };
        for _ in 0..self.count_attackers() {
            let attacker = self.add_sensor();
            let span = self.sample_event_span(seconds);
            let truth = match self.plan.scenario {
                Scenario::PingSweep | Scenario::ArpScan | Scenario::NdpScan => Truth::Unusual,
                Scenario::Guessing => Truth::Restrictable,
                _ => Truth::Harmful,
            };
            self.simulation
                .label(attacker, self.plan.scenario.into(), truth, &span);
            self.simulation
                .repeat(span, per_second, move |time, count, net| {
                    step(time, count, attacker, net)
                });
        }
        // The router is in use, in both families.
        self.simulation
            .repeat(self.get_full_span(), 1.0, |time, count, net| {
                let neighbor = Host::numbered(257);
                let (asker, router) = if count % 2 == 0 {
                    (neighbor, ROUTER)
                } else {
                    (neighbor.at_v6(257), ROUTER.at_v6(1))
                };
                if count % 20 < 2 {
                    net.resolve(time, asker, router, true);
                }
                net.exchange(
                    time + 2 * LATENCY,
                    neighbor.with_port(40_000),
                    ROUTER.remote(1).with_port(123),
                    TransportPayload::Udp(&[0x23; 48]),
                    TransportPayload::Udp(&[0x24; 48]),
                );
            });
    }

    pub(super) fn get_full_span(&self) -> Range<Time> {
        self.simulation.span.clone()
    }

    pub(super) fn add_sensor(&mut self) -> Host {
        let host = self.simulation.add_host();
        let mut sensor = Sensor::new(
            host,
            SignalSource::new_modelled(&mut self.simulation.net),
            Some(self.plan.get_interval()),
            true,
        );
        self.simulation
            .add(self.simulation.span.start, move |time, net| {
                sensor.act(time, net)
            });
        host
    }
}

/// Returns an attack's steps per second, its duration in seconds, and its step function.
fn get_attack_profile(scenario: Scenario) -> Option<(f64, u64, AttackStep)> {
    Some(match scenario {
        Scenario::Scan => (100.0, 30, |time, n, from, net| {
            send_probe(net, time, from, get_unassigned_host(n).with_port(23), SYN)
        }),
        Scenario::SlowScan => (1.0, 500, |time, n, from, net| {
            send_probe(net, time, from, get_unassigned_host(n).with_port(22), SYN)
        }),
        Scenario::PortScan => (100.0, 30, |time, n, from, net| {
            _ = net.exchange(
                time,
                from.with_port(41_000),
                SERVER.with_port(2000 + n as u16),
                SYN,
                RESET,
            )
        }),
        Scenario::UdpScan => (100.0, 30, |time, n, from, net| {
            send_probe(
                net,
                time,
                from,
                SERVER.with_port(2000 + n as u16),
                TransportPayload::Udp(&[]),
            )
        }),
        Scenario::PingSweep => (100.0, 30, |time, n, from, net| {
            send_probe(
                net,
                time,
                from,
                get_unassigned_host(n),
                TransportPayload::Echo { reply: false },
            )
        }),
        Scenario::ArpScan => (100.0, 30, |time, n, from, net| {
            net.resolve(time, from, get_unassigned_host(n), false)
        }),
        Scenario::NdpScan => (100.0, 30, |time, n, from, net| {
            net.resolve(
                time,
                from.at_v6(from.mac.bits() as u32),
                from.at_v6(0xff_0000 + n),
                false,
            )
        }),
        Scenario::ForgedSource => (20.0, 30, |time, _, from, net| {
            let forged = from
                .at(ROUTER.remote(net.rng.random_range(0..762)).addr)
                .with_port(1024);
            if net.send(time, forged, SERVER.with_port(1883), SYN) {
                net.send(
                    time + LATENCY,
                    SERVER.with_port(1883),
                    ROUTER.at(forged.addr).with_port(1024),
                    TransportPayload::bare(TcpFlags::SYN_ACK, 7, 2),
                );
            }
        }),
        Scenario::ArpTakeover => (0.5, 60, |time, _, from, net| {
            _ = net.send(
                time,
                from.at(ROUTER.addr),
                Host::numbered(257),
                TransportPayload::NeighborReply,
            )
        }),
        Scenario::NdpTakeover => (0.5, 60, |time, _, from, net| {
            _ = net.send(
                time,
                from.at_v6(1),
                Host::numbered(257).at_v6(257),
                TransportPayload::NeighborReply,
            )
        }),
        Scenario::SynFlood => (500.0, 10, |time, _, from, net| {
            send_probe(net, time, from, ROUTER.remote(9).with_port(443), SYN)
        }),
        Scenario::UdpFlood => (3000.0, 8, |time, _, from, net| {
            _ = net.send(
                time,
                from.with_port(50_000),
                ROUTER.remote(9).with_port(27_015),
                TransportPayload::Udp(&[0; 32]),
            )
        }),
        Scenario::Guessing => (1.0, 90, |time, n, from, net| {
            if let Some(mut login) = Connection::open(net, time, from, SERVER.with_port(21)) {
                login.send_request(
                    net,
                    time + 3 * LATENCY,
                    b"USER admin\r\n",
                    b"331 Password required\r\n",
                );
                let password = format!("PASS guess{n}\r\n");
                login.send_request(
                    net,
                    time + 9 * LATENCY,
                    password.as_bytes(),
                    b"530 Login incorrect\r\n",
                );
                login.close(net, time + 400 * LATENCY);
            }
        }),
        _ => return None,
    })
}

/// Sends `payload` from a new ephemeral port, with no reply.
pub(super) fn send_probe(
    net: &mut Network,
    time: Time,
    from: Host,
    to: Host,
    payload: TransportPayload<'_>,
) {
    let from = net.assign_ephemeral_port(from);
    net.send(time, from, to, payload);
}
