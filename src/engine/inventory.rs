//! Keeps each device's type up to date, emits the inventory's events, and holds the names and types
//! that operators set at run time.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::new_devices::{Announcement, NewDevices};
use super::{CommandError, DeviceRef, Engine, Event, EventKind};
use crate::check::DeviceSettings;
use crate::config::{Config, MAX_LABEL_CHARS, is_valid_label};
use crate::device::{Attachment, NameSource, TypeTable};
use crate::types::address::Identity;
use crate::types::device_id::DeviceId;
use crate::types::time::Time;

/// The fingerprint comparisons in one update, which take a few milliseconds.
const MAX_COMPARISONS_PER_UPDATE: usize = 16_384;
/// The fixed cost of one classification, in comparisons.
const CLASSIFICATION_COST: usize = 4;
/// A sweep can end an inferred type, which requires another sweep.
const MAX_FINAL_SWEEPS: usize = 3;

/// What an operator can set on a device.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum LabelKind {
    /// An entry of `[names]`.
    Name,
    /// An entry of `[types]`.
    Type,
}

impl LabelKind {
    fn get_table(self, config: &mut Config) -> &mut BTreeMap<Identity, String> {
        match self {
            Self::Name => &mut config.names,
            Self::Type => &mut config.types,
        }
    }
}

#[derive(Default)]
pub(super) struct Inventory {
    types: TypeTable,
    pub new_devices: NewDevices,
    /// The entries that were set at run time. They are merged into the engine's config.
    pub labels: BTreeMap<(LabelKind, Identity), String>,
    /// The number of changes of `labels`.
    pub revision: u64,
    /// The next index of a sweep over the device table.
    sweep_index: Option<usize>,
    has_assignments: bool,
}

impl Inventory {
    /// Adds the labels to `config`. An entry in the config file replaces a label.
    pub fn merge_labels(&mut self, config: &mut Config) {
        self.labels.retain(|(kind, identity), text| {
            kind.get_table(config)
                .entry(*identity)
                .or_insert_with(|| text.clone())
                == text
        });
    }
}

impl DeviceRef<'_> {
    /// Returns the name of its type.
    pub fn get_type_name(&self) -> Option<&Arc<str>> {
        self.engine.inventory.types.get_name(self.device.type_id?)
    }

    /// Returns the model that it announces.
    pub fn get_model(&self) -> Option<&str> {
        let product = self
            .engine
            .tracker
            .fingerprints
            .get(self.device.id)?
            .get_product()?;
        (product.source > NameSource::Domain).then_some(&product.text)
    }
}

impl Engine {
    /// Sets a device's name or type. An empty `text` removes it.
    pub fn set_label(
        &mut self,
        device: &str,
        kind: LabelKind,
        text: &str,
    ) -> Result<DeviceId, CommandError> {
        let id = self.tracker.devices.resolve(&self.config, device)?;
        let identity = self.tracker.devices[id].identity;
        let key = (kind, identity);
        let text = text.trim();
        let is_full = self.inventory.labels.len() >= 2 * self.config.max_devices;
        let table = kind.get_table(&mut self.config);
        let refuse = |reason: String| Err(CommandError::InvalidLabel(kind, reason));
        let is_taken = |(other, name): (&Identity, &String)| {
            *other != identity && name.eq_ignore_ascii_case(text)
        };
        if table.contains_key(&identity) && !self.inventory.labels.contains_key(&key) {
            return refuse(format!(
                "[{kind}s] in the config file sets it for {identity}"
            ));
        } else if text.is_empty() {
            table.remove(&identity);
            self.inventory.labels.remove(&key);
        } else if !is_valid_label(text) {
            return refuse(format!(
                "it must be 1 to {MAX_LABEL_CHARS} printable characters"
            ));
        } else if kind == LabelKind::Name
            && (text.parse::<Identity>().is_ok() || table.iter().any(is_taken))
        {
            return refuse(format!(
                "`{text}` is an address, or the name of another device"
            ));
        } else if is_full {
            return refuse("the table of labels is full; raise max-devices".into());
        } else {
            table.insert(identity, text.into());
            self.inventory.labels.insert(key, text.into());
        }
        self.inventory.revision += 1;
        self.update_assignments();
        self.classify_device(id);
        Ok(id)
    }

    /// Notifies the inventory of a new or changed device.
    pub(super) fn register_in_inventory(&mut self, id: DeviceId) -> bool {
        let device = &self.tracker.devices[id];
        self.tracker.fingerprints.register_device(device);
        if device.primary_id.is_none() && device.attachment != Attachment::Gateway {
            let grace = self.config.frames.length * self.config.learning.frames;
            self.inventory
                .new_devices
                .register_device(id, device.first_seen, grace)
        } else {
            false
        }
    }

