//! The targets that a device has contacted before.

use smallvec::SmallVec;
use thin_vec::ThinVec;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::packet::PacketKind;
use crate::types::address::Addr;
use crate::types::ports;
use crate::types::record::persist_struct;

const MAX_TARGETS: usize = 8192;

/// The destination of a connection attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub addr: Addr,
    pub kind: PacketKind,
    /// Zero except for TCP and UDP.
    pub port: u16,
}

impl Target {
    /// All ports of a traceroute are one target.
    pub fn new(addr: Addr, kind: PacketKind, port: u16) -> Self {
        let port = match kind {
            PacketKind::Udp if ports::TRACEROUTE.contains(&port) => *ports::TRACEROUTE.start(),
            PacketKind::Tcp | PacketKind::Udp => port,
            _ => 0,
        };
        Self { addr, kind, port }
    }

    /// The keys are saved, so this function is part of the state format.
    #[inline]
    pub(super) fn get_key(self) -> u32 {
        xxh3_64_with_seed(
            &self.addr.bits().to_le_bytes(),
            u64::from(self.port) << 8 | self.kind as u64,
        ) as u32
    }

    pub(super) fn is_administration(self) -> bool {
        self.kind == PacketKind::Tcp && ports::is_administration_port(self.port)
    }

    /// Whether it is an administration port that current management tools do not use, but worms do.
    pub(super) fn is_legacy_administration(self) -> bool {
        self.is_administration()
            && matches!(
                self.port,
                ports::TELNET | ports::TELNET_ALTERNATE | ports::ADB | ports::TR_069
            )
    }
}

/// Two sorted sets of target keys.
#[derive(Clone, Debug, Default)]
pub struct KnownTargets {
    known: SmallVec<u32, 4>,
    /// The targets of scans, which become known if an operator accepts the behavior.
    pending: ThinVec<u32>,
}

persist_struct!(KnownTargets => KnownTargetsRecord {
    known: SmallVec<u32, 4>,
    pending: ThinVec<u32>,
});

impl KnownTargets {
    pub(super) fn len(&self) -> usize {
        self.known.len()
    }

    pub(super) fn contains(&self, key: u32) -> bool {
        self.known.binary_search(&key).is_ok()
    }

    /// Returns whether `key` is new. A full set replaces the next key in order.
    #[inline]
    pub(super) fn insert(&mut self, key: u32) -> bool {
        let Err(index) = self.known.binary_search(&key) else {
            return false;
        };
        if self.known.len() < MAX_TARGETS {
            self.known.insert(index, key);
        } else {
            self.known[index.min(MAX_TARGETS - 1)] = key;
        }
        true
    }

    pub(super) fn move_to_pending(&mut self, keys: impl Iterator<Item = u32>) {
        for key in keys {
            if let Ok(index) = self.known.binary_search(&key) {
                self.known.remove(index);
            }
            if let Err(index) = self.pending.binary_search(&key)
                && self.pending.len() < MAX_TARGETS / 2
            {
                self.pending.insert(index, key);
            }
        }
    }

    pub(super) fn accept_pending(&mut self) {
        for key in std::mem::take(&mut self.pending) {
            self.insert(key);
        }
    }
}
