//! A building whose devices use their vendors' clouds, and the benign events on it.

use std::time::Duration;

use rand::RngExt;

use super::attacks::{SYN, get_unassigned_host, send_probe};
use super::cloud::{self, SETUP_TIME};
use super::{Scenario, ScenarioBuilder};
use crate::simulate::frames::{Host, TransportPayload};
use crate::simulate::network::{Connection, LATENCY, Network, ROUTER, SERVER};
use crate::simulate::simulation::Truth;
use crate::types::ports;
use crate::types::time::Time;

/// Each type's product name, and the port of its cloud.
const PRODUCTS: [(&str, u16); 4] = [
    ("thermostat", ports::HTTPS),
    ("doorlock", ports::MQTT_TLS),
    ("luminaire", ports::HTTPS),
    ("meter", ports::HTTPS),
];
const ADDRESSES_PER_CLOUD: u32 = 8;
const CHECK_IN_INTERVAL: Duration = Duration::from_mins(10);
/// A device that cannot connect retries at this interval, without a backoff.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
const ROLLOUT_DURATION: Duration = Duration::from_mins(40);
const FIRMWARE_SEGMENTS: u32 = 1500;
const HUB_PEER_COUNT: usize = 8;
/// The mixed site has one hub and two laptops for this many devices.
const DEVICES_PER_HUB: u32 = 20;
const DAY: Duration = Duration::from_hours(24);

/// Returns the name and one server of the cloud of the site's device at `index`.
pub(super) fn get_cloud(index: usize, address_index: u32) -> (String, Host) {
    let type_index = index % PRODUCTS.len();
    let (product, port) = PRODUCTS[type_index];
    let server = ROUTER.remote(type_index as u32 * ADDRESSES_PER_CLOUD + address_index);
    (
        format!("api.{product}-cloud.example"),
        server.with_port(port),
    )
}

impl ScenarioBuilder<'_> {
    /// Adds the site's devices and its benign events, and returns the devices.
    pub(super) fn add_site(&mut self) -> Vec<Host> {
        let scenario = self.plan.scenario;
        let is_mixed = scenario == Scenario::MixedSite;
        let day_count = self
            .simulation
            .span
            .end
            .since(self.simulation.span.start)
            .div_duration_f64(DAY);
        let mut update_times = [Time::NEVER; PRODUCTS.len()];
        match scenario {
            Scenario::VendorUpdate => update_times[0] = self.event_start,
            Scenario::Outage => self.add_outage(self.event_start),
            Scenario::MixedSite => {
                update_times = update_times.map(|_| self.sample_time());
                for _ in 0..day_count.ceil() as u32 {
                    let start = self.sample_time();
                    self.add_outage(start);
                }
            }
            _ => {}
        }
        let hosts = Vec::from_iter(
            (0..self.plan.devices as usize)
                .map(|index| self.add_cloud_device(index, update_times[index % PRODUCTS.len()])),
        );
        let extra_count = self.plan.devices.div_ceil(DEVICES_PER_HUB) as usize;
        if is_mixed || scenario == Scenario::Hub {
            for peers in hosts.chunks(DEVICES_PER_HUB as usize) {
                let hub = self.add_hub(peers);
                self.label_harmless(hub);
            }
        }
        if is_mixed || scenario == Scenario::Laptop {
            for _ in 0..2 * extra_count {
                self.add_laptop();
            }
        }
        if scenario == Scenario::Logins {
            self.add_login_job(hosts[0]);
        }
        hosts
    }

    fn sample_time(&mut self) -> Time {
        let span = self.get_full_span();
        span.start
            + span
                .end
                .since(span.start)
                .mul_f64(self.simulation.net.rng.random())
    }

    fn add_outage(&mut self, start: Time) {
        let net = &mut self.simulation.net;
        let duration = Duration::from_secs(net.rng.random_range(60..1800));
        net.outages.push(start..start + duration);
    }

    /// Adds what every device does: DHCP, ARP and NTP.
    fn add_housekeeping(&mut self, host: Host, product: &'static str) {
        let span = self.sample_phase(Duration::from_secs(30));
        self.simulation
            .repeat(span, 1.0 / 3600.0, move |time, hour, net| {
                if hour % 12 == 0 {
                    cloud::renew_lease(net, time, host, product, ROUTER);
                }
                net.resolve(time + 2 * LATENCY, host, ROUTER, true);
                cloud::synchronize_clock(net, time + 4 * LATENCY, host);
            });
    }

    /// After `update_start` it downloads firmware that moves it to another domain and port.
    fn add_cloud_device(&mut self, index: usize, update_start: Time) -> Host {
        let host = self.simulation.add_host();
        let (product, _) = PRODUCTS[index % PRODUCTS.len()];
        self.add_housekeeping(host, product);
        let update_time = update_start + ROLLOUT_DURATION.mul_f64(self.simulation.net.rng.random());
        let mut is_updated = false;
        let start = self.sample_phase(CHECK_IN_INTERVAL).start;
        self.simulation.add(start, move |time, net| {
            let (mut name, mut server) =
                get_cloud(index, net.rng.random_range(0..ADDRESSES_PER_CLOUD));
            if is_updated {
                name = format!("events.{product}-platform.example");
                server = ROUTER
                    .remote(100 + (index % PRODUCTS.len()) as u32)
                    .with_port(8443);
            }
            if !cloud::run_check_in(net, time, host, &name, server) {
                return Some(time + RETRY_INTERVAL);
            }
            if time >= update_time && !is_updated {
                is_updated = download_firmware(net, time + Duration::from_secs(1), host);
            }
            Some(time + CHECK_IN_INTERVAL.mul_f64(net.rng.random_range(0.95..1.05)))
        });
        host
    }

    /// Adds a device that polls some of `peers`, and looks for new devices every hour.
    pub(super) fn add_hub(&mut self, peers: &[Host]) -> Host {
        let hub = self.simulation.add_host();
        self.add_housekeeping(hub, "hub");
        let peers = Vec::from_iter(peers.iter().copied().take(HUB_PEER_COUNT));
        let span = self.sample_phase(CHECK_IN_INTERVAL);
        self.simulation.repeat(
            span,
            1.0 / CHECK_IN_INTERVAL.as_secs_f64(),
            move |time, round, net| {
                for (&peer, index) in peers.iter().zip(0..) {
                    let time = time + index * 2 * SETUP_TIME;
                    net.resolve(time, hub, peer, true);
                    cloud::run_unresolved_check_in(
                        net,
                        time + 2 * LATENCY,
                        hub,
                        peer.with_port(ports::HTTPS),
                    );
                }
                for index in 0..if round % 6 == 0 { 200 } else { 0 } {
                    net.resolve(
                        time + index * SETUP_TIME,
                        hub,
                        get_unassigned_host(index),
                        false,
                    );
                }
            },
        );
        hub
    }

    /// Adds a computer that is used for ten hours a day.
    fn add_laptop(&mut self) {
        let host = self.simulation.add_host();
        self.label_harmless(host);
        let start = self.sample_phase(Duration::from_hours(4)).start;
        self.simulation.add(start, move |time, net| {
            let time_of_day = Duration::from_secs(time.since(start).as_secs() % DAY.as_secs());
            if time_of_day > Duration::from_hours(10) {
                return Some(time + (DAY - time_of_day));
            }
            cloud::renew_lease(net, time, host, "laptop", ROUTER);
            let time = time + Duration::from_secs(1);
            match net.rng.random_range(0..20) {
                0 => share_files(net, time, host),
                1 => make_call(net, time, host),
                2 => log_in(net, time, host),
                _ => load_page(net, time, host),
            }
            Some(time + Duration::from_secs(net.rng.random_range(60..1200)))
        });
    }

    /// Adds a job that logs in 100 times, and that has done so every six hours.
    fn add_login_job(&mut self, host: Host) {
        self.label_harmless(host);
        let span = self.sample_phase(CHECK_IN_INTERVAL);
        self.simulation
            .repeat(span, 4.0 / DAY.as_secs_f64(), move |time, _, net| {
                for index in 0..100 {
                    log_in(net, time + Duration::from_millis(200) * index, host);
                }
            });
    }

    pub(super) fn label_harmless(&mut self, host: Host) {
        let span = self.get_full_span();
        self.simulation
            .label(host, self.plan.scenario.into(), Truth::Harmless, &span);
    }
}

