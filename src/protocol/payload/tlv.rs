//! The TLV encoding of LwM2M.
//!
//! It carries no types, so only the resources that IPSO defines as floats are read.

use std::fmt::NumBuffer;
use std::ops::RangeInclusive;

use super::Fields;
use crate::protocol::quantity::Unit;

const SENSOR_RESOURCES: RangeInclusive<usize> = 5700..=5704;
const UNITS_RESOURCE: usize = 5701;
const ANALOG_INPUT_RESOURCE: usize = 5600;
const OBJECT_INSTANCE: u8 = 0;
const RESOURCE: u8 = 3;

pub(super) fn decode(mut bytes: &[u8], fields: &mut Fields) -> Option<()> {
    let parent_length = fields.path.len();
    let first_field = fields.len();
    let mut unit = Unit::UNKNOWN;
    while let Some((&header, rest)) = bytes.split_first() {
        let (id, rest) = rest.split_at_checked(1 + usize::from(header >> 5 & 1))?;
        let (length, rest) = rest.split_at_checked(usize::from(header >> 3 & 3))?;
        let length = if length.is_empty() {
            usize::from(header & 7)
        } else {
            read_big_endian(length)
        };
        let (value, rest) = rest.split_at_checked(length)?;
        let id = read_big_endian(id);
        fields.path.truncate(parent_length);
        fields
            .path
            .extend_from_slice(id.format_into(&mut NumBuffer::new()).as_bytes());
        match header >> 6 {
            OBJECT_INSTANCE if parent_length == 0 => {
                fields.path.push(b'/');
                decode(value, fields)?;
            }
            RESOURCE if id == UNITS_RESOURCE => unit = Unit::parse(value),
            RESOURCE if id == ANALOG_INPUT_RESOURCE || SENSOR_RESOURCES.contains(&id) => {
                fields.push_at_path(read_float(value)?, b"");
            }
            _ => {}
        }
        bytes = rest;
    }
    fields.inherit_unit(first_field, b"", unit);
    Some(())
}

fn read_big_endian(bytes: &[u8]) -> usize {
    bytes
        .iter()
        .fold(0, |sum, &byte| sum << 8 | usize::from(byte))
}

fn read_float(bytes: &[u8]) -> Option<f64> {
    match bytes.try_into() {
        Ok(single) => Some(f32::from_be_bytes(single).into()),
        Err(_) => bytes.try_into().ok().map(f64::from_be_bytes),
    }
}
