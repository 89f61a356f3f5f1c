//! Access tokens. A token is a user name and its HMAC under a secret key, so it shows who acts, and
//! replacing the key revokes all tokens.

use std::path::{Path, PathBuf};
use std::sync::{PoisonError, RwLock};

use anyhow::{Context, Result, anyhow};
use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};

use crate::platform::replace_private_file;

const KEY_FILE: &str = "console.key";
const KEY_BYTES: usize = 32;

/// Issues and verifies tokens.
pub struct Access {
    key: RwLock<hmac::Key>,
    key_path: Option<PathBuf>,
}

impl Access {
    /// Uses a random key that is not saved.
    pub fn create_temporary() -> Result<Self> {
        Ok(Self {
            key: RwLock::new(hmac::Key::new(hmac::HMAC_SHA256, &generate_secret()?)),
            key_path: None,
        })
    }

    /// Loads the key in `state_directory`, or creates one. If the key cannot be saved, as on a
    /// full disk, tokens are valid until the agent stops.
    pub fn open(state_directory: &Path) -> Result<Self> {
        let path = state_directory.join(KEY_FILE);
        let secret = match std::fs::read(&path) {
            Ok(secret) if secret.len() == KEY_BYTES => secret,
            _ => {
                let secret = generate_secret()?;
                if let Err(error) = replace_private_file(&path, &secret) {
                    tracing::warn!("cannot write {}: {error}", path.display());
                }
                secret.into()
            }
        };
        Ok(Self {
            key: RwLock::new(hmac::Key::new(hmac::HMAC_SHA256, &secret)),
            key_path: Some(path),
        })
    }

    /// Replaces the key, which revokes all tokens.
    pub fn replace_key(&self) -> Result<()> {
        let secret = generate_secret()?;
        *self.key.write().unwrap_or_else(PoisonError::into_inner) =
            hmac::Key::new(hmac::HMAC_SHA256, &secret);
        let Some(path) = &self.key_path else {
            return Ok(());
        };
        replace_private_file(path, &secret).with_context(|| {
            format!(
                "cannot write {}, so the old tokens are revoked only until a restart",
                path.display()
            )
        })
    }

    /// Returns the token of `user`.
    pub fn issue_token(&self, user: &str) -> String {
        let user = user.replace(
            |c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c),
            "_",
        );
        let tag = hmac::sign(
            &self.key.read().unwrap_or_else(PoisonError::into_inner),
            user.as_bytes(),
        );
        let digits = String::from_iter(tag.as_ref().iter().map(|byte| format!("{byte:02x}")));
        format!("{user}.{digits}")
    }

    /// Returns the user of a valid `token`. The comparison takes constant time.
    pub fn verify_token<'a>(&self, token: &'a str) -> Option<&'a str> {
        let (user, digits) = token.rsplit_once('.')?;
        let parse_pair = |pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok();
        let tag: Vec<u8> = digits
            .as_bytes()
            .chunks(2)
            .map(parse_pair)
            .collect::<Option<_>>()?;
        let key = self.key.read().unwrap_or_else(PoisonError::into_inner);
        hmac::verify(&key, user.as_bytes(), &tag)
            .ok()
            .map(|()| user)
    }
}

fn generate_secret() -> Result<[u8; KEY_BYTES]> {
    let mut secret = [0; KEY_BYTES];
    SystemRandom::new()
        .fill(&mut secret)
        .map_err(|_| anyhow!("cannot read the system's random number generator"))?;
    Ok(secret)
}

/// Returns the name of the local user with `uid`.
pub fn find_user_name(uid: u32) -> String {
    let accounts = std::fs::read_to_string("/etc/passwd").unwrap_or_default();
    let uid = uid.to_string();
    let entry = accounts
        .lines()
        .find(|line| line.split(':').nth(2) == Some(&uid));
    entry
        .and_then(|line| line.split(':').next())
        .map_or_else(|| format!("uid-{uid}"), String::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn token_is_bound_to_user_and_key() {
        let directory = tempfile::TempDir::new().unwrap();
        let token = Access::open(directory.path()).unwrap().issue_token("a.lee");
        let access = Access::open(directory.path()).unwrap();
        assert_eq!(access.verify_token(&token), Some("a.lee"));
        for forged in [
            &token.replace("a.lee", "root"),
            &token[..token.len() - 2],
            "a.lee.",
            "",
            "a.é",
        ] {
            assert_eq!(access.verify_token(forged), None, "{forged}");
        }
        access.replace_key().unwrap();
        assert_eq!(access.verify_token(&token), None);
        assert_eq!(
            Access::open(directory.path()).unwrap().verify_token(&token),
            None
        );
    }
}
