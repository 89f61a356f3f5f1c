//! Message and line framing for [`ProtocolParser`](super::parser::ProtocolParser)s.

use super::framer::{Framer, MeasureLength, MessageLength};
use super::parser::Input;
use crate::packet::PacketKind;

/// Splits one direction of a flow into length-prefixed messages.
#[derive(Default)]
pub(super) struct MessageStream {
    /// `None` before the first payload.
    framer: Option<Framer>,
}

impl MessageStream {
    /// Delivers each message that `input` completes. If `input` is truncated, the captured part of
    /// the last message is delivered too.
    pub fn feed(
        &mut self,
        input: &Input<'_>,
        measure: impl MeasureLength,
        mut deliver: impl FnMut(&[u8]),
    ) {
        let is_datagram = input.packet.kind == PacketKind::Udp;
        if is_datagram || self.framer.is_none() && !input.is_midstream {
            self.framer = Some(Framer::new_synchronized());
        } else if input.follows_gap {
            self.framer = None;
        }
        let framer = self.framer.get_or_insert_default();
        framer.feed(input.bytes, &measure, &mut deliver);
        if input.is_truncated() {
            let partial = framer.get_partial_message();
            if !partial.is_empty() && matches!(measure(partial, false), MessageLength::Message(_)) {
                deliver(partial);
            }
            *framer = Framer::default();
        }
    }

    pub fn count_buffered_bytes(&self) -> usize {
        self.framer
            .as_ref()
            .map_or(0, |framer| framer.get_partial_message().len())
    }
}

/// Splits one direction of a flow into lines.
#[derive(Default)]
pub(super) struct LineStream {
    line: Vec<u8>,
}

impl LineStream {
    /// The remainder of a longer line is discarded.
    const MAX_LINE_BYTES: usize = 256;

    /// Delivers each line without its terminator, and whether it was captured to its end.
    pub fn feed(&mut self, input: &Input<'_>, mut deliver: impl FnMut(&[u8], bool)) {
        if input.follows_gap {
            self.line.clear();
        }
        for part in input.bytes.split_inclusive(|&byte| byte == b'\n') {
            let free_bytes = Self::MAX_LINE_BYTES - self.line.len();
            self.line.extend(part.iter().take(free_bytes));
            if part.ends_with(b"\n") {
                deliver(self.line.trim_ascii_end(), true);
                self.line = Vec::new();
            }
        }
        if input.is_truncated() {
            deliver(&self.line, false);
            self.line = Vec::new();
        }
    }

    pub fn count_buffered_bytes(&self) -> usize {
        self.line.capacity()
    }
}
