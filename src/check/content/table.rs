//! Maps the fields of a message to streams, and creates and removes streams.

use ahash::HashMap;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::instance::{Instance, InstanceTracker, SharedStream};
use super::reading::Reading;
use super::stream::{Origin, Stream};
use super::{Content, StreamBudget};
use crate::protocol::quantity;
use crate::protocol::{Message, ScopeId};
use crate::types::time::Time;

/// Up to this many streams are searched without the hash index.
const MAX_SCANNED_STREAMS: usize = 16;
/// A device may have this many streams of each class, even if its shard has no capacity left.
const MIN_STREAMS_PER_CLASS: usize = 4;
/// The index holds this many keys, and `INDEXED_KEYS_PER_STREAM` more for each stream.
const MIN_INDEXED_KEYS: usize = 512;
const INDEXED_KEYS_PER_STREAM: usize = 6;
/// A device may have this many more instance trackers than streams.
const SPARE_TRACKERS: usize = 16;
/// Bounds the work that one device can cause with new names.
const MAX_INDEX_MISSES_PER_WINDOW: u16 = 4096;
/// A stream with more readings than this is established.
const MIN_ESTABLISHED_READINGS: u32 = 32;
const MAX_RESERVED_STREAMS: usize = 8;

/// Each class has its own limit, so that status messages cannot displace measurements.
#[derive(Clone, Copy, PartialEq, Eq)]
enum StreamClass {
    Measurement,
    Unknown,
    Register,
    Unconstrained,
}

impl StreamClass {
    fn of(stream: &Stream) -> Self {
        if stream.is_unconstrained {
            Self::Unconstrained
        } else if stream.origin == Origin::Register {
            Self::Register
        } else if stream.baseline.tolerance > 0.0 {
            Self::Measurement
        } else {
            Self::Unknown
        }
    }

    fn get_limit(self) -> usize {
        match self {
            Self::Measurement => 4096,
            Self::Unknown => 1024,
            Self::Register | Self::Unconstrained => 128,
        }
    }
}

/// Where the readings of one key go.
#[derive(Clone, Copy, Debug)]
enum Slot {
    Stream(u16),
    /// The config excludes it.
    Excluded,
    /// It is part of a discovery message.
    Metadata,
    /// It exceeds a limit.
    Rejected,
}

/// The state that only some devices need. None of it is saved.
#[derive(Clone, Debug, Default)]
pub(super) struct Lookup {
    /// A cache, which is cleared when a stream is removed.
    slots: HashMap<u32, Slot>,
    trackers: HashMap<u32, InstanceTracker>,
    pub miss_count: u16,
    /// The key of the active finding's stream, and when the finding expires without a new reading.
    pub finding_source: Option<(u32, Time)>,
}

impl Content {
    /// Adds the numbers of `message` to their streams, and passes each with its label to `log`.
    /// `is_published` marks a message from the broker subscription. Returns whether any of the
    /// streams is established.
    #[inline]
    pub fn handle(
        &mut self,
        message: &Message<'_>,
        is_published: bool,
        budget: &mut StreamBudget,
        mut log: impl FnMut(&dyn Fn() -> String, f64),
    ) -> bool {
        let channel_hash = hash_channel(message, is_published);
        let mut scope_instances = Vec::new();
        let mut root = Instance::default();
        if message.fields.has_identifiers() {
            root = self.resolve_instance(message, ScopeId::ROOT, channel_hash);
        }
        let mut is_established = false;
        let mut digest = 0_u64;
        let mut has_changed = false;
        for field in message.fields.as_slice() {
            let mut nested = Instance::default();
            if field.scope != ScopeId::ROOT {
                let index = field.scope.get_index();
                scope_instances.resize(scope_instances.len().max(index + 1), None);
                nested = *scope_instances[index].get_or_insert_with(|| {
                    self.resolve_instance(message, field.scope, channel_hash ^ root.hash)
                });
            }
            let reading = || Reading {
                message,
                field,
                is_published,
                instances: [root, nested],
            };
            let key = channel_hash ^ root.hash ^ nested.hash ^ field.name_hash;
            let slot = match self.find_slot(key) {
                Some(Slot::Stream(index))
                    if self.streams[usize::from(index)].identity.latest_declared
                        != Some(field.unit) =>
                {
                    self.resolve_unit(index.into(), &reading(), budget)
                }
                Some(slot) => slot,
                None => self.resolve_key(key, &reading(), false, budget),
            };
            if matches!(slot, Slot::Excluded) {
                continue;
            }
            self.readings += 1;
            budget.readings += 1;
            log(&|| reading().format_label(false), field.value);
            let Slot::Stream(index) = slot else {
                budget.rejected_count += u64::from(matches!(slot, Slot::Rejected));
                continue;
            };
            let stream = &mut self.streams[usize::from(index)];
            stream.identity.may_be_merged = root.may_be_merged | nested.may_be_merged;
            stream.push(
                message.time,
                field.value,
                budget.learning_readings,
                &mut budget.bank,
            );
            is_established |= stream.count > MIN_ESTABLISHED_READINGS;
            if stream.is_monitored() {
                digest = (digest ^ field.value.to_bits())
                    .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                    .rotate_left(31);
                has_changed |= (stream.run_length == 0) & (stream.fault_bits & 1 == 0);
            }
        }
        // A hub that polls steady sensors repeats its sequence of messages, which is not a replay.
        if has_changed {
            self.replay.push(digest);
        }
        is_established
    }

