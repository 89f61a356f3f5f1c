//! The stream filters, limits and counters that the devices of one shard share.

use crate::config;
use crate::model::filter_bank::FilterBank;
use crate::types::wildcard::Wildcard;

/// The shared state of one shard's streams.
#[derive(Clone, Default)]
pub struct StreamBudget {
    /// The FFT plan and its scratch buffer.
    pub bank: FilterBank,
    /// The number of streams in the shard.
    pub streams: usize,
    /// The limit of `streams`.
    pub max_streams: usize,
    /// The number of readings that the config does not exclude.
    pub readings: u64,
    /// The number of readings whose stream exceeded a limit.
    pub rejected_count: u64,
    pub(super) learning_readings: u32,
    include: Vec<Wildcard>,
    exclude: Vec<Wildcard>,
}

impl StreamBudget {
    /// Applies the filters and the learning period of the config.
    pub fn configure(&mut self, readings: &config::Readings, learning: &config::Learning) {
        let compile = |patterns: &[String]| {
            patterns
                .iter()
                .map(|pattern| Wildcard::new(pattern))
                .collect()
        };
        self.include = compile(&readings.include);
        self.exclude = compile(&readings.exclude);
        self.learning_readings = learning.readings;
    }

    pub(super) fn is_included(&self, label: &str) -> bool {
        let matches_any =
            |patterns: &[Wildcard]| patterns.iter().any(|pattern| pattern.matches(label));
        (self.include.is_empty() || matches_any(&self.include)) && !matches_any(&self.exclude)
    }
}
