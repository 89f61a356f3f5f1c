//! The thread that delivers the event log to one destination, at least once and in order.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64;

use super::EventLog;
use super::cursor::{Cursor, Delivery};
use super::transport::{self, Rejected};
use crate::config::Destination;
use crate::engine::{Event, EventKind};
use crate::platform::{clock, replace_private_file};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
const MIN_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(8);

/// Everything that determines a worker's behavior.
#[derive(Clone, PartialEq)]
pub struct WorkerSettings {
    pub destination: Destination,
    pub repeat_window: Duration,
    /// False for `events.webhook`, whose receivers expect every event to concern a device.
    pub includes_actions: bool,
}

impl WorkerSettings {
    /// The name depends only on the URL and the format, so other changes keep the queue.
    pub fn get_cursor_path(&self, directory: &Path) -> PathBuf {
        let key = format!("{} {}", self.destination.url, self.destination.get_format());
        directory.join(format!("{:016x}.json", xxh3_64(key.as_bytes())))
    }
}

#[derive(Default)]
struct Status {
    should_stop: AtomicBool,
    error: Mutex<Option<String>>,
}

/// The handle of a running worker.
pub struct WorkerHandle {
    pub settings: WorkerSettings,
    status: Arc<Status>,
    thread: JoinHandle<()>,
}

struct Worker {
    settings: WorkerSettings,
    log: Arc<EventLog>,
    cursor_path: PathBuf,
    status: Arc<Status>,
    lost_count: Arc<AtomicU64>,
}

impl WorkerHandle {
    /// Starts a worker, which first waits for `predecessor` to exit. A new destination gets the
    /// events from now on.
    pub fn start(
        settings: WorkerSettings,
        log: Arc<EventLog>,
        directory: &Path,
        lost_count: Arc<AtomicU64>,
        predecessor: Option<Self>,
    ) -> std::io::Result<Self> {
        let last_id = log.get_last_id();
        let status = Arc::new(Status::default());
        let worker = Worker {
            cursor_path: settings.get_cursor_path(directory),
            settings: settings.clone(),
            log,
            status: status.clone(),
            lost_count,
        };
        if !worker.cursor_path.exists() {
            worker.save_cursor(&Cursor::new(last_id));
        }
        let thread = std::thread::Builder::new()
            .name("delivery".into())
            .spawn(move || {
                if let Some(predecessor) = predecessor {
                    predecessor.request_stop();
                    let _ = predecessor.thread.join();
                }
                worker.run(worker.load_cursor(last_id));
            })?;
        Ok(Self {
            settings,
            status,
            thread,
        })
    }

    pub fn request_stop(&self) {
        self.status.should_stop.store(true, Ordering::Relaxed);
        self.thread.thread().unpark();
    }

    pub fn is_finished(&self) -> bool {
        self.thread.is_finished()
    }

    /// Returns why the latest attempt failed.
    pub fn get_error(&self) -> Option<String> {
        self.status
            .error
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }
}

impl Worker {
    fn run(&self, mut cursor: Cursor) {
        self.set_error(transport::check_files(&self.settings.destination).err());
        let window = self.settings.repeat_window;
        let mut saved = cursor.clone();
        let mut retry_delay = MIN_RETRY_DELAY;
        while !self.status.should_stop.load(Ordering::Relaxed) {
            if let Some(&delivery) = cursor.outbox.front() {
                if !self.attempt_delivery(delivery) {
                    std::thread::park_timeout(retry_delay);
                    retry_delay = (2 * retry_delay).min(MAX_RETRY_DELAY);
                    continue;
                }
                retry_delay = MIN_RETRY_DELAY;
                cursor.outbox.pop_front();
            } else if let Some(event) = self.log.wait_for_next(cursor.last_id, POLL_INTERVAL) {
                // Events that left the log before their delivery.
                self.lost_count
                    .fetch_add(event.get_id() - cursor.last_id - 1, Ordering::Relaxed);
                cursor.last_id = event.get_id();
                if self.is_selected(&event) {
                    cursor.add_event(&event, window);
                }
                continue;
            } else {
                cursor.close_groups(clock::get_wall_time().secs_f64(), window);
            }
            if cursor != saved {
                self.save_cursor(&cursor);
                saved = cursor.clone();
            }
        }
    }

    fn is_selected(&self, event: &Event) -> bool {
        event.severity >= self.settings.destination.min_severity
            && (self.settings.includes_actions || event.event != EventKind::OperatorAction)
    }

    /// Returns false if the delivery must be retried.
    fn attempt_delivery(&self, delivery: Delivery) -> bool {
        let Some(mut event) = self.log.find_event(delivery.id) else {
            self.lost_count.fetch_add(1, Ordering::Relaxed);
            return true;
        };
        if delivery.repeats > 0 {
            Arc::make_mut(&mut event).details_mut().repeats = Some(delivery.repeats);
        }
        let error = transport::send_event(&self.settings.destination, &event).err();
        let is_rejected = error.as_ref().is_some_and(anyhow::Error::is::<Rejected>);
        self.lost_count
            .fetch_add(is_rejected.into(), Ordering::Relaxed);
        let is_done = error.is_none() || is_rejected;
        self.set_error(error);
        is_done
    }

    fn set_error(&self, error: Option<anyhow::Error>) {
        let origin = self.settings.destination.format_origin();
        let message = error.map(|error| format!("cannot deliver events to {origin}: {error:#}"));
        let mut stored = self
            .status
            .error
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let previous = std::mem::replace(&mut *stored, message.clone());
        drop(stored);
        match (previous, message) {
            (None, Some(message)) => tracing::warn!("{message}"),
            (Some(_), None) => tracing::info!("events are being delivered to {origin} again"),
            _ => {}
        }
    }

    fn load_cursor(&self, last_id: u64) -> Cursor {
        let bytes = std::fs::read(&self.cursor_path).unwrap_or_default();
        match serde_json::from_slice::<Cursor>(&bytes) {
            // A cursor is ahead of the log if the event files were deleted.
            Ok(cursor) if cursor.last_id <= self.log.get_last_id() => cursor,
            _ => Cursor::new(last_id),
        }
    }

    fn save_cursor(&self, cursor: &Cursor) {
        let bytes = serde_json::to_vec(cursor).unwrap_or_default();
        if let Err(error) = replace_private_file(&self.cursor_path, &bytes) {
            tracing::warn!("cannot write {}: {error}", self.cursor_path.display());
        }
    }
}