    fn resolve_instance(
        &mut self,
        message: &Message<'_>,
        scope: ScopeId,
        channel_hash: u32,
    ) -> Instance {
        let hashes = message.fields.hash_scope(scope);
        if hashes.names == 0 && hashes.ambiguous == 0 {
            return Instance::default();
        }
        let trackers = &mut self.lookup.get_or_insert_default().trackers;
        let key = channel_hash ^ hashes.path as u32;
        if trackers.len() >= self.streams.len() + SPARE_TRACKERS && !trackers.contains_key(&key) {
            return Instance {
                may_be_merged: true,
                ..Instance::default()
            };
        }
        trackers
            .entry(key)
            .or_insert_with(|| InstanceTracker::new(hashes))
            .resolve_instance(hashes)
    }

    #[inline(always)]
    fn find_slot(&mut self, key: u32) -> Option<Slot> {
        let mut index = usize::from(self.cursor);
        if self
            .streams
            .get(index)
            .is_none_or(|stream| stream.key != key)
        {
            match self.search_slot(key)? {
                Slot::Stream(found) => index = found.into(),
                slot => return Some(slot),
            }
        }
        self.cursor = if index + 1 < self.streams.len() {
            (index + 1) as u8
        } else {
            0
        };
        Some(Slot::Stream(index as u16))
    }

    fn search_slot(&self, key: u32) -> Option<Slot> {
        match self
            .lookup
            .as_ref()
            .and_then(|lookup| lookup.slots.get(&key))
        {
            Some(slot) => Some(*slot),
            None if self.streams.len() <= MAX_SCANNED_STREAMS => {
                Some(Slot::Stream(self.scan_streams(key)? as u16))
            }
            None => None,
        }
    }

    fn scan_streams(&self, key: u32) -> Option<usize> {
        self.streams.iter().position(|stream| stream.key == key)
    }

    /// Handles a key that is not in the index. `shows_unit` adds the unit to a new stream's label.
    #[cold]
    fn resolve_key(
        &mut self,
        key: u32,
        reading: &Reading<'_>,
        shows_unit: bool,
        budget: &mut StreamBudget,
    ) -> Slot {
        if let Some(lookup) = &mut self.lookup {
            if lookup.miss_count >= MAX_INDEX_MISSES_PER_WINDOW {
                return Slot::Rejected;
            }
            lookup.miss_count += 1;
        }
        let slot = match self.scan_streams(key) {
            Some(index) => Slot::Stream(index as u16),
            None => self.create_stream(key, reading, shows_unit, budget),
        };
        if self.streams.len() > MAX_SCANNED_STREAMS || !matches!(slot, Slot::Stream(_)) {
            let slots = &mut self.lookup.get_or_insert_default().slots;
            if matches!(slot, Slot::Stream(_))
                || slots.len() < MIN_INDEXED_KEYS + INDEXED_KEYS_PER_STREAM * self.streams.len()
            {
                slots.insert(key, slot);
            }
        }
        match slot {
            Slot::Stream(index) if !shows_unit => self.resolve_unit(index.into(), reading, budget),
            slot => slot,
        }
    }

    /// Handles a reading whose unit is new to the stream at `index`. A unit of another dimension
    /// selects a separate stream, as for SenML records that differ only by unit.
    #[cold]
    fn resolve_unit(
        &mut self,
        mut index: usize,
        reading: &Reading<'_>,
        budget: &mut StreamBudget,
    ) -> Slot {
        let declared = reading.field.unit;
        let stream = &self.streams[index];
        let variant_key = stream.key ^ xxh3_64(&declared.dimension_tag.to_le_bytes()) as u32;
        let is_variant = declared.dimension_tag != 0
            && match stream.identity.latest_declared {
                Some(_) => ![0, declared.dimension_tag].contains(&stream.identity.dimension_tag),
                None => self.scan_streams(variant_key).is_some(),
            };
        if is_variant {
            match self
                .find_slot(variant_key)
                .unwrap_or_else(|| self.resolve_key(variant_key, reading, true, budget))
            {
                Slot::Stream(variant_index) => index = variant_index.into(),
                slot => return slot,
            }
        }
        let stream = &mut self.streams[index];
        match stream.identity.latest_declared {
            Some(_) => stream.update_unit(declared),
            None => reading.identify_stream(stream),
        }
        Slot::Stream(index as u16)
    }

