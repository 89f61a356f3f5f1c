//! Opens and closes live captures, and passes their packets to the engine in time order.

use std::sync::PoisonError;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};

use crate::capture::{
    BLOCK_TIMEOUT, BatchSender, LiveCapture, MIN_REUSED_BATCH_PACKETS, Merger, SharedCapture,
    Source,
};
use crate::engine::{Engine, Target};
use crate::export::PacketBuffer;
use crate::packet::Batch;
use crate::platform::clock;
use crate::types::time::Time;

/// Packets are delayed by this long, so that all rings have delivered those of the same time.
const WATERMARK_DELAY: Duration = Duration::from_millis(2 * BLOCK_TIMEOUT.as_millis() as u64 + 5);
/// The maximum time between rounds while packets are queued. Each round starts with a cold cache,
/// so a few large rounds use a third less CPU than many small ones.
const MAX_ROUND_INTERVAL: Duration = Duration::from_millis(100);
const IDLE_ROUND_INTERVAL: Duration = Duration::from_millis(250);
/// When the queue is full, packets are dropped and counted.
const MAX_QUEUED_BATCHES: usize = 512;
/// A batch keeps its largest allocation, so spare batches above this count are freed.
const RETAINED_SPARE_BATCHES: usize = 2;
/// If the engine thread was not scheduled for this long, the capture threads may not have been.
const STALL_THRESHOLD: Duration = Duration::from_millis(700);
const REOPEN_INTERVAL: Duration = Duration::from_secs(1);

pub struct CaptureManager {
    captures: Vec<LiveCapture>,
    shared_capture: Option<SharedCapture>,
    shared_source_count: usize,
    sender: BatchSender,
    batches: Receiver<Batch>,
    spare_batches: Sender<Batch>,
    merger: Merger,
    packet_buffer: PacketBuffer,
    open_errors: Vec<String>,
    sources_updated_at: Option<Time>,
    last_round_at: Option<Time>,
    round_interval: Duration,
    dropped_count: u64,
    lag: Duration,
}

impl Default for CaptureManager {
    fn default() -> Self {
        let (batch_sender, batches) = crossbeam_channel::bounded(MAX_QUEUED_BATCHES);
        let (spare_batches, spare) = crossbeam_channel::bounded(MAX_QUEUED_BATCHES / 4);
        Self {
            captures: Vec::new(),
            shared_capture: None,
            shared_source_count: 0,
            sender: BatchSender {
                batches: batch_sender,
                spare,
                ring_counts: Default::default(),
            },
            batches,
            spare_batches,
            merger: Merger::default(),
            packet_buffer: PacketBuffer::default(),
            open_errors: Vec::new(),
            sources_updated_at: None,
            last_round_at: None,
            round_interval: BLOCK_TIMEOUT,
            dropped_count: 0,
            lag: Duration::ZERO,
        }
    }
}

impl CaptureManager {
    /// Opens and closes captures so that exactly `sources` are captured.
    pub fn set_sources(&mut self, engine: &mut Engine, sources: Vec<Source>) {
        let (shared_sources, mut sources): (Vec<_>, Vec<_>) =
            sources.into_iter().partition(|source| source.is_shared);
        let previous_count = self.captures.len();
        self.captures
            .retain(|capture| capture.is_running() && sources.contains(&capture.source));
        sources.retain(|source| {
            self.captures
                .iter()
                .all(|capture| capture.source != *source)
        });
        let mut has_changed = self.captures.len() != previous_count || !sources.is_empty();
        self.open_errors.clear();
        self.shared_source_count = shared_sources.len();
        match self.set_shared_sources(&shared_sources) {
            Ok(has_new_interface) => has_changed |= has_new_interface,
            Err(error) => self.open_errors.push(format!("{error:#}")),
        }
        for source in sources {
            match LiveCapture::open(source, self.sender.clone()) {
                Ok(capture) => self.captures.push(capture),
                Err(error) => self.open_errors.push(error.to_string()),
            }
        }
        let now = clock::get_uptime();
        // Responses may have been missed while a capture was being replaced.
        if has_changed && self.sources_updated_at.is_some() && self.open_errors.is_empty() {
            engine.record_capture_gap(now);
        }
        self.sources_updated_at = Some(now);
    }

    /// Returns true if a capture has failed, and it is time to open it again.
    pub fn is_reopen_due(&self, now: Time) -> bool {
        let has_failure = !self.open_errors.is_empty()
            || self.count_running() < self.captures.len() + self.shared_source_count;
        has_failure
            && self
                .sources_updated_at
                .is_none_or(|time| now.since(time) >= REOPEN_INTERVAL)
    }

