//! A `TPACKET_V3` receive ring for all interfaces at once (see `packet(7)`).
//!
//! libpcap needs a ring per interface and direction, because it reports neither for a frame, and
//! its `any` device removes the Ethernet header.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering;
use std::time::Duration;

use libc::{sockaddr_ll, tpacket_block_desc, tpacket_hdr_v1, tpacket_req3, tpacket3_hdr};
use nix::sys::socket::{getsockopt, setsockopt};
use nix::{getsockopt_impl, setsockopt_impl, sockopt_impl};
use socket2::{Domain, SockFilter, Socket, Type};
use vm_memory::{Bytes, FileOffset, MmapRegion, VolatileMemory};

use crate::types::time::Time;

/// Large enough for one frame that segmentation offload has merged.
const BLOCK_BYTES: usize = 128 << 10;
const BLOCK_HEADER_OFFSET: usize = offset_of!(tpacket_block_desc, hdr);
const BLOCK_STATUS_OFFSET: usize = BLOCK_HEADER_OFFSET + offset_of!(tpacket_hdr_v1, block_status);
const BLOCK_LENGTH_OFFSET: usize = BLOCK_HEADER_OFFSET + offset_of!(tpacket_hdr_v1, blk_len);
/// The offset of the link address structure from a frame's header.
const ADDRESS_OFFSET: usize = size_of::<tpacket3_hdr>().next_multiple_of(libc::TPACKET_ALIGNMENT);
const MAC_PAIR_BYTES: usize = 12;
const VLAN_TAG_BYTES: usize = 4;

sockopt_impl!(
    PacketVersion,
    SetOnly,
    libc::SOL_PACKET,
    libc::PACKET_VERSION,
    libc::c_int
);
sockopt_impl!(
    PacketRxRing,
    SetOnly,
    libc::SOL_PACKET,
    libc::PACKET_RX_RING,
    tpacket_req3
);
sockopt_impl!(
    PacketStatistics,
    GetOnly,
    libc::SOL_PACKET,
    libc::PACKET_STATISTICS,
    libc::tpacket_stats_v3
);

/// One captured Ethernet frame.
pub struct RingFrame<'a> {
    /// The kernel's index of the interface.
    pub interface_index: u32,
    /// Whether this machine sent the frame on that interface.
    pub is_outgoing: bool,
    /// The Unix time of the capture.
    pub time: Time,
    /// The length on the wire.
    pub length: u32,
    /// The captured bytes.
    pub bytes: &'a [u8],
}

/// The reading end of the ring.
pub struct PacketRing {
    socket: Socket,
    memory: MmapRegion,
    next_block_offset: usize,
    /// A copy of the latest block. The kernel gets the block back before it is parsed.
    block: Vec<u8>,
}

impl PacketRing {
    /// Opens a ring of `ring_bytes`. The kernel delivers a partly filled block after `timeout`.
    /// `filter` must accept only Ethernet interfaces.
    pub fn open(ring_bytes: usize, timeout: Duration, filter: &[SockFilter]) -> io::Result<Self> {
        let all_protocols = i32::from((libc::ETH_P_ALL as u16).to_be());
        let socket = Socket::new(Domain::PACKET, Type::RAW, Some(all_protocols.into()))?;
        socket.attach_filter(filter)?;
        let block_count = ring_bytes / BLOCK_BYTES;
        let request = tpacket_req3 {
            tp_block_size: BLOCK_BYTES as u32,
            tp_block_nr: block_count as u32,
            tp_frame_size: BLOCK_BYTES as u32,
            tp_frame_nr: block_count as u32,
            tp_retire_blk_tov: timeout.as_millis() as u32,
            tp_sizeof_priv: 0,
            tp_feature_req_word: 0,
        };
        setsockopt(
            &socket,
            PacketVersion,
            &(libc::tpacket_versions::TPACKET_V3 as libc::c_int),
        )?;
        // This also discards the packets that were queued before the filter was attached.
        setsockopt(&socket, PacketRxRing, &request)?;
        let file = File::from(OwnedFd::from(socket.try_clone()?));
        let memory = MmapRegion::build(
            Some(FileOffset::new(file, 0)),
            block_count * BLOCK_BYTES,
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_SHARED,
        );
        Ok(Self {
            socket,
            memory: memory.map_err(io::Error::other)?,
            next_block_offset: 0,
            block: vec![0; BLOCK_BYTES],
        })
    }

    /// Returns another handle to the socket, through which the filter can be replaced.
    pub fn clone_socket(&self) -> io::Result<Socket> {
        self.socket.try_clone()
    }

