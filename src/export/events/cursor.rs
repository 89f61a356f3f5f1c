//! One destination's position in the event log, and its grouping of repeats.
//!
//! The log is the queue, so a cursor is all that a destination saves.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::engine::{Event, EventKind};
use crate::types::finding_kind::FindingKind;

const MAX_GROUPS: usize = 512;
const MAX_CLOCK_SKEW_SECONDS: f64 = 60.0;

/// An event to send.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Delivery {
    pub id: u64,
    /// The number of repeats that it represents, or zero for a first occurrence.
    pub repeats: u32,
}

/// An event that was delivered recently, and its repeats since.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Group {
    device: String,
    kind: EventKind,
    finding_kind: Option<FindingKind>,
    /// Unix seconds.
    end: f64,
    /// The latest repeat that has not been delivered.
    held: Option<Delivery>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    /// The last event that has been read from the log.
    pub last_id: u64,
    /// The events to send, in order.
    pub outbox: VecDeque<Delivery>,
    groups: VecDeque<Group>,
}

impl Cursor {
    pub fn new(last_id: u64) -> Self {
        Self {
            last_id,
            ..Self::default()
        }
    }

    /// Puts `event` in the outbox, or holds it as a repeat until the `window` ends.
    ///
    /// A containment or a release is never held, so a receiver always knows what is blocked.
    pub fn add_event(&mut self, event: &Event, window: Duration) {
        self.close_groups(event.time, window);
        let id = event.get_id();
        let is_repeat = |group: &&mut Group| {
            group.device == event.device
                && group.kind == event.event
                && group.finding_kind == event.concern
        };
        if let Some(group) = self.groups.iter_mut().find(is_repeat) {
            let repeats = group.held.map_or(0, |held| held.repeats) + 1;
            group.held = Some(Delivery { id, repeats });
            return;
        }
        self.release_repeats(&event.device);
        self.outbox.push_back(Delivery { id, repeats: 0 });
        if matches!(
            event.event,
            EventKind::Suspect | EventKind::Silent | EventKind::Learning | EventKind::Trusted
        ) && !window.is_zero()
        {
            self.groups.push_back(Group {
                device: event.device.clone(),
                kind: event.event,
                finding_kind: event.concern,
                end: event.time + window.as_secs_f64(),
                held: None,
            });
        }
    }

    /// Ends the groups whose windows are over at `now`, in Unix seconds.
    pub fn close_groups(&mut self, now: f64, window: Duration) {
        // The second condition holds after the wall clock has been set back.
        while let Some(group) = self.groups.front()
            && (group.end <= now
                || group.end > now + window.as_secs_f64() + MAX_CLOCK_SKEW_SECONDS
                || self.groups.len() > MAX_GROUPS)
        {
            self.release_repeats(&group.device.clone());
            self.groups.pop_front();
        }
    }

    /// Sends a device's held events in their order, so that the last one gives its current state.
    fn release_repeats(&mut self, device: &str) {
        let groups = self
            .groups
            .iter_mut()
            .filter(|group| group.device == device);
        let mut held = Vec::from_iter(groups.filter_map(|group| group.held.take()));
        held.sort_by_key(|delivery| delivery.id);
        self.outbox.extend(held);
    }
}

#[cfg(test)]
mod tests {
    use super::EventKind::*;
    use super::*;
    use crate::types::time::Time;

    const WINDOW: Duration = Duration::from_secs(600);

    fn add_events(kinds: &[EventKind]) -> Cursor {
        let mut cursor = Cursor::default();
        for (id, kind) in (1..).zip(kinds) {
            let mut event = Event::new(Time::from_secs(id), "a".into(), *kind, "");
            event.details_mut().id = Some(id);
            cursor.add_event(&event, WINDOW);
        }
        cursor
    }

    fn get_outbox(cursor: &Cursor) -> Vec<(u64, u32)> {
        cursor
            .outbox
            .iter()
            .map(|delivery| (delivery.id, delivery.repeats))
            .collect()
    }

    #[test]
    fn repeats_are_delivered_in_order_at_window_end() {
        let mut cursor = add_events(&[Silent, Trusted, Silent, Trusted, Silent]);
        assert_eq!(get_outbox(&cursor), [(1, 0), (2, 0)]);
        cursor.close_groups(700.0, WINDOW);
        assert_eq!(get_outbox(&cursor), [(1, 0), (2, 0), (4, 1), (5, 2)]);
    }

    #[test]
    fn containments_are_never_held_and_follow_held_events() {
        let cursor = add_events(&[Suspect, Suspect, Quarantined, Released, Quarantined]);
        assert_eq!(
            get_outbox(&cursor),
            [(1, 0), (2, 1), (3, 0), (4, 0), (5, 0)]
        );
    }
}