    /// Does a bounded amount of classification, and emits the events that are due.
    pub(super) fn update_inventory(&mut self) {
        if self.tracker.devices.topology.gateway.is_some() && self.clock.now() > Time::ZERO {
            self.inventory
                .new_devices
                .record_observation_time(self.clock.now());
        }
        self.classify_devices(MAX_COMPARISONS_PER_UPDATE);
        self.emit_inventory_events(false);
    }

    /// Completes the inventory at the end of a replay.
    pub(super) fn finish_inventory(&mut self) {
        for _ in 0..MAX_FINAL_SWEEPS {
            self.classify_devices(usize::MAX);
        }
        self.emit_inventory_events(true);
    }

    fn classify_devices(&mut self, mut budget: usize) {
        if self.tracker.fingerprints.has_changes() {
            self.update_assignments();
        }
        let devices = &self.tracker.devices;
        self.inventory
            .types
            .remove_orphans(|id| devices.get(id).is_some());
        while budget > 0
            && let Some(id) = self.tracker.fingerprints.poll_changed()
        {
            budget = budget.saturating_sub(self.classify_device(id));
        }
        if self.inventory.sweep_index.is_none()
            && std::mem::take(&mut self.inventory.types.needs_sweep)
        {
            self.inventory.sweep_index = Some(0);
        }
        let end = self.get_slice_count() * super::sharding::DEVICES_PER_SHARD;
        while budget > 0
            && let Some(index) = self.inventory.sweep_index
        {
            self.inventory.sweep_index = (index < end).then_some(index + 1);
            if let Some(device) = self.tracker.devices.at(index) {
                budget = budget.saturating_sub(self.classify_device(device.id));
            }
        }
    }

    fn update_assignments(&mut self) {
        let has_assignments = !self.config.types.is_empty();
        if !std::mem::replace(&mut self.inventory.has_assignments, has_assignments)
            && !has_assignments
        {
            return;
        }
        let tracker = &self.tracker;
        let assignments = self.config.types.iter().filter_map(|(identity, name)| {
            let id = tracker.devices.find_by_identity(*identity)?;
            let fingerprint = tracker.fingerprints.get(id).map(|entry| &entry.fingerprint);
            Some((id, name.as_str(), fingerprint))
        });
        self.inventory.types.set_assignments(assignments);
    }

    /// Returns the cost in comparisons.
    fn classify_device(&mut self, id: DeviceId) -> usize {
        let types = &mut self.inventory.types;
        if let Some(entry) = self.tracker.fingerprints.get(id)
            && let Some(device) = self.tracker.devices.get_mut(id)
        {
            let type_id = types.classify_device(id, entry, device.type_id);
            if std::mem::replace(&mut device.type_id, type_id) != type_id {
                let devices = &self.tracker.devices;
                let state = self.shards.get_or_insert_state(id, self.clock.now());
                state.settings = DeviceSettings::new(&self.config, devices, &devices[id]);
            }
        }
        CLASSIFICATION_COST + types.count_examples()
    }

    fn emit_inventory_events(&mut self, is_final: bool) {
        let devices = &self.tracker.devices;
        for announcement in
            self.inventory
                .new_devices
                .poll_announcements(devices, self.clock.now(), is_final)
        {
            let event = match announcement {
                Announcement::Device(id) => self.get_device(id).map(|device| {
                    device.build_event(EventKind::NewDevice, describe_arrival(device))
                }),
                Announcement::Summary(count, last_id) => {
                    let reason = format!(
                        "{count} new devices appeared, too many for an event each; their MACs may be random or forged"
                    );
                    Some(Event::new(
                        self.get_wall_time(),
                        last_id,
                        EventKind::NewDevice,
                        reason,
                    ))
                }
            };
            self.events.extend(event);
        }
        for (id, kinds) in std::mem::take(&mut self.tracker.fingerprints.abrupt_changes) {
            let kinds = Vec::from_iter(kinds.iter().map(|kind| kind.to_string())).join(" and ");
            let reason = format!(
                "its {kinds} changed together; another device may be using its MAC, or its firmware was replaced"
            );
            let event = self
                .get_device(id)
                .map(|device| device.build_event(EventKind::FingerprintChanged, reason));
            self.events.extend(event);
        }
    }
}

fn describe_arrival(device: DeviceRef<'_>) -> String {
    let mut reason = String::from("first seen");
    if let Some(interface) = device.engine.tracker.devices.topology.port(device.device) {
        reason += &format!(" on {}", interface.name);
    }
    if device
        .device
        .mac()
        .is_some_and(|mac| mac.is_locally_administered())
    {
        reason += ", with a locally administered MAC";
    }
    reason
}
