//! The state directory. Each file in it is replaced atomically.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::engine::{Baselines, Decisions, Engine};
use crate::platform::clock;
use crate::state::{FileKind, Sections, Stamp, StateError, decode_file, encode_file};

/// Returns the stamp for a file that is saved now.
pub fn read_stamp() -> Stamp {
    Stamp {
        boot_id: fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
        uptime: clock::get_uptime(),
    }
}

/// No reliable clock spans a reboot, so the age of a file from an earlier boot is zero.
fn get_age(stamp: &Stamp) -> Duration {
    let current = read_stamp();
    if current.boot_id == stamp.boot_id && !stamp.boot_id.is_empty() {
        current.uptime.since(stamp.uptime)
    } else {
        Duration::ZERO
    }
}

/// An exclusively locked state directory.
pub struct Store {
    directory: PathBuf,
    _lock: File,
}

impl Store {
    /// Opens `directory`, which is created if necessary.
    pub fn open(directory: &Path) -> Result<Self> {
        let name = directory.display();
        let lock = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(directory)
            .and_then(|()| File::open(directory))
            .with_context(|| {
                format!("cannot use {name} for state; name a directory that this user may write to")
            })?;
        ensure!(
            lock.try_lock().is_ok(),
            "{name} is in use by a running agent; stop it, or name another directory"
        );
        Ok(Self {
            directory: directory.into(),
            _lock: lock,
        })
    }

    /// Opens a directory that holds no state yet.
    pub fn create(directory: &Path) -> Result<Self> {
        let store = Self::open(directory)?;
        let has_file = |kind: FileKind| directory.join(kind.get_file_name()).exists();
        ensure!(
            !has_file(FileKind::Decisions) && !has_file(FileKind::Baselines),
            "{} holds saved state already; name an empty directory",
            directory.display()
        );
        Ok(store)
    }

    /// The path of the directory.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Saves what a replay has learned. Its decisions were only observed, so they are left out.
    pub fn save_learned(&self, engine: &Engine) -> Result<()> {
        self.write_file(
            FileKind::Baselines,
            &read_stamp(),
            &engine.finish_baselines(0, Sections::default()),
        )
    }

    /// Replaces one file, and waits until it is on disk.
    pub fn write_file(&self, kind: FileKind, stamp: &Stamp, sections: &Sections) -> Result<()> {
        let path = self.directory.join(kind.get_file_name());
        let temporary_path = path.with_added_extension("new");
        let replace_file = || {
            let mut file = File::options()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(&temporary_path)?;
            file.write_all(&encode_file(stamp, sections))?;
            file.sync_all()?;
            fs::rename(&temporary_path, &path)?;
            File::open(&self.directory)?.sync_all()
        };
        let result = replace_file();
        if result.is_err() {
            drop(fs::remove_file(&temporary_path));
        }
        result.with_context(|| format!("cannot save {}", path.display()))
    }

    /// Restores the saved state into `engine`. Returns a warning for each file that was set aside.
    pub fn restore(&self, engine: &mut Engine) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        let baselines = self.load_file(FileKind::Baselines, Baselines::decode, &mut warnings)?;
        let decisions = self.load_file(FileKind::Decisions, Decisions::decode, &mut warnings)?;
        let baselines_time = baselines
            .as_ref()
            .map(|(age, saved)| saved.get_time() + *age);
        let decisions_time = decisions
            .as_ref()
            .map(|(age, saved)| saved.get_time() + *age);
        if let Some(now) = baselines_time.max(decisions_time) {
            engine.restore(
                baselines.map(|(_, saved)| saved),
                decisions.map(|(_, saved)| saved),
                now,
            );
        }
        Ok(warnings)
    }

    /// Returns the age and the content of a file. One that cannot be decoded is renamed.
    fn load_file<T>(
        &self,
        kind: FileKind,
        decode: fn(&Sections) -> Result<T, StateError>,
        warnings: &mut Vec<String>,
    ) -> Result<Option<(Duration, T)>> {
        let path = self.directory.join(kind.get_file_name());
        let name = path.display();
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            result => result
                .with_context(|| format!("cannot read {name}; make the agent's user its owner"))?,
        };
        let error = match decode_file(kind, &bytes)
            .and_then(|(stamp, sections)| Ok((get_age(&stamp), decode(&sections)?)))
        {
            Ok(saved) => return Ok(Some(saved)),
            Err(error) => error,
        };
        let backup_path = (1..)
            .map(|number| path.with_added_extension(format!("set-aside-{number}")))
            .find(|backup_path| !backup_path.exists())
            .unwrap_or_default();
        fs::rename(&path, &backup_path)
            .with_context(|| format!("{name} {error}, and cannot be set aside"))?;
        warnings.push(format!(
            "{name} {error}; it was set aside as {}, and the agent started without it",
            backup_path.display()
        ));
        Ok(None)
    }
}
