//! Validation and generalization of domain names.

use super::observation::{Observation, ServerName, ServerNameSource};
use super::parser::Emit;

const MAX_NAME_BYTES: usize = 253;

/// Emits `name` in lowercase, unless it is not a valid host name or is an address literal.
pub(super) fn emit_server_name(source: ServerNameSource, name: &[u8], emit: &mut impl Emit) {
    let name = name.strip_suffix(b".").unwrap_or(name);
    let is_valid_label = |label: &[u8]| {
        let is_valid_byte = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
        !label.is_empty() && label.iter().all(is_valid_byte)
    };
    let is_ipv4_literal = name
        .iter()
        .all(|&byte| byte.is_ascii_digit() || byte == b'.');
    let is_valid =
        name.len() <= MAX_NAME_BYTES && name.split(|&byte| byte == b'.').all(is_valid_label);
    if is_valid && !is_ipv4_literal {
        let name = String::from_utf8_lossy(name).to_ascii_lowercase();
        emit(Observation::ServerName(ServerName {
            name: &name,
            source,
        }));
    }
}

/// Returns the public suffix of `name` plus one label, or `name` itself if it is a public suffix.
///
/// The private section of the public suffix list applies, so each tenant of a cloud service has a
/// registrable domain of its own. `name` must be lowercase.
pub fn get_registrable_domain(name: &str) -> &str {
    psl::domain_str(name).unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn registrable_domain_uses_public_and_private_suffixes() {
        for (name, expected) in [
            ("a.b.example.com", "example.com"),
            ("www.example.co.uk", "example.co.uk"),
            ("x.tenant.azurewebsites.net", "tenant.azurewebsites.net"),
            ("bucket.s3.amazonaws.com", "bucket.s3.amazonaws.com"),
            ("a.printer.lan", "printer.lan"),
            ("broker", "broker"),
            ("co.uk", "co.uk"),
            ("", ""),
        ] {
            assert_eq!(get_registrable_domain(name), expected);
        }
    }
}
