//! Splits a byte stream into messages, and resynchronizes after a gap.

use thin_vec::ThinVec;

use super::MAX_MESSAGE_BYTES;

/// The length of the message at the start of a buffer.
pub(super) enum MessageLength {
    /// The total length, including the header.
    Message(usize),
    /// The header is incomplete.
    Incomplete,
    /// The buffer does not start with a valid header.
    Invalid,
}

/// Measures the next message. The second argument is true during resynchronization, when only
/// unambiguous headers may be accepted.
pub(super) trait MeasureLength: Fn(&[u8], bool) -> MessageLength {}
impl<F: Fn(&[u8], bool) -> MessageLength> MeasureLength for F {}

#[derive(Default)]
pub(super) struct Framer {
    partial: ThinVec<u8>,
    /// The remaining length of a message that exceeds [`MAX_MESSAGE_BYTES`].
    bytes_to_skip: u32,
    is_synchronized: bool,
}

impl Framer {
    pub fn new_synchronized() -> Self {
        Self {
            is_synchronized: true,
            ..Self::default()
        }
    }

    /// The start of a message that is not complete yet.
    pub fn get_partial_message(&self) -> &[u8] {
        &self.partial
    }

    pub fn count_buffered_bytes(&self) -> usize {
        self.partial.len()
    }

    #[inline]
    pub fn feed(
        &mut self,
        bytes: &[u8],
        measure: impl MeasureLength,
        mut deliver: impl FnMut(&[u8]),
    ) {
        let skipped = bytes.len().min(self.bytes_to_skip as usize);
        self.bytes_to_skip -= skipped as u32;
        let bytes = &bytes[skipped..];
        if self.partial.is_empty() {
            let consumed = self.split_messages(bytes, &measure, &mut deliver);
            if consumed < bytes.len() {
                self.partial = bytes[consumed..].into();
            }
            return;
        }
        let mut joined = std::mem::take(&mut self.partial);
        joined.extend_from_slice(bytes);
        self.partial = match self.split_messages(&joined, &measure, &mut deliver) {
            0 => joined,
            consumed => joined[consumed..].into(),
        };
    }

    /// Delivers the complete messages in `bytes`, and returns the number of bytes consumed.
    #[inline]
    fn split_messages(
        &mut self,
        bytes: &[u8],
        measure: &impl MeasureLength,
        deliver: &mut impl FnMut(&[u8]),
    ) -> usize {
        let mut offset = 0;
        while offset < bytes.len() {
            let rest = &bytes[offset..];
            match measure(rest, !self.is_synchronized) {
                MessageLength::Incomplete => break,
                MessageLength::Message(length) if length <= MAX_MESSAGE_BYTES => {
                    let Some(message) = rest.get(..length) else {
                        break;
                    };
                    self.is_synchronized = true;
                    deliver(message);
                    offset += length;
                }
                MessageLength::Message(length) if self.is_synchronized => {
                    self.bytes_to_skip = length.saturating_sub(rest.len()) as u32;
                    offset += length.min(rest.len());
                }
                MessageLength::Message(_) | MessageLength::Invalid => {
                    self.is_synchronized = false;
                    offset += 1;
                }
            }
        }
        offset
    }
}
