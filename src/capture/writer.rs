//! Writes pcap files, for simulated traffic and for evidence.

use std::io::{self, Write};

use crate::packet::LinkType;
use crate::types::time::Time;

const MICROSECOND_MAGIC: u32 = 0xa1b2_c3d4;
const VERSION_2_4: u32 = 0x0004_0002;
const SNAP_LENGTH: u32 = 262_144;

/// Writes a little-endian pcap file with microsecond timestamps.
pub struct PcapWriter<W>(W);

impl<W: Write> PcapWriter<W> {
    /// Writes the file header to `out`.
    pub fn new(out: W, link: LinkType) -> io::Result<Self> {
        let link = if link == LinkType::RAW_LINUX {
            LinkType::RAW
        } else {
            link
        };
        let mut writer = Self(out);
        writer.write_words([
            MICROSECOND_MAGIC,
            VERSION_2_4,
            0,
            0,
            SNAP_LENGTH,
            link.0.into(),
        ])?;
        Ok(writer)
    }

    /// Writes one frame. `length` is its length on the wire.
    pub fn write(&mut self, time: Time, bytes: &[u8], length: u32) -> io::Result<()> {
        self.write_words([
            time.secs() as u32,
            (time.micros() % 1_000_000) as u32,
            bytes.len() as u32,
            length,
        ])?;
        self.0.write_all(bytes)
    }

    /// Returns the underlying writer.
    pub fn into_inner(self) -> W {
        self.0
    }

    fn write_words<const N: usize>(&mut self, words: [u32; N]) -> io::Result<()> {
        self.0.write_all(words.map(u32::to_le_bytes).as_flattened())
    }
}
