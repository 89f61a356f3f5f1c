//! QUIC versions 1 and 2 (RFC 9000, RFC 9001 and RFC 9369): the ClientHello in Initial packets.
//!
//! Initial packets are encrypted with keys that are derived from the client's first connection id.

use rustls::Side;
use rustls::crypto::ring::cipher_suite::TLS13_AES_128_GCM_SHA256;
use rustls::quic::{DirectionalKeys, Keys, Version};

use super::client_hello::{HelloReader, split_vector8};
use super::observation::ServerNameSource;
use super::parser::{Emit, Input, Interest, ProtocolParser};
use crate::flow::Segment;
use crate::packet::{PacketKind, be32};
use crate::types::time::Time;

const LONG_HEADER_FLAG: u8 = 0x80;
const PACKET_TYPE_MASK: u8 = 0x30;
const PACKET_NUMBER_LENGTH_MASK: u8 = 0x03;
const VERSION_OFFSET: usize = 1;
const CONNECTION_ID_OFFSET: usize = 5;
const VERSION_1: u32 = 1;
const VERSION_1_INITIAL: u8 = 0x00;
/// Drafts 29 to 32, which firmware from before the RFC still sends.
const FIRST_DRAFT: u32 = 0xff00_001d;
const LAST_DRAFT: u32 = 0xff00_0020;
const VERSION_2: u32 = 0x6b33_43cf;
const VERSION_2_INITIAL: u8 = 0x10;
const MAX_PACKET_NUMBER_BYTES: usize = 4;
/// Clients must pad each datagram with an Initial packet to this length.
const MIN_DATAGRAM_BYTES: usize = 1200;
const MAX_DATAGRAMS: u8 = 12;
/// Bounds the decryption work for one datagram.
const MAX_COALESCED_PACKETS: usize = 4;

const PADDING_FRAME: u8 = 0;
const PING_FRAME: u8 = 1;
const ACK_FRAME: u8 = 2;
const ACK_ECN_FRAME: u8 = 3;
const CRYPTO_FRAME: u8 = 6;

/// The QUIC state of one flow, until its ClientHello is complete.
pub(super) struct Quic {
    reader: HelloReader,
    /// The connection id from which the keys of the latest decrypted packet were derived.
    key_connection_id: Option<Box<[u8]>>,
    datagram_count: u8,
}

impl Default for Quic {
    fn default() -> Self {
        Self {
            reader: HelloReader::new(0),
            key_connection_id: None,
            datagram_count: 0,
        }
    }
}

impl ProtocolParser for Quic {
    const TRANSPORTS: &[PacketKind] = &[PacketKind::Udp];

    fn probe(payload: &[u8]) -> bool {
        parse_initial_version(payload).is_some()
    }

    fn parse(&mut self, input: &Input<'_>, emit: &mut impl Emit) -> Interest {
        self.datagram_count += 1;
        if self.datagram_count > MAX_DATAGRAMS {
            return Interest::Done;
        }
        if input.wire_length < MIN_DATAGRAM_BYTES {
            return Interest::Continue;
        }
        let mut remaining = input.bytes;
        for _ in 0..MAX_COALESCED_PACKETS {
            let Some(packet) = InitialPacket::parse(remaining) else {
                break;
            };
            remaining = &remaining[packet.bytes.len()..];
            if let Some(frames) = self.decrypt_packet(&packet) {
                self.read_frames(&frames, input.now);
            }
        }
        self.reader
            .emit_observations(ServerNameSource::Quic, <[u8]>::to_vec, emit)
    }

    fn has_datagram_state(&self) -> bool {
        true
    }

    fn count_buffered_bytes(&self) -> usize {
        self.reader.count_buffered_bytes()
    }
}

impl Quic {
    /// A client keeps its keys when it adopts the server's connection id, and changes them after a Retry.
    fn decrypt_packet(&mut self, packet: &InitialPacket<'_>) -> Option<Vec<u8>> {
        if let Some(connection_id) = &self.key_connection_id
            && let Some(frames) = packet.decrypt(connection_id)
        {
            return Some(frames);
        }
        let frames = packet.decrypt(packet.connection_id)?;
        self.key_connection_id = Some(packet.connection_id.into());
        Some(frames)
    }

