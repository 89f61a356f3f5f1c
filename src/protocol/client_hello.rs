//! The TLS ClientHello message (RFC 8446 section 4.1.2), shared by TLS and QUIC.

use xxhash_rust::xxh3::xxh3_64;

use super::domain::emit_server_name;
use super::observation::{AttributeKind, ServerNameSource};
use super::parser::{Emit, Interest, emit_attribute};
use crate::flow::{Segment, StreamEvent, TcpReassembler};
use crate::packet::{be16, be32};

pub(super) const CLIENT_HELLO: u8 = 1;
const HANDSHAKE_HEADER_BYTES: usize = 4;
const HANDSHAKE_LENGTH_MASK: u32 = 0x00ff_ffff;
const VERSION_OFFSET: usize = 4;
const SESSION_ID_OFFSET: usize = 38;
const MAX_STREAM_BYTES: usize = 16 << 10;

const SERVER_NAME: u16 = 0;
/// The list length and the name type that precede the first name in a server name extension.
const SERVER_NAME_OFFSET: usize = 3;
const PADDING: u16 = 21;
const PRE_SHARED_KEY: u16 = 41;
const EARLY_DATA: u16 = 42;

/// Reassembles the start of a client's stream, and reports the ClientHello in it.
pub(super) struct HelloReader {
    reassembler: TcpReassembler,
    stream: Vec<u8>,
    /// Whether no more bytes can be appended to `stream`.
    has_ended: bool,
    has_emitted_name: bool,
}

impl HelloReader {
    pub fn new(first_offset: u32) -> Self {
        Self {
            reassembler: TcpReassembler::starting_at(first_offset),
            stream: Vec::new(),
            has_ended: false,
            has_emitted_name: false,
        }
    }

    pub fn add_segment(&mut self, segment: &Segment<'_>) {
        self.reassembler.push(segment, &mut |event| match event {
            StreamEvent::Bytes(_, bytes) if !self.has_ended => {
                self.stream.extend_from_slice(bytes);
                self.has_ended = self.stream.len() >= MAX_STREAM_BYTES;
            }
            _ => self.has_ended = true,
        });
    }

    pub fn count_buffered_bytes(&self) -> usize {
        self.stream.capacity() + self.reassembler.count_buffered_bytes()
    }

    /// Emits the server name as soon as it is complete, and the client's digest at the end of the
    /// message. `remove_framing` converts the stream to handshake data.
    pub fn emit_observations(
        &mut self,
        source: ServerNameSource,
        remove_framing: fn(&[u8]) -> Vec<u8>,
        emit: &mut impl Emit,
    ) -> Interest {
        if let Some(hello) = ClientHello::parse(&remove_framing(&self.stream)) {
            if !self.has_emitted_name
                && let Some(name) = hello.find_server_name()
            {
                self.has_emitted_name = true;
                emit_server_name(source, name, emit);
            }
            if hello.is_complete {
                emit_attribute(
                    AttributeKind::TlsClient,
                    hello.format_digest().as_bytes(),
                    emit,
                );
                return Interest::Done;
            }
        }
        if self.has_ended {
            Interest::Done
        } else {
            Interest::Continue
        }
    }
}

/// A ClientHello whose extensions may be incomplete.
struct ClientHello<'a> {
    version: u16,
    cipher_suites: &'a [u8],
    extensions: &'a [u8],
    is_complete: bool,
}

impl<'a> ClientHello<'a> {
    fn parse(handshake: &'a [u8]) -> Option<Self> {
        if *handshake.first()? != CLIENT_HELLO {
            return None;
        }
        let length =
            HANDSHAKE_HEADER_BYTES + (be32(handshake, 0)? & HANDSHAKE_LENGTH_MASK) as usize;
        let message = &handshake[..length.min(handshake.len())];
        let (_session_id, rest) = split_vector8(message.get(SESSION_ID_OFFSET..)?)?;
        let (cipher_suites, rest) = split_vector16(rest)?;
        let (_compression_methods, rest) = split_vector8(rest)?;
        Some(Self {
            version: be16(message, VERSION_OFFSET)?,
            cipher_suites,
            extensions: rest.get(size_of::<u16>()..).unwrap_or_default(),
            is_complete: message.len() == length,
        })
    }

