//! Runs a program without a shell, with input and a timeout.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Signal, kill_process_group};
use wait_timeout::ChildExt;

use crate::types::text::sanitize_text;

const MAX_STDERR_BYTES: u64 = 4096;

/// Runs `program`, and kills its process group after `timeout`. On failure, the error includes
/// the first line of its standard error.
///
/// Both streams are memory files, so neither a full pipe nor a full disk can block the call.
pub fn run_program(
    program: &str,
    arguments: &[impl AsRef<OsStr>],
    input: &[u8],
    timeout: Duration,
) -> Result<()> {
    let mut stdin = create_memory_file()?;
    let mut stderr = create_memory_file()?;
    stdin.write_all(input)?;
    stdin.rewind()?;
    // An unprivileged user's PATH often lacks the directories of the firewall tools.
    let search_path = std::env::var("PATH").unwrap_or_else(|_| "/usr/bin:/bin".into());
    let mut child = Command::new(program)
        .args(arguments)
        .env("PATH", format!("{search_path}:/usr/sbin:/sbin"))
        .env_remove("NOTIFY_SOCKET")
        .process_group(0)
        .stdin(stdin)
        .stdout(Stdio::null())
        .stderr(stderr.try_clone()?)
        .spawn()
        .with_context(|| format!("cannot run {program}"))?;
    let Some(status) = child.wait_timeout(timeout)? else {
        kill_process_group(Pid::from_child(&child), Signal::KILL)?;
        child.wait()?;
        bail!("{program} did not finish within {} s", timeout.as_secs());
    };
    if status.success() {
        return Ok(());
    }
    let mut error_output = Vec::new();
    stderr.rewind()?;
    stderr
        .take(MAX_STDERR_BYTES)
        .read_to_end(&mut error_output)?;
    let first_line = error_output
        .split(|&byte| byte == b'\n')
        .find(|line| !line.is_empty())
        .unwrap_or(b"no error output");
    bail!("{program} failed ({status}): {}", sanitize_text(first_line))
}

fn create_memory_file() -> io::Result<File> {
    Ok(memfd_create("edgetrust", MemfdFlags::CLOEXEC)?.into())
}
