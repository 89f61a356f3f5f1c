//! All shards, and the scheduling of their queues.
//!
//! The queues are processed in turn, a few at a time, while the tracker fills the others. Which
//! queues a job gets depends only on the input, and never on the threads.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use crossbeam_channel::Receiver;
use rayon::prelude::*;

use super::device_state::DeviceState;
use super::queue::{Delivery, Queue};
use super::shard::Shard;
use super::sharding::get_shard_index;
use super::window::SlotTiming;
use crate::check::content::StreamBudget;
use crate::config::Config;
use crate::packet::PacketRef;
use crate::types::device_id::DeviceId;
use crate::types::time::Time;

/// Below this load, waking other threads costs more than it saves.
const MIN_PARALLEL_LOAD: usize = 2048;
/// From this load on, one thread would stall live capture.
const MAX_SERIAL_LOAD: usize = 1 << 19;
/// The average size of a queue when its turn comes.
const QUEUED_BYTES_PER_SHARD: usize = 24 << 10;
/// The bytes that are queued between two jobs. A tick starts a job at the first size.
const MIN_JOB_BYTES: usize = 64 << 10;
const MAX_JOB_BYTES: usize = 512 << 10;
/// A larger queue does not wait for its turn.
const MAX_QUEUE_BYTES: usize = 128 << 10;
/// The shards need a whole thread if one of this many packets has a payload to parse.
const PACKETS_PER_PAYLOAD: usize = 3;
/// The total size of partial messages, divided equally among the shards.
const MAX_BUFFERED_BYTES: usize = 64 << 20;
/// The limit on streams is this times `max-devices`, or times the second number if that is larger.
const STREAMS_PER_DEVICE: usize = 8;
const MIN_DEVICES_FOR_STREAM_LIMIT: usize = 4096;

/// The shards, and for some of them a queue to process.
struct Job {
    shards: Vec<Shard>,
    /// Sorted by the index of their shards.
    queues: Vec<(usize, Queue)>,
}

impl Job {
    fn iter_tasks(&mut self) -> impl Iterator<Item = (&mut Shard, &mut Queue)> {
        let mut shards = self.shards.iter_mut();
        let mut next_index = 0;
        self.queues.iter_mut().filter_map(move |(index, queue)| {
            let skipped_count = *index - std::mem::replace(&mut next_index, *index + 1);
            Some((shards.nth(skipped_count)?, queue))
        })
    }
}

#[derive(Default)]
pub(super) struct ShardSet {
    /// It is empty while a job runs.
    shards: Vec<Shard>,
    /// Indexed like `shards`.
    queues: Vec<Queue>,
    /// Empty queues, whose buffers are reused.
    spare_queues: Vec<Queue>,
    running_job: Option<Receiver<Job>>,
    /// Without a pool, everything runs on the caller's thread.
    pool: Option<Arc<rayon::ThreadPool>>,
    /// Whether the pool gets only the loads that would stall the caller.
    pub is_saving_cpu: bool,
    /// The budget that a new shard starts with.
    initial_budget: StreamBudget,
    logs_readings: bool,
    max_streams: usize,
    /// The bytes that were queued since the latest job started.
    new_bytes: usize,
    /// The payloads that were queued since [`Self::poll_idle_thread`].
    payload_count: usize,
    /// The index of the queue whose turn is next.
    cursor: usize,
}

impl ShardSet {
    pub fn new(pool: Option<Arc<rayon::ThreadPool>>) -> Self {
        Self {
            pool,
            ..Self::default()
        }
    }

    pub fn configure(&mut self, config: &Config, now: Time) {
        self.initial_budget
            .configure(&config.readings, &config.learning);
        self.max_streams =
            config.max_devices.max(MIN_DEVICES_FOR_STREAM_LIMIT) * STREAMS_PER_DEVICE;
        for shard in &mut self.shards {
            shard.configure(config, now);
        }
        self.divide_limits();
    }

    pub fn enable_reading_log(&mut self) {
        self.logs_readings = true;
        for shard in &mut self.shards {
            shard.reading_log = Some(Vec::new());
        }
    }

