//! The messages from a client to its broker, in MQTT 3.1, 3.1.1 and 5.

use smallvec::SmallVec;
use thin_vec::ThinVec;
use xxhash_rust::xxh3::xxh3_64;

use super::MessageKind;
use super::framer::MessageLength;
use crate::packet::be16;

const CONNECT: u8 = 1;
const PUBLISH: u8 = 3;
const SUBSCRIBE: u8 = 8;
const PINGREQ: u8 = 12;
const REDELIVERY: u8 = 0x08;
const QOS: u8 = 0x06;
const MAX_TOPIC_BYTES: usize = 1024;
const MAX_ALIASES: usize = 256;
const MAX_CLIENTS: usize = 16;

#[inline]
pub(super) fn classify_message(payload: &[u8], to_server: bool) -> Option<MessageKind> {
    let first = *payload.first()?;
    if !to_server {
        return Some(MessageKind::Response);
    }
    let needs_response = matches!(first >> 4, CONNECT | SUBSCRIBE | PINGREQ)
        || (first >> 4 == PUBLISH && first & QOS != 0);
    // A segment from the middle of a message can start with any byte, so the length must match.
    let is_complete =
        || matches!(parse_varint(&payload[1..]), Ok((length, rest)) if length == rest.len());
    (needs_response && is_complete()).then_some(MessageKind::Request)
}

#[inline]
pub(super) fn measure_message(bytes: &[u8], resynchronizing: bool) -> MessageLength {
    let (kind, flags) = (bytes[0] >> 4, bytes[0] & 0x0f);
    let is_valid_type = match kind {
        PUBLISH => flags & QOS != QOS,
        CONNECT => flags == 0,
        _ => kind != 0 && !resynchronizing,
    };
    if !is_valid_type {
        return MessageLength::Invalid;
    }
    let (length, body) = match parse_varint(&bytes[1..]) {
        Ok(parts) => parts,
        Err(extent) => return extent,
    };
    if resynchronizing {
        let Some(name_length) = be16(body, 0).map(usize::from) else {
            return MessageLength::Incomplete;
        };
        let name = &body[2..body.len().min(2 + name_length)];
        let is_valid_length =
            (1..=MAX_TOPIC_BYTES).contains(&name_length) && name_length + 2 <= length;
        if !is_valid_length
            || name
                .iter()
                .any(|&byte| byte < b' ' || matches!(byte, b'#' | b'+'))
        {
            return MessageLength::Invalid;
        }
    }
    MessageLength::Message(bytes.len() - body.len() + length)
}

/// The protocol version, client identifier and topic aliases of one connection.
#[derive(Default)]
pub(super) struct Connection {
    /// `None` if the CONNECT message was not captured.
    version: Option<u8>,
    client: Client,
    aliases: ThinVec<(u16, Box<[u8]>)>,
}

#[derive(Default)]
pub(super) struct Client {
    name: Box<[u8]>,
    hash: u32,
}

pub(super) struct Publish<'a> {
    pub topic: &'a [u8],
    pub client: &'a Client,
    pub payload: &'a [u8],
}

impl Connection {
    /// Reads one whole message.
    #[inline]
    pub fn read<'a>(&'a mut self, message: &'a [u8]) -> Option<Publish<'a>> {
        let (&first, rest) = message.split_first()?;
        let (name, rest) = split_length_prefixed(parse_varint(rest).ok()?.1)?;
        match first >> 4 {
            // A redelivery is no reading, but on a resumed session it defines the aliases.
            PUBLISH if name.len() <= MAX_TOPIC_BYTES => {
                let packet_id_length = if first & QOS != 0 { 2 } else { 0 };
                let publish = self.parse_publish(name, rest.get(packet_id_length..)?)?;
                (first & REDELIVERY == 0).then_some(publish)
            }
            CONNECT if name.starts_with(b"MQ") => {
                // Bridges set the top bit.
                let version = rest.first()? & 0x7f;
                let mut rest = rest.get(4..)?;
                if version == 5 {
                    let (length, properties) = parse_varint(rest).ok()?;
                    rest = properties.get(length..)?;
                }
                let client = split_length_prefixed(rest)?.0;
                let client = Client {
                    name: client[..client.len().min(64)].into(),
                    hash: xxh3_64(client) as u32,
                };
                *self = Self {
                    version: Some(version),
                    client,
                    aliases: ThinVec::new(),
                };
                None
            }
            _ => None,
        }
    }

