//! The envelope of a state file: `edgetrust` and a zero byte, the format version and the CRC-32 of
//! the rest as little-endian 32-bit numbers, and then a [`Stamp`] and the [`Sections`] in postcard.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Sections, StateError, migrate, version_1};
use crate::types::time::Time;

const MAGIC: &[u8] = b"edgetrust\0";
const FORMAT_VERSION: u32 = 2;

/// The two state files. Where they disagree, the decisions apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    /// Containments and offenses. It is small, and is saved at every change.
    Decisions,
    /// What has been learned. It is large, and is saved rarely.
    Baselines,
}

impl FileKind {
    /// Returns the file's name in the state directory.
    pub fn get_file_name(self) -> &'static str {
        match self {
            Self::Decisions => "decisions.state",
            Self::Baselines => "baselines.state",
        }
    }
}

/// When a file was written, by a clock that cannot be set.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Stamp {
    pub boot_id: String,
    pub uptime: Time,
}

/// Returns the content of a file.
pub fn encode_file(stamp: &Stamp, sections: &Sections) -> Vec<u8> {
    let mut bytes = [MAGIC, &FORMAT_VERSION.to_le_bytes(), &[0; size_of::<u32>()]].concat();
    let header_length = bytes.len();
    postcard::to_extend(&(stamp, sections), &mut bytes).expect("sections have known lengths");
    let checksum = crc32fast::hash(&bytes[header_length..]);
    bytes[header_length - size_of::<u32>()..header_length].copy_from_slice(&checksum.to_le_bytes());
    bytes
}

/// Decodes a file of any released format, and migrates its sections to the current versions.
pub fn decode_file(kind: FileKind, bytes: &[u8]) -> Result<(Stamp, Sections), StateError> {
    let (version, checksum, body) = split_header(bytes).ok_or(StateError::NotStateFile)?;
    if version > FORMAT_VERSION {
        return Err(StateError::Newer {
            part: "its format".into(),
            version,
            supported: FORMAT_VERSION,
        });
    }
    if checksum != crc32fast::hash(body) {
        return Err(StateError::Damaged("its checksum is wrong".into()));
    }
    let (stamp, sections) = match (version, kind) {
        (FORMAT_VERSION, _) => decode_body(body, std::convert::identity)?,
        (1, FileKind::Decisions) => decode_body(body, version_1::convert_decisions)?,
        (1, FileKind::Baselines) => decode_body(body, version_1::convert_baselines)?,
        _ => return Err(StateError::NotStateFile),
    };
    Ok((stamp, migrate::upgrade_sections(sections)?))
}

fn split_header(bytes: &[u8]) -> Option<(u32, u32, &[u8])> {
    let (version, rest) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
    let (checksum, body) = rest.split_first_chunk()?;
    Some((
        u32::from_le_bytes(*version),
        u32::from_le_bytes(*checksum),
        body,
    ))
}

fn decode_body<T: DeserializeOwned>(
    body: &[u8],
    convert: fn(T) -> Sections,
) -> Result<(Stamp, Sections), StateError> {
    let (stamp, content) =
        postcard::from_bytes_exact(body).map_err(|error| StateError::Damaged(error.to_string()))?;
    Ok((stamp, convert(content)))
}
