//! The format of the state files, and its migrations.
//!
//! A file holds named, versioned [`Sections`]. A missing section stands for the default, so a new
//! one needs no migration. A change to the records of an existing section raises its version, and
//! adds a step to `migrate.rs`.

mod file;
mod migrate;
pub(crate) mod schema;
mod sections;
mod version_1;

pub use self::file::{FileKind, Stamp, decode_file, encode_file};
pub use self::sections::{SectionId, Sections, StateError};