/// Returns whether it could connect.
fn download_firmware(net: &mut Network, time: Time, host: Host) -> bool {
    let server = ROUTER.remote(110).with_port(ports::HTTPS);
    let Some(mut connection) =
        cloud::open_tls(net, time, host, "firmware.downloads.example", server)
    else {
        return false;
    };
    cloud::transfer_segments(
        net,
        time + SETUP_TIME,
        &mut connection,
        1,
        FIRMWARE_SEGMENTS,
        500,
    );
    true
}

fn load_page(net: &mut Network, time: Time, host: Host) {
    for index in 0..net.rng.random_range(2..12) {
        let number = net.rng.random_range(200..600);
        let name = format!("www.site{number}.example");
        cloud::run_check_in(
            net,
            time + index * 5 * SETUP_TIME,
            host,
            &name,
            ROUTER.remote(number).with_port(ports::HTTPS),
        );
    }
}

/// Contacts peers on ports of their choice. Most do not answer.
fn share_files(net: &mut Network, time: Time, host: Host) {
    for index in 0..120 {
        let time = time + index * 10 * SETUP_TIME;
        let port = if net.sample_bool(0.3) {
            6881
        } else {
            net.rng.random_range(10_000..60_000)
        };
        let peer = ROUTER
            .remote(net.rng.random_range(120..700))
            .with_port(port);
        if net.sample_bool(0.3) {
            cloud::run_unresolved_check_in(net, time, host, peer);
        } else {
            send_probe(net, time, host, peer, SYN);
        }
    }
}

/// Exchanges 50 voice packets a second for 45 s.
pub(super) fn make_call(net: &mut Network, time: Time, host: Host) {
    let client = net.assign_ephemeral_port(host);
    let relay = ROUTER.remote(111).with_port(ports::STUN);
    let voice = TransportPayload::Udp(&[0x80; 172]);
    for index in 0..45 * 50 {
        net.exchange(
            time + index * Duration::from_millis(20),
            client,
            relay,
            voice,
            voice,
        );
    }
}

fn log_in(net: &mut Network, time: Time, host: Host) {
    if let Some(mut connection) = Connection::open(net, time, host, SERVER.with_port(ports::FTP)) {
        connection.send_request(
            net,
            time + 3 * LATENCY,
            b"USER backup\r\n",
            b"331 Password required\r\n",
        );
        connection.send_request(
            net,
            time + 5 * LATENCY,
            b"PASS correct\r\n",
            b"230 Logged in\r\n",
        );
        connection.close(net, time + 7 * LATENCY);
    }
}
