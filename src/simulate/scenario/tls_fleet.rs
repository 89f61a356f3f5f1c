//! A fleet that sends only TLS, to one known endpoint. Half of its devices wake to send a batch of
//! records, and the others send a steady stream.

use std::ops::Range;
use std::time::Duration;

use rand::RngExt;

use super::cloud::{self, NTP_SERVER, SETUP_TIME};
use super::{Scenario, ScenarioBuilder, site};
use crate::simulate::frames::{Host, TransportPayload};
use crate::simulate::messages::{self, NTP_REQUEST};
use crate::simulate::network::{Connection, LATENCY, Network, ROUTER, SERVER};
use crate::simulate::simulation::Truth;
use crate::types::ports;
use crate::types::time::Time;

/// The name that each of the two products uses for the broker.
const BROKER_NAMES: [&str; 2] = ["ingest.trackers.example", "broker.meters.example"];
const BROKER: Host = ROUTER.remote(1).with_port(ports::MQTT_TLS);
const EVENT_SECONDS: u64 = 180;
const RECORD_GAP: Duration = Duration::from_millis(3);

/// A number of records, and the seconds between such batches.
#[derive(Clone, Copy)]
struct Schedule(u32, f64);

const BATCHES: Schedule = Schedule(15, 10.0);
const STREAM: Schedule = Schedule(1, 0.5);
const SILENCE: Schedule = Schedule(0, 1.0);

impl ScenarioBuilder<'_> {
    pub(super) fn add_tls_fleet(&mut self) {
        let scenario = self.plan.scenario;
        // Only a device that sleeps can be kept awake, and only a stream can turn into pulses.
        let first_attacker = u32::from(scenario == Scenario::TlsPulses);
        let attacker_count = self.count_attackers();
        for index in 0..self.plan.devices {
            let host = self.simulation.add_host();
            let usual = if index % 2 == 0 { BATCHES } else { STREAM };
            let span = self.sample_event_span(EVENT_SECONDS);
            let mut changes = Vec::new();
            if scenario == Scenario::TlsFleet {
                self.label_harmless(host);
                changes = self.add_benign_event(host, index, usual, span);
            } else if index % 2 == first_attacker && index / 2 < attacker_count {
                self.simulation
                    .label(host, scenario.into(), Truth::Restrictable, &span);
                changes = self.add_fleet_attack(host, usual, span);
            }
            self.add_fleet_device(host, BROKER_NAMES[index as usize % 2], usual, changes);
        }
    }

    fn add_fleet_device(
        &mut self,
        host: Host,
        broker_name: &'static str,
        usual: Schedule,
        changes: Vec<(Range<Time>, Schedule)>,
    ) {
        let span = self.sample_phase(Duration::from_secs(10));
        cloud::renew_lease(
            &mut self.simulation.net,
            span.start,
            host,
            broker_name,
            ROUTER,
        );
        self.simulation
            .repeat(span.clone(), 1.0 / 120.0, move |time, _, net| {
                cloud::synchronize_clock(net, time, host)
            });
        let mut connection = None;
        self.simulation.add(span.start, move |time, net| {
            let change = changes.iter().find(|(span, _)| span.contains(&time));
            let Schedule(record_count, seconds) = change.map_or(usual, |(_, schedule)| *schedule);
            if let Some(connection) = &mut connection {
                for index in 0..record_count {
                    send_record(net, time + index * RECORD_GAP, connection);
                }
            } else {
                connection = cloud::open_tls(net, time, host, broker_name, BROKER);
            }
            Some(time + Duration::from_secs_f64(seconds * net.rng.random_range(0.97..1.03)))
        });
    }

    /// Returns the changes to the attacker's schedule.
    fn add_fleet_attack(
        &mut self,
        host: Host,
        usual: Schedule,
        span: Range<Time>,
    ) -> Vec<(Range<Time>, Schedule)> {
        let rng = &mut self.simulation.net.rng;
        let Schedule(record_count, seconds) = usual;
        let usual_rate = f64::from(record_count) / seconds;
        let flood_rate = rng.random_range(80.0..300.0);
        let schedule = match self.plan.scenario {
            Scenario::TlsFlood => Schedule(1, 1.0 / flood_rate),
            Scenario::TlsSleepless => Schedule(1, 1.0 / usual_rate),
            Scenario::TlsPulses => {
                let seconds = rng.random_range(3.0..10.0);
                Schedule((usual_rate * seconds).round() as u32, seconds)
            }
            Scenario::TlsExhaustion => {
                self.simulation
                    .repeat(span, flood_rate / 8.0, move |time, _, net| {
                        Connection::open(net, time, host, BROKER);
                    });
                return Vec::new();
            }
            _ => {
                self.simulation
                    .repeat(span, flood_rate, move |time, _, net| {
                        reflect_request(net, time, host)
                    });
                return Vec::new();
            }
        };
        vec![(span, schedule)]
    }

    /// Gives each of the first devices one event that resembles an attack. Returns the changes to
    /// its schedule.
    fn add_benign_event(
        &mut self,
        host: Host,
        index: u32,
        usual: Schedule,
        span: Range<Time>,
    ) -> Vec<(Range<Time>, Schedule)> {
        match index {
            // A log upload, and a firmware download.
            0 | 1 => self.simulation.add(span.start, move |time, net| {
                let mut connection =
                    cloud::open_tls(net, time, host, BROKER_NAMES[index as usize], BROKER)?;
                cloud::transfer_segments(
                    net,
                    time + SETUP_TIME,
                    &mut connection,
                    index as usize,
                    6000,
                    100,
                );
                None
            }),
            // A remote client floods the device, which answers.
            2 => self.simulation.repeat(span, 50.0, move |time, count, net| {
                cloud::run_unresolved_check_in(
                    net,
                    time,
                    ROUTER.remote(200 + count % 3),
                    host.with_port(ports::HTTPS),
                );
            }),
            3 => self.simulation.add(span.start, move |time, net| {
                site::make_call(net, time, host);
                None
            }),
            // An operator shortens its report interval.
            4 => return vec![(span, Schedule(usual.0, usual.1 / 10.0))],
            // It is offline, and then sends its backlog.
            5 => {
                let offline = span.start - Duration::from_mins(30)..span.start;
                let backlog_seconds = 36;
                let backlog = span.start..span.start + Duration::from_secs(backlog_seconds);
                return vec![(offline, SILENCE), (backlog, Schedule(1, 0.01))];
            }
            _ => {}
        }
        Vec::new()
    }
}

fn send_record(net: &mut Network, time: Time, connection: &mut Connection) {
    let record = messages::encode_tls_data(net.rng.random_range(90..160));
    connection.send_request(net, time, &record, &[]);
}

/// Sends an NTP request with the source address of a victim, which gets a larger response.
fn reflect_request(net: &mut Network, time: Time, attacker: Host) {
    let victim = SERVER.with_port(40_000);
    if net.send(
        time,
        attacker.at(victim.addr).with_port(victim.port),
        NTP_SERVER,
        TransportPayload::Udp(&NTP_REQUEST),
    ) {
        net.send(
            time + LATENCY,
            NTP_SERVER,
            victim,
            TransportPayload::Udp(&[0x26; 468]),
        );
    }
}
