//! Device types: nearest-neighbor classification of fingerprints.
//!
//! A named type has the fingerprints of the devices that the operator assigned to it as examples.
//! A device that matches none joins an inferred type, or founds one. An inferred type has its
//! founder's fingerprint as its one example, and ends when the founder leaves.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::Arc;

use super::fingerprint::{Fingerprint, compute_similarity};
use super::fingerprint_table::FingerprintEntry;
use crate::types::device_id::DeviceId;

/// The minimum similarity to an example of a named type.
const MIN_NAMED_SIMILARITY: f32 = 0.5;
/// The minimum similarity to the founder of an inferred type.
const MIN_INFERRED_SIMILARITY: f32 = 0.6;
const MAX_EXAMPLES_PER_TYPE: usize = 16;
const MAX_EXAMPLES: usize = 1024;
const MAX_INFERRED_TYPES: usize = 512;

/// Identifies a type within one process. Ids are not reused, and not saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TypeId(NonZeroU32);

struct InferredType {
    name: Arc<str>,
    founder: DeviceId,
    example: Fingerprint,
}

/// All types.
#[derive(Default)]
pub struct TypeTable {
    named: BTreeMap<TypeId, Arc<str>>,
    /// The devices that the operator assigned to named types.
    assignments: BTreeMap<DeviceId, TypeId>,
    examples: Vec<(TypeId, Fingerprint)>,
    inferred: BTreeMap<TypeId, InferredType>,
    created_count: u32,
    /// Whether a change of the types requires all devices to be classified again.
    pub needs_sweep: bool,
}

impl TypeTable {
    /// Returns the name of a type that still exists.
    pub fn get_name(&self, id: TypeId) -> Option<&Arc<str>> {
        self.named
            .get(&id)
            .or_else(|| Some(&self.inferred.get(&id)?.name))
    }

    /// Returns the number of comparisons that one classification may need.
    pub fn count_examples(&self) -> usize {
        self.examples.len() + self.inferred.len()
    }

    /// Replaces the operator's assignments: each a device, a type name and the device's fingerprint.
    pub fn set_assignments<'a>(
        &mut self,
        assignments: impl Iterator<Item = (DeviceId, &'a str, Option<&'a Fingerprint>)>,
    ) {
        let previous = std::mem::take(&mut self.named);
        let mut ids: BTreeMap<Arc<str>, TypeId> =
            previous.into_iter().map(|(id, name)| (name, id)).collect();
        let mut examples: BTreeMap<TypeId, Vec<&Fingerprint>> = BTreeMap::new();
        let mut new_assignments = BTreeMap::new();
        for (device, name, fingerprint) in assignments {
            let id = match ids.get(name) {
                Some(id) => *id,
                None => *ids.entry(name.into()).or_insert(self.create_id()),
            };
            self.named.entry(id).or_insert_with(|| name.into());
            new_assignments.insert(device, id);
            let known = examples.entry(id).or_default();
            if let Some(fingerprint) = fingerprint
                && known.len() < MAX_EXAMPLES_PER_TYPE
                && !known.contains(&fingerprint)
            {
                known.push(fingerprint);
            }
        }
        let new_examples: Vec<_> = examples
            .into_iter()
            .flat_map(|(id, known)| known.into_iter().map(move |example| (id, example.clone())))
            .take(MAX_EXAMPLES)
            .collect();
        self.needs_sweep |= new_examples != self.examples || new_assignments != self.assignments;
        self.examples = new_examples;
        self.assignments = new_assignments;
    }

    /// Removes the inferred types whose founders no longer `exist`.
    pub fn remove_orphans(&mut self, exists: impl Fn(DeviceId) -> bool) {
        let count = self.inferred.len();
        self.inferred.retain(|_, inferred| exists(inferred.founder));
        self.needs_sweep |= self.inferred.len() < count;
    }

    /// Returns the type of `device`, whose type so far was `previous`.
    pub fn classify_device(
        &mut self,
        device: DeviceId,
        entry: &FingerprintEntry,
        previous: Option<TypeId>,
    ) -> Option<TypeId> {
        let fingerprint = &entry.fingerprint;
        let founded = previous.filter(|id| {
            self.inferred
                .get(id)
                .is_some_and(|inferred| inferred.founder == device)
        });
        let named = self.examples.iter().map(|(id, example)| (*id, example));
        let others = self.inferred.iter().filter(|(id, _)| Some(**id) != founded);
        let others = others.map(|(id, inferred)| (*id, &inferred.example));
        let matched = self
            .assignments
            .get(&device)
            .copied()
            .or_else(|| find_nearest(named, fingerprint, MIN_NAMED_SIMILARITY))
            .or_else(|| find_nearest(others, fingerprint, MIN_INFERRED_SIMILARITY));
        let old_type = founded.and_then(|id| self.inferred.remove(&id));
        if matched.is_some() {
            self.needs_sweep |= old_type.is_some();
            return matched;
        }
        let product = entry.get_product()?;
        if self.inferred.len() >= MAX_INFERRED_TYPES {
            return None;
        }
        let id = founded.unwrap_or_else(|| self.create_id());
        self.needs_sweep |= old_type.is_none_or(|old| old.example != *fingerprint);
        let inferred = InferredType {
            name: self.make_unique_name(&product.text),
            founder: device,
            example: fingerprint.clone(),
        };
        self.inferred.insert(id, inferred);
        Some(id)
    }

    /// Appends a number if a type already has `name`.
    fn make_unique_name(&self, name: &str) -> Arc<str> {
        let inferred_names = self.inferred.values().map(|inferred| &inferred.name);
        let similar: std::collections::BTreeSet<&str> = self
            .named
            .values()
            .chain(inferred_names)
            .filter_map(|known| known.strip_prefix(name))
            .collect();
        let mut suffix = String::new();
        let mut number = 1;
        while similar.contains(suffix.as_str()) {
            number += 1;
            suffix = format!(" ({number})");
        }
        format!("{name}{suffix}").into()
    }

    fn create_id(&mut self) -> TypeId {
        self.created_count = self.created_count.wrapping_add(1);
        TypeId(NonZeroU32::MIN.saturating_add(self.created_count))
    }
}

/// Returns the type of the most similar example. The first one wins a tie.
fn find_nearest<'a>(
    examples: impl Iterator<Item = (TypeId, &'a Fingerprint)>,
    fingerprint: &Fingerprint,
    min_similarity: f32,
) -> Option<TypeId> {
    let mut nearest = None;
    let mut best_similarity = min_similarity.next_down();
    for (id, example) in examples {
        let similarity = compute_similarity(example, fingerprint);
        if similarity > best_similarity {
            best_similarity = similarity;
            nearest = Some(id);
        }
    }
    nearest
}
