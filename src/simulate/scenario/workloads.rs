//! Benchmark workloads. Each has about one packet per second per device.

use std::fmt::Write;
use std::time::Duration;

use rand::RngExt;

use super::attacks::SYN;
use super::cloud;
use super::{Scenario, ScenarioBuilder};
use crate::simulate::frames::Host;
use crate::simulate::messages::encode_tls_data;
use crate::simulate::network::{Connection, Network, ROUTER, SERVER};
use crate::simulate::uplink;
use crate::types::address::{Addr, Mac};

/// The services of a cloud device in the mixed traffic, out of the second number.
const NAMES_PER_DEVICE: u32 = 5;
const NAME_COUNT: u32 = 5000;

impl ScenarioBuilder<'_> {
    pub(super) fn add_workload(&mut self) {
        let devices = self.plan.devices;
        match self.plan.scenario {
            Scenario::MixedTraffic => self.add_mixed_traffic(NAMES_PER_DEVICE),
            Scenario::ManyEndpoints => self.add_mixed_traffic(10 * NAMES_PER_DEVICE),
            Scenario::Elephant => {
                self.add_tcp_sender(443, f64::from(devices) / 2.0, |_| vec![0x17; 1448])
            }
            Scenario::Tls => {
                for _ in 0..devices {
                    self.add_tcp_sender(8883, 0.5, |_| vec![0x17; 1400]);
                }
            }
            Scenario::LargeJson => {
                for _ in 0..devices {
                    self.add_tcp_sender(1883, 0.5, build_large_json);
                }
            }
            Scenario::Modbus => {
                for _ in 0..devices {
                    self.add_polled_controller();
                }
            }
            Scenario::RandomFlood => {
                self.simulation
                    .repeat(self.get_full_span(), f64::from(devices), |time, _, net| {
                        let mac = Mac::from_bits(0x0200_0000_0000 | net.rng.random::<u64>() >> 24);
                        let addr = Addr::v4(0x0a00_0000 | net.rng.random::<u32>() >> 8);
                        let from = net.assign_ephemeral_port(Host {
                            mac,
                            addr,
                            ..SERVER
                        });
                        net.send(time, from, SERVER.with_port(80), SYN);
                    })
            }
            _ => {}
        }
    }

    /// Adds devices that resolve names and make short TLS connections, devices with one TLS
    /// connection, polled controllers, and a camera for each 200 devices.
    fn add_mixed_traffic(&mut self, names_per_device: u32) {
        for index in 0..self.plan.devices {
            match (index % 200, index % 4) {
                (0, _) => self.add_tcp_sender(554, 30.0, |_| encode_tls_data(1400)),
                (_, 0) => self.add_polled_controller(),
                (_, 1) => self.add_tcp_sender(8883, 0.5, |net| {
                    encode_tls_data(net.rng.random_range(60..300))
                }),
                _ => {
                    let host = self.simulation.add_host();
                    let span = self.sample_phase(Duration::from_secs(12));
                    self.simulation
                        .repeat(span, 1.0 / 12.0, move |time, count, net| {
                            let number = (index * 7 + count % names_per_device) % NAME_COUNT;
                            let name = format!("api.service{number}.example");
                            cloud::run_check_in(
                                net,
                                time,
                                host,
                                &name,
                                ROUTER.remote(number).with_port(443),
                            );
                        });
                }
            }
        }
    }

    fn add_polled_controller(&mut self) {
        let plc = self.simulation.add_host();
        self.poll_registers(plc, 0.5, |_, n, net| {
            (2000.0 + 100.0 * (n as f32 / 60.0).sin() + net.sample_normal()) as u16
        });
    }

    /// Adds a device that sends `per_second` messages a second on one connection.
    fn add_tcp_sender(&mut self, port: u16, per_second: f64, message: fn(&mut Network) -> Vec<u8>) {
        let host = self.simulation.add_host();
        let mut connection = None;
        let start = self.simulation.span.start
            + Duration::from_secs_f64(self.simulation.net.rng.random::<f64>() / per_second);
        self.simulation.repeat(
            start..self.simulation.span.end,
            per_second,
            move |time, _, net| {
                let Some(open) = &mut connection else {
                    return connection = Connection::open(net, time, host, SERVER.with_port(port));
                };
                let message = message(net);
                open.send_request(net, time, &message, &[]);
            },
        );
    }
}

fn build_large_json(net: &mut Network) -> Vec<u8> {
    let mut json = String::from("{\"firmware\":\"2.4.1\"");
    for zone in 0..14 {
        let _ = write!(
            json,
            r#","zone{zone}":{{"label":"north wing, bay {zone}","temperature":{:.2},"ok":true}}"#,
            21.0 + 0.03 * net.sample_normal()
        );
    }
    let mut message = Vec::new();
    uplink::write_publish(&mut message, "plant/survey", (json + "}").as_bytes());
    message
}