    fn iter_extensions(&self) -> impl Iterator<Item = (u16, &'a [u8])> {
        let mut remaining = self.extensions;
        std::iter::from_fn(move || {
            let (extension_type, rest) = remaining.split_first_chunk()?;
            let (data, rest) = split_vector16(rest)?;
            remaining = rest;
            Some((u16::from_be_bytes(*extension_type), data))
        })
    }

    fn find_server_name(&self) -> Option<&'a [u8]> {
        let (_, data) = self
            .iter_extensions()
            .find(|extension| extension.0 == SERVER_NAME)?;
        Some(split_vector16(data.get(SERVER_NAME_OFFSET..)?)?.0)
    }

    /// The digest ignores what varies between the connections of one client: GREASE values, the
    /// order of extensions, and extensions that depend on the server or on resumption.
    fn format_digest(&self) -> String {
        let (suites, _) = self.cipher_suites.as_chunks();
        let suites = suites.iter().map(|&suite| u16::from_be_bytes(suite));
        let mut extension_types =
            Vec::from_iter(self.iter_extensions().map(|extension| extension.0));
        extension_types
            .retain(|&value| !matches!(value, SERVER_NAME | PADDING | PRE_SHARED_KEY | EARLY_DATA));
        extension_types.sort_unstable();
        format!(
            "{:04x}-{:08x}-{:08x}",
            self.version,
            hash_values(suites),
            hash_values(extension_types.into_iter())
        )
    }
}

/// Hashes `values` without the GREASE values of RFC 8701.
fn hash_values(values: impl Iterator<Item = u16>) -> u32 {
    let is_grease = |&[high, low]: &[u8; 2]| high == low && low & 0x0f == 0x0a;
    let bytes = values
        .map(u16::to_be_bytes)
        .filter(|value| !is_grease(value));
    xxh3_64(&Vec::from_iter(bytes.flatten())) as u32
}

/// Splits off a vector with a one-byte length.
pub(super) fn split_vector8(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (&length, rest) = bytes.split_first()?;
    rest.split_at_checked(length.into())
}

/// Splits off a vector with a two-byte length.
pub(super) fn split_vector16(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(u16::from_be_bytes(*length).into())
}

/// Builds a ClientHello with the given extension types, followed by the server name.
#[cfg(test)]
pub(super) fn build_client_hello(name: &str, extensions: &[(u16, usize)]) -> Vec<u8> {
    let with_length = |bytes: &[u8]| [&(bytes.len() as u16).to_be_bytes(), bytes].concat();
    let mut list = Vec::new();
    for &(extension_type, length) in extensions {
        list.extend(extension_type.to_be_bytes());
        list.extend(with_length(&vec![0; length]));
    }
    let entry = [vec![0], with_length(name.as_bytes())].concat();
    list.extend([vec![0, 0], with_length(&with_length(&entry))].concat());
    let body = [
        &[3, 3][..],
        &[7; 32],
        &[0, 0, 2, 0x13, 1, 1, 0],
        &with_length(&list),
    ]
    .concat();
    [vec![CLIENT_HELLO, 0], with_length(&body)].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn format_digest(name: &str, extensions: &[(u16, usize)]) -> String {
        let hello = build_client_hello(name, extensions);
        ClientHello::parse(&hello).unwrap().format_digest()
    }

    #[test]
    fn digest_ignores_name_order_grease_and_resumption() {
        let expected = format_digest("a.example", &[(10, 4), (13, 4)]);
        let varied = [(0x2a2a, 0), (13, 4), (10, 4), (PRE_SHARED_KEY, 90)];
        assert_eq!(format_digest("b.example", &varied), expected);
        assert_ne!(format_digest("a.example", &[(10, 4)]), expected);
    }
}
