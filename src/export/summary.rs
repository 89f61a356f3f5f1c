//! The result of `replay`, `demo` and `status`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, Serializer};
use strum::VariantArray;

use super::Vendors;
use crate::engine::{DeviceList, DeviceView, Engine, Event};
use crate::trust::State;

/// Whether containments are applied to the firewall.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Mode {
    /// They are only reported.
    Observe,
    /// They are applied.
    Enforce,
}

/// Totals, devices, events and warnings. The field names are the documented JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Summary<D = Vec<DeviceView>> {
    /// Whether containments are applied.
    pub mode: Mode,
    /// The number of captured frames.
    pub packets: u64,
    /// Their total length on the wire.
    pub bytes: u64,
    /// The number of this gateway's devices in each state, whatever a filter has selected.
    #[serde(default)]
    pub device_counts: StateCounts,
    /// The devices, worst first.
    pub devices: D,
    /// The events, oldest first.
    pub events: Vec<Event>,
    /// Conditions that need an operator's attention.
    pub warnings: Vec<String>,
}

/// The order of a device list.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    clap::ValueEnum,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum SortKey {
    /// Worst first
    #[default]
    State,
    /// Alphabetical
    Name,
    /// Lowest first
    Address,
    /// Alphabetical
    Type,
    /// Lowest first
    Trust,
    /// Most bytes first
    Traffic,
    /// Newest first
    FirstSeen,
    /// Latest first
    LastSeen,
}

/// A list of devices, worst first.
pub trait Devices {
    /// Iterates over the descriptions.
    fn iter_views(&self) -> impl Iterator<Item = DeviceView>;
}

/// The number of devices in each state.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(from = "BTreeMap<State, usize>", into = "BTreeMap<State, usize>")]
pub struct StateCounts([usize; State::VARIANTS.len()]);

/// An engine's devices with their vendors. Each description is built on demand, so a large replay
/// streams its output.
pub struct Inventory<'a> {
    device_list: DeviceList<'a>,
    vendors: &'a Vendors,
}

impl<'a> Summary<Inventory<'a>> {
    /// Summarizes all devices of `engine`.
    pub fn new(engine: &'a Engine, events: Vec<Event>, vendors: &'a Vendors) -> Self {
        let inventory = Inventory {
            device_list: engine.list_devices(),
            vendors,
        };
        Self {
            events,
            device_counts: inventory.device_list.states().collect(),
            ..Self::with_devices(engine, inventory)
        }
    }
}

impl<D> Summary<D> {
    /// Returns the totals and warnings of `engine` with `devices`, and no events.
    pub fn with_devices(engine: &Engine, devices: D) -> Self {
        let overview = engine.get_overview();
        Self {
            mode: if engine.config().enforce {
                Mode::Enforce
            } else {
                Mode::Observe
            },
            packets: overview.packets,
            bytes: overview.bytes,
            device_counts: StateCounts::default(),
            devices,
            events: Vec::new(),
            warnings: overview.warnings,
        }
    }

    /// Returns true if containments are applied to the firewall.
    pub fn is_enforcing(&self) -> bool {
        self.mode == Mode::Enforce
    }
}

impl StateCounts {
    /// Counts one more device in `state`.
    pub fn add_device(&mut self, state: State) {
        self.0[state as usize] += 1;
    }

    /// Iterates over every state and its count, worst first.
    pub fn iter(&self) -> impl Iterator<Item = (State, usize)> {
        State::VARIANTS
            .iter()
            .map(|&state| (state, self.0[state as usize]))
    }

    /// Returns the number of devices.
    pub fn get_total(&self) -> usize {
        self.0.iter().sum()
    }
}

impl From<BTreeMap<State, usize>> for StateCounts {
    fn from(counts: BTreeMap<State, usize>) -> Self {
        Self(std::array::from_fn(|index| {
            counts.get(&State::VARIANTS[index]).copied().unwrap_or(0)
        }))
    }
}

impl From<StateCounts> for BTreeMap<State, usize> {
    fn from(counts: StateCounts) -> Self {
        counts.iter().collect()
    }
}

impl FromIterator<State> for StateCounts {
    fn from_iter<I: IntoIterator<Item = State>>(states: I) -> Self {
        let mut counts = Self::default();
        for state in states {
            counts.add_device(state);
        }
        counts
    }
}

impl Devices for Inventory<'_> {
    fn iter_views(&self) -> impl Iterator<Item = DeviceView> {
        self.device_list.views().map(|mut device| {
            self.vendors.fill_vendor(&mut device);
            device
        })
    }
}

impl Serialize for Inventory<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter_views())
    }
}

impl Devices for Vec<DeviceView> {
    fn iter_views(&self) -> impl Iterator<Item = DeviceView> {
        self.iter().cloned()
    }
}
