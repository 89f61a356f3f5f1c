//! One entry of an endpoint profile.

use std::sync::Arc;

use enumset::{EnumSet, EnumSetType};

use crate::types::address::{Addr, Mac};
use crate::types::endpoint::{EndpointDirection, Transport};
use crate::types::record::{Persist, persist_struct};
use crate::types::time::Time;

/// The addresses that an endpoint keeps for its name, besides the latest.
const MAX_OTHER_ADDRESSES: usize = 64;

/// A registrable domain. Profiles share one copy, through a thin pointer.
pub type Name = Arc<String>;

/// The other side of an endpoint.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Peer {
    /// A local device, whichever address it has.
    Device(Mac),
    Name(Name),
    /// Known only by [`Endpoint::address`].
    Address,
    /// The clients of one port, beyond those that are listed individually.
    OtherClients,
}

/// The boolean properties of an endpoint. They are saved as bits, so a new one goes at the end.
#[derive(Debug, EnumSetType)]
#[enumset(repr = "u16")]
pub enum EndpointFlag {
    /// The peer is outside the local network.
    Remote,
    Answered,
    /// Its name comes only from the device itself, in TLS, QUIC or HTTP.
    Asserted,
    /// It appeared after the profile became stable, and has not been accepted.
    Pending,
    /// It is pending, and needs no `new-endpoint` finding, or has had it.
    Reviewed,
    /// It is pending, but the device regularly uses other unresolved addresses or random ports like it.
    Expected,
    /// It appeared during a containment, or is part of the harm that caused one.
    Excluded,
    /// Its connection rate was far above its peak in the previous window.
    Flooded,
    BeaconReported,
    UploadReported,
    /// It is pending, and its address may be from a DNS answer that was missed or not trusted.
    MayBeResolved,
    /// It is pending, and the device has asked it for a name in the profile.
    Resolver,
}

/// A wrapping count of seconds on the engine's clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Second(u32);

impl From<Time> for Second {
    fn from(time: Time) -> Self {
        Self(time.secs() as u32)
    }
}

impl Second {
    /// Returns how many seconds before `now` it was.
    pub fn get_age(self, now: Time) -> u32 {
        (now.secs() as u32).wrapping_sub(self.0)
    }

    /// Returns the time that it stands for.
    pub fn to_time(self, now: Time) -> Time {
        Time::from_secs(now.secs().saturating_sub(self.get_age(now).into()))
    }
}

/// The outgoing load of an endpoint in one window.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub connections: u16,
    pub kilobytes: u16,
}

/// An industrial operation that an endpoint has carried.
#[derive(Clone, Debug)]
pub struct KnownOperation {
    pub code: u16,
    pub name: Box<str>,
    pub is_accepted: bool,
}

/// The times at which the device has contacted a pending endpoint.
#[derive(Clone, Debug, Default)]
pub struct CheckIns {
    pub times: Vec<Time>,
    /// The start of the current run of windows without a connection, if one connection spans them.
    pub open_since: Time,
}

/// The parts of an endpoint that few have.
#[derive(Clone, Debug, Default)]
pub struct EndpointDetails {
    /// Oldest first.
    pub other_addresses: Vec<Addr>,
    pub operations: Vec<KnownOperation>,
    pub check_ins: CheckIns,
}

/// A peer, a transport, a service port and a direction.
#[derive(Clone, Debug)]
pub struct Endpoint {
    pub peer: Peer,
    /// The peer's latest address.
    pub address: Addr,
    pub transport: Transport,
    pub direction: EndpointDirection,
    /// Zero for ICMP.
    pub port: u16,
    /// Unique within its profile, and never zero.
    pub id: u8,
    pub flags: EnumSet<EndpointFlag>,
    pub first_seen: Second,
    pub last_seen: Second,
    /// Payload bytes.
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub current_load: Load,
    pub peak_load: Load,
    pub details: Option<Box<EndpointDetails>>,
}

impl Endpoint {
    /// Whether `flag` is set.
    pub fn has(&self, flag: EndpointFlag) -> bool {
        self.flags.contains(flag)
    }

    /// Whether it is part of the device's normal behavior.
    pub fn is_accepted(&self) -> bool {
        self.flags
            .is_disjoint(EndpointFlag::Pending | EndpointFlag::Excluded)
    }

