//! Stores events, and delivers them. Files, standard output and each destination have their own
//! threads, so none of them can delay the engine or another.

mod cursor;
mod file;
mod format;
mod log;
mod transport;
mod worker;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam_channel::Sender;

pub use self::format::format_outcome;
pub use self::log::EventLog;
use self::worker::{WorkerHandle, WorkerSettings};
use super::packet_buffer;
use crate::config;
use crate::engine::Event;
use crate::types::event_severity::EventSeverity;

const EVIDENCE_DIRECTORY: &str = "evidence";
const CURSOR_DIRECTORY: &str = "delivery";
const QUEUE_CAPACITY: usize = 1024;
const CLOSE_POLL_INTERVAL: Duration = Duration::from_millis(10);
const MAX_CLOSE_POLLS: usize = 200;

/// A capture of one device's latest packets.
pub struct Evidence {
    /// The name of the file in the evidence directory.
    pub file_name: String,
    /// The file's content.
    pub pcap: Vec<u8>,
}

struct FileBatch {
    events: Vec<Arc<Event>>,
    evidence: Vec<Evidence>,
    budget_bytes: u64,
}

/// The handle of the event threads.
pub struct EventSink {
    log: Arc<EventLog>,
    cursor_directory: PathBuf,
    evidence_budget_bytes: u64,
    file_queue: Sender<FileBatch>,
    print_queue: Sender<Vec<Arc<Event>>>,
    threads: [JoinHandle<()>; 2],
    workers: Vec<WorkerHandle>,
    lost_count: Arc<AtomicU64>,
}

impl EventSink {
    /// Starts the threads. `log` must have been opened in `state_directory`.
    pub fn start(
        log: Arc<EventLog>,
        state_directory: &Path,
        settings: &config::Events,
    ) -> io::Result<Self> {
        let (file_queue, file_batches) = crossbeam_channel::bounded(QUEUE_CAPACITY);
        let (print_queue, print_batches) = crossbeam_channel::bounded::<Vec<_>>(QUEUE_CAPACITY);
        let lost_count = Arc::new(AtomicU64::new(0));
        let writer_lost_count = lost_count.clone();
        let directory = state_directory.to_owned();
        let writer = std::thread::Builder::new()
            .name("events".into())
            .spawn(move || {
                for batch in file_batches {
                    writer_lost_count.fetch_add(write_batch(&batch, &directory), Ordering::Relaxed);
                }
            })?;
        let printer = std::thread::Builder::new()
            .name("event-output".into())
            .spawn(move || {
                for events in print_batches {
                    print_events(&events);
                }
            })?;
        let mut sink = Self {
            log,
            cursor_directory: state_directory.join(CURSOR_DIRECTORY),
            evidence_budget_bytes: 0,
            file_queue,
            print_queue,
            threads: [writer, printer],
            workers: Vec::new(),
            lost_count,
        };
        sink.configure(settings)?;
        Ok(sink)
    }

    /// Starts and stops workers to match `settings`.
    pub fn configure(&mut self, settings: &config::Events) -> io::Result<()> {
        self.evidence_budget_bytes = settings.evidence_megabytes.saturating_mul(1 << 20);
        let directory = &self.cursor_directory;
        let mut previous = std::mem::take(&mut self.workers);
        let mut cursor_paths = Vec::new();
        for destination in settings.get_destinations() {
            // Without the directory a worker still delivers, and logs that it cannot save.
            let _ = std::fs::create_dir_all(directory);
            let settings = WorkerSettings {
                includes_actions: settings.destinations.contains(&destination),
                repeat_window: settings.repeat_window,
                destination,
            };
            let path = settings.get_cursor_path(directory);
            let index = previous
                .iter()
                .position(|worker| worker.settings.get_cursor_path(directory) == path);
            self.workers
                .push(match index.map(|index| previous.swap_remove(index)) {
                    Some(worker) if worker.settings == settings => worker,
                    predecessor => WorkerHandle::start(
                        settings,
                        self.log.clone(),
                        directory,
                        self.lost_count.clone(),
                        predecessor,
                    )?,
                });
            cursor_paths.push(path);
        }
        for worker in previous {
            worker.request_stop();
        }
        for entry in std::fs::read_dir(directory).into_iter().flatten().flatten() {
            if !cursor_paths.contains(&entry.path().with_extension("json")) {
                let _ = std::fs::remove_file(entry.path());
            }
        }
        Ok(())
    }

    /// Stores and delivers `events`, and saves `evidence`. Routine events are only printed.
    pub fn record_events(&self, events: Vec<Event>, evidence: Vec<Evidence>) {
        let store_event = |event: Event| {
            if event.routine {
                Arc::new(event)
            } else {
                self.log.append_event(event)
            }
        };
        let events = Vec::from_iter(events.into_iter().map(store_event));
        let batch = FileBatch {
            events: events
                .iter()
                .filter(|event| !event.routine)
                .cloned()
                .collect(),
            evidence,
            budget_bytes: self.evidence_budget_bytes,
        };
        if let Err(error) = self.file_queue.try_send(batch) {
            self.lost_count
                .fetch_add(error.into_inner().events.len() as u64, Ordering::Relaxed);
        }
        let _ = self.print_queue.try_send(events);
    }

    /// Returns the number of times that an event did not reach the file or a destination.
    pub fn get_lost_count(&self) -> u64 {
        self.lost_count.load(Ordering::Relaxed)
    }

    /// Returns a message for each destination that is failing.
    pub fn get_warnings(&self) -> impl Iterator<Item = String> {
        self.workers.iter().filter_map(WorkerHandle::get_error)
    }

    /// Stops the threads, and waits briefly for them. Undelivered events stay queued on disk.
    pub fn close(self) {
        drop(self.file_queue);
        drop(self.print_queue);
        for worker in &self.workers {
            worker.request_stop();
        }
        for _ in 0..MAX_CLOSE_POLLS {
            if self.threads.iter().all(JoinHandle::is_finished)
                && self.workers.iter().all(WorkerHandle::is_finished)
            {
                break;
            }
            std::thread::sleep(CLOSE_POLL_INTERVAL);
        }
    }
}

fn format_line(event: &Arc<Event>) -> String {
    serde_json::to_string(event).unwrap_or_default() + "\n"
}

/// Returns the number of lost events.
fn write_batch(batch: &FileBatch, directory: &Path) -> u64 {
    let lines = Vec::from_iter(batch.events.iter().map(format_line));
    let result = file::append_lines(directory, &lines);
    for Evidence { file_name, pcap } in &batch.evidence {
        let directory = directory.join(EVIDENCE_DIRECTORY);
        if let Err(error) =
            packet_buffer::save_capture(&directory, file_name, pcap, batch.budget_bytes)
        {
            tracing::warn!("cannot save the evidence {file_name}: {error}");
        }
    }
    let Err(error) = result else {
        return 0;
    };
    tracing::warn!("cannot write events to {}: {error}", directory.display());
    lines.len() as u64
}

fn print_events(events: &[Arc<Event>]) {
    for event in events.iter().filter(|event| !event.routine) {
        if event.severity >= EventSeverity::Warning {
            tracing::warn!("{}", format::format_text(event));
        } else {
            tracing::info!("{}", format::format_text(event));
        }
    }
    // Under systemd, standard output is the journal, which already has the log lines.
    if std::env::var_os("JOURNAL_STREAM").is_none() {
        let _ =
            io::stdout().write_all(String::from_iter(events.iter().map(format_line)).as_bytes());
    }
}
