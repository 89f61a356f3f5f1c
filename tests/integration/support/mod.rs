//! Helpers that the integration tests share.

pub mod agent;
pub mod engine_harness;
pub mod frame_probe;
pub mod netns;
pub mod site;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output};
use std::time::Duration;

use edgetrust::platform::clock::get_uptime;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

pub const BINARY: &str = env!("CARGO_BIN_EXE_edgetrust");
/// Long enough for a machine that is busy with other tests. No test asserts a speed.
const WAIT_TIMEOUT: Duration = Duration::from_secs(45);

pub fn get_repository_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The binary, with arguments that are separated by spaces.
pub fn edgetrust(arguments: &str) -> Command {
    let mut command = Command::new(BINARY);
    command.args(arguments.split_whitespace());
    command
}

pub trait Run {
    fn get_output(&mut self) -> Output;

    /// Asserts success, and returns standard output.
    fn expect_stdout(&mut self) -> String {
        let output = self.get_output();
        assert!(
            output.status.success(),
            "{}: {}{}",
            output.status,
            decode_lossy(&output.stderr),
            decode_lossy(&output.stdout)
        );
        decode_lossy(&output.stdout)
    }

    /// Asserts exit code `code`, and returns standard error.
    fn expect_failure(&mut self, code: i32) -> String {
        let output = self.get_output();
        assert_eq!(
            output.status.code(),
            Some(code),
            "{}",
            decode_lossy(&output.stderr)
        );
        decode_lossy(&output.stderr)
    }

    fn expect_json(&mut self) -> Value;
    fn start(&mut self) -> Process;
}

impl Run for Command {
    fn get_output(&mut self) -> Output {
        self.output()
            .unwrap_or_else(|error| panic!("cannot run {self:?}: {error}"))
    }

    fn expect_json(&mut self) -> Value {
        serde_json::from_str(&self.args(["--format", "json"]).expect_stdout()).unwrap()
    }

    fn start(&mut self) -> Process {
        Process(
            self.spawn()
                .unwrap_or_else(|error| panic!("cannot start {self:?}: {error}")),
        )
    }
}

/// A child that is killed when this is dropped.
pub struct Process(pub Child);

impl Process {
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub fn decode_lossy(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

/// The file's text, or an empty string if it does not exist.
pub fn read(path: impl AsRef<Path>) -> String {
    decode_lossy(&std::fs::read(path).unwrap_or_default())
}

pub fn write(directory: &Path, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
    std::fs::write(directory.join(name), content).unwrap();
    directory.join(name)
}

/// The command that runs `script` with the system Python, which has the Debian packages.
pub fn get_python_command(script: &str) -> [Box<OsStr>; 2] {
    [
        OsStr::new("/usr/bin/python3").into(),
        get_repository_path("tests/scripts")
            .join(script)
            .into_os_string()
            .into(),
    ]
}

/// Waits for `condition`, and prints how long that took.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let started = get_uptime();
    while !condition() {
        assert!(
            get_uptime().since(started) < WAIT_TIMEOUT,
            "timed out waiting until {description}"
        );
        sleep_ms(10);
    }
    eprintln!(
        "{:>6} ms until {description}",
        get_uptime().since(started).as_millis()
    );
}

pub fn sleep_ms(milliseconds: u64) {
    std::thread::sleep(Duration::from_millis(milliseconds));
}

pub fn get_array(value: &Value) -> &[Value] {
    value
        .as_array()
        .unwrap_or_else(|| panic!("{value} is not an array"))
}

/// One device of a summary, or null.
pub fn device(summary: &Value, id: &str) -> Value {
    get_array(&summary["devices"])
        .iter()
        .find(|device| device["id"] == id)
        .cloned()
        .unwrap_or_default()
}

pub fn find_events<'a>(summary: &'a Value, kind: &str) -> Vec<&'a Value> {
    get_array(&summary["events"])
        .iter()
        .filter(|event| event["event"] == kind)
        .collect()
}

/// The stream and the value of each reading in a capture.
pub fn replay_readings(capture: &Path, flags: &str) -> Vec<(String, f64)> {
    let file = tempfile::NamedTempFile::new().unwrap();
    edgetrust("replay")
        .arg(capture)
        .args(flags.split_whitespace())
        .arg("--readings")
        .arg(file.path())
        .expect_stdout();
    let rows = csv::Reader::from_path(file.path())
        .unwrap()
        .into_deserialize::<(f64, String, String, f64)>();
    rows.map(Result::unwrap)
        .map(|(_, _, stream, value)| (stream, value))
        .collect()
}
