//! The DNS message format (RFC 1035 section 4), shared by unicast DNS and mDNS.
//!
//! Parsing is lazy and does not allocate, so a truncated message yields its complete records.

use std::fmt::Write;

use crate::packet::{addr6, be16, be32};
use crate::types::address::Addr;

const ID_OFFSET: usize = 0;
const FLAGS_OFFSET: usize = 2;
const QUESTION_COUNT_OFFSET: usize = 4;
const ANSWER_COUNT_OFFSET: usize = 6;
pub(super) const HEADER_BYTES: usize = 12;
const RESPONSE_FLAG: u16 = 0x8000;
const OPCODE_MASK: u16 = 0x7800;
const RESPONSE_CODE_MASK: u16 = 0x000f;

/// The type and class that follow a question's name.
const QUESTION_FIELD_BYTES: usize = 4;
/// Offsets from the end of a record's name.
const TTL_OFFSET: usize = 4;
const DATA_LENGTH_OFFSET: usize = 8;
const DATA_OFFSET: usize = 10;

const MAX_LABEL_BYTES: u8 = 63;
const MAX_NAME_BYTES: usize = 255;
const POINTER_TAG: u8 = 0xc0;
const POINTER_MASK: u16 = 0x3fff;
/// Bounds the work for one name, and ends pointer loops.
const MAX_POINTERS: usize = 16;

pub(super) mod record_type {
    pub const A: u16 = 1;
    pub const CNAME: u16 = 5;
    pub const PTR: u16 = 12;
    pub const TXT: u16 = 16;
    pub const AAAA: u16 = 28;
    pub const SRV: u16 = 33;
}

/// A message with a complete header.
#[derive(Clone, Copy)]
pub(super) struct Message<'a> {
    bytes: &'a [u8],
    pub id: u16,
    flags: u16,
    pub question_count: u16,
    pub answer_count: u16,
}

/// A possibly compressed name inside a message.
#[derive(Clone, Copy)]
pub(super) struct Name<'a> {
    message: &'a [u8],
    offset: usize,
}

pub(super) struct Question<'a> {
    pub name: Name<'a>,
    pub record_type: u16,
    end_offset: usize,
}

pub(super) struct Record<'a> {
    pub name: Name<'a>,
    pub record_type: u16,
    pub ttl_seconds: u32,
    pub data: &'a [u8],
    data_offset: usize,
}

impl<'a> Message<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let header = bytes.first_chunk::<HEADER_BYTES>()?;
        Some(Self {
            bytes,
            id: be16(header, ID_OFFSET)?,
            flags: be16(header, FLAGS_OFFSET)?,
            question_count: be16(header, QUESTION_COUNT_OFFSET)?,
            answer_count: be16(header, ANSWER_COUNT_OFFSET)?,
        })
    }

    pub fn is_response(self) -> bool {
        self.flags & RESPONSE_FLAG != 0
    }

    /// Whether the opcode is QUERY, as opposed to UPDATE or NOTIFY.
    pub fn has_query_opcode(self) -> bool {
        self.flags & OPCODE_MASK == 0
    }

    pub fn get_response_code(self) -> u8 {
        (self.flags & RESPONSE_CODE_MASK) as u8
    }

    pub fn iter_questions(self) -> impl Iterator<Item = Question<'a>> {
        let mut offset = HEADER_BYTES;
        (0..self.question_count).map_while(move |_| {
            let name = self.get_name(offset);
            let fields_offset = name.find_end_offset()?;
            offset = fields_offset + QUESTION_FIELD_BYTES;
            Some(Question {
                name,
                record_type: be16(self.bytes, fields_offset)?,
                end_offset: offset,
            })
        })
    }

    /// Iterates over the answer, authority and additional records, in that order.
    pub fn iter_records(self) -> impl Iterator<Item = Record<'a>> {
        let first_offset = match usize::from(self.question_count).checked_sub(1) {
            Some(last_index) => self
                .iter_questions()
                .nth(last_index)
                .map(|last| last.end_offset),
            None => Some(HEADER_BYTES),
        };
        let first_record = first_offset.and_then(|offset| self.parse_record(offset));
        std::iter::successors(first_record, move |record| {
            self.parse_record(record.data_offset + record.data.len())
        })
    }

    fn get_name(self, offset: usize) -> Name<'a> {
        Name {
            message: self.bytes,
            offset,
        }
    }

    fn parse_record(self, offset: usize) -> Option<Record<'a>> {
        let name = self.get_name(offset);
        let fields_offset = name.find_end_offset()?;
        let data_length = be16(self.bytes, fields_offset + DATA_LENGTH_OFFSET)?;
        let data_offset = fields_offset + DATA_OFFSET;
        Some(Record {
            name,
            record_type: be16(self.bytes, fields_offset)?,
            ttl_seconds: be32(self.bytes, fields_offset + TTL_OFFSET)?,
            data: self.bytes.get(data_offset..)?.get(..data_length.into())?,
            data_offset,
        })
    }
}

