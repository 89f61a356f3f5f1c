//! A running agent on a test host.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use super::netns::Node;
use super::{BINARY, Process, Run, edgetrust, read, wait_until};

pub const ENFORCING: &str = "interfaces = ['br0']\nenforce = true\n";
/// Frames and learning periods that suit a test.
pub const FAST_LEARNING: &str = "frames.length = '1s'\nlearning = { frames = 3, readings = 64 }\n";

pub struct Agent<'a> {
    process: Option<Process>,
    node: &'a Node,
    directory: TempDir,
    binary: PathBuf,
    /// The words before the binary's name.
    pub wrapper: String,
}

impl<'a> Agent<'a> {
    pub fn new(node: &'a Node, config: &str) -> Self {
        let agent = Self {
            process: None,
            node,
            directory: TempDir::new().unwrap(),
            binary: BINARY.into(),
            wrapper: String::new(),
        };
        agent.configure(config);
        agent
    }

    pub fn start_new(node: &'a Node, config: &str) -> Self {
        let mut agent = Self::new(node, config);
        agent.start();
        agent
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory().join(name)
    }

    pub fn configure(&self, config: &str) {
        let places = format!(
            "state-dir = {:?}\nsocket = {:?}\n",
            self.path("state"),
            self.path("socket")
        );
        super::write(self.directory(), "config", places + config);
    }

    /// Puts the binary where any user can run it.
    pub fn install_binary(&mut self) {
        self.binary = self.path("edgetrust");
        Command::new("cp")
            .arg(BINARY)
            .arg(&self.binary)
            .expect_stdout();
    }

    pub fn id(&self) -> u32 {
        self.process.as_ref().unwrap().0.id()
    }

    pub fn command(&self) -> Command {
        let mut command = self.node.parse_command(&self.wrapper);
        command
            .arg(&self.binary)
            .args(["run", "--config"])
            .arg(self.path("config"));
        command
    }

    pub fn start(&mut self) {
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.path("log"))
            .unwrap();
        let mut process = self
            .command()
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .start();
        wait_until("the agent answers", || {
            assert!(
                process.0.try_wait().unwrap().is_none(),
                "the agent has stopped"
            );
            self.build_command("status").get_output().status.success()
        });
        self.process = Some(process);
    }

    pub fn signal(&self, signal: Signal) {
        self.process.as_ref().unwrap().signal(signal);
    }

    pub fn reload(&self, config: &str) {
        self.configure(config);
        self.signal(Signal::HUP);
    }

    pub fn stop(&mut self) {
        assert!(self.terminate().success());
    }

    pub fn terminate(&mut self) -> std::process::ExitStatus {
        self.signal(Signal::TERM);
        self.process.take().unwrap().0.wait().unwrap()
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn build_command(&self, words: &str) -> Command {
        let mut command = edgetrust(words);
        command.arg("--socket").arg(self.path("socket"));
        command
    }

    pub fn quarantine(&self, node: &Node) {
        self.build_command("quarantine")
            .arg(&node.mac)
            .expect_stdout();
    }

    pub fn status(&self) -> Value {
        self.build_command("status").expect_json()
    }

    pub fn device(&self, id: &str) -> Value {
        super::device(&self.status(), id)
    }

    pub fn is_enforced(&self, id: &str) -> bool {
        self.device(id)["enforced"] == true
    }

    pub fn has_warning(&self, words: &str) -> bool {
        self.status()["warnings"].to_string().contains(words)
    }

    /// The value of a series, whose name is given without the prefix.
    pub fn get_metric(&self, series: &str) -> f64 {
        let (text, start) = (
            self.node.get("http://127.0.0.1:9477/metrics").1,
            format!("edgetrust_{series} "),
        );
        text.lines()
            .find_map(|line| line.strip_prefix(&start)?.parse().ok())
            .unwrap_or(f64::NAN)
    }

    /// Makes the device known, and waits for that.
    pub fn wait_for_device(&self, device: &Node) {
        wait_until("the device is known", || {
            device.can_ping(self.node.v4);
            device.can_ping(self.node.v6);
            let addresses = self.device(&device.mac)["addresses"].to_string();
            [device.v4, device.v6]
                .iter()
                .all(|address| addresses.contains(&address.to_string()))
        });
    }
}

impl Drop for Agent<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = read(self.path("log"));
            let status =
                super::decode_lossy(&self.build_command("status --limit 20").get_output().stdout);
            eprintln!(
                "{}\n{status}",
                Vec::from_iter(log.lines().rev().take(40)).join("\n")
            );
        }
    }
}
