//! The stored events in memory, with operators' acknowledgements and notes.

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::file;
use crate::engine::{Event, EventNote};
use crate::platform::replace_private_file;

const MAX_EVENTS: usize = 10_000;
const ANNOTATIONS_FILE: &str = "event-notes.json";
const MAX_NOTES_PER_EVENT: usize = 20;
const MAX_NOTE_CHARS: usize = 500;

/// By event id: who acknowledged it, and its notes.
type Annotations = BTreeMap<u64, (Option<String>, Vec<EventNote>)>;

/// The latest events, shared between threads. The default has no files.
#[derive(Default)]
pub struct EventLog {
    /// In the order of their ids.
    events: Mutex<VecDeque<Arc<Event>>>,
    appended: Condvar,
    directory: Option<PathBuf>,
}

impl EventLog {
    /// Loads the events and annotations in `directory`.
    pub fn open(directory: &Path) -> Self {
        let bytes = std::fs::read(directory.join(ANNOTATIONS_FILE)).unwrap_or_default();
        let mut annotations: Annotations = serde_json::from_slice(&bytes).unwrap_or_default();
        let mut events = file::read_events(directory);
        events.drain(..events.len().saturating_sub(MAX_EVENTS));
        for event in &mut events {
            if let Some((acknowledged_by, notes)) = annotations.remove(&event.get_id()) {
                event.details_mut().acknowledged_by = acknowledged_by;
                event.details_mut().notes = notes;
            }
        }
        let log = Self {
            events: Mutex::new(events.into_iter().map(Arc::new).collect()),
            appended: Condvar::new(),
            directory: Some(directory.into()),
        };
        // If the event files were deleted, the remaining annotations would apply to new events.
        if !annotations.is_empty()
            && let Err(error) = log.save_annotations()
        {
            tracing::warn!("{error:#}");
        }
        log
    }

    /// Numbers and stores `event`.
    pub fn append_event(&self, mut event: Event) -> Arc<Event> {
        let mut events = self.lock();
        event.details_mut().id = Some(
            events
                .back()
                .map_or(0, |last| last.get_id())
                .saturating_add(1),
        );
        if events.len() == MAX_EVENTS {
            events.pop_front();
        }
        let event = Arc::new(event);
        events.push_back(event.clone());
        self.appended.notify_all();
        event
    }

    /// Returns all events, oldest first.
    pub fn get_events(&self) -> Vec<Arc<Event>> {
        self.lock().iter().cloned().collect()
    }

    /// Returns the event with `id`.
    pub fn find_event(&self, id: u64) -> Option<Arc<Event>> {
        let events = self.lock();
        Some(events[find_index(&events, id)?].clone())
    }

    /// Returns the id of the latest event, or zero.
    pub fn get_last_id(&self) -> u64 {
        self.lock().back().map_or(0, |event| event.get_id())
    }

    /// Returns the first event after `id`, and waits up to `timeout` for one.
    pub fn wait_for_next(&self, id: u64, timeout: Duration) -> Option<Arc<Event>> {
        let is_empty = |events: &mut VecDeque<Arc<Event>>| {
            events.back().is_none_or(|last| last.get_id() <= id)
        };
        let result = self
            .appended
            .wait_timeout_while(self.lock(), timeout, is_empty);
        let (events, _) = result.unwrap_or_else(PoisonError::into_inner);
        events
            .get(events.partition_point(|event| event.get_id() <= id))
            .cloned()
    }

    /// Returns the path of an event's capture, if that still exists.
    pub fn find_evidence(&self, event: &Event) -> Option<PathBuf> {
        let name = Path::new(event.details().evidence.as_ref()?).file_name()?;
        let path = self
            .directory
            .as_ref()?
            .join(super::EVIDENCE_DIRECTORY)
            .join(name);
        path.exists().then_some(path)
    }

    /// Returns the event id and the path of the device's latest capture that still exists.
    pub fn find_latest_evidence(&self, device: &str) -> Option<(u64, PathBuf)> {
        let events = self.get_events();
        let mut candidates = events.iter().rev().filter(|event| event.device == device);
        candidates.find_map(|event| Some((event.get_id(), self.find_evidence(event)?)))
    }

    /// Acknowledges the open events for which `is_selected` holds. Returns their number.
    pub fn acknowledge_events(
        &self,
        actor: &str,
        is_selected: impl Fn(&Event) -> bool,
    ) -> Result<usize> {
        let mut count = 0;
        for event in self.lock().iter_mut() {
            if event.details().acknowledged_by.is_none() && is_selected(event) {
                Arc::make_mut(event).details_mut().acknowledged_by = Some(actor.into());
                count += 1;
            }
        }
        self.save_annotations()?;
        Ok(count)
    }

    /// Adds `note` to the event with `id`.
    pub fn add_note(&self, id: u64, note: EventNote) -> Result<()> {
        ensure!(
            (1..=MAX_NOTE_CHARS).contains(&note.text.chars().count())
                && !note.text.contains(char::is_control),
            "a note must be 1 to {MAX_NOTE_CHARS} printable characters"
        );
        let mut events = self.lock();
        let index =
            find_index(&events, id).with_context(|| format!("event {id} is not in the log"))?;
        let notes = &mut Arc::make_mut(&mut events[index]).details_mut().notes;
        ensure!(
            notes.len() < MAX_NOTES_PER_EVENT,
            "event {id} has the maximum of {MAX_NOTES_PER_EVENT} notes"
        );
        notes.push(note);
        drop(events);
        self.save_annotations()
    }

    fn save_annotations(&self) -> Result<()> {
        let Some(directory) = &self.directory else {
            return Ok(());
        };
        let mut annotations = Annotations::new();
        for event in self.get_events() {
            let details = event.details();
            if details.acknowledged_by.is_some() || !details.notes.is_empty() {
                annotations.insert(
                    event.get_id(),
                    (details.acknowledged_by.clone(), details.notes.clone()),
                );
            }
        }
        let path = directory.join(ANNOTATIONS_FILE);
        replace_private_file(&path, &serde_json::to_vec(&annotations)?)
            .with_context(|| format!("cannot write {}", path.display()))
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<Arc<Event>>> {
        self.events.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn find_index(events: &VecDeque<Arc<Event>>, id: u64) -> Option<usize> {
    events
        .binary_search_by_key(&id, |event| event.get_id())
        .ok()
}
