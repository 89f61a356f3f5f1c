//! Reads several capture files, or directories of rotated files, in timestamp order.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use indicatif::ProgressBar;

use super::compression::{is_compressed, open_decompressed};
use super::file_format::FormatError;
use super::interleaved_reader::{InterleavedReader, open_source};
use super::merge::Merger;
use super::reader::{ReadError, Reader};
use crate::packet::{Batch, Decoder, PacketRef};
use crate::types::address::Subnet;
use crate::types::time::Time;

/// The decompressed bytes that are read to find a file's first packet.
const PROBE_BYTES: u64 = 64 << 10;
const MAX_QUEUED_BATCHES: usize = 8;
/// The choice of the thread that reads is made again after this many batches.
const BATCHES_PER_ROUND: usize = 128;

/// Captures, sorted by their first packets. The names of rotated files do not sort by time.
#[derive(Default)]
pub struct FileSet {
    files: Vec<(Time, PathBuf)>,
    /// The total size of the regular files on disk.
    pub bytes: u64,
    /// Skipped files, truncated files and unsupported link types.
    pub warnings: Vec<String>,
    /// Whether a source is compressed, or is a pipe.
    has_slow_source: bool,
}

impl FileSet {
    /// `-` is standard input. A directory is searched recursively, and its other files are skipped.
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        let mut file_set = Self::default();
        for path in paths {
            if path.is_dir() {
                let previous_count = file_set.files.len();
                file_set.add_directory(path)?;
                ensure!(
                    file_set.files.len() > previous_count,
                    "{} holds no pcap or pcapng capture",
                    path.display()
                );
            } else {
                file_set.add_file(path, paths.len() > 1)?;
            }
        }
        file_set.files.sort_by_key(|(start, _)| *start);
        Ok(file_set)
    }

    fn add_directory(&mut self, directory: &Path) -> Result<()> {
        let entries = fs::read_dir(directory)
            .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut paths: Vec<PathBuf> =
            entries.with_context(|| format!("cannot list {}", directory.display()))?;
        paths.sort();
        for path in paths {
            let skip_reason = if path.is_file() {
                match self.add_file(&path, true) {
                    Err(error) if error.is::<FormatError>() => "is not a capture",
                    result => {
                        result?;
                        continue;
                    }
                }
            } else if !path.is_dir() {
                "is not a regular file"
            } else if path.is_symlink() {
                "is a link to a directory"
            } else if fs::read_dir(&path)
                .is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
            {
                "is a directory without read permission"
            } else {
                self.add_directory(&path)?;
                continue;
            };
            self.warnings
                .push(format!("skipped {}, which {skip_reason}", path.display()));
        }
        Ok(())
    }

    fn add_file(&mut self, path: &Path, needs_start: bool) -> Result<()> {
        let mut batch = Batch::default();
        // A pipe can be read only once, so it counts as starting first.
        if needs_start && path.is_file() {
            let content = open_decompressed(open_source(path)?)
                .with_context(|| format!("cannot read {}", path.display()))?;
            let mut reader = Reader::from_decompressed(Box::new(content.take(PROBE_BYTES)));
            if let Err(ReadError::Damaged(FormatError::NotACapture)) =
                reader.fill(&mut Decoder::default(), &mut batch)
            {
                return Err(anyhow!(FormatError::NotACapture).context(path.display().to_string()));
            }
        }
        self.has_slow_source |= !path.is_file() || is_compressed(open_source(path)?);
        self.bytes += path.metadata().map_or(0, |metadata| metadata.len());
        let start = batch
            .packets()
            .first()
            .map_or(Time::ZERO, |packet| packet.time);
        self.files.push((start, path.into()));
        Ok(())
    }

    /// Passes the packets to `consume` in order, which returns whether it leaves a core idle. Moving
    /// packets between cores has a cost, so reading gets a thread only then, or for a slow source.
    pub fn play(
        &mut self,
        tunnel_peers: Vec<Subnet>,
        progress: &ProgressBar,
        mut consume: impl FnMut(&[PacketRef<'_>]) -> bool,
    ) -> Result<()> {
        let mut reader =
            InterleavedReader::new(std::mem::take(&mut self.files), tunnel_peers, progress);
        let (spare_sender, spare_batches) = crossbeam_channel::unbounded();
        let mut merger = Merger::default();
        let mut has_idle_core = false;
        while !reader.is_finished() {
            let mut idle_count = 0;
            let mut deliver = |(batch, watermark)| {
                merger.push(batch);
                merger.drain(
                    watermark,
                    |packets| idle_count += usize::from(consume(packets)),
                    |batch| drop(spare_sender.send(batch)),
                );
            };
            let mut read_round = |send: &mut dyn FnMut((Batch, Time))| -> Result<()> {
                for _ in 0..BATCHES_PER_ROUND {
                    let mut batch = spare_batches.try_recv().unwrap_or_default();
                    let Some(watermark) = reader.fill(&mut batch)? else {
                        break;
                    };
                    send((batch, watermark));
                }
                Ok(())
            };
            if has_idle_core || self.has_slow_source {
                let (sender, batches) = crossbeam_channel::bounded(MAX_QUEUED_BATCHES);
                std::thread::scope(|scope| {
                    let thread =
                        scope.spawn(move || read_round(&mut |batch| drop(sender.send(batch))));
                    for batch in batches {
                        deliver(batch);
                    }
                    thread
                        .join()
                        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                })?;
            } else {
                read_round(&mut deliver)?;
            }
            has_idle_core = idle_count > BATCHES_PER_ROUND / 2;
        }
        self.warnings.extend(reader.into_warnings());
        Ok(())
    }
}
