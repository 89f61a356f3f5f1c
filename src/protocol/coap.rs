//! CoAP: a device's POST and PUT requests and its responses to GET, with observe and block transfers.

use std::collections::VecDeque;
use std::fmt::NumBuffer;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::payload::{Format, is_stamp};
use super::{MAX_MESSAGE_BYTES, MessageKind};

const CONFIRMABLE: u8 = 0;
const GET: u8 = 0x01;
const POST: u8 = 0x02;
const PUT: u8 = 0x03;
const FETCH: u8 = 0x05;
const CONTENT: u8 = 0x45;
const SERVER_ERROR_CLASS: u8 = 5;
const URI_PATH: u16 = 11;
const CONTENT_FORMAT: u16 = 12;
const URI_QUERY: u16 = 15;
const BLOCK_2: u16 = 23;
const BLOCK_1: u16 = 27;
const BLOCK_SIZE_MASK: u32 = 0x07;
const MORE_BLOCKS_FLAG: u32 = 0x08;
const PAYLOAD_MARKER: u8 = 0xff;
const MAX_QUERIES: usize = 32;
const MAX_PATH_BYTES: usize = 256;

#[inline]
pub(super) fn classify_message(datagram: &[u8]) -> Option<MessageKind> {
    let (first, code) = parse_header(datagram)?;
    match code {
        0x01..=0x1f => (first >> 4 & 3 == CONFIRMABLE).then_some(MessageKind::Request),
        _ if code >> 5 == SERVER_ERROR_CLASS => Some(MessageKind::Failure),
        _ => Some(MessageKind::Response),
    }
}

#[inline]
pub(super) fn is_query(datagram: &[u8]) -> bool {
    matches!(parse_header(datagram), Some((_, GET | FETCH)))
}

#[inline]
fn parse_header(datagram: &[u8]) -> Option<(u8, u8)> {
    let &[first, code, _, _] = datagram.first_chunk()?;
    (first >> 6 == 1).then_some((first, code))
}

/// One device's CoAP traffic.
#[derive(Default)]
pub(super) struct Endpoint {
    /// Hashes of the latest messages, which identify retransmissions.
    recent: [u32; 4],
    exchanges: Option<Box<Exchanges>>,
}

#[derive(Default)]
struct Exchanges {
    /// The requested paths, by a hash of peer and token. A reply does not repeat its path.
    queries: VecDeque<(u64, Vec<u8>)>,
    /// The path and the body of the block transfer in progress.
    transfer: (Vec<u8>, Vec<u8>),
}

struct ParsedMessage<'a> {
    code: u8,
    token: &'a [u8],
    format: Option<u32>,
    block: Option<u32>,
    payload: &'a [u8],
}

impl Endpoint {
    pub fn handle_query(&mut self, peer: u64, datagram: &[u8]) {
        let mut path = Vec::new();
        let Some(parsed) = parse_message(datagram, &mut path) else {
            return;
        };
        let key = xxh3_64_with_seed(parsed.token, peer);
        let queries = &mut self.exchanges.get_or_insert_default().queries;
        queries.retain(|(entry_key, _)| *entry_key != key);
        queries.truncate(MAX_QUERIES - 1);
        queries.push_front((key, path));
    }

    /// Returns a complete body that the device sent, and writes its resource path to `path`.
    #[inline]
    pub fn read<'a>(
        &'a mut self,
        peer: u64,
        datagram: &'a [u8],
        path: &mut Vec<u8>,
    ) -> Option<(Format, &'a [u8])> {
        let parsed = parse_message(datagram, path)?;
        if !matches!(parsed.code, POST | PUT | CONTENT) || parsed.payload.is_empty() {
            return None;
        }
        let hash = xxh3_64_with_seed(datagram, peer) as u32;
        if self.recent.contains(&hash) {
            return None;
        }
        self.recent = [hash, self.recent[0], self.recent[1], self.recent[2]];
        if parsed.code == CONTENT {
            self.append_requested_path(peer, parsed.token, path);
        }
        let body = match parsed.block {
            Some(block) if block > BLOCK_SIZE_MASK => self
                .exchanges
                .get_or_insert_default()
                .add_block(block, path, parsed.payload)?,
            _ => parsed.payload,
        };
        Some((Format::of_coap(parsed.format), body))
    }

    /// An observation that began before the capture is known only by its token.
    fn append_requested_path(&mut self, peer: u64, token: &[u8], path: &mut Vec<u8>) {
        let key = xxh3_64_with_seed(token, peer);
        let queries = &mut self.exchanges.get_or_insert_default().queries;
        match queries.iter().position(|(entry_key, _)| *entry_key == key) {
            Some(index) => {
                path.extend_from_slice(&queries[index].1);
                // An active observation moves towards the front, away from eviction.
                queries.swap(index, index / 2);
            }
            None => {
                let token = token
                    .iter()
                    .fold(0_u64, |bits, &byte| bits << 8 | u64::from(byte));
                path.extend_from_slice(format!("token {token:x}").as_bytes());
            }
        }
    }

    pub fn count_buffered_bytes(&self) -> usize {
        self.exchanges
            .as_ref()
            .map_or(0, |exchanges| exchanges.transfer.1.len())
    }
}

