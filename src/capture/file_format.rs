//! The records of pcap and pcapng files.

use std::ops::Range;

use pcap_parser::{Block, InterfaceDescriptionBlock, PcapHeader, nom};

use crate::packet::{Direction, FrameMetadata, InterfaceId, LinkType, be32};
use crate::types::time::Time;

/// Maximum record length. A larger length field indicates a corrupt file.
pub const MAX_RECORD_BYTES: usize = 16 << 20;
const MAX_INTERFACES: usize = 1024;
const PCAPNG_MAGIC: u32 = 0x0a0d_0d0a;

/// A malformed capture file. Each message follows the file's path.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    #[error(
        "is not a pcap or pcapng capture; write one with `tcpdump -w`, or convert it with `editcap -F pcap`"
    )]
    NotACapture,
    #[error("has a record that claims {0} bytes, over the limit of 16 MiB; try `pcapfix`")]
    TooLong(usize),
    #[error("has a malformed block; try `pcapfix`")]
    Malformed,
}

/// One parsed record or block.
pub enum Record {
    /// A frame, and the range of its bytes within the record.
    Frame(FrameMetadata, Range<usize>),
    /// A header, or a block with no packet in it.
    Other,
}

/// The file format and the state from its headers.
#[derive(Default)]
pub enum Container {
    #[default]
    Unknown,
    Pcap(PcapHeader),
    Pcapng {
        big_endian: bool,
        interfaces: Vec<Interface>,
    },
}

/// A pcapng interface description.
pub struct Interface {
    link: LinkType,
    ticks_per_second: u128,
    offset_seconds: i64,
}

/// A record and its length in bytes, or `None` if the input is incomplete.
type ParseResult = Result<Option<(Record, usize)>, FormatError>;

impl Container {
    /// Parses the record at the start of `bytes`.
    #[inline]
    pub fn next(&mut self, bytes: &[u8]) -> ParseResult {
        match self {
            Self::Pcap(header) => parse_pcap_record(header, bytes),
            Self::Pcapng {
                big_endian,
                interfaces,
            } => parse_pcapng_block(big_endian, interfaces, bytes),
            Self::Unknown if be32(bytes, 0) == Some(PCAPNG_MAGIC) => {
                *self = Self::Pcapng {
                    big_endian: false,
                    interfaces: Vec::new(),
                };
                Ok(Some((Record::Other, 0)))
            }
            Self::Unknown => match pcap_parser::parse_pcap_header(bytes) {
                Ok((rest, header)) => {
                    *self = Self::Pcap(header);
                    Ok(Some((Record::Other, bytes.len() - rest.len())))
                }
                Err(nom::Err::Incomplete(_)) => Ok(None),
                Err(_) => Err(FormatError::NotACapture),
            },
        }
    }
}

#[inline]
fn parse_pcap_record(header: &PcapHeader, bytes: &[u8]) -> ParseResult {
    let parsed = if header.is_bigendian() {
        pcap_parser::parse_pcap_frame_be(bytes)
    } else if header.is_modified_format() {
        pcap_parser::parse_pcap_frame_modified(bytes)
    } else {
        pcap_parser::parse_pcap_frame(bytes)
    };
    let (rest, record) = match parsed {
        Ok(parsed) => parsed,
        Err(error) => return map_parse_error(error, bytes),
    };
    let micros = if header.is_nanosecond_precision() {
        record.ts_usec / 1000
    } else {
        record.ts_usec
    };
    let time = Time::from_micros(u64::from(record.ts_sec) * 1_000_000 + u64::from(micros));
    // The upper half of the field describes checksums.
    let link = LinkType(header.network.0 as u16);
    let frame = FrameMetadata {
        time,
        link,
        port: InterfaceId(0),
        direction: Direction::Unknown,
        length: record.origlen,
    };
    let end = bytes.len() - rest.len();
    Ok(Some((
        Record::Frame(frame, end - record.data.len()..end),
        end,
    )))
}

