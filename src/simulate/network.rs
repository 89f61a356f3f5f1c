//! The simulated link: its frames in time order, and the devices that its firewall blocks.

use std::ops::Range;
use std::time::Duration;

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::firewall::Firewall;
use super::frames::{self, Host, TransportPayload};
use super::mobile::{Link, MobileNetwork};
use crate::packet::TcpFlags;

use crate::types::time::Time;

/// The default router.
pub const ROUTER: Host = Host::numbered(1);
/// The broker and general server.
pub const SERVER: Host = Host::numbered(2);
/// Delay between a request and its reply.
pub const LATENCY: Duration = Duration::from_micros(900);
/// The GTP-U endpoints, for scenarios whose devices are subscribers.
const BASE_STATION: Host = Host::numbered(3);
const CORE: Host = Host::numbered(4);

/// The link state and the random number generator of a simulation.
pub struct Network {
    /// Source of all randomness.
    pub rng: Pcg64Mcg,
    /// The frames that it drops are still captured.
    pub firewall: Firewall,
    /// The periods in which nothing reaches a remote host.
    pub outages: Vec<Range<Time>>,
    /// Whether frames from the router and the server are missing from the capture.
    pub one_way: bool,
    /// Whether all packets are encapsulated in GTP-U.
    pub tunnelled: bool,
    /// How the devices are connected.
    pub link: Link,
    mobile: MobileNetwork,
    frames: Vec<(Time, Range<usize>)>,
    bytes: Vec<u8>,
    spare: Vec<u8>,
}

impl Network {
    /// Creates an idle link.
    pub fn new(seed: u64) -> Self {
        let rng = Pcg64Mcg::seed_from_u64(seed);
        Self {
            rng,
            firewall: Firewall::default(),
            outages: Vec::new(),
            one_way: false,
            tunnelled: false,
            link: Link::default(),
            mobile: MobileNetwork::default(),
            frames: Vec::new(),
            bytes: Vec::new(),
            spare: Vec::new(),
        }
    }

    /// Queues a frame, and returns whether it is delivered. A blocked frame is still captured.
    pub fn send(
        &mut self,
        time: Time,
        from: Host,
        to: Host,
        payload: TransportPayload<'_>,
    ) -> bool {
        let is_lost =
            !to.addr.is_private() && self.outages.iter().any(|outage| outage.contains(&time));
        let is_delivered = self.firewall.filter_packet(time, from, to, payload) && !is_lost;
        let start = self.bytes.len();
        let uplink = from.mac != ROUTER.mac && from.mac != SERVER.mac;
        match (self.tunnelled, uplink) {
            (_, false) if self.one_way => return true,
            _ if self.link != Link::Ethernet => {
                for frame in self
                    .mobile
                    .build_frames(self.link, time, uplink, (from, to, payload))
                {
                    self.frames
                        .push((time, self.bytes.len()..self.bytes.len() + frame.len()));
                    self.bytes.extend(frame);
                }
                return is_delivered;
            }
            (false, _) => frames::build(&mut self.bytes, from, to, payload),
            (true, true) => frames::build_in_gtp(
                &mut self.bytes,
                (BASE_STATION, CORE),
                from.mac.bits() as u32,
                true,
                (from, to, payload),
            ),
            (true, false) => frames::build_in_gtp(
                &mut self.bytes,
                (CORE, BASE_STATION),
                to.mac.bits() as u32,
                false,
                (from, to, payload),
            ),
        }
        self.frames.push((time, start..self.bytes.len()));
        is_delivered
    }

    /// Sends `request`, and `reply` if the request gets through.
    pub fn exchange(
        &mut self,
        time: Time,
        from: Host,
        to: Host,
        request: TransportPayload<'_>,
        reply: TransportPayload<'_>,
    ) -> bool {
        self.send(time, from, to, request) && self.send(time + LATENCY, to, from, reply)
    }

    /// Broadcasts a neighbour query for `owner`, which replies if `alive` is true.
    pub fn resolve(&mut self, time: Time, from: Host, owner: Host, alive: bool) {
        if self.send(
            time,
            from,
            Host::BROADCAST.at(owner.addr),
            TransportPayload::NeighborQuery,
        ) && alive
        {
            self.send(time + LATENCY, owner, from, TransportPayload::NeighborReply);
        }
    }