impl Exchanges {
    fn add_block(&mut self, block: u32, path: &[u8], payload: &[u8]) -> Option<&[u8]> {
        let block_bytes = 16 << (block & BLOCK_SIZE_MASK);
        let offset = (block as usize >> 4) * block_bytes;
        let has_more = block & MORE_BLOCKS_FLAG != 0;
        if offset == 0 {
            self.transfer = (path.to_vec(), Vec::new());
        }
        let (expected, body) = &mut self.transfer;
        if expected != path || body.len() != offset || offset + payload.len() > MAX_MESSAGE_BYTES {
            return None;
        }
        body.extend_from_slice(payload);
        (!has_more).then_some(body)
    }
}

#[inline]
fn parse_message<'a>(datagram: &'a [u8], path: &mut Vec<u8>) -> Option<ParsedMessage<'a>> {
    let (first, code) = parse_header(datagram)?;
    let (token, mut rest) = datagram[4..].split_at_checked(usize::from(first & 0x0f))?;
    let mut parsed = ParsedMessage {
        code,
        token,
        format: None,
        block: None,
        payload: &[],
    };
    let block_option = if code == CONTENT { BLOCK_2 } else { BLOCK_1 };
    let mut number = 0_u16;
    let mut query = None;
    path.clear();
    while let Some((&byte, tail)) = rest.split_first() {
        if byte == PAYLOAD_MARKER {
            parsed.payload = tail;
            break;
        }
        let (delta, tail) = parse_extended_field(byte >> 4, tail)?;
        let (length, tail) = parse_extended_field(byte & 0x0f, tail)?;
        let (value, tail) = tail.split_at_checked(length.into())?;
        let integer = || {
            value
                .iter()
                .take(3)
                .fold(0, |sum, &byte| sum << 8 | u32::from(byte))
        };
        number = number.checked_add(delta)?;
        match number {
            URI_PATH if path.len() + value.len() < MAX_PATH_BYTES => {
                path.push(b'/');
                path.extend_from_slice(value);
            }
            URI_QUERY
                if !value
                    .split(|&byte| byte == b'=')
                    .next()
                    .is_some_and(is_stamp) =>
            {
                query = Some(xxh3_64_with_seed(value, query.unwrap_or(0)));
            }
            CONTENT_FORMAT => parsed.format = Some(integer()),
            _ if number == block_option => parsed.block = Some(integer()),
            _ => {}
        }
        rest = tail;
    }
    // A query distinguishes sensors, but may contain a secret, so a ten-digit hash replaces it.
    if let Some(hash) = query {
        path.push(b'?');
        path.extend_from_slice(
            (hash as u32 | 1 << 31)
                .format_into(&mut NumBuffer::new())
                .as_bytes(),
        );
    }
    Some(parsed)
}

#[inline]
fn parse_extended_field(nibble: u8, bytes: &[u8]) -> Option<(u16, &[u8])> {
    match (nibble, bytes) {
        (..13, _) => Some((nibble.into(), bytes)),
        (13, [extra, rest @ ..]) => Some((13 + u16::from(*extra), rest)),
        (14, [high, low, rest @ ..]) => {
            Some((u16::from_be_bytes([*high, *low]).checked_add(269)?, rest))
        }
        _ => None,
    }
}
