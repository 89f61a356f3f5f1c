//! Interfaces to the operating system: clocks, netlink, packet sockets, and a channel between threads and tasks.

pub mod clock;
mod mailbox;
#[cfg(feature = "mqtt")]
pub mod mqtt;
mod netlink;
#[cfg(target_pointer_width = "64")]
mod packet_ring;
mod private_file;

pub use self::mailbox::Mailbox;
pub use self::netlink::{Link, Links, RouteOrigin};
#[cfg(target_pointer_width = "64")]
pub use self::packet_ring::{PacketRing, RingFrame};
pub use self::private_file::replace_private_file;

/// Returns this gateway's name: `fleet.name`, or else the host name as a valid NATS subject token.
pub fn get_gateway_name(config: &crate::config::Config) -> String {
    config.fleet.name.clone().unwrap_or_else(|| {
        let system = rustix::system::uname();
        let name = system.nodename().to_string_lossy();
        name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_")
    })
}
