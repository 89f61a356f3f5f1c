//! What compromised devices do on a site whose endpoint profiles have become stable.

use std::rc::Rc;
use std::time::Duration;

use rand::RngExt;

use super::attacks::{RESET, SYN, get_unassigned_host, send_probe};
use super::cloud::{self, SETUP_TIME};
use super::site::get_cloud;
use super::{Scenario, ScenarioBuilder};
use crate::simulate::frames::{Host, TransportPayload};
use crate::simulate::messages::DNS_TEXT;
use crate::simulate::network::{Connection, LATENCY, Network, ROUTER, SERVER};
use crate::simulate::simulation::Truth;
use crate::types::address::Addr;
use crate::types::ports;
use crate::types::time::Time;

const MODBUS_READ: &[u8] = &[0, 1, 0, 0, 0, 6, 1, 3, 0, 0, 0, 1];
const MODBUS_VALUES: &[u8] = &[0, 1, 0, 0, 0, 5, 1, 3, 2, 0, 7];
const MODBUS_WRITE: &[u8] = &[0, 1, 0, 0, 0, 6, 1, 6, 0, 0, 0, 1];
const MODBUS_RESTART: &[u8] = &[0, 1, 0, 0, 0, 6, 1, 8, 0, 1, 0, 0];
/// A worm tries Telnet after it has swept this many addresses.
const WORM_SWEEP_ADDRESSES: u32 = 100;

/// One step of a compromise.
#[derive(Clone, Copy)]
struct Step<'a> {
    time: Time,
    /// The number of earlier steps.
    count: u32,
    attacker: Host,
    /// The attacker's index in `hosts`.
    index: usize,
    hosts: &'a [Host],
}

impl Step<'_> {
    /// Returns a remote host that only this attacker uses.
    fn get_own_server(&self, port: u16) -> Host {
        ROUTER.remote(720 + self.index as u32 % 40).with_port(port)
    }

    fn get_neighbor(&self, distance: u32) -> Host {
        self.hosts[(self.index + 1 + distance as usize) % self.hosts.len()]
    }
}

