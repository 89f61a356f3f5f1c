//! Wireless links: 802.11 with or without radiotap, and 802.15.4.

use super::{DecodeContext, Payload, le16, le32};
use crate::types::address::Mac;

impl DecodeContext<'_> {
    pub(super) fn decode_radiotap<'a>(&mut self, bytes: &'a [u8]) -> Option<Payload<'a>> {
        const LENGTH_OFFSET: usize = 2;
        const PRESENCE_OFFSET: usize = 4;
        const HAS_TIMER: u32 = 1 << 0;
        const HAS_FLAGS: u32 = 1 << 1;
        const HAS_NEXT_PRESENCE_WORD: u32 = 1 << 31;
        const TIMER_BYTES: usize = 8;
        const PADDED: u8 = 0x20;
        const BAD_CHECKSUM: u8 = 0x40;
        let (header, frame) = bytes.split_at_checked(le16(bytes, LENGTH_OFFSET)?.into())?;
        let presence = le32(header, PRESENCE_OFFSET)?;
        let mut offset = PRESENCE_OFFSET;
        while le32(header, offset)? & HAS_NEXT_PRESENCE_WORD != 0 {
            offset += size_of::<u32>();
        }
        offset += size_of::<u32>();
        if presence & HAS_TIMER != 0 {
            offset = offset.next_multiple_of(TIMER_BYTES) + TIMER_BYTES;
        }
        let flags = if presence & HAS_FLAGS != 0 {
            *header.get(offset)?
        } else {
            0
        };
        // A corrupted source address would create a device that does not exist.
        if flags & BAD_CHECKSUM != 0 {
            return None;
        }
        self.decode_wifi(frame, flags & PADDED != 0)
    }

    pub(super) fn decode_wifi<'a>(
        &mut self,
        bytes: &'a [u8],
        is_padded: bool,
    ) -> Option<Payload<'a>> {
        const ADDRESS_1: usize = 4;
        const ADDRESS_2: usize = 10;
        const ADDRESS_3: usize = 16;
        const ADDRESS_4: usize = 24;
        const HEADER_BYTES: usize = 24;
        const FOUR_ADDRESS_HEADER_BYTES: usize = 30;
        const QOS_CONTROL_BYTES: usize = 2;
        const HT_CONTROL_BYTES: usize = 4;
        const TYPE_MASK: u8 = 0x0c;
        const DATA: u8 = 0x08;
        const QOS: u8 = 0x80;
        const TO_DS: u8 = 0x01;
        const FROM_DS: u8 = 0x02;
        const PROTECTED: u8 = 0x40;
        const ORDERED: u8 = 0x80;
        const AGGREGATE: u8 = 0x80;
        let &[control, flags] = bytes.first_chunk()?;
        let is_data = control & TYPE_MASK == DATA;
        let direction = if is_data {
            flags & (TO_DS | FROM_DS)
        } else {
            0
        };
        let (dst_offset, src_offset, mut header_length) = match direction {
            0 => (ADDRESS_1, ADDRESS_2, HEADER_BYTES),
            TO_DS => (ADDRESS_3, ADDRESS_2, HEADER_BYTES),
            FROM_DS => (ADDRESS_1, ADDRESS_3, HEADER_BYTES),
            _ => (ADDRESS_3, ADDRESS_4, FOUR_ADDRESS_HEADER_BYTES),
        };
        // An acknowledgement frame has no source address, and fails this length check.
        self.packet.src_mac = Mac::at(bytes, src_offset)?;
        self.packet.dst_mac = Mac::at(bytes, dst_offset)?;
        if !is_data || flags & PROTECTED != 0 {
            return None;
        }
        let mut is_aggregate = false;
        if control & QOS != 0 {
            is_aggregate = bytes.get(header_length)? & AGGREGATE != 0;
            header_length += QOS_CONTROL_BYTES;
            if flags & ORDERED != 0 {
                header_length += HT_CONTROL_BYTES;
            }
        }
        if is_padded {
            header_length = header_length.next_multiple_of(4);
        }
        let body = bytes.get(header_length..)?;
        // An A-MSDU subframe has the layout of an 802.3 frame. Only the first one is decoded.
        if is_aggregate {
            self.decode_ethernet(body)
        } else {
            self.decode_network(0, body)
        }
    }

    /// Decodes only the source address of an 802.15.4 frame.
    pub(super) fn decode_wpan<'a>(&mut self, bytes: &[u8]) -> Option<Payload<'a>> {
        const SHORT: u16 = 2;
        const EXTENDED: u16 = 3;
        const ADDRESS_BYTES_BY_MODE: [usize; 4] = [0, 0, 2, 8];
        const VERSION_2015: u16 = 2;
        const PAN_ID_COMPRESSION: u16 = 0x40;
        const SEQUENCE_SUPPRESSION: u16 = 0x100;
        const PAN_ID_BYTES: usize = 2;
        const LOCALLY_ADMINISTERED: u64 = 0x02 << 40;
        let control = le16(bytes, 0)?;
        let dst_mode = control >> 10 & 3;
        let version = control >> 12 & 3;
        let src_mode = control >> 14;
        let is_compressed = control & PAN_ID_COMPRESSION != 0;
        let (has_dst_pan, has_src_pan) = match (version, dst_mode, src_mode) {
            (VERSION_2015, EXTENDED, EXTENDED) => (!is_compressed, false),
            _ => (dst_mode >= SHORT, !is_compressed),
        };
        let has_sequence_number = version != VERSION_2015 || control & SEQUENCE_SUPPRESSION == 0;
        let dst_pan_offset = size_of_val(&control) + usize::from(has_sequence_number);
        let src_pan_offset = dst_pan_offset
            + PAN_ID_BYTES * usize::from(has_dst_pan)
            + ADDRESS_BYTES_BY_MODE[usize::from(dst_mode)];
        let src_offset = src_pan_offset + PAN_ID_BYTES * usize::from(has_src_pan);
        self.packet.src_mac = Mac::from_bits(match src_mode {
            EXTENDED => u64::from_le_bytes(*bytes.get(src_offset..)?.first_chunk()?),
            // A short address is unique only within its PAN, so it is combined with the PAN id.
            SHORT => {
                let pan_id = le16(
                    bytes,
                    if has_src_pan {
                        src_pan_offset
                    } else {
                        dst_pan_offset
                    },
                )?;
                LOCALLY_ADMINISTERED | u64::from(pan_id) << 16 | u64::from(le16(bytes, src_offset)?)
            }
            _ => return None,
        });
        None
    }
}