    /// Returns the number of frames that the kernel has dropped since the previous call.
    pub fn take_drop_count(&self) -> io::Result<u32> {
        Ok(getsockopt(&self.socket, PacketStatistics)?.tp_drops)
    }

    /// Passes the frames of the next block to `on_frame`. Returns false if no block is ready.
    pub fn read_block(&mut self, mut on_frame: impl FnMut(RingFrame<'_>)) -> io::Result<bool> {
        if !self.copy_next_block().map_err(io::Error::other)? {
            return Ok(false);
        }
        let header = &self.block[BLOCK_HEADER_OFFSET..];
        let frame_count = read_u32(header, offset_of!(tpacket_hdr_v1, num_pkts));
        let mut offset = read_u32(header, offset_of!(tpacket_hdr_v1, offset_to_first_pkt)) as usize;
        for _ in 0..frame_count {
            let entry = &mut self.block[offset..];
            offset += read_u32(entry, offset_of!(tpacket3_hdr, tp_next_offset)) as usize;
            on_frame(parse_frame(entry));
        }
        Ok(true)
    }

    fn copy_next_block(&mut self) -> Result<bool, vm_memory::VolatileMemoryError> {
        let block = self.memory.get_slice(self.next_block_offset, BLOCK_BYTES)?;
        let status: u32 = block.load(BLOCK_STATUS_OFFSET, Ordering::Acquire)?;
        if status & libc::TP_STATUS_USER == 0 {
            return Ok(false);
        }
        let length: u32 = block.load(BLOCK_LENGTH_OFFSET, Ordering::Relaxed)?;
        block.copy_to(&mut self.block[..BLOCK_BYTES.min(length as usize)]);
        block.store(
            libc::TP_STATUS_KERNEL,
            BLOCK_STATUS_OFFSET,
            Ordering::Release,
        )?;
        self.next_block_offset = (self.next_block_offset + BLOCK_BYTES) % self.memory.len();
        Ok(true)
    }
}

impl AsFd for PacketRing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Parses the frame whose header starts `entry`. The kernel removes the outer VLAN tag, so that is
/// put back, using the padding before the frame.
#[inline]
fn parse_frame(entry: &mut [u8]) -> RingFrame<'_> {
    let status = read_u32(entry, offset_of!(tpacket3_hdr, tp_status));
    let seconds = read_u32(entry, offset_of!(tpacket3_hdr, tp_sec));
    let nanoseconds = read_u32(entry, offset_of!(tpacket3_hdr, tp_nsec));
    let mut length = read_u32(entry, offset_of!(tpacket3_hdr, tp_len));
    let mut start = usize::from(read_u16(entry, offset_of!(tpacket3_hdr, tp_mac)));
    let end = start + read_u32(entry, offset_of!(tpacket3_hdr, tp_snaplen)) as usize;
    if status & libc::TP_STATUS_VLAN_VALID != 0 && end - start >= MAC_PAIR_BYTES {
        let control = read_u32(entry, offset_of!(tpacket3_hdr, hv1.tp_vlan_tci)) as u16;
        let protocol = read_u16(entry, offset_of!(tpacket3_hdr, hv1.tp_vlan_tpid));
        let tag = u32::from(protocol) << 16 | u32::from(control);
        entry.copy_within(start..start + MAC_PAIR_BYTES, start - VLAN_TAG_BYTES);
        start -= VLAN_TAG_BYTES;
        entry[start + MAC_PAIR_BYTES..][..VLAN_TAG_BYTES].copy_from_slice(&tag.to_be_bytes());
        length += VLAN_TAG_BYTES as u32;
    }
    let address = &entry[ADDRESS_OFFSET..];
    RingFrame {
        interface_index: read_u32(address, offset_of!(sockaddr_ll, sll_ifindex)),
        is_outgoing: address[offset_of!(sockaddr_ll, sll_pkttype)] == libc::PACKET_OUTGOING,
        time: Time::from_secs(seconds.into()) + Duration::from_nanos(nanoseconds.into()),
        length,
        bytes: &entry[start..end],
    }
}

#[inline]
fn read_u16(bytes: &[u8], offset: usize) -> u16 {
    bytes[offset..]
        .first_chunk()
        .map_or(0, |field| u16::from_ne_bytes(*field))
}

#[inline]
fn read_u32(bytes: &[u8], offset: usize) -> u32 {
    bytes[offset..]
        .first_chunk()
        .map_or(0, |field| u32::from_ne_bytes(*field))
}
