//! Devices: attribution, address ownership, roles, endpoint profiles and fingerprints.

mod addresses;
mod attribution;
mod fingerprint;
mod fingerprint_table;
mod index;
mod lookup;
mod movement;
mod ownership;
mod product_name;
pub mod profile;
mod role;
mod session_table;
mod sessions;
mod subscriber;
mod table;
mod topology;
mod tunnel_endpoints;
mod tunnel_frames;
mod type_table;
mod window_counters;

use std::time::Duration;

pub use self::addresses::{AddressUse, Addresses, is_same_scope};
pub use self::attribution::Attribution;
pub use self::fingerprint_table::{FingerprintEntry, FingerprintTable};
pub use self::lookup::{LookupError, parse_identity};
pub use self::product_name::NameSource;
pub use self::role::{InfrastructureRole, PacketDelivery, ROLE_LIFETIME, Role};
pub use self::session_table::SessionRecord;
pub use self::table::DeviceTable;
pub use self::topology::{Gateway, Interface, Topology, get_configured_name};
pub use self::type_table::{TypeId, TypeTable};
pub use self::window_counters::WindowCounters;
use crate::packet::InterfaceId;
use crate::types::address::{Addr, Identity, Mac};
use crate::types::device_id::DeviceId;
use crate::types::record::{Persist, persist_struct};
use crate::types::time::Time;

/// An established device has sent this many packets over this time, or the shorter one if it was answered.
const MIN_ESTABLISHED_PACKETS: u64 = 3;
const MIN_LIFETIME: Duration = Duration::from_secs(60);
const MIN_ANSWERED_LIFETIME: Duration = Duration::from_secs(5);

/// Where a device's packets arrive. Harm is charged to this attachment, and a block is set there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attachment {
    Interface(InterfaceId),
    /// A subscriber's GTP-U uplink.
    Tunnel {
        port: InterfaceId,
        receiver: Addr,
        teid: u32,
    },
    /// The gateway's own outgoing traffic.
    Gateway,
    /// Named by an operator, but not seen yet.
    Unattached,
}

impl Attachment {
    pub fn port(self) -> Option<InterfaceId> {
        match self {
            Self::Interface(port) | Self::Tunnel { port, .. } => Some(port),
            Self::Gateway | Self::Unattached => None,
        }
    }
}

/// One identity at one attachment. The same identity elsewhere gets a secondary record, so that a
/// forger cannot affect the record of the device that it imitates.
///
/// The fields that every packet touches come first, and fill two cache lines.
#[derive(Clone, Debug)]
#[repr(C, align(64))]
pub struct Device {
    pub id: DeviceId,
    pub vlan: u16,
    /// Whether the hosts behind it are tracked by address.
    pub relays: bool,
    pub identity: Identity,
    pub attachment: Attachment,
    pub packets: u64,
    pub bytes: u64,
    pub last_seen: Time,
    pub addresses: Addresses,
    pub role: Role,
    /// The tunnel that it last moved away from.
    pub former: Option<Box<Attachment>>,
    /// The first record of this identity, if this is a secondary one.
    pub primary_id: Option<DeviceId>,
    /// Whether another device has answered it.
    pub answered: bool,
    /// Whether its packets have an encapsulation that the firewall cannot match.
    pub is_encapsulated: bool,
    pub first_seen: Time,
    /// When another device last reached it in `vlan`, or zero.
    pub vlan_confirmed: Time,
    /// The MAC that a device which is tracked by address is behind.
    pub relay_mac: Mac,
    /// Whether it may be only a further address of the host with `relay_mac`.
    pub is_alias: bool,
    /// The name that it announces.
    pub name: Option<Box<str>>,
    /// The type that its fingerprint matches. It is not saved.
    pub type_id: Option<TypeId>,
}

impl Device {
    fn new(id: DeviceId, identity: Identity, attachment: Attachment, now: Time) -> Self {
        Self {
            id,
            identity,
            packets: 0,
            bytes: 0,
            last_seen: now,
            addresses: Addresses::default(),
            role: Role::default(),
            attachment,
            former: None,
            primary_id: None,
            first_seen: now,
            vlan_confirmed: Time::ZERO,
            relay_mac: Mac::NONE,
            is_alias: false,
            answered: false,
            is_encapsulated: false,

            vlan: 0,
            relays: false,
            name: None,
            type_id: None,
        }
    }

    pub fn mac(&self) -> Option<Mac> {
        match self.identity {
            Identity::Mac(mac) => Some(mac),
            Identity::Address(_) | Identity::Imsi(_) => None,
        }
    }

    pub fn is_subscriber(&self) -> bool {
        matches!(self.attachment, Attachment::Tunnel { .. })
    }

    /// Whether it has been active for longer than a random MAC in a flood.
    pub fn is_established(&self) -> bool {
        let active_time = self.last_seen.since(self.first_seen);
        self.packets >= MIN_ESTABLISHED_PACKETS
            && active_time
                >= if self.answered {
                    MIN_ANSWERED_LIFETIME
                } else {
                    MIN_LIFETIME
                }
    }

    #[inline]
    fn count_packet(&mut self, length: u32, now: Time) {
        self.packets += 1;
        self.bytes += u64::from(length);
        self.last_seen = now;
    }
}

persist_struct!(Device => DeviceRecord {
    id: DeviceId,
    identity: Identity,
    attachment: Attachment,
    former: Option<Box<Attachment>>,
    primary_id: Option<DeviceId>,
        vlan: u16,
    vlan_confirmed: Time,
    relay_mac: Mac,
    is_alias: bool,
    relays: bool,
    packets: u64,
    bytes: u64,
    first_seen: Time,
    last_seen: Time,
    addresses: Addresses,
    role: Role,
    answered: bool,
    is_encapsulated: bool,
    name: Option<Box<str>>,
    ..Device::new(DeviceId::from_index(0), Identity::Mac(Mac::NONE), Attachment::Unattached, Time::ZERO)
});

/// The stored form of [`Attachment`].
#[derive(serde::Serialize, serde::Deserialize)]
pub enum AttachmentRecord {
    Interface(u16),
    Tunnel(u16, Addr, u32),
    Gateway,
    Unattached,
}

impl Persist for Attachment {
    type Record = AttachmentRecord;

    fn to_record(&self) -> AttachmentRecord {
        match *self {
            Self::Interface(interface) => AttachmentRecord::Interface(interface.0),
            Self::Tunnel {
                port,
                receiver,
                teid,
            } => AttachmentRecord::Tunnel(port.0, receiver, teid),
            Self::Gateway => AttachmentRecord::Gateway,
            Self::Unattached => AttachmentRecord::Unattached,
        }
    }

    fn from_record(record: AttachmentRecord) -> Self {
        match record {
            AttachmentRecord::Interface(index) => Self::Interface(InterfaceId(index)),
            AttachmentRecord::Tunnel(index, receiver, teid) => Self::Tunnel {
                port: InterfaceId(index),
                receiver,
                teid,
            },
            AttachmentRecord::Gateway => Self::Gateway,
            AttachmentRecord::Unattached => Self::Unattached,
        }
    }
}
