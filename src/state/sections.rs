//! A set of named, versioned sections, each of which is a sequence of postcard records.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Why a state file cannot be used. The text continues a sentence that starts with the file's path.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum StateError {
    #[error("is not a state file")]
    NotStateFile,
    #[error("is damaged ({0})")]
    Damaged(String),
    #[error(
        "is from a newer edgetrust: {part} has version {version}, and this one reads up to {supported}"
    )]
    Newer {
        part: String,
        version: u32,
        supported: u32,
    },
}

/// The name of a section, and the version of its records.
#[derive(Clone, Copy, Debug)]
pub struct SectionId<'a> {
    pub name: &'a str,
    pub version: u32,
}

/// The content of one state file.
#[derive(Default, Serialize, Deserialize)]
pub struct Sections(BTreeMap<String, Section>);

#[derive(Serialize, Deserialize)]
struct Section {
    version: u32,
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
}

impl Sections {
    /// Appends `record` to the section `id`, which is created if necessary.
    pub fn append(&mut self, id: SectionId<'_>, record: &impl Serialize) {
        let section = match self.0.get_mut(id.name) {
            Some(section) => section,
            None => self.0.entry(id.name.into()).or_insert(Section {
                version: id.version,
                bytes: Vec::new(),
            }),
        };
        postcard::to_extend(record, &mut section.bytes)
            .expect("records have no sequence of unknown length");
    }

    /// Calls `read_record` until the section `id` is consumed. It gets the remaining bytes, and
    /// returns those after one record.
    pub fn read_with<'a>(
        &'a self,
        id: SectionId<'_>,
        mut read_record: impl FnMut(&'a [u8]) -> Option<&'a [u8]>,
    ) -> Result<(), StateError> {
        let Some(section) = self.0.get(id.name) else {
            return Ok(());
        };
        if section.version > id.version {
            let part = format!("section {}", id.name);
            return Err(StateError::Newer {
                part,
                version: section.version,
                supported: id.version,
            });
        }
        let mut bytes = &section.bytes[..];
        while !bytes.is_empty() {
            bytes = match read_record(bytes) {
                Some(rest) if rest.len() < bytes.len() && section.version == id.version => rest,
                _ => {
                    return Err(StateError::Damaged(format!(
                        "section {} cannot be decoded",
                        id.name
                    )));
                }
            };
        }
        Ok(())
    }

    /// Decodes all records of the section `id`. A missing section has none.
    pub fn read<T: DeserializeOwned>(&self, id: SectionId<'_>) -> Result<Vec<T>, StateError> {
        let mut records = Vec::new();
        self.read_with(id, |bytes| {
            let (record, rest) = postcard::take_from_bytes(bytes).ok()?;
            records.push(record);
            Some(rest)
        })?;
        Ok(records)
    }

    /// Converts the section `old` to the next version, if it has the version of `old`.
    pub fn upgrade<Old: DeserializeOwned, New: Serialize>(
        &mut self,
        old: SectionId<'_>,
        mut convert: impl FnMut(Old) -> New,
    ) -> Result<(), StateError> {
        if self
            .0
            .get(old.name)
            .is_none_or(|section| section.version != old.version)
        {
            return Ok(());
        }
        let records = self.read::<Old>(old)?;
        self.0.remove(old.name);
        for record in records {
            self.append(
                SectionId {
                    version: old.version + 1,
                    ..old
                },
                &convert(record),
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: SectionId = SectionId {
        name: "counts",
        version: 1,
    };
    const SECOND: SectionId = SectionId {
        name: "counts",
        version: 2,
    };

    #[test]
    fn missing_section_is_empty() {
        assert_eq!(Sections::default().read::<u32>(FIRST), Ok(vec![]));
    }

    #[test]
    fn upgrade_converts_only_its_own_version() {
        let mut sections = Sections::default();
        sections.append(FIRST, &7_u32);
        assert!(matches!(
            sections.read::<u32>(SECOND),
            Err(StateError::Damaged(_))
        ));
        for _ in 0..2 {
            sections.upgrade(FIRST, |count: u32| (count, true)).unwrap();
        }
        assert_eq!(sections.read(SECOND), Ok(vec![(7_u32, true)]));
        assert!(matches!(
            sections.read::<u32>(FIRST),
            Err(StateError::Newer { .. })
        ));
    }
}
