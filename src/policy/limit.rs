//! The limit on automatic quarantines, which bounds the damage that a faulty check can do.

use super::Subject;
use crate::types::containment::ContainmentTable;
use crate::types::time::Time;

/// This many devices may always be quarantined automatically.
const MIN_QUARANTINE_LIMIT: usize = 5;

/// Senior devices and recent ones are limited separately, so that new MACs cannot exhaust the limit.
#[derive(Default)]
pub struct QuarantineLimit {
    /// The number of established devices, cached for the second `counted_at`.
    established_count: usize,
    counted_at: u64,
    /// How often the limit has prevented a quarantine.
    pub exceeded_count: u64,
    /// When it last did.
    pub last_exceeded: Option<Time>,
}

impl QuarantineLimit {
    /// Returns `Err` with the reason if quarantining `subject` would exceed the limit.
    pub(super) fn check(
        &mut self,
        containments: &ContainmentTable,
        subject: &Subject<'_>,
    ) -> Result<(), String> {
        let count = containments
            .count_automatic_quarantines(subject.devices.is_senior(subject.device, subject.now));
        if count < MIN_QUARANTINE_LIMIT {
            return Ok(());
        }
        if self.counted_at != subject.now.secs() {
            self.counted_at = subject.now.secs();
            self.established_count = subject
                .devices
                .iter()
                .filter(|device| device.primary_id.is_none() && device.is_established())
                .count();
        }
        let established_count = self.established_count;
        let percent = subject.config.quarantine.max_percent;
        if count < (established_count as f64 * percent / 100.0 + 1e-9) as usize || percent >= 100.0
        {
            return Ok(());
        }
        self.exceeded_count += 1;
        self.last_exceeded = Some(subject.now);
        Err(format!(
            "{count} devices are quarantined already, which is the limit \
             ({percent}% of {established_count}, or {MIN_QUARANTINE_LIMIT})"
        ))
    }
}
