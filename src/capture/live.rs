//! Captures one interface through libpcap, on a thread that never blocks on the rest of the agent.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use crossbeam_channel::{Receiver, Sender};
use pcap::{Active, Capture};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

use super::kernel_filter::{MAX_FRAME_BYTES, Selection, build_filter};
use crate::packet::{
    Batch, Decoder, Direction, FrameMetadata, InterfaceId, LinkType, RingCounts, RingId,
};
use crate::platform::clock;
use crate::protocol::SnapPolicy;
use crate::types::address::Subnet;
use crate::types::time::Time;

/// Maximum delay before the kernel delivers a block of packets.
pub const BLOCK_TIMEOUT: Duration = Duration::from_millis(20);
const INCOMING_RING_BYTES: i32 = 4 << 20;
const OUTGOING_RING_BYTES: i32 = 2 << 20;
/// Minimum packet count of a batch whose buffer is reused. A batch is one block of the ring.
pub const MIN_REUSED_BATCH_PACKETS: usize = 256;
const MAX_BATCH_PACKETS: usize = 4096;
/// Maximum delay of a mirror port's second copy of a frame.
const DUPLICATE_WINDOW: Duration = Duration::from_millis(2);
const DUPLICATE_CACHE_SIZE: usize = 4096;
/// An older timestamp means that the wall clock has just been set.
const MAX_FRAME_AGE: Duration = Duration::from_secs(30);

/// The channel ends that all capture threads share.
#[derive(Clone)]
pub struct BatchSender {
    /// Receives the captured batches.
    pub batches: Sender<Batch>,
    /// Supplies empty batches for reuse.
    pub spare: Receiver<Batch>,
    /// Each ring's packets since the engine thread last took the counts.
    pub ring_counts: Arc<Mutex<BTreeMap<RingId, RingCounts>>>,
}

/// The settings of one live capture.
#[derive(Clone, PartialEq)]
pub struct Source {
    /// Interface name.
    pub name: String,
    /// Kernel interface index.
    pub index: u32,
    /// Id that the engine uses for the interface.
    pub port: InterfaceId,
    /// Whether the interface is a mirror port.
    pub mirror: bool,
    /// Whether the interface is captured through the [`super::SharedCapture`].
    pub is_shared: bool,
    /// Endpoints whose tunnels are decapsulated.
    pub tunnel_peers: Vec<Subnet>,
    /// The ports whose payloads are parsed.
    pub readings: crate::config::Readings,
}

/// A capture that runs until it is dropped, or its interface goes away.
pub struct LiveCapture {
    /// The settings that it was opened with.
    pub source: Source,
    thread: CaptureThread,
}

impl LiveCapture {
    /// Opens the interface and starts the capture thread.
    pub fn open(source: Source, sender: BatchSender) -> Result<Self> {
        // One ring per direction is the only way to distinguish received from sent packets.
        let directions = if source.mirror {
            &[Direction::Unknown][..]
        } else {
            &[Direction::In, Direction::Out]
        };
        let rings = directions
            .iter()
            .map(|&direction| Ring::open(&source, direction))
            .collect::<Result<Vec<_>>>()?;
        let worker = CaptureWorker {
            builder: BatchBuilder::new(&source, sender),
            source: source.clone(),
            recent: vec![
                Default::default();
                if source.mirror {
                    DUPLICATE_CACHE_SIZE
                } else {
                    0
                }
            ],
        };
        let thread =
            CaptureThread::spawn(source.name.clone(), move |stop| worker.run(rings, stop))?;
        Ok(Self { source, thread })
    }

    /// Fails if the interface cannot be captured.
    pub fn probe(name: &str) -> Result<()> {
        open_capture(name, Direction::Out).map(drop)
    }

    /// Returns whether the capture thread is alive.
    pub fn is_running(&self) -> bool {
        self.thread.is_running()
    }
}

/// A thread that is told to stop when this handle is dropped.
pub(super) struct CaptureThread {
    stop: Arc<OwnedFd>,
    handle: JoinHandle<()>,
}

impl CaptureThread {
    /// Runs `work`, which must pass its argument to [`wait_for_frames`].
    pub fn spawn(
        name: String,
        work: impl FnOnce(&OwnedFd) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let stop = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
        let signal = stop.clone();
        let run = move || {
            if let Err(error) = work(&signal) {
                tracing::warn!("capture on {name} has stopped: {error}; it will be reopened");
            }
        };
        let handle = std::thread::Builder::new()
            .name("capture".into())
            .spawn(run)?;
        Ok(Self { stop, handle })
    }

