//! Patterns in which `*` matches any text, and `?` any character.

use wildmatch::WildMatch;

/// A pattern and its longest literal, which rules out most texts cheaply.
#[derive(Clone, Debug)]
pub struct Wildcard {
    literal: String,
    pattern: WildMatch,
}

impl Wildcard {
    /// Compiles `pattern`.
    pub fn new(pattern: &str) -> Self {
        let literal = pattern.split(['*', '?']).max_by_key(|part| part.len());
        Self {
            literal: literal.unwrap_or_default().into(),
            pattern: WildMatch::new(pattern),
        }
    }

    /// Whether the pattern matches all of `text`.
    pub fn matches(&self, text: &str) -> bool {
        text.contains(&self.literal) && self.pattern.matches(text)
    }
}
