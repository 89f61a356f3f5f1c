//! `edgetrust simulate`, and the recordings that it shares with `evaluate`.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::args::{GlobalArgs, SimulateArgs, SimulationArgs};
use super::{print_result, tables};
use crate::capture::{self, PcapWriter};
use crate::packet::LinkType;
use crate::simulate::{Plan, Recording, Scenario, Simulation};
use crate::types::time::Time;

const MAX_CSV_BYTES: u64 = 256 << 20;
const CAPTURE_BUFFER_BYTES: usize = 1 << 20;

pub fn run(args: &SimulateArgs, global: &GlobalArgs) -> Result<()> {
    let mut simulation = Plan {
        scenario: args.scenario,
        devices: args.devices,
        attackers: args.attackers / 100.0,
        ..build_base_plan(&args.simulation)?
    }
    .build();
    let capture_path = args
        .output
        .clone()
        .unwrap_or_else(|| format!("{}.pcap", args.scenario).into());
    let is_file = capture_path != Path::new("-");
    if let Some(path) = args
        .labels
        .clone()
        .or_else(|| is_file.then(|| capture_path.with_extension("labels.json")))
    {
        fs::write(&path, serde_json::to_vec_pretty(&simulation.labels)?)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    if !is_file {
        return Ok(write_capture(&mut simulation, io::stdout().lock()).map(drop)?);
    }
    let packet_count = File::create(&capture_path)
        .and_then(|file| write_capture(&mut simulation, file))
        .with_context(|| format!("cannot write {}", capture_path.display()))?;
    tracing::info!("wrote {packet_count} packets to {}", capture_path.display());
    let format_date = |time| Time::from_secs_f64(time).to_string();
    let rows = simulation.labels.iter().map(|label| {
        vec![
            label.device.clone(),
            label.behaviour.into(),
            label.truth.to_string(),
            format_date(label.start),
            format_date(label.end),
        ]
    });
    print_result(global.format, &simulation.labels, |output| {
        tables::write_table(
            output,
            &["DEVICE", "BEHAVIOUR", "TRUTH", "FROM", "TO"],
            rows,
        )
    })
}

/// Runs `simulation` into a pcap stream, and returns the packet count.
fn write_capture(simulation: &mut Simulation, output: impl Write) -> io::Result<u64> {
    let output = BufWriter::with_capacity(CAPTURE_BUFFER_BYTES, output);
    let mut writer = PcapWriter::new(output, LinkType::ETHERNET)?;
    let mut packet_count = 0;
    loop {
        let mut result = Ok(());
        let has_more = simulation.step(|time, bytes| {
            if result.is_ok() {
                result = writer.write(time, bytes, bytes.len() as u32);
                packet_count += 1;
            }
        });
        result?;
        if !has_more {
            writer.into_inner().flush()?;
            return Ok(packet_count);
        }
    }
}

/// Returns a plan with the options of `args`. The caller sets the scenario and the sizes.
pub fn build_base_plan(args: &SimulationArgs) -> Result<Plan> {
    Ok(Plan {
        interval: args.interval,
        duration: args.duration,
        dialect: args.dialect,
        unit: args.unit,
        sensors_per_device: args.sensors_per_device,
        link: args.link,
        recordings: load_recordings(&args.csv)?,
        other_recordings: load_recordings(&args.other_csv)?,
        ..Plan::new(Scenario::Plant, 1, args.seed)
    })
}

fn load_recordings(paths: &[PathBuf]) -> Result<Vec<Arc<Recording>>> {
    let mut recordings = Vec::new();
    for path in paths {
        for file in list_csv_files(path)? {
            let parsed = read_csv_file(&file).with_context(|| file.display().to_string())?;
            recordings.extend(parsed.into_iter().map(Arc::new));
        }
    }
    Ok(recordings)
}

/// Returns the CSV files in the directory `path`, or `path` itself if it is a file.
fn list_csv_files(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files: Vec<PathBuf> = fs::read_dir(path)
        .with_context(|| format!("cannot read {}", path.display()))?
        .flatten()
        .filter(|entry| {
            entry
                .file_name()
                .to_string_lossy()
                .to_lowercase()
                .contains(".csv")
        })
        .map(|entry| entry.path())
        .collect();
    ensure!(!files.is_empty(), "{} contains no CSV file", path.display());
    files.sort();
    Ok(files)
}

fn read_csv_file(path: &Path) -> Result<Vec<Recording>> {
    let mut bytes = Vec::new();
    capture::open_decompressed(File::open(path)?)?
        .take(MAX_CSV_BYTES + 1)
        .read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_CSV_BYTES,
        "it is over the limit of 256 MiB; split it"
    );
    match std::str::from_utf8(&bytes) {
        Ok(text) if !text.contains('\0') => Recording::parse(text),
        _ => bail!("it is not UTF-8 text; save it as \"CSV UTF-8\""),
    }
}