    pub fn get_state(&self, id: DeviceId) -> Option<&DeviceState> {
        self.get(get_shard_index(id))?.get(id)
    }

    pub fn get_or_insert_state(&mut self, id: DeviceId, now: Time) -> &mut DeviceState {
        self.get_shard(id).get_or_insert(id, now)
    }

    pub fn prefetch(&self, id: DeviceId) {
        if let Some(shard) = self.get(get_shard_index(id)) {
            shard.prefetch(id);
        }
    }

    /// Returns the shard of `id`, which is created if necessary.
    #[inline]
    pub fn get_shard(&mut self, id: DeviceId) -> &mut Shard {
        let index = get_shard_index(id);
        if self.shards.len() <= index {
            self.grow_to(index + 1);
        }
        &mut self.shards[index]
    }

    #[cold]
    fn grow_to(&mut self, min_count: usize) {
        self.finish_job();
        let shard_count = min_count.max(self.shards.len());
        self.queues.resize_with(shard_count, Queue::default);
        self.shards.resize_with(shard_count, || {
            Shard::new(self.initial_budget.clone(), self.logs_readings)
        });
        self.divide_limits();
    }

    fn divide_limits(&mut self) {
        let shard_count = self.shards.len();
        for shard in &mut self.shards {
            shard.budget.max_streams = self.max_streams / shard_count;
            shard.max_buffered_bytes = MAX_BUFFERED_BYTES / shard_count;
        }
    }

    /// Queues a packet. Unlike the methods that use the shards, it may be called while a job runs.
    #[inline]
    pub fn enqueue(&mut self, id: DeviceId, packet: PacketRef<'_>, time: Time, delivery: Delivery) {
        let index = get_shard_index(id);
        if self.queues.len() <= index {
            self.grow_to(index + 1);
        }
        self.payload_count += usize::from(delivery.has_parsed_payload());
        self.new_bytes += self.queues[index].push(id, packet, time, delivery);
    }

    /// Returns whether the `packet_count` packets since the previous call leave a thread idle. One
    /// thread tracks flows, and a second is enough to keep up with it in the shards.
    pub fn poll_idle_thread(&mut self, packet_count: usize) -> bool {
        let has_many_payloads =
            PACKETS_PER_PAYLOAD * std::mem::take(&mut self.payload_count) >= packet_count;
        let busy_count = 1 + usize::from(has_many_payloads);
        self.pool
            .as_ref()
            .is_some_and(|pool| pool.current_num_threads() > busy_count)
    }

    /// Whether [`Self::start_job`] is due. After a tick, the previous job has finished anyway.
    #[inline]
    pub fn is_job_due(&self, is_after_tick: bool) -> bool {
        self.new_bytes
            > if is_after_tick {
                MIN_JOB_BYTES
            } else {
                MAX_JOB_BYTES
            }
    }

    /// Starts processing as many queues as the new bytes would fill. [`Self::finish_job`] must be
    /// called before the shards are used again.
    pub fn start_job(&mut self, timing: SlotTiming) {
        self.finish_job();
        let mut job = Job {
            queues: self.take_due_queues(),
            shards: std::mem::take(&mut self.shards),
        };
        let Some(pool) = self.pool.as_ref().filter(|_| !self.is_saving_cpu) else {
            for (shard, queue) in job.iter_tasks() {
                shard.process_queue(queue, timing);
            }
            return self.reclaim(job);
        };
        let (sender, receiver) = crossbeam_channel::bounded(1);
        self.running_job = Some(receiver);
        pool.spawn(move || {
            let tasks = Vec::from_iter(job.iter_tasks())
                .into_par_iter()
                .with_max_len(1);
            tasks.for_each(|(shard, queue)| shard.process_queue(queue, timing));
            let _ = sender.send(job);
        });
    }