/// A compromise's expected verdict, steps per second, duration in seconds, and step function.
type Compromise = (Truth, f64, u64, fn(Step<'_>, &mut Network));

fn get_compromise(scenario: Scenario) -> Option<Compromise> {
    use Scenario as S;
    use Truth::{Containable, Harmful, Restrictable, Unusual};
    Some(match scenario {
        S::RemoteSweep => (Harmful, 50.0, 12, sweep_remote_hosts),
        S::Worm => (Harmful, 50.0, 10, spread_worm),
        S::ServerScan | S::HubScan => (Restrictable, 100.0, 10, scan_ports),
        S::ScanWave => (Containable, 100.0, 10, scan_ports),
        S::RouterScan => (Unusual, 100.0, 10, scan_ports),
        S::DnsTunnel => (Restrictable, 2.0, 120, send_tunnel_query),
        S::AnsweredFlood => (Restrictable, 30.0, 60, |step, net| {
            cloud::run_unresolved_check_in(
                net,
                step.time,
                step.attacker,
                get_cloud(step.index, 0).1,
            )
        }),
        S::KnownServerFlood => (Restrictable, 500.0, 10, |step, net| {
            send_probe(
                net,
                step.time,
                step.attacker,
                get_cloud(step.index, 0).1,
                SYN,
            )
        }),
        S::FirstSweep => (Restrictable, 50.0, 5, |step, net| {
            net.resolve(
                step.time,
                step.attacker,
                get_unassigned_host(step.count),
                false,
            )
        }),
        S::Upload => (Restrictable, 0.2, 60, upload_data),
        S::Beacon => (Restrictable, 1.0 / 60.0, 1200, send_beacon),
        S::NewEndpoint => (Unusual, 1.0 / 900.0, 900, |step, net| {
            let name = format!("www.partner{}.example", step.index);
            cloud::run_check_in(
                net,
                step.time,
                step.attacker,
                &name,
                step.get_own_server(ports::HTTPS),
            );
        }),
        S::NewOperation => (Unusual, 0.1, 30, |step, net| {
            let request = if step.index.is_multiple_of(2) {
                MODBUS_WRITE
            } else {
                MODBUS_RESTART
            };
            send_modbus_request(net, step.time, step.attacker, request, request);
        }),
        S::RogueDhcp => (Unusual, 0.1, 30, |step, net| {
            cloud::renew_lease(net, step.time, step.get_neighbor(0), "", step.attacker)
        }),
        S::RogueRouter => (Unusual, 0.1, 30, |step, net| {
            advertise_router(net, step.time, step.attacker)
        }),
        _ => return None,
    })
}

impl ScenarioBuilder<'_> {
    /// Makes some of the site's `hosts` attack.
    pub(super) fn add_compromise(&mut self, hosts: Vec<Host>) {
        let scenario = self.plan.scenario;
        let Some((truth, per_second, seconds, run_step)) = get_compromise(scenario) else {
            return;
        };
        let attackers = match scenario {
            Scenario::ServerScan => vec![SERVER],
            Scenario::RouterScan => vec![ROUTER],
            Scenario::HubScan => vec![self.add_hub(&hosts)],
            Scenario::ScanWave => hosts[..hosts.len().div_ceil(2)].to_vec(),
            _ => hosts[..self.count_attackers() as usize].to_vec(),
        };
        self.add_prerequisites(&hosts);
        let hosts = Rc::<[Host]>::from(hosts);
        for (index, attacker) in attackers.into_iter().enumerate() {
            let span = self.sample_event_span(seconds);
            self.simulation
                .label(attacker, scenario.into(), truth, &span);
            let hosts = hosts.clone();
            self.simulation
                .repeat(span, per_second, move |time, count, net| {
                    run_step(
                        Step {
                            time,
                            count,
                            attacker,
                            index,
                            hosts: &hosts,
                        },
                        net,
                    );
                });
        }
    }

    /// Adds the normal traffic that a compromise differs from.
    fn add_prerequisites(&mut self, hosts: &[Host]) {
        let scenario = self.plan.scenario;
        if matches!(scenario, Scenario::RemoteSweep | Scenario::KnownServerFlood) {
            // Without replies to another device, unanswered packets look like an outage.
            let host = self.simulation.add_host();
            let span = self.event_start..self.event_start + Duration::from_secs(60);
            self.simulation.repeat(span, 1.0, move |time, _, net| {
                cloud::synchronize_clock(net, time, host)
            });
        }
        for &host in hosts {
            let span = self.sample_phase(Duration::from_secs(60));
            self.simulation
                .repeat(span, 1.0 / 3600.0, move |time, _, net| match scenario {
                    Scenario::ServerScan | Scenario::NewOperation => {
                        send_modbus_request(net, time, host, MODBUS_READ, MODBUS_VALUES)
                    }
                    Scenario::FirstSweep => net.resolve(time, host, SERVER, true),
                    Scenario::RogueRouter => advertise_router(net, time, ROUTER),
                    _ => {}
                });
        }
    }
}

fn sweep_remote_hosts(step: Step<'_>, net: &mut Network) {
    let target = ROUTER.remote(120 + step.count).with_port(8080);
    if net.sample_bool(0.02) {
        cloud::run_unresolved_check_in(net, step.time, step.attacker, target);
    } else {
        send_probe(net, step.time, step.attacker, target, SYN);
    }
}

fn spread_worm(step: Step<'_>, net: &mut Network) {
    net.resolve(
        step.time,
        step.attacker,
        get_unassigned_host(step.count),
        false,
    );
    if step.count >= WORM_SWEEP_ADDRESSES && step.count.is_multiple_of(20) {
        let client = net.assign_ephemeral_port(step.attacker);
        let target = step.get_neighbor(step.count / 20).with_port(ports::TELNET);
        net.exchange(step.time, client, target, SYN, RESET);
    }
}

fn scan_ports(step: Step<'_>, net: &mut Network) {
    let target = step.hosts[step.hosts.len() - 1].with_port(2000 + step.count as u16);
    net.exchange(
        step.time,
        step.attacker.with_port(41_000),
        target,
        SYN,
        RESET,
    );
}

fn send_tunnel_query(step: Step<'_>, net: &mut Network) {
    let length = net.rng.random_range(30..63);
    let name = format!("{}.t.tunnel.example", cloud::sample_label(net, length));
    cloud::send_dns_query(net, step.time, step.attacker, &name, DNS_TEXT, None);
}

fn upload_data(step: Step<'_>, net: &mut Network) {
    let name = format!("files.storage{}.example", step.index);
    let server = step.get_own_server(ports::HTTPS);
    if let Some(mut connection) = cloud::open_tls(net, step.time, step.attacker, &name, server) {
        cloud::transfer_segments(net, step.time + SETUP_TIME, &mut connection, 0, 400, 100);
    }
}

/// Alternates between an unresolved address and a new port, from attacker to attacker.
fn send_beacon(step: Step<'_>, net: &mut Network) {
    let time = step.time + Duration::from_secs(net.rng.random_range(0..18));
    if step.index.is_multiple_of(2) {
        cloud::run_unresolved_check_in(net, time, step.attacker, step.get_own_server(ports::HTTPS));
    } else {
        let name = format!("sync.relay{}.example", step.index);
        cloud::run_check_in(net, time, step.attacker, &name, step.get_own_server(4444));
    }
}

fn send_modbus_request(
    net: &mut Network,
    time: Time,
    client: Host,
    request: &[u8],
    response: &[u8],
) {
    if let Some(mut connection) =
        Connection::open(net, time, client, SERVER.with_port(ports::MODBUS))
    {
        connection.send_request(net, time + 3 * LATENCY, request, response);
        connection.close(net, time + 5 * LATENCY);
    }
}

fn advertise_router(net: &mut Network, time: Time, host: Host) {
    let link_local = Addr::v6((0xfe80_u128 << 112 | u128::from(host.mac.bits())).to_be_bytes());
    let all_nodes = Addr::v6((0xff02_u128 << 112 | 1).to_be_bytes());
    net.send(
        time,
        host.at(link_local),
        Host::BROADCAST.at(all_nodes),
        TransportPayload::RouterAdvertisement,
    );
}
