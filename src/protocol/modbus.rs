//! Modbus/TCP: the registers in a server's replies, matched to the requests that name them.

use std::fmt::NumBuffer;

use smallvec::SmallVec;

use super::framer::{Framer, MessageLength};
use super::{Fields, MessageKind};
use crate::flow::{Segment, StreamEvent, TcpReassembler};
use crate::packet::be16;

const UNIT_OFFSET: usize = 6;
const ADDRESS_OFFSET: usize = 8;
const COUNT_OFFSET: usize = 10;
const REGISTERS_OFFSET: usize = 9;

const READ_HOLDING: u8 = 3;
const READ_INPUT: u8 = 4;
const READ_AND_WRITE: u8 = 23;
const WRITE_FUNCTIONS: [u8; 5] = [5, 6, 15, 16, 22];
const BROADCAST: u8 = 0;
const EXCEPTION: u8 = 0x80;
const DEVICE_FAILURE: u8 = 4;
const DEVICE_BUSY: u8 = 6;
const MAX_PENDING: usize = 16;

pub(super) fn classify_message(payload: &[u8], to_server: bool) -> Option<MessageKind> {
    let &[_, _, 0, 0, 0, _, unit, function, detail] = payload.first_chunk()? else {
        return None;
    };
    match to_server {
        // A gateway broadcasts this on its serial line, and no unit responds.
        true if unit == BROADCAST && WRITE_FUNCTIONS.contains(&function) => None,
        true => Some(MessageKind::Request),
        false if function & EXCEPTION != 0 && matches!(detail, DEVICE_FAILURE | DEVICE_BUSY) => {
            Some(MessageKind::Failure)
        }
        false => Some(MessageKind::Response),
    }
}

pub(super) fn measure_message(bytes: &[u8], _resynchronizing: bool) -> MessageLength {
    match bytes.first_chunk() {
        Some(&[_, _, 0, 0, 0, length @ 2..=254]) => {
            MessageLength::Message(UNIT_OFFSET + usize::from(length))
        }
        Some(_) => MessageLength::Invalid,
        None => MessageLength::Incomplete,
    }
}

/// The read requests of one client that have no response yet.
#[derive(Default)]
pub(super) struct PendingReads {
    reassembler: TcpReassembler,
    framer: Framer,
    pending: SmallVec<PendingRead, 2>,
}

struct PendingRead {
    /// The transaction, the unit and the function, all of which the reply repeats.
    id: [u8; 4],
    first: u16,
    count: u16,
}

impl PendingReads {
    pub fn push(&mut self, segment: &Segment<'_>) {
        let Self {
            reassembler,
            framer,
            pending,
        } = self;
        reassembler.push(segment, &mut |event| match event {
            StreamEvent::Gap => *framer = Framer::default(),
            StreamEvent::Bytes(_, bytes) => framer.feed(bytes, measure_message, |request| {
                let (Some(id), Some(first), Some(count)) = (
                    parse_read_id(request),
                    be16(request, ADDRESS_OFFSET),
                    be16(request, COUNT_OFFSET),
                ) else {
                    return;
                };
                // Some clients use one transaction number throughout: the latest request applies.
                pending.retain(|read| read.id != id);
                if pending.len() == MAX_PENDING {
                    pending.remove(0);
                }
                pending.push(PendingRead { id, first, count });
            }),
        });
    }

    pub fn count_buffered_bytes(&self) -> usize {
        self.reassembler.count_buffered_bytes()
    }

    pub fn flush(&mut self) {
        if self.reassembler.is_waiting() {
            self.reassembler = TcpReassembler::default();
        }
    }

    /// Puts the reply's registers in `fields`, and the unit and the register bank in `channel`.
    pub fn read(&mut self, reply: &[u8], channel: &mut Vec<u8>, fields: &mut Fields) -> Option<()> {
        let id = parse_read_id(reply)?;
        let read = self
            .pending
            .remove(self.pending.iter().position(|read| read.id == id)?);
        let registers = reply
            .get(REGISTERS_OFFSET..)
            .filter(|data| data.len() == 2 * usize::from(read.count))?;
        let mut digits = NumBuffer::new();
        channel.clear();
        channel.extend_from_slice(b"unit ");
        channel.extend_from_slice(id[2].format_into(&mut NumBuffer::new()).as_bytes());
        channel.extend_from_slice(if id[3] == READ_INPUT {
            b" input"
        } else {
            b" holding"
        });
        for (number, pair) in (u32::from(read.first)..).zip(registers.as_chunks().0) {
            fields.push(
                number.format_into(&mut digits).as_bytes(),
                u16::from_be_bytes(*pair).into(),
            );
        }
        Some(())
    }
}

fn parse_read_id(message: &[u8]) -> Option<[u8; 4]> {
    let &[high, low, _, _, _, _, unit, function] = message.first_chunk()?;
    matches!(function, READ_HOLDING | READ_INPUT | READ_AND_WRITE)
        .then_some([high, low, unit, function])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn broadcast_write_is_not_a_request() {
        let is_request = |unit, function| {
            classify_message(&[0, 1, 0, 0, 0, 6, unit, function, 0, 0, 0, 1], true).is_some()
        };
        assert_eq!(
            [
                is_request(0, 6),
                is_request(0, READ_HOLDING),
                is_request(1, 6)
            ],
            [false, true, true]
        );
    }
}