    pub fn is_running(&self) -> bool {
        !self.handle.is_finished()
    }
}

impl Drop for CaptureThread {
    fn drop(&mut self) {
        let _ = rustix::io::write(&self.stop, &1_u64.to_ne_bytes());
    }
}

/// Blocks until one of `sockets` has frames. Returns false once `stop` is signaled.
pub(super) fn wait_for_frames<'a>(
    stop: &'a OwnedFd,
    sockets: impl IntoIterator<Item = BorrowedFd<'a>>,
) -> Result<bool> {
    let mut poll_fds: Vec<PollFd<'_>> = std::iter::once(stop.as_fd())
        .chain(sockets)
        .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
        .collect();
    rustix::io::retry_on_intr(|| poll(&mut poll_fds, None))?;
    if !poll_fds[0].revents().is_empty() {
        return Ok(false);
    }
    let failures = PollFlags::ERR | PollFlags::HUP | PollFlags::NVAL;
    let has_failed = poll_fds.iter().any(|fd| fd.revents().intersects(failures));
    ensure!(!has_failed, "the interface went down");
    Ok(true)
}

/// Decodes captured frames into batches, and sends those to the engine thread.
pub(super) struct BatchBuilder {
    decoder: Decoder,
    snap_policy: SnapPolicy,
    sender: BatchSender,
    /// Both clocks at the start of the current batch.
    uptime: Time,
    wall_time: Time,
}

impl BatchBuilder {
    pub fn new(source: &Source, sender: BatchSender) -> Self {
        Self {
            decoder: Decoder::new(source.tunnel_peers.clone()),
            snap_policy: SnapPolicy::new(&source.readings),
            sender,
            uptime: Time::ZERO,
            wall_time: Time::ZERO,
        }
    }

    /// Returns an empty batch. Only a busy ring gets a recycled one, whose buffers are large.
    pub fn start_batch(&mut self, is_busy: bool) -> Batch {
        self.uptime = clock::get_uptime();
        self.wall_time = clock::get_wall_time();
        if is_busy {
            self.sender.spare.try_recv().unwrap_or_default()
        } else {
            Batch::default()
        }
    }

    /// Converts a frame's Unix timestamp to the clock of the live engine.
    #[inline]
    pub fn to_uptime(&self, timestamp: Time) -> Time {
        let age = self.wall_time.since(timestamp);
        if age < MAX_FRAME_AGE {
            self.uptime - age
        } else {
            self.uptime
        }
    }

    #[inline]
    pub fn add_frame(&mut self, batch: &mut Batch, metadata: FrameMetadata, frame: &[u8]) {
        batch.decode_truncated(&mut self.decoder, metadata, frame, |packet, payload| {
            self.snap_policy.get_snap_length(packet, payload)
        });
    }

    /// Sends `batch` without blocking, and counts lost packets. Returns true if the ring is busy.
    pub fn send_batch(&self, ring: RingId, batch: Batch, kernel_drop_count: u32) -> bool {
        let packet_count = batch.len();
        let is_sent = packet_count == 0 || self.sender.batches.try_send(batch).is_ok();
        let mut ring_counts = self
            .sender
            .ring_counts
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let counts = ring_counts.entry(ring).or_default();
        counts.dropped_count += u64::from(kernel_drop_count);
        if is_sent {
            counts.captured_count += packet_count as u64;
        } else {
            counts.dropped_count += packet_count as u64;
        }
        packet_count >= MIN_REUSED_BATCH_PACKETS
    }
}

struct Ring {
    capture: Capture<Active>,
    direction: Direction,
    link: LinkType,
    /// libpcap's cumulative count, which wraps.
    drop_count: u32,
    is_busy: bool,
}

impl Ring {
    fn open(source: &Source, direction: Direction) -> Result<Self> {
        let capture = open_capture(&source.name, direction)?;
        let link = LinkType(capture.get_datalink().0 as u16);
        let has_tunnel_peers = !source.tunnel_peers.is_empty();
        let filter = build_filter(
            Selection::Direction(direction),
            link,
            &source.readings,
            has_tunnel_peers,
        );
        socket2::SockRef::from(&capture)
            .attach_filter(&filter)
            .map_err(|error| {
                anyhow!(
                    "cannot attach the capture filter on {}: {error}",
                    source.name
                )
            })?;
        Ok(Self {
            capture,
            direction,
            link,
            drop_count: 0,
            is_busy: false,
        })
    }
}

