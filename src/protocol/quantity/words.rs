//! Splits topics and field names into words, independently of case and separators.

use super::vocabulary::{Meaning, VOCABULARY};

/// A qualifier with a longer number is a part number, such as MAX31865.
const MAX_QUALIFIER_DIGITS: usize = 2;
/// A quantity word of this length is recognised at the end of a compound, as in `roomtemp`.
const MIN_SUFFIX_BYTES: usize = 4;
/// A quantity word of this length is also recognised at the start.
const MIN_PREFIX_BYTES: usize = 8;

/// One word of a name, in lower case.
#[derive(Debug)]
pub(super) struct Word {
    pub stem: String,
    /// The trailing digits, which distinguish instances.
    pub number: String,
    pub meaning: Option<Meaning>,
}

impl Word {
    fn new(text: &str) -> Self {
        let stem = if VOCABULARY.words.contains_key(text) {
            text
        } else {
            text.trim_end_matches(|c: char| c.is_ascii_digit())
        };
        let number = &text[stem.len()..];
        let meaning = match VOCABULARY.words.get(stem) {
            Some(Meaning::Qualifier) if number.len() > MAX_QUALIFIER_DIGITS => None,
            meaning => meaning.copied(),
        };
        Self {
            stem: stem.into(),
            number: number.into(),
            meaning,
        }
    }

    /// Whether it may say what is measured.
    pub fn is_descriptive(&self) -> bool {
        !self.stem.is_empty() && self.meaning != Some(Meaning::Generic)
    }
}

/// Splits one level of a topic or path into words.
pub(super) fn split_words(segment: &str) -> Vec<Word> {
    let spaced = separate_camel_case(segment);
    let parts = spaced
        .split(|c: char| !c.is_alphanumeric())
        .filter(|part| !part.is_empty());
    let mut parts = parts
        .flat_map(split_compound)
        .filter(|part| !part.is_empty())
        .peekable();
    let mut words = Vec::new();
    while let Some(part) = parts.next() {
        let pair = parts.peek().map(|next| Word::new(&[part, next].concat()));
        match pair {
            Some(pair) if pair.meaning.is_some() && pair.stem.len() > part.len() => {
                words.push(pair);
                parts.next();
            }
            _ => words.push(Word::new(part)),
        }
    }
    words
}

/// Returns `text` in lower case, with a space at each camel-case boundary.
fn separate_camel_case(text: &str) -> String {
    let mut spaced = String::with_capacity(text.len() + 4);
    let mut previous = ' ';
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        let starts_word =
            previous.is_lowercase() || chars.peek().is_some_and(|next| next.is_lowercase());
        if c.is_uppercase() && starts_word {
            spaced.push(' ');
        }
        spaced.extend(c.to_lowercase());
        previous = c;
    }
    spaced
}

/// Splits a quantity word off an unknown `part`. The second element is empty if there is none.
fn split_compound(part: &str) -> [&str; 2] {
    let stem = part.trim_end_matches(|c: char| c.is_ascii_digit());
    if VOCABULARY.words.contains_key(stem) {
        return [part, ""];
    }
    let boundary = VOCABULARY.iter_quantity_words().find_map(|word| {
        if word.len() >= MIN_SUFFIX_BYTES && stem.ends_with(word) {
            Some(stem.len() - word.len())
        } else {
            (word.len() >= MIN_PREFIX_BYTES && stem.starts_with(word)).then_some(word.len())
        }
    });
    part.split_at(boundary.unwrap_or(part.len())).into()
}
