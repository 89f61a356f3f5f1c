//! A device's long-term record, which sets its trust base rate and its quarantine durations.

use std::time::Duration;

use crate::config;
use crate::model::beta::Beta;
use crate::types::record::persist_struct;
use crate::types::time::Time;

/// In each period, the `good` count is multiplied by 0.5 and the `bad` count by 0.9.
const DECAY_PERIOD: Duration = Duration::from_secs(86_400);
const CREDIT_INTERVAL: Duration = Duration::from_secs(3600);
/// Each recorded offense multiplies the quarantine duration by this.
const ESCALATION_FACTOR: f32 = 4.0;
const MIN_BASE_RATE: f32 = 0.55;

/// A device's decaying counts of good hours and offenses.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reputation {
    /// Hours without a high-severity finding (`good`), and offenses (`bad`).
    pub record: Beta,
    updated: Time,
}

impl Reputation {
    /// Creates an empty record.
    pub fn new(now: Time) -> Self {
        Self {
            record: Beta::default(),
            updated: now,
        }
    }

    /// Adds one to the `good` count, at most once per hour.
    #[inline]
    pub fn record_good_conduct(&mut self, now: Time) {
        if now >= self.updated + CREDIT_INTERVAL {
            self.apply_decay(now);
            self.record.record(true, 1.0);
        }
    }

    /// Records an offense, and returns the duration of its quarantine.
    pub fn record_offense(
        &mut self,
        config: &config::Quarantine,
        remote_record: Beta,
        now: Time,
    ) -> Duration {
        self.apply_decay(now);
        let factor =
            ESCALATION_FACTOR.powf((self.record.bad + remote_record.bad).round().min(12.0));
        self.record.record(false, 1.0);
        config.first_term.mul_f32(factor).min(config.max_term)
    }

    /// Removes the latest offense.
    pub fn remove_last_offense(&mut self) {
        self.record.bad = (self.record.bad - 1.0).max(0.0);
    }

    /// Suspends decay until `time`, the end of a quarantine and its probation.
    pub fn suspend_until(&mut self, time: Time) {
        self.updated = time;
    }

    /// Returns the base rate, which starts at 0.8. One offense weighs as much as five good hours.
    /// The rate has a floor, so that reputation alone never makes a device suspect.
    #[inline]
    pub fn get_base_rate(&self, remote_record: Beta) -> f32 {
        let Beta { good, bad } = self.record.merge(remote_record);
        MIN_BASE_RATE
            + (1.0 - MIN_BASE_RATE)
                * Beta {
                    good: good + 4.0,
                    bad: 5.0 * bad + 3.0,
                }
                .mean()
    }

    fn apply_decay(&mut self, now: Time) {
        self.record
            .age(now.since(self.updated).div_duration_f32(DECAY_PERIOD));
        self.updated = self.updated.max(now);
    }
}

persist_struct!(Reputation => ReputationRecord {
    record: Beta,
    updated: Time,
});

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn duration_escalates_to_limit_and_decays() {
        let config = config::Quarantine::default();
        let mut reputation = Reputation::default();
        let minutes: Vec<u64> = (0..6)
            .map(|_| {
                reputation
                    .record_offense(&config, Beta::default(), Time::ZERO)
                    .as_secs()
                    / 60
            })
            .collect();
        assert_eq!(minutes, [10, 40, 160, 640, 1440, 1440]);
        assert!(reputation.get_base_rate(Beta::default()) < 0.62);
        for hour in 1..=24 * 30 {
            reputation.record_good_conduct(Time::from_secs(hour * 3600));
        }
        assert!(reputation.get_base_rate(Beta::default()) > 0.9);
        assert_eq!(
            reputation.record_offense(&config, Beta::default(), Time::from_secs(30 * 86_400)),
            config.first_term
        );
    }
}