fn open_capture(name: &str, direction: Direction) -> Result<Capture<Active>> {
    let (ring_bytes, pcap_direction) = match direction {
        Direction::Out => (OUTGOING_RING_BYTES, pcap::Direction::Out),
        _ => (INCOMING_RING_BYTES, pcap::Direction::In),
    };
    let open = || {
        let capture = Capture::from_device(name)?
            .promisc(direction == Direction::Unknown)
            .snaplen(MAX_FRAME_BYTES as i32)
            .buffer_size(ring_bytes)
            .timeout(BLOCK_TIMEOUT.as_millis() as i32)
            .open()?
            .setnonblock()?;
        capture.direction(pcap_direction)?;
        Ok::<_, pcap::Error>(capture)
    };
    // libpcap reports the cause only as text.
    open().map_err(|error| match error.to_string() {
        text if text.to_lowercase().contains("permi") => {
            anyhow!("no permission to capture on {name}; run as root, or with CAP_NET_RAW and CAP_NET_ADMIN")
        }
        text => anyhow!("cannot capture on {name}: {text}"),
    })
}

struct CaptureWorker {
    builder: BatchBuilder,
    source: Source,
    /// On a mirror port: hashes of the latest frames, and their times.
    recent: Vec<(u64, Time)>,
}

impl CaptureWorker {
    fn run(mut self, mut rings: Vec<Ring>, stop: &OwnedFd) -> Result<()> {
        let mut has_warned = false;
        while wait_for_frames(stop, rings.iter().map(|ring| ring.capture.as_fd()))? {
            for ring in &mut rings {
                self.read_ring(ring)?;
            }
            if !has_warned && let Some(link) = self.builder.decoder.iter_unsupported_links().next()
            {
                has_warned = true;
                tracing::warn!(
                    "{} has link type {link}, which is not supported: its frames are counted, but belong to no device",
                    self.source.name
                );
            }
        }
        Ok(())
    }

    fn read_ring(&mut self, ring: &mut Ring) -> Result<()> {
        let mut batch = self.builder.start_batch(ring.is_busy);
        let mut handle_packet = |packet: pcap::Packet<'_>| {
            let timestamp = packet.header.ts;
            let micros = timestamp.tv_sec as u64 * 1_000_000 + timestamp.tv_usec as u64;
            let time = self.builder.to_uptime(Time::from_micros(micros));
            if self.recent.is_empty() || !is_duplicate(&mut self.recent, packet.data, time) {
                let metadata = FrameMetadata {
                    time,
                    link: ring.link,
                    port: self.source.port,
                    direction: ring.direction,
                    length: packet.header.len,
                };
                self.builder.add_frame(&mut batch, metadata, packet.data);
            }
        };
        ring.capture
            .dispatch(Some(MAX_BATCH_PACKETS), &mut handle_packet)?;
        if batch.is_empty() {
            ring.is_busy = false;
            return Ok(());
        }
        let drop_count = ring.capture.stats()?.dropped;
        let id = RingId {
            interface: Some(self.source.port),
            direction: ring.direction,
        };
        ring.is_busy = self
            .builder
            .send_batch(id, batch, drop_count.wrapping_sub(ring.drop_count));
        ring.drop_count = drop_count;
        Ok(())
    }
}

/// Returns whether `frame` is a second copy. A switch that mirrors both directions delivers a frame
/// on ingress and again on egress, possibly with another VLAN tag.
fn is_duplicate(recent: &mut [(u64, Time)], frame: &[u8], time: Time) -> bool {
    let (addresses, rest) = frame.split_at(frame.len().min(12));
    let rest = if rest.starts_with(&[0x81, 0]) {
        rest.get(4..).unwrap_or(rest)
    } else {
        rest
    };
    let hash = xxhash_rust::xxh3::xxh3_64_with_seed(
        &rest[..rest.len().min(128)],
        xxhash_rust::xxh3::xxh3_64(addresses),
    );
    let slot = &mut recent[hash as usize % recent.len()];
    let is_duplicate = slot.0 == hash && time.since(slot.1) < DUPLICATE_WINDOW;
    *slot = if is_duplicate {
        Default::default()
    } else {
        (hash, time)
    };
    is_duplicate
}
