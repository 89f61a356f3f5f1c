//! Selects and sorts devices from a stream, in memory proportional to the limit.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::StatusQuery;
use crate::engine::DeviceView;
use crate::export::{SortKey, StateCounts};
use crate::types::address::{Addr, Mac};

/// A number and a text, of which a [`SortKey`] uses one.
type SortValue = (u128, String);
/// The view is boxed, because sorting moves each row many times.
type Row = (SortValue, Box<DeviceView>);

pub struct DeviceFilter {
    query: StatusQuery,
    /// The search text in lower case. A MAC is in its canonical spelling.
    search_text: Option<String>,
    /// The offset plus the limit.
    capacity: usize,
    matches: Vec<Row>,
    /// The number of matching devices, including those beyond the limit.
    pub match_count: usize,
}

impl DeviceFilter {
    pub fn new(query: StatusQuery) -> Self {
        let search_text = query.find.as_ref().map(|text| match text.parse::<Mac>() {
            Ok(mac) => mac.to_string(),
            Err(_) => text.to_lowercase(),
        });
        Self {
            search_text,
            capacity: query
                .limit
                .unwrap_or(usize::MAX)
                .saturating_add(query.offset),
            matches: Vec::new(),
            match_count: 0,
            query,
        }
    }

    /// Returns true if the query can exclude a device.
    pub fn is_selective(&self) -> bool {
        let query = &self.query;
        !query.states.is_empty()
            || query.find.is_some()
            || query.limit.is_some()
            || query.device_type.is_some()
    }

    pub fn add_device(&mut self, device: DeviceView) {
        if !self.is_match(&device) {
            return;
        }
        self.match_count += 1;
        self.matches.push((
            compute_sort_value(&device, self.query.sort),
            Box::new(device),
        ));
        if self.matches.len() > self.capacity.saturating_mul(2) {
            self.matches
                .select_nth_unstable_by(self.capacity, build_comparator(self.query.reverse));
            self.matches.truncate(self.capacity);
        }
    }

    /// Returns the selected devices in their order.
    pub fn into_devices(mut self) -> Vec<DeviceView> {
        self.matches
            .sort_unstable_by(build_comparator(self.query.reverse));
        let selected = self
            .matches
            .into_iter()
            .take(self.capacity)
            .skip(self.query.offset);
        selected.map(|(_, device)| *device).collect()
    }

    pub fn is_match(&self, device: &DeviceView) -> bool {
        let query = &self.query;
        let device_type = device.device_type.as_deref();
        if !query.states.is_empty() && !query.states.contains(&device.state)
            || query
                .device_type
                .as_deref()
                .is_some_and(|name| name != device_type.unwrap_or_default())
            || query
                .first_seen_after
                .is_some_and(|time| device.first_seen < time)
        {
            return false;
        }
        let Some(text) = &self.search_text else {
            return true;
        };
        [
            &device.name,
            &device.host_name,
            &device.vendor,
            &device.model,
            &device.interface,
            &device.gateway,
        ]
        .into_iter()
        .flatten()
        .chain([&device.id])
        .chain(&device.addresses)
        .map(String::as_str)
        .chain(device_type)
        .any(|field| {
            field.contains(text)
                || field.contains(char::is_uppercase) && field.to_lowercase().contains(text)
        })
    }
}

fn build_comparator(is_reversed: bool) -> impl Fn(&Row, &Row) -> std::cmp::Ordering {
    move |left, right| {
        let ordering = left
            .0
            .cmp(&right.0)
            .then_with(|| left.1.compare_severity(&right.1));
        if is_reversed {
            ordering.reverse()
        } else {
            ordering
        }
    }
}

/// Missing texts and addresses sort last; traffic and times sort highest first.
fn compute_sort_value(device: &DeviceView, key: SortKey) -> SortValue {
    let from_text = |text: Option<&str>| {
        (
            text.is_none().into(),
            text.unwrap_or_default().to_lowercase(),
        )
    };
    let number = match key {
        SortKey::State => 0,
        SortKey::Name => return from_text(device.name.as_deref()),
        SortKey::Type => return from_text(device.device_type.as_deref()),
        SortKey::Address => device
            .get_main_address()
            .and_then(|text| text.parse::<std::net::IpAddr>().ok())
            .map(Addr::from)
            .map_or(u128::MAX, Addr::bits),
        SortKey::Trust => device.trust.to_bits().into(),
        SortKey::Traffic => (!device.bytes).into(),
        SortKey::FirstSeen => (!device.first_seen.to_bits()).into(),
        SortKey::LastSeen => (!device.last_seen.to_bits()).into(),
    };
    (number, String::new())
}

/// Counts of all devices, whatever the filter.
#[derive(Default)]
pub struct DeviceTotals {
    pub by_state: StateCounts,
    pub by_type: BTreeMap<Option<Arc<str>>, usize>,
}

impl DeviceTotals {
    pub fn add_device(&mut self, device: &DeviceView) {
        self.by_state.add_device(device.state);
        *self.by_type.entry(device.device_type.clone()).or_default() += 1;
    }
}
