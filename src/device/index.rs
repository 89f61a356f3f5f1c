//! Hash indexes of the device table. They hold only ids, so that they stay in the cache.

use std::hash::Hash;
use std::marker::PhantomData;

use ahash::RandomState;
use hashbrown::HashTable;

use super::{Attachment, Device};
use crate::types::address::Identity;
use crate::types::device_id::DeviceId;

/// The tags in the second word of an [`AttachmentKey`].
const MAC_TAG: u64 = 1 << 32;
const ADDRESS_TAG: u64 = 2 << 32;
const TUNNEL_TAG: u64 = 3 << 32;
const IMSI_TAG: u64 = 4 << 32;
const GATEWAY_TAG: u64 = 1 << 16;
const UNATTACHED_TAG: u64 = 2 << 16;

/// An identity on an interface, or a tunnel, packed for fast comparison.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct AttachmentKey(u128, u64);

impl AttachmentKey {
    #[inline]
    pub fn new(identity: Identity, attachment: Attachment) -> Self {
        let location = match attachment {
            Attachment::Tunnel { receiver, teid, .. } => {
                return Self(receiver.bits(), TUNNEL_TAG | u64::from(teid));
            }
            Attachment::Interface(interface) => u64::from(interface.0),
            Attachment::Gateway => GATEWAY_TAG,
            Attachment::Unattached => UNATTACHED_TAG,
        };
        match identity {
            Identity::Mac(mac) => Self(mac.bits().into(), MAC_TAG | location),
            Identity::Imsi(imsi) => Self(imsi.to_bits().into(), IMSI_TAG | location),
            Identity::Address(addr) => Self(addr.bits(), ADDRESS_TAG | location),
        }
    }
}

/// A value by which records are indexed.
pub(super) trait Key: Copy + Eq + Hash {
    fn from_device(device: &Device) -> Self;

    #[inline]
    fn from_id(id: DeviceId, records: &[Option<Device>]) -> Option<Self> {
        records[id.index()].as_ref().map(Self::from_device)
    }
}

impl Key for AttachmentKey {
    #[inline]
    fn from_device(device: &Device) -> Self {
        Self::new(device.identity, device.attachment)
    }
}

impl Key for Identity {
    #[inline]
    fn from_device(device: &Device) -> Self {
        device.identity
    }
}

pub(super) struct DeviceIndex<K> {
    ids: HashTable<DeviceId>,
    hasher: RandomState,
    key: PhantomData<K>,
}

impl<K> Default for DeviceIndex<K> {
    fn default() -> Self {
        Self {
            ids: HashTable::new(),
            hasher: RandomState::new(),
            key: PhantomData,
        }
    }
}

impl<K: Key> DeviceIndex<K> {
    #[inline]
    pub fn find(&self, key: K, records: &[Option<Device>]) -> Option<DeviceId> {
        self.ids
            .find(self.hasher.hash_one(key), |&id| {
                K::from_id(id, records) == Some(key)
            })
            .copied()
    }

    /// Indexes the record `id`, which must be in `records`.
    pub fn insert(&mut self, id: DeviceId, records: &[Option<Device>]) {
        let hash =
            |&id: &DeviceId| K::from_id(id, records).map_or(0, |key| self.hasher.hash_one(key));
        self.ids.insert_unique(hash(&id), id, hash);
    }

    pub fn remove(&mut self, id: DeviceId, key: K) {
        if let Ok(entry) = self
            .ids
            .find_entry(self.hasher.hash_one(key), |known| *known == id)
        {
            entry.remove();
        }
    }
}
