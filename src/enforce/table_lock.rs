//! Mutual exclusion for the nftables table, so that two agents cannot erase each other's blocks.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use anyhow::{Result, anyhow};

const SOCKET_NAME: &str = "edgetrust-nftables";

/// The exclusive right to change the table `netdev edgetrust`.
///
/// It is a bound abstract socket. Like the table, that is scoped to the network namespace, and
/// the kernel releases it when the process exits.
pub struct TableLock {
    _socket: UnixDatagram,
}

impl TableLock {
    /// Acquires the lock without waiting.
    pub fn acquire() -> Result<Self> {
        let address = SocketAddr::from_abstract_name(SOCKET_NAME)?;
        match UnixDatagram::bind_addr(&address) {
            Ok(socket) => Ok(Self { _socket: socket }),
            Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => Err(anyhow!(
                "another agent is already enforcing on this machine (`ss -xap src @{SOCKET_NAME}` shows it); stop it, or give all interfaces to one agent"
            )),
            Err(error) => Err(anyhow!("cannot bind the socket @{SOCKET_NAME}: {error}")),
        }
    }
}
