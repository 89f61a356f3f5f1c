//! Test hosts in network namespaces, with no link to the outside.

use std::ffi::OsStr;
use std::fs::File;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use edgetrust::simulate::frames::Host;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::{Run, wait_until};

pub struct Node {
    namespace: String,
    pub mac: String,
    pub v4: IpAddr,
    pub v6: IpAddr,
}

impl Node {
    /// Host `number` of the subnet `10.77.net.0/24`, with no interface but loopback.
    pub fn new(net: u8, number: u8) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let namespace = format!(
            "edgetrust-{}-{}",
            std::process::id(),
            COUNT.fetch_add(1, Ordering::Relaxed)
        );
        Command::new("ip")
            .args(["netns", "add", &namespace])
            .expect_stdout();
        let v4 = [10, 77, net, number].into();
        let v6 = format!("fd77:{net}::{number}").parse().unwrap();
        let node = Self {
            namespace,
            mac: format!("02:00:00:00:{net:02x}:{number:02x}"),
            v4,
            v6,
        };
        node.run("ip link set lo up");
        node
    }

    pub fn alone() -> Self {
        Self::new(0, 1)
    }

    /// A router with the bridge `br0`.
    pub fn gateway() -> Self {
        let gateway = Self::alone();
        gateway.run("ip link add name br0 type bridge");
        gateway.configure("br0", &gateway);
        gateway.run_in_namespace(|| {
            for family in ["ipv4/ip_forward", "ipv6/conf/all/forwarding"] {
                std::fs::write(format!("/proc/sys/net/{family}"), "1").unwrap();
            }
        });
        gateway
    }

    /// A device on the bridge's port `pNUMBER`.
    pub fn attach_device(&self, number: u8) -> Self {
        let device = Self::new(0, number);
        self.connect_host(&device, &format!("p{number}"));
        self.run(&format!("ip link set p{number} master br0"));
        wait_until("the link is up", || device.can_ping(self.v4));
        device
    }

    /// A server on a routed link, where devices are not watched.
    pub fn attach_uplink(&self) -> Self {
        let near = Self::new(1, 1);
        let server = Self::new(1, 2);
        self.connect_host(&server, "wan");
        self.configure("wan", &near);
        server
    }

    pub fn add_veth_pair(&self, near: &str, other: &Self, far: &str) {
        self.run(&format!(
            "ip link add name {near} up type veth peer name {far} netns {}",
            other.namespace
        ));
        other.run(&format!("ip link set {far} up"));
    }

    pub fn connect_host(&self, other: &Self, port: &str) {
        self.add_veth_pair(port, other, "eth0");
        other.configure("eth0", other);
        for (address, mark) in [(other.v4, '.'), (other.v6, ':')] {
            let address = address.to_string();
            other.run(&format!(
                "ip route add default via {}{mark}1",
                address.rsplit_once(mark).unwrap().0
            ));
        }
    }

    /// A routed link, by which `other` reaches 10.79.0.0/16.
    pub fn link(&self, other: &Self, number: u8) {
        self.add_veth_pair(&format!("site{number}"), other, "hub");
        self.run(&format!(
            "ip address add 10.78.{number}.1/24 dev site{number}"
        ));
        other.run(&format!("ip address add 10.78.{number}.2/24 dev hub"));
        other.run(&format!("ip route add 10.79.0.0/16 via 10.78.{number}.1"));
    }

    fn configure(&self, interface: &str, like: &Self) {
        self.run(&format!("ip link set {interface} address {} up", like.mac));
        self.run(&format!("ip address add {}/24 dev {interface}", like.v4));
        self.run(&format!(
            "ip address add {}/64 dev {interface} nodad",
            like.v6
        ));
    }

    pub fn command(&self, words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &self.namespace]).args(words);
        command
    }

    /// A command whose words are separated by spaces.
    pub fn parse_command(&self, line: &str) -> Command {
        self.command(line.split_whitespace())
    }

    pub fn run(&self, line: &str) -> String {
        self.parse_command(line).expect_stdout()
    }

    /// Sockets that `work` opens stay in this namespace.
    pub fn run_in_namespace<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let enter = || {
            let namespace = File::open(format!("/run/netns/{}", self.namespace)).unwrap();
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(enter).join().unwrap())
    }

    pub fn can_ping(&self, address: IpAddr) -> bool {
        self.parse_command(&format!("ping -c 1 -W 0.3 {address}"))
            .get_output()
            .status
            .success()
    }

    pub fn listen(&self, port: u16) -> TcpListener {
        self.run_in_namespace(|| TcpListener::bind(("::", port)).unwrap())
    }

    pub fn connect(&self, address: IpAddr, port: u16) -> Option<TcpStream> {
        self.run_in_namespace(|| {
            TcpStream::connect_timeout(&SocketAddr::new(address, port), Duration::from_millis(500))
                .ok()
        })
    }

    pub fn wait_for_port(&self, port: u16) {
        wait_until("the server listens", || {
            self.connect([127, 0, 0, 1].into(), port).is_some()
        });
    }

    pub fn bind_udp(&self, port: u16) -> UdpSocket {
        let socket = self.run_in_namespace(|| UdpSocket::bind((self.v4, port)).unwrap());
        socket
            .set_read_timeout(Some(Duration::from_millis(300)))
            .unwrap();
        socket
    }

    /// For sending frames that the kernel would not make.
    pub fn open_raw_socket(&self) -> pcap::Capture<pcap::Active> {
        self.run_in_namespace(|| pcap::Capture::from_device("eth0").unwrap().open().unwrap())
    }

    pub fn host(&self) -> Host {
        Host {
            mac: self.mac.parse().unwrap(),
            addr: self.v4.into(),
            port: 40_000,
            hop_limit: 64,
        }
    }

    /// The status and the body of a GET.
    pub fn get(&self, url: &str) -> (u16, String) {
        let text = super::decode_lossy(
            &self
                .parse_command("curl -sg --noproxy * -m 10 -w %{http_code}")
                .arg(url)
                .get_output()
                .stdout,
        );
        let (body, status) = text.split_at(text.len() - 3);
        (status.parse().unwrap(), body.into())
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        Command::new("ip")
            .args(["netns", "delete", &self.namespace])
            .get_output();
    }
}