    /// Returns the channel and the timeout that end the engine thread's wait. While packets are
    /// queued for the next round, further batches do not wake it.
    pub fn get_wakeup_condition(&self) -> (Receiver<Batch>, Duration) {
        if self.merger.is_empty() {
            return (self.batches.clone(), IDLE_ROUND_INTERVAL);
        }
        let next_round_at = self.last_round_at.unwrap_or_default() + self.round_interval;
        (
            crossbeam_channel::never(),
            next_round_at.since(clock::get_uptime()),
        )
    }

    /// Queues a batch that was received from the channel of [`Self::get_wakeup_condition`].
    pub fn add_batch(&mut self, batch: Batch) {
        self.merger.push(batch);
    }

    /// Runs one round: passes the packets before the watermark to `engine`, and advances its clock.
    /// The next round uses more threads only if this one takes half of its interval.
    pub fn process_batches(&mut self, engine: &mut Engine) {
        let now = clock::get_uptime();
        let watermark = now - WATERMARK_DELAY;
        self.detect_capture_gap(engine, now);
        if self.last_round_at.replace(now).is_none() {
            engine.advance(watermark);
        }
        engine.set_wall_clock(now, clock::get_wall_time());
        self.receive_batches();
        let device_count = engine.device_count();
        let mut oldest_time = now;
        let recycle_batch = |mut batch: Batch| {
            if batch.len() >= MIN_REUSED_BATCH_PACKETS {
                batch.clear();
                let _ = self.spare_batches.try_send(batch);
            }
        };
        self.merger.drain(
            watermark,
            |packets| {
                oldest_time = packets.first().map_or(now, |packet| packet.time);
                engine.handle(packets);
            },
            |batch| self.packet_buffer.push(batch, device_count, recycle_batch),
        );
        self.lag = now.since(oldest_time);
        engine.advance(watermark);
        engine.set_saving_cpu(clock::get_uptime().since(now) < self.round_interval / 2);
    }

    /// Returns a pcap file of the latest packets from and to `target`.
    pub fn extract_capture(&mut self, target: Target) -> Option<Vec<u8>> {
        let uptime = clock::get_uptime();
        let wall_time = clock::get_wall_time();
        self.packet_buffer
            .extract_capture(target, |time| wall_time - uptime.since(time))
    }

    pub fn get_dropped_count(&self) -> u64 {
        self.dropped_count
    }

    pub fn get_lag(&self) -> Duration {
        self.lag
    }

    pub fn get_open_errors(&self) -> &[String] {
        &self.open_errors
    }

    /// Returns the number of interfaces that are being captured.
    pub fn count_running(&self) -> usize {
        let running = self.captures.iter().filter(|capture| capture.is_running());
        match &self.shared_capture {
            Some(capture) if capture.is_running() => running.count() + self.shared_source_count,
            _ => running.count(),
        }
    }

    /// Returns true if an interface was added to the shared capture.
    fn set_shared_sources(&mut self, sources: &[Source]) -> anyhow::Result<bool> {
        let previous = self.shared_capture.take();
        let Some(first) = sources.first() else {
            return Ok(false);
        };
        let mut capture = match previous.filter(|capture| capture.supports(first)) {
            Some(capture) => capture,
            None => SharedCapture::open(first, self.sender.clone())?,
        };
        let has_new_interface = capture.set_sources(sources)?;
        self.shared_capture = Some(capture);
        Ok(has_new_interface)
    }

    fn detect_capture_gap(&mut self, engine: &mut Engine, now: Time) {
        let ring_counts = std::mem::take(
            &mut *self
                .sender
                .ring_counts
                .lock()
                .unwrap_or_else(PoisonError::into_inner),
        );
        for (ring, counts) in ring_counts {
            self.dropped_count += counts.dropped_count;
            engine.record_ring_counts(ring, counts, now);
        }
        let is_stalled = self
            .last_round_at
            .is_some_and(|time| now.since(time) > STALL_THRESHOLD)
            && self.batches.is_empty();
        if is_stalled {
            engine.record_capture_gap(now);
        }
    }

    fn receive_batches(&mut self) {
        // The interval doubles only if the queue would then still be at most half full.
        self.round_interval = if self.batches.len() < MAX_QUEUED_BATCHES / 4 {
            (2 * self.round_interval).min(MAX_ROUND_INTERVAL)
        } else {
            BLOCK_TIMEOUT
        };
        for batch in self.batches.try_iter().take(MAX_QUEUED_BATCHES) {
            self.merger.push(batch);
        }
        for _ in RETAINED_SPARE_BATCHES..self.sender.spare.len() {
            let _ = self.sender.spare.try_recv();
        }
    }
}