    #[inline]
    fn parse_publish<'a>(&'a mut self, mut topic: &'a [u8], rest: &'a [u8]) -> Option<Publish<'a>> {
        let (alias, payload) = match self.version {
            Some(5) => parse_properties(rest)?,
            Some(_) => (None, rest),
            // Text does not parse as a property list, so a valid list implies version 5.
            None => parse_properties(rest)
                .filter(|(_, payload)| !payload.is_empty())
                .unwrap_or((None, rest)),
        };
        if let Some(alias) = alias {
            if !topic.is_empty() {
                self.define_alias(alias, topic);
            }
            topic = &self.aliases.iter().find(|(key, _)| *key == alias)?.1;
        }
        Some(Publish {
            topic,
            client: &self.client,
            payload,
        })
    }

    fn define_alias(&mut self, alias: u16, topic: &[u8]) {
        self.aliases.retain(|(key, _)| *key != alias);
        self.aliases.truncate(MAX_ALIASES - 1);
        self.aliases.push((alias, topic.into()));
    }

    pub fn count_buffered_bytes(&self) -> usize {
        self.aliases.iter().map(|(_, topic)| topic.len()).sum()
    }
}

/// Decides whether client identifiers distinguish a device's sensors. Many clients generate one for
/// each connection, so identifiers are used only if several persistent ones alternate.
#[derive(Default)]
pub(super) struct Clients {
    /// Hashes of identifiers with their message counts, the latest last.
    entries: SmallVec<(u32, u32), 2>,
    has_several_persistent: bool,
}

impl Clients {
    /// Returns the client's identifier if it distinguishes sensors, and otherwise an empty slice.
    #[inline]
    pub fn get_distinguishing_name<'a>(&mut self, client: &'a Client) -> &'a [u8] {
        if !client.name.is_empty() && self.record_message(client.hash) {
            &client.name
        } else {
            &[]
        }
    }

    #[inline]
    fn record_message(&mut self, hash: u32) -> bool {
        const MIN_PERSISTENT_MESSAGES: u32 = 3;
        let index = self
            .entries
            .iter()
            .position(|(key, _)| *key == hash)
            .unwrap_or_else(|| {
                if self.entries.len() == MAX_CLIENTS {
                    self.entries.remove(0);
                }
                self.entries.push((hash, 0));
                self.entries.len() - 1
            });
        let count = &mut self.entries[index].1;
        *count = (*count + 1).min(MIN_PERSISTENT_MESSAGES);
        let is_persistent = *count == MIN_PERSISTENT_MESSAGES;
        if index + 1 < self.entries.len() {
            self.has_several_persistent |= is_persistent
                && self.entries[index + 1..]
                    .iter()
                    .any(|(_, count)| *count == MIN_PERSISTENT_MESSAGES);
            self.entries[index..].rotate_left(1);
        }
        self.has_several_persistent && is_persistent
    }
}

/// The topic alias among a version 5 message's properties, and the payload after them.
#[inline]
fn parse_properties(bytes: &[u8]) -> Option<(Option<u16>, &[u8])> {
    const FORMAT: u8 = 0x01;
    const EXPIRY: u8 = 0x02;
    const CONTENT_TYPE: u8 = 0x03;
    const RESPONSE_TOPIC: u8 = 0x08;
    const CORRELATION: u8 = 0x09;
    const TOPIC_ALIAS: u8 = 0x23;
    const USER: u8 = 0x26;
    let (length, rest) = parse_varint(bytes).ok()?;
    let (mut list, payload) = rest.split_at_checked(length)?;
    let mut alias = None;
    while let Some((&id, rest)) = list.split_first() {
        list = match id {
            FORMAT => rest.get(1..)?,
            EXPIRY => rest.get(4..)?,
            CONTENT_TYPE | RESPONSE_TOPIC | CORRELATION => split_length_prefixed(rest)?.1,
            USER => split_length_prefixed(split_length_prefixed(rest)?.1)?.1,
            TOPIC_ALIAS => {
                alias = Some(be16(rest, 0)?);
                &rest[2..]
            }
            _ => return None,
        };
    }
    Some((alias, payload))
}

#[inline]
pub(super) fn parse_varint(bytes: &[u8]) -> Result<(usize, &[u8]), MessageLength> {
    let mut value = 0;
    for (index, byte) in bytes.iter().take(4).enumerate() {
        value |= usize::from(byte & 0x7f) << (7 * index);
        if byte & 0x80 == 0 {
            return Ok((value, &bytes[index + 1..]));
        }
    }
    Err(if bytes.len() < 4 {
        MessageLength::Incomplete
    } else {
        MessageLength::Invalid
    })
}

#[inline]
fn split_length_prefixed(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    bytes.get(2..)?.split_at_checked(be16(bytes, 0)?.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redelivery_defines_alias_without_reading() {
        let mut connection = Connection {
            version: Some(5),
            ..Connection::default()
        };
        assert!(
            connection
                .read(b"\x3a\x0a\x00\x01t\x00\x07\x03\x23\x00\x011")
                .is_none()
        );
        let Publish { topic, payload, .. } = connection
            .read(b"\x30\x07\x00\x00\x03\x23\x00\x012")
            .unwrap();
        assert_eq!([topic, payload], [b"t", b"2"]);
    }
}
