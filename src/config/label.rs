//! Names and types that operators give to devices.

use super::{Config, ConfigError};
use crate::types::text::sanitize_text;

/// The maximum length of a type, or of a name that is set at run time.
pub const MAX_LABEL_CHARS: usize = 64;

/// Whether `text` is non-empty, printable and within [`MAX_LABEL_CHARS`].
pub fn is_valid_label(text: &str) -> bool {
    !text.trim().is_empty()
        && text.chars().count() <= MAX_LABEL_CHARS
        && sanitize_text(text.as_bytes()) == text
}

impl Config {
    pub(super) fn validate_types(&self) -> Result<(), ConfigError> {
        match self.types.iter().find(|(_, name)| !is_valid_label(name)) {
            Some((identity, name)) => Err(ConfigError(format!(
                "the type of {identity} in [types] must be 1 to {MAX_LABEL_CHARS} printable characters, but is {name:?}"
            ))),
            None => Ok(()),
        }
    }
}