    /// Returns true with the given `probability`.
    pub fn sample_bool(&mut self, probability: f64) -> bool {
        self.rng.random_bool(probability)
    }

    /// Returns a standard normal sample.
    pub fn sample_normal(&mut self) -> f32 {
        self.rng.sample(rand_distr::StandardNormal)
    }

    /// Returns `host` with a random ephemeral port.
    pub fn assign_ephemeral_port(&mut self, host: Host) -> Host {
        host.with_port(self.rng.random_range(32_768..61_000))
    }

    /// Returns whether no frame is queued.
    pub fn is_idle(&self) -> bool {
        self.frames.is_empty()
    }

    /// Passes the frames up to `until` to `tap`, in time order.
    pub fn drain(&mut self, until: Time, mut tap: impl FnMut(Time, &[u8])) {
        self.frames.sort_by_key(|(time, _)| *time);
        let due = self.frames.partition_point(|(time, _)| *time <= until);
        for (time, range) in self.frames.drain(..due) {
            tap(time, &self.bytes[range]);
        }
        self.spare.clear();
        for (_, range) in &mut self.frames {
            self.spare.extend_from_slice(&self.bytes[range.clone()]);
            *range = self.spare.len() - range.len()..self.spare.len();
        }
        std::mem::swap(&mut self.bytes, &mut self.spare);
    }
}

/// A TCP connection.
pub struct Connection {
    endpoints: [Host; 2],
    next: [u32; 2],
}

impl Connection {
    /// Performs the handshake. Returns `None` if the SYN is not delivered.
    pub fn open(net: &mut Network, time: Time, client: Host, server: Host) -> Option<Self> {
        let client = net.assign_ephemeral_port(client);
        let [client_seq, server_seq] = net.rng.random::<[u32; 2]>();
        let syn = TransportPayload::bare(TcpFlags::SYN, client_seq, 0);
        let syn_ack =
            TransportPayload::bare(TcpFlags::SYN_ACK, server_seq, client_seq.wrapping_add(1));
        net.exchange(time, client, server, syn, syn_ack).then(|| {
            let mut connection = Self {
                endpoints: [client, server],
                next: [client_seq, server_seq].map(|seq| seq.wrapping_add(1)),
            };
            connection.send_segment(net, time + 2 * LATENCY, 0, TcpFlags::ACK, &[]);
            connection
        })
    }

    /// The client sends `request`, and the server answers with `reply`, which may be a bare ACK.
    pub fn send_request(
        &mut self,
        net: &mut Network,
        time: Time,
        request: &[u8],
        reply: &[u8],
    ) -> bool {
        self.send_data(net, time, 0, request) && self.send_data(net, time + LATENCY, 1, reply)
    }

    /// Sends `payload` from `side`: 0 for the client, 1 for the server.
    pub fn send_data(
        &mut self,
        net: &mut Network,
        time: Time,
        side: usize,
        payload: &[u8],
    ) -> bool {
        self.send_segment(
            net,
            time,
            side,
            if payload.is_empty() {
                TcpFlags::ACK
            } else {
                TcpFlags::PUSH_ACK
            },
            payload,
        )
    }

    /// Closes the connection from the client side.
    pub fn close(mut self, net: &mut Network, time: Time) {
        self.send_segment(net, time, 0, TcpFlags::FIN_ACK, &[]);
        self.send_segment(net, time + LATENCY, 1, TcpFlags::FIN_ACK, &[]);
        self.send_segment(net, time + 2 * LATENCY, 0, TcpFlags::ACK, &[]);
    }

    fn send_segment(
        &mut self,
        net: &mut Network,
        time: Time,
        side: usize,
        flags: TcpFlags,
        payload: &[u8],
    ) -> bool {
        let segment = TransportPayload::Tcp {
            flags,
            seq: self.next[side],
            ack: self.next[1 - side],
            payload,
        };
        self.next[side] = self.next[side]
            .wrapping_add(payload.len() as u32 + u32::from(flags.has(TcpFlags::FIN)));
        net.send(
            time,
            self.endpoints[side],
            self.endpoints[1 - side],
            segment,
        )
    }
}
