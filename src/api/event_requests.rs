//! The requests that read and annotate the event log.

use std::collections::BTreeSet;

use super::{Confirmation, EventList, EventQuery, Handler, Reply};
use crate::engine::{Engine, Event, EventKind, EventNote};
use crate::platform::clock;
use crate::types::address::Identity;

/// The number of events in a reply to `status`.
const MAX_RECENT_EVENTS: usize = 1000;

impl Handler {
    /// Returns the latest events about devices, oldest first.
    pub(super) fn get_recent_events(&self) -> Vec<Event> {
        let events = self.log.get_events();
        let recent = events[events.len().saturating_sub(MAX_RECENT_EVENTS)..].iter();
        recent
            .filter(|event| event.event != EventKind::OperatorAction)
            .map(|event| Event::clone(event))
            .collect()
    }

    pub(super) async fn list_events(&self, query: EventQuery) -> Option<Reply> {
        let text = query.device.clone();
        let resolve = move |engine: &mut Engine| {
            (
                engine.get_wall_time().secs_f64(),
                text.map(|text| engine.resolve_device(&text)),
            )
        };
        let (now, resolved) = self.engine.run(resolve).await?;
        let mut events = self.log.get_events();
        if let Some((text, resolved)) = query.device.zip(resolved) {
            // The log may have events of a device that the engine has forgotten.
            let text = text
                .parse::<Identity>()
                .map_or(text, |identity| identity.to_string());
            let id = resolved.as_ref().unwrap_or(&text);
            events
                .retain(|event| event.device == *id || event.device.split('@').next() == Some(id));
            if let Err(error) = resolved
                && events.is_empty()
            {
                return Some(Reply::Error(error.to_string()));
            }
        }
        if let Some(seconds) = query.seconds {
            events.retain(|event| event.time >= now - seconds);
        }
        events.drain(
            ..events
                .len()
                .saturating_sub(query.limit.unwrap_or(usize::MAX)),
        );
        Some(Reply::Events(EventList { events }))
    }

    /// Acknowledges the events `ids`, and all up to the id `through`.
    pub(super) fn acknowledge_events(
        &self,
        ids: &BTreeSet<u64>,
        through: u64,
        actor: &str,
    ) -> Reply {
        let is_selected =
            |event: &Event| event.get_id() <= through || ids.contains(&event.get_id());
        let result = self.log.acknowledge_events(actor, is_selected);
        build_reply(result.map(|count| {
            format!(
                "acknowledged {count} event{}",
                if count == 1 { "" } else { "s" }
            )
        }))
    }

    pub(super) fn add_note(&self, id: u64, text: &str, actor: &str) -> Reply {
        let note = EventNote {
            time: clock::get_wall_time().secs_f64(),
            actor: actor.into(),
            text: text.trim().into(),
        };
        build_reply(self.log.add_note(id, note).map(|()| "note added".into()))
    }
}

fn build_reply(result: anyhow::Result<String>) -> Reply {
    match result {
        Ok(message) => Reply::Done(Confirmation {
            message,
            ..Confirmation::default()
        }),
        Err(error) => Reply::Error(format!("{error:#}")),
    }
}