fn parse_pcapng_block(
    big_endian: &mut bool,
    interfaces: &mut Vec<Interface>,
    bytes: &[u8],
) -> ParseResult {
    const INTERFACE: u32 = 1;
    const OBSOLETE_PACKET: u32 = 2;
    const SIMPLE_PACKET: u32 = 3;
    const ENHANCED_PACKET: u32 = 6;
    // Byte offsets within a block.
    const BLOCK_LENGTH: usize = 4;
    const BYTE_ORDER_MAGIC: usize = 8;
    const INTERFACE_ID: usize = 8;
    const TIMESTAMP_HIGH: usize = 12;
    const TIMESTAMP_LOW: usize = 16;
    const CAPTURED_LENGTH: usize = 20;
    const ORIGINAL_LENGTH: usize = 24;
    const PACKET_DATA: usize = 28;
    const SIMPLE_LENGTH: usize = 8;
    const SIMPLE_DATA: usize = 12;
    let Some(head) = bytes.first_chunk::<12>() else {
        return Ok(None);
    };
    if be32(head, 0) == Some(PCAPNG_MAGIC) {
        *big_endian = head[BYTE_ORDER_MAGIC] == 0x1a;
        interfaces.clear();
    }
    let big_endian = *big_endian;
    let read_u32 = |bytes, offset| {
        be32(bytes, offset)
            .map(|read_u32| {
                if big_endian {
                    read_u32
                } else {
                    read_u32.swap_bytes()
                }
            })
            .ok_or(FormatError::Malformed)
    };
    let length = match read_u32(bytes, BLOCK_LENGTH)? as usize {
        ..12 => return Err(FormatError::Malformed),
        length if length > MAX_RECORD_BYTES => return Err(FormatError::TooLong(length)),
        length => length,
    };
    let Some(block) = bytes.get(..length) else {
        return Ok(None);
    };
    let ticks = || {
        Ok(Some(
            u64::from(read_u32(block, TIMESTAMP_HIGH)?) << 32
                | u64::from(read_u32(block, TIMESTAMP_LOW)?),
        ))
    };
    // Packet blocks are parsed here without copying: pcap-parser allocates for their options, and
    // does not support the obsolete packet block.
    let (interface, ticks, data, original) = match read_u32(block, 0)? {
        ENHANCED_PACKET => (
            read_u32(block, INTERFACE_ID)?,
            ticks()?,
            (PACKET_DATA, read_u32(block, CAPTURED_LENGTH)?),
            read_u32(block, ORIGINAL_LENGTH)?,
        ),
        OBSOLETE_PACKET => {
            let interface = if big_endian {
                read_u32(block, INTERFACE_ID)? >> 16
            } else {
                read_u32(block, INTERFACE_ID)? & 0xffff
            };
            (
                interface,
                ticks()?,
                (PACKET_DATA, read_u32(block, CAPTURED_LENGTH)?),
                read_u32(block, ORIGINAL_LENGTH)?,
            )
        }
        SIMPLE_PACKET => (
            0,
            None,
            (
                SIMPLE_DATA,
                read_u32(block, SIMPLE_LENGTH)?.min(length.saturating_sub(SIMPLE_DATA + 4) as u32),
            ),
            read_u32(block, SIMPLE_LENGTH)?,
        ),
        INTERFACE if interfaces.len() < MAX_INTERFACES => {
            let parse = if big_endian {
                pcap_parser::parse_block_be
            } else {
                pcap_parser::parse_block_le
            };
            let Ok((_, Block::InterfaceDescription(description))) = parse(block) else {
                return Err(FormatError::Malformed);
            };
            interfaces.push(Interface::new(&description, big_endian));
            return Ok(Some((Record::Other, length)));
        }
        _ => return Ok(Some((Record::Other, length))),
    };
    let data = data.0..data.0 + data.1 as usize;
    if data.end > length {
        return Err(FormatError::Malformed);
    }
    let source = interfaces
        .get(interface as usize)
        .ok_or(FormatError::Malformed)?;
    let time = ticks.map_or(Time::ZERO, |ticks| source.convert_ticks(ticks));
    let port = InterfaceId(interface as u16);
    let frame = FrameMetadata {
        time,
        link: source.link,
        port,
        direction: Direction::Unknown,
        length: original,
    };
    Ok(Some((Record::Frame(frame, data), length)))
}

impl Interface {
    fn new(description: &InterfaceDescriptionBlock<'_>, big_endian: bool) -> Self {
        let exponent = u32::from(description.if_tsresol & 0x7f);
        let base: u128 = if description.if_tsresol & 0x80 != 0 {
            2
        } else {
            10
        };
        // pcap-parser reads the offset as little-endian in every section.
        let offset = description.if_tsoffset;
        Self {
            link: LinkType(description.linktype.0 as u16),
            ticks_per_second: base.saturating_pow(exponent),
            offset_seconds: if big_endian {
                offset.swap_bytes()
            } else {
                offset
            },
        }
    }

    #[inline]
    fn convert_ticks(&self, ticks: u64) -> Time {
        let micros = match self.ticks_per_second {
            1_000_000 => ticks,
            1_000_000_000 => ticks / 1000,
            rate => u64::try_from(u128::from(ticks) * 1_000_000 / rate).unwrap_or(u64::MAX),
        };
        Time::from_micros(
            micros.saturating_add_signed(self.offset_seconds.saturating_mul(1_000_000)),
        )
    }
}

fn map_parse_error<E>(error: nom::Err<E>, bytes: &[u8]) -> ParseResult {
    match error {
        nom::Err::Incomplete(nom::Needed::Size(missing))
            if bytes.len() + missing.get() > MAX_RECORD_BYTES =>
        {
            Err(FormatError::TooLong(bytes.len() + missing.get()))
        }
        nom::Err::Incomplete(_) => Ok(None),
        _ => Err(FormatError::Malformed),
    }
}
