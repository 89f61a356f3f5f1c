//! Saves decisions at every change and baselines periodically. Each file has its own thread, which
//! retries after a failure.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Result, anyhow};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};

use super::state_store::{Store, read_stamp};
use crate::engine::Engine;
use crate::platform::clock;
use crate::state::{FileKind, Sections, Stamp};
use crate::types::time::Time;

/// Baselines are first saved after the learning period. The interval then doubles up to the maximum.
const FIRST_INTERVAL: Duration = Duration::from_secs(900);
const MAX_INTERVAL: Duration = Duration::from_secs(6 * 3600);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
/// The slices of the device table that are copied between two rounds of packets.
const SLICES_PER_ROUND: usize = 8;

struct SaveJob {
    number: u64,
    stamp: Stamp,
    sections: Sections,
}

/// The result of one attempt to write a file.
pub struct SaveOutcome {
    kind: FileKind,
    number: u64,
    error: Option<String>,
}

/// The engine thread's side of saving.
pub struct StateWriter {
    /// Indexed by [`FileKind`], like `errors`.
    workers: Vec<(Sender<SaveJob>, JoinHandle<Result<()>>)>,
    errors: [Option<String>; 2],
    /// The number of the latest save of decisions that was requested, and of the latest that was attempted.
    pub asked: u64,
    pub tried: u64,
    /// Whether decisions have changed since the latest request.
    pub behind: bool,
    interval: Duration,
    baselines_due: Time,
    /// The baselines that are being copied, and the next slice.
    partial_baselines: Option<(Sections, usize)>,
}

impl StateWriter {
    /// Starts the threads, which call `report` after each attempt.
    pub fn start(
        store: Store,
        report: impl Fn(SaveOutcome) + Clone + Send + 'static,
    ) -> Result<Self> {
        let store = Arc::new(store);
        let mut workers = Vec::new();
        for kind in [FileKind::Decisions, FileKind::Baselines] {
            let (sender, jobs) = crossbeam_channel::unbounded();
            let store = store.clone();
            let report = report.clone();
            let builder = std::thread::Builder::new().name("state-writer".into());
            workers.push((
                sender,
                builder.spawn(move || run_worker(&store, kind, &jobs, report))?,
            ));
        }
        Ok(Self {
            workers,
            errors: Default::default(),
            asked: 0,
            tried: 0,
            behind: false,
            interval: FIRST_INTERVAL,
            baselines_due: clock::get_uptime() + FIRST_INTERVAL,
            partial_baselines: None,
        })
    }

    /// Starts or continues the saves that are due. `has_new_decisions` says that the revision has changed.
    pub fn follow(&mut self, engine: &Engine, has_new_decisions: bool) {
        let now = clock::get_uptime();
        if now >= self.baselines_due {
            self.interval = (2 * self.interval).min(MAX_INTERVAL);
            self.baselines_due = now + self.interval;
            self.partial_baselines.get_or_insert_default();
        }
        self.continue_baselines(engine);
        self.behind |= has_new_decisions;
        if self.behind && self.tried == self.asked {
            self.asked += 1;
            self.behind = false;
            self.send_job(FileKind::Decisions, engine.save_decisions());
        }
    }

    fn continue_baselines(&mut self, engine: &Engine) {
        let Some((mut sections, first_slice)) = self.partial_baselines.take() else {
            return;
        };
        let end_slice = first_slice + SLICES_PER_ROUND;
        if end_slice >= engine.get_slice_count() {
            self.send_job(
                FileKind::Baselines,
                engine.finish_baselines(first_slice, sections),
            );
            self.behind = true;
            return;
        }
        for slice in first_slice..end_slice {
            engine.save_baseline_slice(slice, &mut sections);
        }
        self.partial_baselines = Some((sections, end_slice));
    }

    fn send_job(&self, kind: FileKind, sections: Sections) {
        let (sender, _) = &self.workers[kind as usize];
        drop(sender.send(SaveJob {
            number: self.asked,
            stamp: read_stamp(),
            sections,
        }));
    }

    /// Records what a thread has reported.
    pub fn note(&mut self, outcome: SaveOutcome) {
        if outcome.kind == FileKind::Decisions {
            self.tried = outcome.number;
        }
        self.errors[outcome.kind as usize] = outcome.error;
    }

    /// Returns why the latest attempt to write one of the files failed.
    pub fn error(&self) -> Option<&String> {
        self.errors.iter().flatten().next()
    }

    /// Saves both files, and waits for the result.
    pub fn stop(self, engine: &Engine) -> Result<()> {
        self.send_job(FileKind::Decisions, engine.save_decisions());
        self.send_job(
            FileKind::Baselines,
            engine.finish_baselines(0, Sections::default()),
        );
        let mut result = Ok(());
        for (sender, thread) in self.workers {
            drop(sender);
            result = result.and(
                thread
                    .join()
                    .unwrap_or_else(|_| Err(anyhow!("the state writer panicked"))),
            );
        }
        result
    }
}

/// Writes the latest job until `jobs` is closed, and returns the result of the last attempt.
fn run_worker(
    store: &Store,
    kind: FileKind,
    jobs: &Receiver<SaveJob>,
    report: impl Fn(SaveOutcome),
) -> Result<()> {
    let mut failed_job = None;
    let mut result = Ok(());
    loop {
        let timeout = if failed_job.is_some() {
            RETRY_INTERVAL
        } else {
            MAX_INTERVAL
        };
        let job = match jobs.recv_timeout(timeout) {
            Ok(job) => Some(jobs.try_iter().last().unwrap_or(job)),
            Err(RecvTimeoutError::Timeout) => failed_job.take(),
            Err(RecvTimeoutError::Disconnected) => return result,
        };
        let Some(job) = job else {
            continue;
        };
        let had_failed = result.is_err();
        result = store.write_file(kind, &job.stamp, &job.sections);
        let error = result.as_ref().err().map(|error| {
            format!("{error:#}; protection continues, but would not survive a restart")
        });
        if let Some(error) = &error
            && !had_failed
        {
            tracing::error!("{error}");
        }
        report(SaveOutcome {
            kind,
            number: job.number,
            error,
        });
        failed_job = result.is_err().then_some(job);
    }
}
