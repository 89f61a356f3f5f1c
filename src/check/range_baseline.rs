//! The learned ranges of traffic features.
//!
//! After the learning period, a value outside its range starts an episode, and nothing is learned
//! from it until the episode has ended. The run-up to a finding is therefore part of its episode.

use crate::model::robust_stats::Envelope;
use crate::types::record::persist_struct;

/// An extreme that never recurs loses half of its weight in about 35,000 windows.
const DECAY_RATE: f32 = 2e-5;
/// An episode ends after this many active windows without a finding or a new extreme.
const QUIET_WINDOWS: u8 = 60;
/// A longer episode is split, so that a lasting change is learned after twice this many windows.
const MAX_EPISODE_WINDOWS: u16 = 360;

/// What a baseline may learn from a window, or from an episode by its worst window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum WindowClass {
    /// It is part of the learning period, and is learned at once.
    Learning,
    #[default]
    Normal,
    /// It has a finding. Its levels are learned once another episode has reached them too.
    Anomalous,
    /// It is learned only if an operator accepts it.
    Harmful,
}

/// The range of one feature.
#[derive(Clone, Copy, Debug, Default)]
pub struct RangeBaseline {
    pub usual: Envelope,
    /// The range of the earlier anomalous episodes.
    pending: Envelope,
    /// The range of the current episode's values outside `usual`.
    staged: Envelope,
}

persist_struct!(RangeBaseline => RangeBaselineRecord {
    usual: Envelope,
    pending: Envelope,
    ..RangeBaseline::default()
});

impl RangeBaseline {
    fn end_episode(&mut self, class: WindowClass) {
        let staged = std::mem::take(&mut self.staged);
        match class {
            WindowClass::Learning | WindowClass::Normal => self.usual = self.usual.union(staged),
            WindowClass::Anomalous => {
                self.usual = self.usual.union(Envelope {
                    low: staged.low.max(self.pending.low),
                    high: staged.high.min(self.pending.high),
                });
                self.pending = self.pending.union(staged);
            }
            WindowClass::Harmful => {}
        }
    }
}

/// The current episode of one check's features.
#[derive(Clone, Copy, Debug, Default)]
pub struct Episode {
    /// Zero between episodes.
    window_count: u16,
    quiet_window_count: u8,
    class: WindowClass,
}

persist_struct!(Episode => EpisodeRecord {
    window_count: u16,
    ..Episode::default()
});

impl Episode {
    /// Adds one window's `values` to their `baselines`.
    #[inline]
    pub fn add_window(
        &mut self,
        baselines: &mut [RangeBaseline],
        values: &[f32],
        class: WindowClass,
    ) {
        let mut is_quiet = class <= WindowClass::Normal;
        for (baseline, &value) in baselines.iter_mut().zip(values) {
            let is_usual = baseline.usual.contains(value);
            if class == WindowClass::Learning || class == WindowClass::Normal && is_usual {
                baseline.usual.include(value, DECAY_RATE);
            } else if !is_usual && !baseline.staged.contains(value) {
                baseline.staged.include(value, 0.0);
                is_quiet = false;
            }
        }
        if is_quiet && self.window_count == 0 {
            return;
        }
        self.class = self.class.max(class);
        self.window_count = self.window_count.saturating_add(1);
        self.quiet_window_count = if is_quiet {
            self.quiet_window_count + 1
        } else {
            0
        };
        let is_too_long = self.window_count >= MAX_EPISODE_WINDOWS && class != WindowClass::Harmful;
        if self.quiet_window_count >= QUIET_WINDOWS || is_too_long {
            self.end_as(self.class, baselines);
        }
    }

    /// Returns the usual range of `baseline`, with the extensions of an episode that has no finding.
    #[inline]
    pub fn get_provisional_range(&self, baseline: &RangeBaseline) -> Envelope {
        if self.class == WindowClass::Normal {
            baseline.usual.union(baseline.staged)
        } else {
            baseline.usual
        }
    }

    /// Ends the episode, and learns from it as from one of `class`.
    pub fn end_as(&mut self, class: WindowClass, baselines: &mut [RangeBaseline]) {
        *self = Self::default();
        for baseline in baselines {
            baseline.end_episode(class);
        }
    }

    /// Makes the current episode and the earlier anomalous ones usual.
    pub fn accept(&mut self, baselines: &mut [RangeBaseline]) {
        self.end_as(WindowClass::Normal, baselines);
        for baseline in baselines {
            baseline.usual = baseline.usual.union(std::mem::take(&mut baseline.pending));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::WindowClass::{Anomalous, Harmful, Learning, Normal};
    use super::*;

    /// Returns the upper bound after learning 20, then `runs` of windows, then a quiet period.
    fn learn_upper_bound(runs: &[(f32, WindowClass, u16)]) -> f32 {
        let mut baselines = [RangeBaseline::default()];
        let mut episode = Episode::default();
        for &(value, class, count) in [&[(20.0, Learning, 30)], runs, &[QUIET]].concat().iter() {
            for _ in 0..count {
                episode.add_window(&mut baselines, &[value], class);
            }
        }
        baselines[0].usual.high.round()
    }

    const QUIET: (f32, WindowClass, u16) = (20.0, Normal, QUIET_WINDOWS as u16);

    #[test]
    fn extension_without_finding_is_learned() {
        assert_eq!(learn_upper_bound(&[(30.0, Normal, 1)]), 30.0);
    }

    #[test]
    fn run_up_and_flood_are_not_learned() {
        for class in [Anomalous, Harmful] {
            let runs = [(30.0, Normal, 5), (45.0, Normal, 5), (1e5, class, 300)];
            assert_eq!(learn_upper_bound(&runs), 20.0, "{class:?}");
        }
    }

    #[test]
    fn recurring_anomaly_is_learned_up_to_its_second_highest_level() {
        let runs = [(1e5, Anomalous, 3), QUIET, (100.0, Anomalous, 3)];
        assert_eq!(learn_upper_bound(&runs), 100.0);
    }

    #[test]
    fn lasting_change_is_learned_unless_harmful() {
        let count = 2 * MAX_EPISODE_WINDOWS;
        assert_eq!(learn_upper_bound(&[(100.0, Anomalous, count)]), 100.0);
        assert_eq!(learn_upper_bound(&[(100.0, Harmful, count)]), 20.0);
    }

    #[test]
    fn accept_learns_a_harmful_episode() {
        let mut baselines = [RangeBaseline::default()];
        let mut episode = Episode::default();
        episode.add_window(&mut baselines, &[20.0], Learning);
        episode.add_window(&mut baselines, &[500.0], Harmful);
        episode.accept(&mut baselines);
        assert_eq!(baselines[0].usual.high, 500.0);
    }
}
