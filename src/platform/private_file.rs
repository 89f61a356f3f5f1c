//! Small files that only the agent's user can read.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// Replaces the file at `path` atomically with one of mode 0600.
pub fn replace_private_file(path: &Path, content: &[u8]) -> io::Result<()> {
    let temporary_path = path.with_extension("tmp");
    let mut file = File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(&temporary_path)?;
    file.write_all(content)?;
    file.sync_data()?;
    fs::rename(temporary_path, path)
}