    /// Returns the peer's domain.
    pub fn get_name(&self) -> Option<&Name> {
        match &self.peer {
            Peer::Name(name) => Some(name),
            _ => None,
        }
    }

    /// Whether a resolver has given the device the peer's address.
    pub fn is_resolved(&self) -> bool {
        self.get_name().is_some() && !self.has(EndpointFlag::Asserted)
    }

    /// Iterates over the peer's known addresses.
    pub fn iter_addresses(&self) -> impl Iterator<Item = Addr> {
        let others = self
            .details
            .iter()
            .flat_map(|details| &details.other_addresses);
        std::iter::once(self.address).chain(others.copied())
    }

    /// Whether `address` is one of the peer's known addresses.
    pub fn has_address(&self, address: Addr) -> bool {
        self.iter_addresses().any(|known| known == address)
    }

    /// Adds an address of the peer's name. Returns whether it is new.
    pub(super) fn add_address(&mut self, addr: Addr) -> bool {
        if self.address == addr {
            return false;
        }
        let others = &mut self.details.get_or_insert_default().other_addresses;
        let previous_count = others.len();
        others.retain(|known| *known != addr);
        let is_new = others.len() == previous_count;
        if others.len() == MAX_OTHER_ADDRESSES {
            others.remove(0);
        }
        others.push(addr);
        is_new
    }

    /// Makes `addr` the latest address. A name keeps its earlier ones.
    pub(super) fn set_address(&mut self, addr: Addr) {
        let previous = std::mem::replace(&mut self.address, addr);
        if previous != addr && self.get_name().is_some() {
            self.add_address(previous);
            self.details
                .get_or_insert_default()
                .other_addresses
                .retain(|known| *known != addr);
        }
    }

    /// Describes it for a reason, such as `example.com on TCP port 443`.
    pub fn describe(&self) -> String {
        let peer = self
            .get_name()
            .map_or_else(|| self.address.to_string(), ToString::to_string);
        format!("{peer} {}", self.transport.describe_port(self.port))
    }
}

persist_struct!(Load => LoadRecord {
    connections: u16,
    kilobytes: u16,
});

persist_struct!(KnownOperation => KnownOperationRecord {
    code: u16,
    name: Box<str>,
    is_accepted: bool,
});

persist_struct!(EndpointDetails => EndpointDetailsRecord {
    other_addresses: Vec<Addr>,
    operations: Vec<KnownOperation>,
    ..EndpointDetails::default()
});

persist_struct!(Endpoint => EndpointRecord {
    peer: Peer,
    address: Addr,
    transport: Transport,
    direction: EndpointDirection,
    port: u16,
    id: u8,
    flags: EnumSet<EndpointFlag>,
    first_seen: Second,
    last_seen: Second,
    bytes_sent: u64,
    bytes_received: u64,
    current_load: Load,
    peak_load: Load,
    details: Option<Box<EndpointDetails>>,
});

/// The stored form of [`Peer`].
#[derive(serde::Serialize, serde::Deserialize)]
pub enum PeerRecord {
    Device(Mac),
    Name(String),
    Address,
    OtherClients,
}

impl Persist for Peer {
    type Record = PeerRecord;

    fn to_record(&self) -> PeerRecord {
        match self {
            Self::Device(mac) => PeerRecord::Device(*mac),
            Self::Name(name) => PeerRecord::Name(name.to_string()),
            Self::Address => PeerRecord::Address,
            Self::OtherClients => PeerRecord::OtherClients,
        }
    }

    fn from_record(record: PeerRecord) -> Self {
        match record {
            PeerRecord::Device(mac) => Self::Device(mac),
            PeerRecord::Name(name) => Self::Name(name.into()),
            PeerRecord::Address => Self::Address,
            PeerRecord::OtherClients => Self::OtherClients,
        }
    }
}

impl Persist for EnumSet<EndpointFlag> {
    type Record = u16;

    fn to_record(&self) -> u16 {
        self.as_repr()
    }

    fn from_record(record: u16) -> Self {
        Self::from_repr_truncated(record)
    }
}

impl Persist for Second {
    type Record = u32;

    fn to_record(&self) -> u32 {
        self.0
    }

    fn from_record(record: u32) -> Self {
        Self(record)
    }
}
