//! The local addresses that a device has used.

use smallvec::SmallVec;

use crate::types::address::Addr;
use crate::types::record::{Persist, persist_struct};
use crate::types::time::Time;

const MAX_ADDRESSES: usize = 16;

/// One device's use of one address.
#[derive(Clone, Copy, Debug, Default)]
pub struct AddressUse {
    pub addr: Addr,
    /// When it last appeared in a packet of any kind.
    pub last: Time,
    /// When it was last the source of an IP packet with an initial hop limit.
    pub sourced: Time,
    /// Whether the device claimed it by ARP or NDP.
    pub claimed: bool,
    /// Whether another device has sent a packet for it to this device.
    pub confirmed: bool,
    /// Whether this device is its owner. An address has at most one.
    pub owned: bool,
    /// Whether a TCP or UDP exchange with another device has used it.
    pub has_connected: bool,
    /// Whether a trusted DHCP server has leased it.
    pub is_leased: bool,
    /// Whether the config's selectors and names match it. A device cannot cause this for a second address.
    pub is_established: bool,
}

persist_struct!(AddressUse => AddressUseRecord {
    addr: Addr,
    last: Time,
    sourced: Time,
    claimed: bool,
    confirmed: bool,
    owned: bool,
    has_connected: bool,
    is_leased: bool,
    is_established: bool,
});

impl AddressUse {
    /// Returns an entry for `addr` with no evidence.
    pub fn new(addr: Addr, now: Time) -> Self {
        Self {
            addr,
            last: now,
            ..Self::default()
        }
    }
}

/// A device's addresses, oldest first.
#[derive(Clone, Debug, Default)]
pub struct Addresses(SmallVec<AddressUse, 1>);

impl Addresses {
    /// Iterates over all entries.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &AddressUse> {
        self.0.iter()
    }

    /// Returns the entry of `addr`.
    #[inline]
    pub fn get(&self, addr: Addr) -> Option<&AddressUse> {
        self.0.iter().find(|entry| entry.addr == addr)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, addr: Addr) -> Option<&mut AddressUse> {
        self.0.iter_mut().find(|entry| entry.addr == addr)
    }

    /// Iterates over the first address, and over those that a single forged packet cannot have added.
    pub fn iter_credible(&self) -> impl Iterator<Item = Addr> {
        let is_credible = |(index, entry): &(usize, &AddressUse)| {
            *index == 0 || entry.owned && (entry.claimed || entry.confirmed)
        };
        self.0
            .iter()
            .enumerate()
            .filter(is_credible)
            .map(|(_, entry)| entry.addr)
    }

    /// Iterates over the addresses that the config may match.
    pub fn iter_established(&self) -> impl Iterator<Item = Addr> {
        self.0
            .iter()
            .filter(|entry| entry.is_established)
            .map(|entry| entry.addr)
    }

    /// Whether it has an established address of the same family and scope as `addr`, other than `addr`.
    pub(super) fn has_established_alternative(&self, addr: Addr) -> bool {
        self.iter_established()
            .any(|other| other != addr && is_same_scope(other, addr))
    }

    /// Adds an entry, and returns the one that was evicted for it.
    pub(super) fn insert(&mut self, entry: AddressUse) -> Option<AddressUse> {
        let mut evicted = None;
        if self.0.len() == MAX_ADDRESSES {
            let get_priority =
                |entry: &AddressUse| (entry.is_established, entry.confirmed, entry.last);
            let index = (1..self.0.len()).min_by_key(|&index| get_priority(&self.0[index]));
            evicted = index.map(|index| self.0.remove(index));
        }
        self.0.push(entry);
        evicted
    }

    /// Removes and returns the entries for which `is_removed` holds.
    pub(super) fn remove_if(
        &mut self,
        is_removed: impl Fn(&AddressUse) -> bool,
    ) -> Vec<AddressUse> {
        let removed = self.0.iter().copied().filter(&is_removed).collect();
        self.0.retain(|entry| !is_removed(entry));
        removed
    }
}

/// Whether both addresses have the same family, and are both link-local or both not.
pub fn is_same_scope(first: Addr, second: Addr) -> bool {
    first.is_v4() == second.is_v4() && first.is_link_local() == second.is_link_local()
}

impl Persist for Addresses {
    type Record = Vec<AddressUseRecord>;

    fn to_record(&self) -> Self::Record {
        self.0.to_record()
    }

    fn from_record(record: Self::Record) -> Self {
        Self(Persist::from_record(record))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn eviction_keeps_first_and_established_addresses() {
        let mut addresses = Addresses::default();
        for number in 1..100 {
            let entry = AddressUse::new(Addr::v4(number), Time::from_secs(number.into()));
            addresses.insert(AddressUse {
                is_established: number == 2,
                ..entry
            });
        }
        assert_eq!(addresses.iter().count(), MAX_ADDRESSES);
        assert_eq!(Vec::from_iter(addresses.iter_credible()), [Addr::v4(1)]);
        assert_eq!(Vec::from_iter(addresses.iter_established()), [Addr::v4(2)]);
    }
}
