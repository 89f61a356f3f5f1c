//! Captures many Ethernet interfaces with one ring and one thread, so that a port of a bridge
//! needs no memory of its own.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use socket2::{SockFilter, Socket};

use super::kernel_filter::{Selection, build_filter};
use super::live::{
    BLOCK_TIMEOUT, BatchBuilder, BatchSender, CaptureThread, Source, wait_for_frames,
};
use crate::packet::{Direction, FrameMetadata, InterfaceId, LinkType, RingId};
use crate::platform::PacketRing;

const RING_BYTES: usize = 6 << 20;
const RING_ID: RingId = RingId {
    interface: None,
    direction: Direction::Unknown,
};

/// The engine's id for each kernel interface index.
type InterfaceIds = Arc<Mutex<BTreeMap<u32, InterfaceId>>>;

/// A capture that runs until it is dropped. Interfaces can be added and removed while it runs.
pub struct SharedCapture {
    /// A source with the decoding settings, which are the same for all interfaces.
    settings: Source,
    interface_ids: InterfaceIds,
    socket: Socket,
    thread: CaptureThread,
}

impl SharedCapture {
    /// Whether this target has the shared ring.
    pub const IS_SUPPORTED: bool = true;

    /// Starts a capture of no interfaces, with the decoding settings of `settings`.
    pub fn open(settings: &Source, sender: BatchSender) -> Result<Self> {
        let ring = PacketRing::open(
            RING_BYTES,
            BLOCK_TIMEOUT,
            &build_shared_filter(settings, &[]),
        )
        .with_context(|| format!("cannot capture on {}", settings.name))?;
        let socket = ring.clone_socket()?;
        let interface_ids = InterfaceIds::default();
        let worker_ids = interface_ids.clone();
        let builder = BatchBuilder::new(settings, sender);
        let thread = CaptureThread::spawn("the shared ring".into(), move |stop| {
            run_worker(ring, builder, &worker_ids, stop)
        })?;
        Ok(Self {
            settings: settings.clone(),
            interface_ids,
            socket,
            thread,
        })
    }

    /// Returns true if the capture is running with the decoding settings of `source`.
    pub fn supports(&self, source: &Source) -> bool {
        self.is_running()
            && self.settings.tunnel_peers == source.tunnel_peers
            && self.settings.readings == source.readings
    }

    /// Captures exactly `sources` from now on. Returns true if an interface was added.
    pub fn set_sources(&mut self, sources: &[Source]) -> Result<bool> {
        let ids: BTreeMap<_, _> = sources
            .iter()
            .map(|source| (source.index, source.port))
            .collect();
        let indices: Vec<u32> = ids.keys().copied().collect();
        let mut current = self
            .interface_ids
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let has_new_interface = indices.iter().any(|index| !current.contains_key(index));
        if ids != *current {
            self.socket
                .attach_filter(&build_shared_filter(&self.settings, &indices))
                .context("cannot replace the capture filter")?;
            *current = ids;
        }
        Ok(has_new_interface)
    }

    /// Returns whether the capture thread is alive.
    pub fn is_running(&self) -> bool {
        self.thread.is_running()
    }
}

fn build_shared_filter(settings: &Source, indices: &[u32]) -> Vec<SockFilter> {
    let has_tunnel_peers = !settings.tunnel_peers.is_empty();
    build_filter(
        Selection::Interfaces(indices),
        LinkType::ETHERNET,
        &settings.readings,
        has_tunnel_peers,
    )
}

fn run_worker(
    mut ring: PacketRing,
    mut builder: BatchBuilder,
    interface_ids: &InterfaceIds,
    stop: &OwnedFd,
) -> Result<()> {
    let mut is_busy = false;
    while wait_for_frames(stop, [ring.as_fd()])? {
        let mut batch = builder.start_batch(is_busy);
        let ids = interface_ids.lock().unwrap_or_else(PoisonError::into_inner);
        ring.read_block(|frame| {
            if let Some(&port) = ids.get(&frame.interface_index) {
                let metadata = FrameMetadata {
                    time: builder.to_uptime(frame.time),
                    link: LinkType::ETHERNET,
                    port,
                    direction: if frame.is_outgoing {
                        Direction::Out
                    } else {
                        Direction::In
                    },
                    length: frame.length,
                };
                builder.add_frame(&mut batch, metadata, frame.bytes);
            }
        })?;
        drop(ids);
        is_busy = builder.send_batch(RING_ID, batch, ring.take_drop_count()?);
    }
    Ok(())
}
