//! The two files of the event log, with one line of JSON for each event.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use crate::engine::Event;

const CURRENT_FILE: &str = "events.jsonl";
const ROTATED_FILE: &str = "events.1.jsonl";
/// The size limit of each file.
const MAX_FILE_BYTES: usize = 2_000_000;

/// Reads all events, oldest first, and skips damaged lines.
pub fn read_events(directory: &Path) -> Vec<Event> {
    let mut events: Vec<Event> = Vec::new();
    for name in [ROTATED_FILE, CURRENT_FILE] {
        let bytes = fs::read(directory.join(name)).unwrap_or_default();
        let lines = bytes.split(|&byte| byte == b'\n');
        events.extend(lines.filter_map(|line| serde_json::from_slice(line).ok()));
    }
    // Version 0.1.0 wrote neither ids nor severities. Its lines are numbered backwards from the
    // first id, so that their numbers do not change when the older file is deleted.
    let unnumbered_count = events
        .iter()
        .take_while(|event| event.get_id() == 0)
        .count();
    let first_id = events.get(unnumbered_count).map_or(0, Event::get_id);
    let mut previous_id = first_id.saturating_sub(unnumbered_count as u64 + 1);
    for event in &mut events {
        previous_id = event.get_id().max(previous_id.saturating_add(1));
        event.details_mut().id = Some(previous_id);
        event.severity = event.event.get_severity();
    }
    events
}

/// Appends `lines`, and rotates the file before it would exceed [`MAX_FILE_BYTES`].
pub fn append_lines(directory: &Path, lines: &[String]) -> io::Result<()> {
    let path = directory.join(CURRENT_FILE);
    let mut file_bytes = path.metadata().map_or(0, |file| file.len() as usize);
    let mut pending = String::new();
    for line in lines {
        if file_bytes > 0 && file_bytes + line.len() > MAX_FILE_BYTES {
            append_text(&path, &std::mem::take(&mut pending))?;
            fs::rename(&path, directory.join(ROTATED_FILE))?;
            file_bytes = 0;
        }
        file_bytes += line.len();
        pending += line;
    }
    append_text(&path, &pending)
}

fn append_text(path: &Path, text: &str) -> io::Result<()> {
    if text.is_empty() {
        return Ok(());
    }
    let mut file = File::options()
        .read(true)
        .append(true)
        .create(true)
        .mode(0o600)
        .open(path)?;
    // A crash or a full disk can leave a partial line.
    let mut last_byte = *b"\n";
    file.read_at(&mut last_byte, file.metadata()?.len().saturating_sub(1))?;
    if last_byte != *b"\n" {
        file.write_all(b"\n")?;
    }
    file.write_all(text.as_bytes())?;
    file.sync_data()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::event_severity::EventSeverity;

    #[test]
    fn oversized_batch_is_rotated_within_the_limit() {
        let directory = tempfile::TempDir::new().unwrap();
        let lines: Vec<String> = (0..50_000).map(|index| format!("{index:099}\n")).collect();
        append_lines(directory.path(), &lines[..1]).unwrap();
        append_lines(directory.path(), &lines[1..]).unwrap();
        let read_file = |name| fs::read_to_string(directory.path().join(name)).unwrap();
        let rotated = read_file(ROTATED_FILE);
        assert_eq!(rotated.len(), MAX_FILE_BYTES);
        assert!(rotated + &read_file(CURRENT_FILE) == lines[20_000..].concat());
    }

    #[test]
    fn old_and_partial_lines_keep_later_events_readable() {
        let directory = tempfile::TempDir::new().unwrap();
        let fields = r#""time":1.5,"device":"a","event":"quarantined","reason":"r","trust":0.1"#;
        fs::write(
            directory.path().join(CURRENT_FILE),
            format!("{{{fields}}}\n{{\"time\":"),
        )
        .unwrap();
        append_lines(directory.path(), &[format!("{{{fields},\"id\":8}}\n")]).unwrap();
        let events = read_events(directory.path());
        assert_eq!(Vec::from_iter(events.iter().map(Event::get_id)), [7, 8]);
        assert_eq!(events[0].severity, EventSeverity::Critical);
    }
}
