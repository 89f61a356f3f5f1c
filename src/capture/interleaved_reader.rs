//! Reads several captures at once, always the one with the earliest position, so that overlapping
//! captures interleave.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use indicatif::ProgressBar;

use super::reader::{ReadError, Reader};
use crate::packet::{Batch, Decoder};
use crate::types::address::Subnet;
use crate::types::time::Time;

struct OpenFile {
    path: PathBuf,
    reader: Reader<'static>,
    /// The time of the latest packet read.
    position: Time,
}

pub(super) struct InterleavedReader<'a> {
    /// Sorted by the times of their first packets.
    unopened_files: VecDeque<(Time, PathBuf)>,
    open_files: Vec<OpenFile>,
    decoder: Decoder,
    progress: &'a ProgressBar,
    warnings: Vec<String>,
}

impl<'a> InterleavedReader<'a> {
    /// `files` must be sorted by the times of their first packets.
    pub fn new(
        files: Vec<(Time, PathBuf)>,
        tunnel_peers: Vec<Subnet>,
        progress: &'a ProgressBar,
    ) -> Self {
        Self {
            unopened_files: files.into(),
            open_files: Vec::new(),
            decoder: Decoder::new(tunnel_peers),
            progress,
            warnings: Vec::new(),
        }
    }

    pub fn is_finished(&self) -> bool {
        self.unopened_files.is_empty() && self.open_files.is_empty()
    }

    /// Refills `batch`, and returns the watermark: the time up to which packets may be delivered.
    /// Returns `None` after the last batch.
    pub fn fill(&mut self, batch: &mut Batch) -> Result<Option<Time>> {
        self.open_due_files()?;
        let Some(file) = self.open_files.first_mut() else {
            return Ok(None);
        };
        let result = file.reader.fill(&mut self.decoder, batch);
        if let Some(packet) = batch.packets().last() {
            file.position = packet.time;
        }
        let name = file.path.display();
        match &result {
            Ok(_) => {}
            Err(error @ ReadError::CutOff) => self
                .warnings
                .push(format!("{name} {error}; it was read up to the cut")),
            Err(error) => bail!("{name} {error}"),
        }
        if !matches!(result, Ok(true)) {
            self.open_files.remove(0);
        }
        let mut watermark = self
            .unopened_files
            .front()
            .map_or(Time::NEVER, |(start, _)| *start);
        if self.open_files.len() > 1 {
            watermark = self
                .open_files
                .iter()
                .map(|file| file.position)
                .fold(watermark, Time::min);
        }
        Ok(Some(watermark))
    }

    /// Opens the files that start before every open one's position, and sorts the open ones.
    fn open_due_files(&mut self) -> Result<()> {
        loop {
            self.open_files.sort_by_key(|file| file.position);
            let earliest = self
                .open_files
                .first()
                .map_or(Time::NEVER, |file| file.position);
            let Some((position, path)) = self
                .unopened_files
                .pop_front_if(|(start, _)| *start <= earliest)
            else {
                return Ok(());
            };
            let reader = Reader::new(self.progress.wrap_read(open_source(&path)?))
                .with_context(|| format!("cannot read {}", path.display()))?;
            self.open_files.push(OpenFile {
                path,
                reader,
                position,
            });
        }
    }

    /// Returns the warnings about truncated files and unsupported link types.
    pub fn into_warnings(mut self) -> Vec<String> {
        self.warnings
            .extend(self.decoder.iter_unsupported_links().map(|link| {
            format!(
                "link type {link} is not supported: its frames are counted, but belong to no device"
            )
        }));
        self.warnings
    }
}

/// Opens `path`, where `-` is standard input.
pub(super) fn open_source(path: &Path) -> Result<Box<dyn Read + Send>> {
    if path == Path::new("-") {
        return Ok(Box::new(io::stdin()));
    }
    let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    Ok(Box::new(file))
}