    /// Passes CRYPTO frames to the reader, up to the first frame that is invalid in an Initial packet.
    fn read_frames(&mut self, mut frames: &[u8], now: Time) -> Option<()> {
        loop {
            match *frames.split_off_first()? {
                PADDING_FRAME | PING_FRAME => {}
                frame_type @ (ACK_FRAME | ACK_ECN_FRAME) => {
                    let _largest_acknowledged = take_varint(&mut frames)?;
                    let _delay = take_varint(&mut frames)?;
                    let range_count = take_varint(&mut frames)?;
                    let ecn_field_count = if frame_type == ACK_ECN_FRAME { 3 } else { 0 };
                    for _ in 0..1 + 2 * range_count + ecn_field_count {
                        take_varint(&mut frames)?;
                    }
                }
                CRYPTO_FRAME => {
                    let offset = u32::try_from(take_varint(&mut frames)?).ok()?;
                    let bytes = take_length_prefixed(&mut frames)?;
                    self.reader.add_segment(&Segment {
                        time: now,
                        seq: offset,
                        bytes,
                        length: bytes.len() as u32,
                    });
                }
                _ => return None,
            }
        }
    }
}

/// One complete, still encrypted Initial packet.
struct InitialPacket<'a> {
    bytes: &'a [u8],
    version: Version,
    connection_id: &'a [u8],
    packet_number_offset: usize,
}

impl<'a> InitialPacket<'a> {
    fn parse(datagram: &'a [u8]) -> Option<Self> {
        let version = parse_initial_version(datagram)?;
        let (connection_id, rest) = split_vector8(datagram.get(CONNECTION_ID_OFFSET..)?)?;
        let (_source_connection_id, mut rest) = split_vector8(rest)?;
        let _token = take_length_prefixed(&mut rest)?;
        let protected = take_length_prefixed(&mut rest)?;
        let bytes = &datagram[..datagram.len() - rest.len()];
        Some(Self {
            bytes,
            version,
            connection_id,
            packet_number_offset: bytes.len() - protected.len(),
        })
    }

    /// Returns the frames, if a client encrypted them with the keys of `connection_id`.
    fn decrypt(&self, connection_id: &[u8]) -> Option<Vec<u8>> {
        let keys = derive_client_keys(self.version, connection_id)?;
        let sample_offset = self.packet_number_offset + MAX_PACKET_NUMBER_BYTES;
        let sample = self
            .bytes
            .get(sample_offset..)?
            .get(..keys.header.sample_len())?;
        let mut buffer = self.bytes.to_vec();
        let (header, number_bytes) =
            buffer[..sample_offset].split_at_mut(self.packet_number_offset);
        keys.header
            .decrypt_in_place(sample, &mut header[0], number_bytes)
            .ok()?;
        let number_length = usize::from(header[0] & PACKET_NUMBER_LENGTH_MASK) + 1;
        let packet_number = decode_big_endian(0, &number_bytes[..number_length]);
        let (header, payload) = buffer.split_at_mut(self.packet_number_offset + number_length);
        let frames = keys
            .packet
            .decrypt_in_place(packet_number, header, payload)
            .ok()?;
        Some(frames.to_vec())
    }
}

fn derive_client_keys(version: Version, connection_id: &[u8]) -> Option<DirectionalKeys> {
    let suite = TLS13_AES_128_GCM_SHA256.tls13()?;
    Some(Keys::initial(version, suite, suite.quic?, connection_id, Side::Client).local)
}

/// Returns the version if `bytes` starts with an Initial packet.
fn parse_initial_version(bytes: &[u8]) -> Option<Version> {
    let flags = *bytes.first()?;
    if flags & LONG_HEADER_FLAG == 0 {
        return None;
    }
    match (be32(bytes, VERSION_OFFSET)?, flags & PACKET_TYPE_MASK) {
        (VERSION_1, VERSION_1_INITIAL) => Some(Version::V1),
        (FIRST_DRAFT..=LAST_DRAFT, VERSION_1_INITIAL) => Some(Version::V1Draft),
        (VERSION_2, VERSION_2_INITIAL) => Some(Version::V2),
        _ => None,
    }
}

