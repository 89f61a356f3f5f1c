//! A ring of the latest packets, from which a device's evidence is extracted when it is contained.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use ringbuf::LocalRb;
use ringbuf::storage::Heap;
use ringbuf::traits::Observer;

use crate::capture::PcapWriter;
use crate::engine::Target;
use crate::packet::{Batch, PacketRef};
use crate::types::time::Time;

const MAX_BATCHES: usize = 2048;
const MIN_BUFFER_BYTES: usize = 512 << 10;
const BUFFER_BYTES_PER_DEVICE: usize = 512;
const MAX_EVIDENCE_PACKETS: usize = 2000;
const DISK_BLOCK_BYTES: u64 = 4096;

/// The latest batches of all devices, within a memory budget that grows with the device count.
pub struct PacketBuffer {
    batches: LocalRb<Heap<Batch>>,
    used_bytes: usize,
}

impl Default for PacketBuffer {
    fn default() -> Self {
        Self {
            batches: LocalRb::new(MAX_BATCHES),
            used_bytes: 0,
        }
    }
}

impl PacketBuffer {
    /// Adds `batch`, and passes the batches that it displaces to `on_evicted`.
    pub fn push(&mut self, batch: Batch, device_count: usize, mut on_evicted: impl FnMut(Batch)) {
        let budget_bytes = MIN_BUFFER_BYTES + BUFFER_BYTES_PER_DEVICE * device_count;
        while (self.batches.is_full() || self.used_bytes > budget_bytes)
            && let Some(oldest) = self.batches.try_pop()
        {
            self.used_bytes -= oldest.get_capacity_bytes();
            on_evicted(oldest);
        }
        self.used_bytes += batch.get_capacity_bytes();
        let _ = self.batches.try_push(batch);
    }

    /// Returns a pcap file of the latest packets from and to `target`, if there are any.
    pub fn extract_capture(
        &mut self,
        target: Target,
        to_wall_time: impl Fn(Time) -> Time,
    ) -> Option<Vec<u8>> {
        let is_match = |packet: &PacketRef<'_>| match target {
            Target::Mac(mac) => packet.src_mac == mac || packet.dst_mac == mac,
            Target::Address(address) => packet.src == address || packet.dst == address,
            Target::Imsi(_) => false,
            Target::Tunnel { receiver, teid } => packet
                .tunnel()
                .and_then(|tunnel| tunnel.gtp)
                .is_some_and(|gtp| gtp.receiver == receiver && gtp.teid == teid),
        };
        let mut packets: Vec<PacketRef<'_>> = self
            .batches
            .iter()
            .rev()
            .flat_map(|batch| batch.iter().rev())
            .filter(is_match)
            .take(MAX_EVIDENCE_PACKETS)
            .collect();
        let link_type = packets.first()?.link;
        packets.retain(|packet| packet.link == link_type);
        packets.sort_by_key(|packet| packet.time);
        let mut writer = PcapWriter::new(Vec::new(), link_type).ok()?;
        for packet in packets {
            let time = to_wall_time(packet.time);
            writer.write(time, packet.frame(), packet.length).ok()?;
        }
        Some(writer.into_inner())
    }
}

/// Saves `pcap` with mode 0600, and deletes the oldest captures that exceed `budget_bytes`.
pub fn save_capture(
    directory: &Path,
    file_name: &str,
    pcap: &[u8],
    budget_bytes: u64,
) -> io::Result<()> {
    let mut used_bytes = pcap.len() as u64;
    if used_bytes > budget_bytes {
        return Ok(());
    }
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(directory)?;
    let mut captures = Vec::new();
    for entry in fs::read_dir(directory)?.flatten() {
        let path = entry.path();
        if path
            .extension()
            .is_some_and(|extension| extension == "pcap")
            && let Ok(metadata) = entry.metadata()
        {
            captures.push((metadata.modified()?, metadata.len(), path));
        }
    }
    captures.sort();
    for (_, size, path) in captures.into_iter().rev() {
        used_bytes += size.next_multiple_of(DISK_BLOCK_BYTES);
        if used_bytes > budget_bytes {
            fs::remove_file(path)?;
        }
    }
    File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(directory.join(file_name))?
        .write_all(pcap)
}
