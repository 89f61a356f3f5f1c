//! Detects industrial operations that a client has not used on a controller before, and sweeps of
//! its registers or units. They only alert, since stopping a plant is worse than most attacks on it.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::check::{Finding, Severity};
use crate::device::profile::{Endpoint, KnownOperation};
use crate::protocol::{Operation, OperationClass};
use crate::types::address::Addr;
use crate::types::finding_kind::FindingKind;
use crate::types::time::Time;

/// Reads and writes are learned without a finding while both sides are younger than this.
const LEARNING_TIME: Duration = Duration::from_secs(3600);
const MAX_OPERATIONS: usize = 32;
const MAX_REQUESTS: usize = 4096;
/// A sweep has this many consecutive requests, or units, that the client never sent before.
const MIN_SWEEP_REQUESTS: u32 = 100;
const MIN_SWEEP_UNITS: u32 = 32;
/// Every request of a poller's first cycle is new too, so a sweep must go on for longer than this.
const MAX_POLLING_CYCLE: Duration = Duration::from_secs(120);

/// The circumstances of one operation.
#[derive(Clone, Copy)]
pub struct OperationContext {
    pub client: Addr,
    pub server: Addr,
    /// How long the older of the two sides has been observed.
    pub observed_time: Duration,
}

/// Records `operation` on `endpoint`, and returns a finding if it is the first of its kind.
pub fn evaluate_operation(
    endpoint: &mut Endpoint,
    operation: &Operation,
    context: OperationContext,
) -> Option<Finding> {
    let operations = &mut endpoint.details.get_or_insert_default().operations;
    if operations
        .iter()
        .any(|known| known.code == operation.code && *known.name == *operation.name)
    {
        return None;
    }
    let is_learning = context.observed_time < LEARNING_TIME;
    let is_new_client = operations.is_empty();
    let is_reported = match operation.class {
        OperationClass::Read => is_new_client && !is_learning,
        OperationClass::Write => !is_learning,
        // These are never routine, so they are reported from the first packet on.
        OperationClass::Program | OperationClass::Control => true,
    };
    if operations.len() == MAX_OPERATIONS {
        operations.remove(0);
    }
    operations.push(KnownOperation {
        code: operation.code,
        name: operation.name.into(),
        is_accepted: !is_reported,
    });
    let OperationContext { client, server, .. } = context;
    let Operation {
        protocol,
        class,
        name,
        ..
    } = operation;
    let detail = if is_new_client && !is_learning {
        format!(
            "{client} is a new {protocol} client of {server}, with the {class} operation \"{name}\""
        )
    } else {
        format!("first {protocol} {class} operation \"{name}\" from {client} to {server}")
    };
    is_reported.then(|| Finding::new(FindingKind::NewOperation, Severity::Medium, detail))
}

/// The distinct requests of one client.
#[derive(Clone, Debug, Default)]
pub struct SweepDetector {
    requests: BTreeSet<u32>,
    /// The current run of new requests.
    run: Option<Run>,
    is_reported: bool,
}

#[derive(Clone, Copy, Debug)]
struct Run {
    start: Time,
    /// New requests add one, and repeated ones halve it.
    request_count: u32,
    unit_count: u32,
}

impl SweepDetector {
    /// Records a request to `server`. A poller repeats its requests; a sweep keeps sending new ones.
    pub fn record_request(
        &mut self,
        operation: &Operation,
        context: OperationContext,
        now: Time,
    ) -> Option<Finding> {
        let unit_key = context.server.fold_to_u64() ^ u64::from(operation.unit.unwrap_or(0)) << 48;
        let first_address = operation
            .addresses
            .as_ref()
            .map_or(0, |addresses| *addresses.start());
        let request_key = u64::from(first_address) << 16 | u64::from(operation.code);
        let hash =
            |key: u64, seed| xxhash_rust::xxh3::xxh3_64_with_seed(&key.to_le_bytes(), seed) as u32;
        if self.requests.len() >= MAX_REQUESTS {
            self.requests.pop_first();
            self.requests.pop_last();
        }
        if !self.requests.insert(hash(request_key, unit_key)) {
            self.run = self.run.filter(|run| run.request_count > 1).map(|run| Run {
                request_count: run.request_count / 2,
                ..run
            });
            return None;
        }
        let is_new_unit = self.requests.insert(hash(unit_key, 0));
        let run = self.run.get_or_insert(Run {
            start: now,
            request_count: 0,
            unit_count: 0,
        });
        run.request_count += 1;
        run.unit_count += u32::from(is_new_unit);
        let is_first_cycle =
            context.observed_time < LEARNING_TIME && now.since(run.start) < MAX_POLLING_CYCLE;
        if is_first_cycle
            || self.is_reported
            || run.request_count < MIN_SWEEP_REQUESTS && run.unit_count < MIN_SWEEP_UNITS
        {
            return None;
        }
        self.is_reported = true;
        let detail = format!(
            "a sweep of {} {} requests that {} never sent before, such as \"{}\" to {}, in {} s",
            run.request_count,
            operation.protocol,
            context.client,
            operation.name,
            context.server,
            now.secs_since(run.start).ceil().max(1.0)
        );
        Some(Finding::new(
            FindingKind::NewOperation,
            Severity::Medium,
            detail,
        ))
    }
}
