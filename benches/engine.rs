//! Times decoding, each check's model, and a replay of 25,000 devices.

use std::hint::black_box;
use std::time::Duration;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use edgetrust::capture::{PcapWriter, Reader};
use edgetrust::check::service::{RequestFeatures, Service};
use edgetrust::config::Config;
use edgetrust::engine::Engine;
use edgetrust::model::bessel::BesselTemplates;
use edgetrust::model::filter_bank::FilterBank;
use edgetrust::model::gmm::{Mixture, Point};
use edgetrust::model::random_neural_network;
use edgetrust::model::volterra::Volterra;
use edgetrust::packet::{Batch, Decoder, LinkType};
use edgetrust::protocol::Fields;
use edgetrust::protocol::payload::{self, Format};
use edgetrust::simulate::{Plan, Scenario};

/// Returns a capture and its packet count.
fn simulate_capture(scenario: Scenario, devices: u32, seconds: u64) -> (Vec<u8>, u64) {
    let mut simulation = Plan {
        duration: Some(Duration::from_secs(seconds)),
        ..Plan::new(scenario, devices, 1)
    }
    .build();
    let mut writer = PcapWriter::new(Vec::new(), LinkType::ETHERNET).unwrap();
    let mut packets = 0;
    while simulation.step(|time, frame| {
        packets += writer
            .write(time, frame, frame.len() as u32)
            .map(|()| 1)
            .unwrap()
    }) {}
    (writer.into_inner(), packets)
}

fn read_capture(capture: &[u8], mut consume: impl FnMut(&Batch)) {
    let mut reader = Reader::new(capture).unwrap();
    let mut decoder = Decoder::default();
    let mut batch = Batch::default();
    let mut has_more = true;
    while has_more {
        has_more = reader.fill(&mut decoder, &mut batch).unwrap();
        consume(&batch);
    }
}

fn benchmark_packets(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("packets");
    for (name, scenario, devices, seconds) in [
        ("25,000 devices", Scenario::Healthy, 25_000, 60),
        ("conduct", Scenario::SynFlood, 20, 120),
    ] {
        let (bytes, packets) = simulate_capture(scenario, devices, seconds);
        group
            .sample_size(10)
            .throughput(Throughput::Elements(packets));
        group.bench_function(format!("decode {name}"), |bench| {
            bench.iter(|| read_capture(&bytes, |batch| _ = black_box(batch)))
        });
        group.bench_function(format!("replay {name}"), |bench| {
            bench.iter(|| {
                let mut engine = Engine::new(Config::default(), None);
                read_capture(&bytes, |batch| engine.handle(&Vec::from_iter(batch.iter())));
                engine
            });
        });
    }
}

fn benchmark_checks(criterion: &mut Criterion) {
    let mut fields = Fields::default();
    let json = br#"{"temperature":21.52,"humidity":44.18,"co2":612}"#;
    criterion.bench_function("readings: JSON", |bench| {
        bench.iter(|| payload::decode(Format::Unknown, black_box(json), &mut fields))
    });
    let wave = |n: usize| (n as f32 * 0.7).sin();
    let points = Vec::from_iter(
        (0..512).map(|n| Point::from_fn(|row, _| (n % 3) as f32 + 0.1 * wave(n * (row + 2)))),
    );
    criterion.bench_function("outlier: fit", |bench| {
        bench.iter(|| Mixture::fit(black_box(&points)))
    });
    let templates = BesselTemplates::new(10);
    let busy = [0, 2, 4, 6, 8].map(|slot| (slot, 900.0));
    criterion.bench_function("pattern", |bench| {
        bench.iter(|| templates.fit_residual(black_box(&busy)))
    });
    let mut volterra = Volterra::default();
    let mut bank = FilterBank::default();
    let window = std::array::from_fn(wave);
    criterion.bench_function("content: Volterra", |bench| {
        bench.iter(|| volterra.step(black_box([0.5, -1.0, 0.2]), 0.1, 0.3, true))
    });
    criterion.bench_function("content: filter bank", |bench| {
        bench.iter(|| bank.compute_magnitudes(black_box(&window)))
    });
    let entities = Vec::from_iter((0..25_000).map(|n| {
        Some(random_neural_network::Entity {
            network: 0,
            weight: wave(n).abs(),
        })
    }));
    criterion.bench_function("heartbeat: 25,000", |bench| {
        bench.iter(|| random_neural_network::solve(black_box(&entities), &[], &mut Vec::new()))
    });
    let mut service = Service::new("bench".into(), 0);
    let mut iteration = 0_u8;
    criterion.bench_function("service", |bench| {
        bench.iter(|| {
            iteration = iteration.wrapping_add(1);
            service.record(
                RequestFeatures {
                    size: iteration % 4,
                    load: iteration % 7,
                    ..RequestFeatures::default()
                },
                iteration % 7 < 5,
                1.0,
            );
            service.evaluate()
        });
    });
}

criterion_group!(benches, benchmark_packets, benchmark_checks);
criterion_main!(benches);