    fn create_stream(
        &mut self,
        key: u32,
        reading: &Reading<'_>,
        shows_unit: bool,
        budget: &mut StreamBudget,
    ) -> Slot {
        let label = reading.format_label(shows_unit);
        if !budget.is_included(&label) {
            return Slot::Excluded;
        }
        if quantity::is_metadata_topic(&String::from_utf8_lossy(reading.message.channel)) {
            return Slot::Metadata;
        }
        let mut stream = self
            .take_shared_stream(key, reading, budget)
            .unwrap_or_else(|| Stream::new(key, reading.get_origin()));
        stream.key = key;
        reading.identify_stream(&mut stream);

        let class = StreamClass::of(&stream);
        let class_count = self
            .streams
            .iter()
            .filter(|other| StreamClass::of(other) == class)
            .count();
        if class_count >= class.get_limit()
            || budget.streams >= budget.max_streams && class_count >= MIN_STREAMS_PER_CLASS
        {
            return Slot::Rejected;
        }
        budget.streams += 1;
        if self.streams.len() == self.streams.capacity() {
            let additional = reading
                .message
                .fields
                .len()
                .min(MAX_RESERVED_STREAMS)
                .max(self.streams.len() / 4);
            self.streams.reserve_exact(additional);
        }
        self.streams.push(stream);
        self.labels.reserve_exact(label.len() + 1);
        self.labels.push_str(&label);
        self.labels.push('\n');
        Slot::Stream(self.streams.len() as u16 - 1)
    }

    /// Removes the stream that took this field before the identifiers counted, unless it belongs to
    /// another sensor. Returns it if its history is this sensor's.
    fn take_shared_stream(
        &mut self,
        key: u32,
        reading: &Reading<'_>,
        budget: &mut StreamBudget,
    ) -> Option<Stream> {
        let instance = reading
            .instances
            .iter()
            .rfind(|instance| instance.hash != 0)?;
        if instance.shared_stream == SharedStream::Keep {
            return None;
        }
        let shared_key = key ^ instance.hash;
        let stream = self.streams[self.scan_streams(shared_key)?].clone();
        self.retain_streams(budget, |_, stream, _| stream.key != shared_key);
        (instance.shared_stream == SharedStream::Inherit).then_some(stream)
    }

    /// Removes the streams that have expired, or that the config now excludes.
    pub fn prune(&mut self, now: Time, budget: &mut StreamBudget) {
        self.retain_streams(budget, |label, stream, budget| {
            !stream.has_expired(now) && budget.is_included(label)
        });
        if let Some(lookup) = &mut self.lookup
            && lookup.trackers.len() >= self.streams.len() + SPARE_TRACKERS
        {
            lookup.trackers = HashMap::default();
        }
    }

    fn retain_streams(
        &mut self,
        budget: &mut StreamBudget,
        is_kept: impl Fn(&str, &Stream, &StreamBudget) -> bool,
    ) {
        if let Some(lookup) = &mut self.lookup {
            lookup.slots = HashMap::default();
        }
        if self
            .iter_labelled()
            .all(|(label, stream)| is_kept(label, stream, budget))
        {
            return;
        }
        let previous_count = self.streams.len();
        let previous_labels = std::mem::take(&mut self.labels);
        let mut labels = previous_labels.split_inclusive('\n');
        self.streams.retain(|stream| {
            let line = labels.next().unwrap_or("\n");
            let is_kept = is_kept(line.trim_end_matches('\n'), stream, budget);
            if is_kept {
                self.labels.push_str(line);
            }
            is_kept
        });
        self.streams.shrink_to_fit();
        self.labels.shrink_to_fit();
        budget.streams -= previous_count - self.streams.len();
        self.active_finding = None;
    }
}

/// Saved stream keys depend on this hash.
#[inline(always)]
fn hash_channel(message: &Message<'_>, is_published: bool) -> u32 {
    let mut hash = xxh3_64(message.channel) ^ u64::from(is_published);
    for part in [message.client, &message.fields.subject] {
        if !part.is_empty() {
            hash = xxh3_64_with_seed(part, hash);
        }
    }
    hash as u32
}