fn decode_big_endian(high_bits: u64, bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .fold(high_bits, |value, &byte| value << 8 | u64::from(byte))
}

/// Removes a variable-length integer from the front of `bytes`. Its top two bits give its length.
fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    let first = *bytes.split_off_first()?;
    let low_bytes = bytes.split_off(..(1_usize << (first >> 6)) - 1)?;
    Some(decode_big_endian(u64::from(first & 0x3f), low_bytes))
}

fn take_length_prefixed<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = usize::try_from(take_varint(bytes)?).ok()?;
    bytes.split_off(..length)
}

#[cfg(test)]
mod tests {
    use super::super::client_hello::build_client_hello;
    use super::super::test_flow::TestFlow;
    use super::*;

    const FIRST_ID: &[u8; 8] = b"first-id";

    fn encode_varint(value: usize) -> [u8; 2] {
        (0x4000 | value as u16).to_be_bytes()
    }

    fn build_crypto_frame(hello: &[u8], range: std::ops::Range<usize>) -> Vec<u8> {
        let header = [encode_varint(range.start), encode_varint(range.len())];
        [&[CRYPTO_FRAME], header.as_flattened(), &hello[range]].concat()
    }

    fn build_initial(
        version: Version,
        connection_id: &[u8; 8],
        number: u8,
        frames: &[u8],
    ) -> Vec<u8> {
        let (mut flags, version_number) = match version {
            Version::V2 => (0xc0 | VERSION_2_INITIAL, VERSION_2),
            Version::V1Draft => (0xc0, FIRST_DRAFT),
            _ => (0xc0, VERSION_1),
        };
        let mut payload = frames.to_vec();
        payload.resize(MIN_DATAGRAM_BYTES, PADDING_FRAME);
        let length = encode_varint(1 + payload.len() + 16);
        let fields = [
            &version_number.to_be_bytes()[..],
            &[8],
            connection_id,
            &[0, 0],
            &length,
        ]
        .concat();
        let keys = derive_client_keys(version, FIRST_ID).unwrap();
        let header = [&[flags], &fields[..], &[number]].concat();
        let tag = keys
            .packet
            .encrypt_in_place(number.into(), &header, &mut payload)
            .unwrap();
        let mut number = [number];
        keys.header
            .encrypt_in_place(&payload[3..19], &mut flags, &mut number)
            .unwrap();
        [&[flags], &fields[..], &number, &payload, tag.as_ref()].concat()
    }

    #[test]
    fn hello_spans_packets_and_unordered_frames() {
        let hello = build_client_hello("video.example.com", &[(51, 1400)]);
        let first_frames = [
            build_crypto_frame(&hello, 1000..hello.len()),
            vec![PING_FRAME, PADDING_FRAME],
            build_crypto_frame(&hello, 0..300),
        ];
        let second_frames = [
            vec![ACK_FRAME, 0, 0, 0, 0],
            build_crypto_frame(&hello, 300..1000),
        ];
        for version in [Version::V1Draft, Version::V1, Version::V2] {
            let mut flow = TestFlow::udp(443);
            let first = build_initial(version, FIRST_ID, 0, &first_frames.concat());
            assert!(flow.send_from_client(&first).is_empty());
            let second = build_initial(version, b"otherid!", 1, &second_frames.concat());
            assert_eq!(flow.send_from_client(&second)[0], "Quic video.example.com");
            assert_eq!(flow.interest, Interest::Done);
        }
    }

    #[test]
    fn undecryptable_flow_ends_inspection() {
        let hello = build_client_hello("video.example.com", &[]);
        let frame = build_crypto_frame(&hello, 0..hello.len());
        let datagram = build_initial(Version::V1, b"otherid!", 0, &frame);
        let mut flow = TestFlow::udp(443);
        for _ in 0..=MAX_DATAGRAMS {
            assert!(flow.send_from_client(&datagram).is_empty());
        }
        assert_eq!(flow.interest, Interest::Done);
    }
}
