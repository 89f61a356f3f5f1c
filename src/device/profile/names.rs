//! The names of remote peers. Each profile uses only the answers that its own device has received,
//! so no device can affect the names in another's profile.

use std::sync::Arc;

use ahash::HashSet;

use super::{Endpoint, EndpointFlag, EndpointProfile, Name, Peer, Second};
use crate::types::address::Addr;
use crate::types::endpoint::EndpointDirection;
use crate::types::time::Time;

/// The answers that a profile keeps for names that it has no endpoint for yet.
const MAX_ANSWERS: usize = 128;
/// Beyond this many names, new ones are not shared between profiles.
const MAX_SHARED_NAMES: usize = 65_536;

/// An address that a resolver has given for a name.
#[derive(Clone, Debug)]
pub(super) struct Answer {
    pub address: Addr,
    pub name: Name,
    pub time: Second,
}

/// The one copy of each name.
#[derive(Default)]
pub struct NameTable(HashSet<SharedName>);

#[derive(PartialEq, Eq, Hash)]
struct SharedName(Name);

impl std::borrow::Borrow<str> for SharedName {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl NameTable {
    /// Returns the shared copy of `text`.
    pub fn intern(&mut self, text: &str) -> Name {
        if let Some(SharedName(name)) = self.0.get(text) {
            return name.clone();
        }
        let name = Arc::new(text.to_owned());
        if self.0.len() < MAX_SHARED_NAMES {
            self.0.insert(SharedName(name.clone()));
        }
        name
    }

    /// Drops the names that no profile uses.
    pub fn remove_unused(&mut self) {
        self.0
            .retain(|SharedName(name)| Arc::strong_count(name) > 1);
    }
}

impl EndpointProfile {
    /// Records that a resolver has given `addresses` for `name`. Returns whether a known name has
    /// gained an address.
    pub fn record_answer(&mut self, name: &Name, addresses: &[Addr], now: Time) -> bool {
        let mut is_known = false;
        let mut has_new_address = false;
        for endpoint in self
            .endpoints
            .iter_mut()
            .filter(|endpoint| endpoint.direction == EndpointDirection::Out)
        {
            // The device resolved this address before capture began.
            let is_unnamed = endpoint.peer == Peer::Address && endpoint.has(EndpointFlag::Remote);
            if is_unnamed && addresses.contains(&endpoint.address) {
                endpoint.peer = Peer::Name(name.clone());
            }
            if endpoint.get_name() == Some(name) {
                is_known = true;
                if addresses.contains(&endpoint.address) {
                    endpoint.flags -= EndpointFlag::Asserted;
                }
                for &address in addresses {
                    has_new_address |= endpoint.add_address(address);
                }
            }
        }
        if !is_known {
            self.answers
                .retain(|answer| !addresses.contains(&answer.address));
            for &address in addresses.iter().take(MAX_ANSWERS / 4) {
                if self.answers.len() == MAX_ANSWERS {
                    self.answers.remove(0);
                }
                self.answers.push(Answer {
                    address,
                    name: name.clone(),
                    time: now.into(),
                });
            }
        }
        has_new_address
    }

    /// Whether an accepted endpoint has the name `domain`.
    pub fn knows_name(&self, domain: &str) -> bool {
        self.iter_accepted()
            .filter_map(Endpoint::get_name)
            .any(|name| **name == domain)
    }

    /// Returns the name that the device has resolved to `address`.
    pub fn find_name(&self, address: Addr) -> Option<&Name> {
        let answer = self.answers.iter().find(|answer| answer.address == address);
        answer.map(|answer| &answer.name).or_else(|| {
            let mut named = self
                .endpoints
                .iter()
                .filter(|endpoint| endpoint.is_resolved());
            named
                .find(|endpoint| endpoint.has_address(address))?
                .get_name()
        })
    }

    /// Moves the addresses that are known for `name` into the new endpoint at `index`.
    pub(super) fn collect_addresses(&mut self, index: usize, name: &Name) {
        let mut addresses = Vec::from_iter(
            self.answers
                .iter()
                .filter(|answer| answer.name == *name)
                .map(|answer| answer.address),
        );
        self.answers.retain(|answer| answer.name != *name);
        if self.answers.is_empty() {
            self.answers = thin_vec::ThinVec::new();
        }
        if let Some(sibling) = self.endpoints[..index]
            .iter()
            .find(|endpoint| endpoint.get_name() == Some(name))
        {
            addresses.extend(sibling.iter_addresses());
        }
        for address in addresses {
            self.endpoints[index].add_address(address);
        }
    }

    /// Gives the unnamed endpoint `id` the `name` that the device asserts, and returns its id afterwards.
    /// It merges with a known endpoint only if that was not resolved either: a device that usually
    /// resolves a name cannot use the name to disguise another address.
    pub fn record_asserted_name(&mut self, id: u8, name: Name) -> u8 {
        let Some(index) = self.endpoints.iter().position(|endpoint| endpoint.id == id) else {
            return id;
        };
        let unnamed = &self.endpoints[index];
        if unnamed.peer != Peer::Address
            || !unnamed.has(EndpointFlag::Remote)
            || unnamed.has(EndpointFlag::Excluded)
        {
            return id;
        }
        let address = unnamed.address;
        let known_index = self.endpoints.iter().position(|known| {
            known.has(EndpointFlag::Asserted)
                && known.get_name() == Some(&name)
                && known.transport == unnamed.transport
                && known.port == unnamed.port
        });
        let Some(known_index) = known_index else {
            self.endpoints[index].peer = Peer::Name(name);
            self.endpoints[index].flags |= EndpointFlag::Asserted;
            return id;
        };
        self.endpoints[known_index].set_address(address);
        let known_id = self.endpoints[known_index].id;
        self.endpoints.remove(index);
        self.novelty[0] = self.novelty[0].saturating_sub(1);
        known_id
    }
}
