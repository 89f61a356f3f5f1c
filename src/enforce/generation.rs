//! The nftables ruleset generation, which the kernel increments on each transaction. Reading it
//! over netlink takes microseconds.

use std::io;

use netlink_sys::{Socket, SocketAddr};

const SUBSYSTEM: u16 = (libc::NFNL_SUBSYS_NFTABLES as u16) << 8;
const GET_GENERATION: u16 = SUBSYSTEM | libc::NFT_MSG_GETGEN as u16;
const NEW_GENERATION: u16 = SUBSYSTEM | libc::NFT_MSG_NEWGEN as u16;
/// The length of the netlink header and the netfilter header.
const HEADER_BYTES: usize = 16 + 4;
const TYPE_OFFSET: usize = 4;
const FLAGS_OFFSET: usize = 6;
/// The generation is the value of the first attribute, after that attribute's own header.
const GENERATION_OFFSET: usize = HEADER_BYTES + 4;

/// Reads the generation. The socket is reopened after an error.
#[derive(Default)]
pub struct GenerationReader(Option<Socket>);

impl GenerationReader {
    pub fn read(&mut self) -> io::Result<u32> {
        let socket = match self.0.take() {
            Some(socket) => socket,
            None => Socket::new(libc::NETLINK_NETFILTER)?,
        };
        let mut request = [0; HEADER_BYTES];
        request[..4].copy_from_slice(&(HEADER_BYTES as u32).to_ne_bytes());
        request[TYPE_OFFSET..][..2].copy_from_slice(&GET_GENERATION.to_ne_bytes());
        request[FLAGS_OFFSET..][..2].copy_from_slice(&(libc::NLM_F_REQUEST as u16).to_ne_bytes());
        socket.send_to(&request, &SocketAddr::new(0, 0), 0)?;
        let (response, _) = socket.recv_from_full()?;
        self.0 = Some(socket);
        // The only error response to this request is for a missing CAP_NET_ADMIN.
        parse_generation(&response).ok_or_else(|| io::ErrorKind::PermissionDenied.into())
    }
}

fn parse_generation(response: &[u8]) -> Option<u32> {
    let message_type = u16::from_ne_bytes(*response.get(TYPE_OFFSET..)?.first_chunk()?);
    let generation = u32::from_be_bytes(*response.get(GENERATION_OFFSET..)?.first_chunk()?);
    (message_type == NEW_GENERATION).then_some(generation)
}