    /// Starts a job with the oldest third of the queues, to overlap with other work at a window's end.
    pub fn start_window_job(&mut self, timing: SlotTiming) {
        if self.estimate_load() >= MIN_PARALLEL_LOAD && self.queues.len() >= 3 {
            self.new_bytes = self.queues.len() / 3 * QUEUED_BYTES_PER_SHARD;
            self.start_job(timing);
        }
    }

    fn take_due_queues(&mut self) -> Vec<(usize, Queue)> {
        let queue_count = self.queues.len();
        let turn_count = std::mem::take(&mut self.new_bytes).div_ceil(QUEUED_BYTES_PER_SHARD);
        let mut due_queues = Vec::new();
        for (index, queue) in self.queues.iter_mut().enumerate() {
            let has_turn = (index + queue_count - self.cursor) % queue_count < turn_count;
            if has_turn && queue.len() > 0 || queue.bytes() > MAX_QUEUE_BYTES {
                let spare = self.spare_queues.pop().unwrap_or_default();
                due_queues.push((index, std::mem::replace(queue, spare)));
            }
        }
        self.cursor = (self.cursor + turn_count) % queue_count;
        due_queues
    }

    /// Waits for the running job, if there is one. A thread of the pool helps with it.
    pub fn finish_job(&mut self) {
        let Some(receiver) = self.running_job.take() else {
            return;
        };
        while receiver.is_empty()
            && let Some(result) = rayon::yield_now()
        {
            if result == rayon::Yield::Idle {
                std::thread::yield_now();
            }
        }
        self.reclaim(
            receiver
                .recv()
                .expect("a job that panics aborts the process"),
        );
    }

    fn reclaim(&mut self, job: Job) {
        self.shards = job.shards;
        self.spare_queues
            .extend(job.queues.into_iter().map(|(_, queue)| queue));
    }

    /// Estimates the work that remains in this window, in packets.
    pub fn estimate_load(&self) -> usize {
        let pairs = self.iter().zip(&self.queues);
        pairs
            .map(|(shard, queue)| shard.estimate_load() + queue.len())
            .sum()
    }

    /// Iterates over each shard and its queue.
    pub fn iter_queues(&mut self) -> impl Iterator<Item = (&mut Shard, &mut Queue)> {
        self.shards.iter_mut().zip(&mut self.queues)
    }

    /// Processes the queue that has the packets of `id`.
    pub fn process_queue(&mut self, id: DeviceId, timing: SlotTiming) {
        if let Some((shard, queue)) = self.iter_queues().nth(get_shard_index(id)) {
            shard.process_queue(queue, timing);
        }
    }

    /// Processes every queue, and runs `visit` on each shard while its states are in the cache.
    pub fn process_queues(&mut self, timing: SlotTiming, visit: impl Fn(&mut Shard) + Send + Sync) {
        let min_load = if self.is_saving_cpu {
            MAX_SERIAL_LOAD
        } else {
            MIN_PARALLEL_LOAD
        };
        let is_parallel = self.shards.len() > 1 && self.estimate_load() >= min_load;
        let process = |(shard, queue): (&mut Shard, &mut Queue)| {
            shard.process_queue(queue, timing);
            visit(shard);
        };
        match &self.pool {
            Some(pool) if is_parallel => pool.install(|| {
                let pairs = self.shards.par_iter_mut().zip(&mut self.queues);
                pairs.with_max_len(2).for_each(process);
            }),
            _ => self.iter_queues().for_each(process),
        }
        self.new_bytes = 0;
    }

    /// Frees the buffers of the queues, which must be empty.
    pub fn free_queues(&mut self) {
        self.queues.fill_with(Queue::default);
        self.spare_queues = Vec::new();
    }
}

impl Deref for ShardSet {
    type Target = [Shard];

    fn deref(&self) -> &[Shard] {
        debug_assert!(self.running_job.is_none(), "a job has the shards");
        &self.shards
    }
}

impl DerefMut for ShardSet {
    fn deref_mut(&mut self) -> &mut [Shard] {
        debug_assert!(self.running_job.is_none(), "a job has the shards");
        &mut self.shards
    }
}