impl<'a> Record<'a> {
    /// The address of an A or AAAA record.
    pub fn get_address(&self) -> Option<Addr> {
        match self.record_type {
            record_type::A => be32(self.data, 0).map(Addr::v4),
            record_type::AAAA => addr6(self.data, 0),
            _ => None,
        }
    }

    /// The name that a CNAME or PTR record points to.
    pub fn get_target(&self) -> Name<'a> {
        Name {
            offset: self.data_offset,
            ..self.name
        }
    }
}

impl<'a> Name<'a> {
    /// Iterates over the labels. The last item of a valid name is the empty root label.
    pub fn iter_labels(self) -> impl Iterator<Item = &'a [u8]> {
        let mut next_offset = Some(self.offset);
        let mut name_bytes = 0;
        let mut pointer_count = 0;
        std::iter::from_fn(move || {
            let mut offset = next_offset.take()?;
            while *self.message.get(offset)? >= POINTER_TAG && pointer_count < MAX_POINTERS {
                offset = usize::from(be16(self.message, offset)? & POINTER_MASK);
                pointer_count += 1;
            }
            let (&length, rest) = self.message.get(offset..)?.split_first()?;
            name_bytes += 1 + usize::from(length);
            if length > MAX_LABEL_BYTES || name_bytes > MAX_NAME_BYTES {
                return None;
            }
            let label = rest.get(..length.into())?;
            if length > 0 {
                next_offset = Some(offset + 1 + label.len());
            }
            Some(label)
        })
    }

    /// Whether both names are valid and equal, ignoring ASCII case.
    pub fn matches(self, other: Self) -> bool {
        self.iter_labels()
            .zip(other.iter_labels())
            .take_while(|(label, other_label)| label.eq_ignore_ascii_case(other_label))
            .any(|(label, _)| label.is_empty())
    }

    /// Returns the name in the format of [`DnsQuery::name`](super::DnsQuery::name), if it is valid.
    pub fn to_text(self) -> Option<String> {
        let mut text = String::with_capacity(64);
        for label in self.iter_labels() {
            if label.is_empty() {
                text.pop();
                return Some(text);
            }
            for &byte in label {
                if byte.is_ascii_graphic() && !matches!(byte, b'.' | b'\\') {
                    text.push(byte.to_ascii_lowercase().into());
                } else {
                    write!(text, "\\{byte:03}").ok()?;
                }
            }
            text.push('.');
        }
        None
    }

    /// Returns the offset after the name's encoding, without following pointers.
    fn find_end_offset(self) -> Option<usize> {
        let mut offset = self.offset;
        loop {
            match *self.message.get(offset)? {
                0 => return Some(offset + 1),
                POINTER_TAG.. => return Some(offset + 2),
                length => offset += 1 + usize::from(length),
            }
        }
    }
}

/// Builders of messages for tests.
#[cfg(test)]
pub(super) mod builder {
    pub fn encode_name(name: &str) -> Vec<u8> {
        let mut bytes = Vec::new();
        for label in name.split('.').chain([""]) {
            bytes.push(label.len() as u8);
            bytes.extend(label.bytes());
        }
        bytes
    }

    /// Builds a message from `(name, type)` questions and `(name, type, TTL, data)` answers.
    pub fn build_message(
        id: u16,
        flags: u16,
        questions: &[(&str, u16)],
        answers: &[(&str, u16, u32, &[u8])],
    ) -> Vec<u8> {
        let header = [
            id,
            flags,
            questions.len() as u16,
            answers.len() as u16,
            0,
            0,
        ];
        let mut bytes = header.map(u16::to_be_bytes).concat();
        for &(name, record_type) in questions {
            bytes.extend(encode_name(name));
            bytes.extend([record_type, 1].map(u16::to_be_bytes).concat());
        }
        for &(name, record_type, ttl_seconds, data) in answers {
            bytes.extend(encode_name(name));
            bytes.extend([record_type, 1].map(u16::to_be_bytes).concat());
            bytes.extend(ttl_seconds.to_be_bytes());
            bytes.extend((data.len() as u16).to_be_bytes());
            bytes.extend(data);
        }
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode_name(message: &[u8], offset: usize) -> Option<String> {
        Name { message, offset }.to_text()
    }

    #[test]
    fn name_follows_pointers_and_escapes_bytes() {
        let message = b"\x03COM\0\x04a.\x1b\xff\xc0\x00";
        assert_eq!(decode_name(message, 5).unwrap(), r"a\046\027\255.com");
    }

    #[test]
    fn looping_and_truncated_names_are_invalid() {
        for message in [&b"\xc0\x00"[..], b"\x01a\xc0\x00", b"\x03co", b"\x03com"] {
            assert_eq!(decode_name(message, 0), None, "{message:?}");
        }
    }
}
