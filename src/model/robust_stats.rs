//! Statistics that tolerate a minority of outliers.

use wide::f32x8;

use crate::types::record::persist_struct;

/// Input buffer for a median. A peer sample fits in the inline capacity.
pub type Sample = smallvec::SmallVec<f32, 128>;

/// Ratio of σ to the median absolute deviation for normally distributed data.
const MAD_TO_SIGMA: f32 = 1.4826;

/// Returns the median of `values`, or zero if it is empty. May reorder `values`.
#[inline]
pub fn median(values: &mut [f32]) -> f32 {
    let middle = values.len() / 2;
    match values.len() {
        0 => 0.0,
        1..=32 => select_by_rank(values, middle),
        _ => *values.select_nth_unstable_by(middle, f32::total_cmp).1,
    }
}

/// Returns the same as [`median`], and is much faster if that equals `guess`.
#[inline]
pub fn update_median(values: &mut [f32], guess: f32) -> f32 {
    let mut below_count = 0;
    let mut equal_count = 0;
    for &value in values.iter() {
        below_count += u32::from(value < guess);
        equal_count += u32::from(value == guess);
    }
    if (below_count..below_count + equal_count).contains(&(values.len() as u32 / 2)) {
        guess
    } else {
        median(values)
    }
}

/// Returns the value that would be at `index` after sorting. Counting ranks in vector lanes has no
/// branches, and is faster than selection for short slices.
fn select_by_rank(values: &[f32], index: usize) -> f32 {
    let lowest = f32x8::splat(f32::MIN);
    let mut selected = lowest;
    for start in (0..values.len()).step_by(8) {
        let lanes = f32x8::from_array(std::array::from_fn(|lane| {
            values[(start + lane).min(values.len() - 1)]
        }));
        let mut ranks = f32x8::ZERO;
        for &other in values {
            ranks += f32x8::splat(other).simd_lt(lanes) & f32x8::ONE;
        }
        selected = selected.fast_max(
            ranks
                .simd_le(f32x8::splat(index as f32))
                .select(lanes, lowest),
        );
    }
    selected.to_array().into_iter().fold(f32::MIN, fast_max)
}

/// `f32::max` for an `a` that is not NaN. It compiles to one instruction instead of six.
#[inline]
pub fn fast_max(a: f32, b: f32) -> f32 {
    if b > a { b } else { a }
}

/// `f32::min` for an `a` that is not NaN.
#[inline]
pub fn fast_min(a: f32, b: f32) -> f32 {
    if b < a { b } else { a }
}

/// Robust location and scale of a population.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Spread {
    /// The location.
    pub median: f32,
    /// The median absolute deviation, scaled to be σ for normal data.
    pub sigma: f32,
}

impl Spread {
    /// Computes the median and the scaled median absolute deviation of `values`.
    pub fn of(values: impl IntoIterator<Item = f32>) -> Self {
        let mut spread = Self::default();
        spread.update(&mut Sample::from_iter(values));
        spread
    }

    /// Computes the spread of `values`, which it overwrites. It is faster if little has changed.
    pub fn update(&mut self, values: &mut [f32]) {
        self.median = update_median(values, self.median);
        for value in values.iter_mut() {
            *value = MAD_TO_SIGMA * (*value - self.median).abs();
        }
        self.sigma = update_median(values, self.sigma);
    }

    /// Returns the distance of `value` from the median in units of σ, with σ at least `floor`.
    pub fn distance(self, value: f32, floor: f32) -> f32 {
        (value - self.median).abs() / self.sigma.max(floor).max(f32::MIN_POSITIVE)
    }
}

/// Observed range of a quantity. The bounds decay towards recent values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Envelope {
    /// Lower bound.
    pub low: f32,
    /// Upper bound.
    pub high: f32,
}

persist_struct!(Envelope => EnvelopeRecord {
    low: f32,
    high: f32,
});

impl Default for Envelope {
    fn default() -> Self {
        Self {
            low: f32::MAX,
            high: f32::MIN,
        }
    }
}

impl Envelope {
    /// Extends the range to `value`. A bound that is not extended moves towards `value` by the
    /// fraction `decay_rate`.
    #[inline]
    pub fn include(&mut self, value: f32, decay_rate: f32) {
        self.low = if value < self.low {
            value
        } else {
            self.low + decay_rate * (value - self.low)
        };
        self.high = if value > self.high {
            value
        } else {
            self.high + decay_rate * (value - self.high)
        };
    }

    /// Whether `value` is within the bounds.
    #[inline]
    pub fn contains(self, value: f32) -> bool {
        (self.low..=self.high).contains(&value)
    }

    /// Returns the lower of both lower bounds, and the higher of both upper bounds.
    #[must_use]
    pub fn union(self, other: Self) -> Self {
        Self {
            low: fast_min(self.low, other.low),
            high: fast_max(self.high, other.high),
        }
    }

    /// Returns the distance of `value` outside the range, or zero.
    #[inline]
    pub fn excess(self, value: f32) -> f32 {
        (self.low - value).max(value - self.high).max(0.0)
    }

    /// Returns `high - low`, or zero for an empty range.
    pub fn width(self) -> f32 {
        (self.high - self.low).max(0.0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn median_equals_middle_of_sorted_values(mut halves in prop::collection::vec(-20_i8..20, 1..70)) {
            let mut values: Sample = halves.iter().map(|&half| f32::from(half) / 2.0).collect();
            halves.sort_unstable();
            let expected = f32::from(halves[halves.len() / 2]) / 2.0;
            prop_assert_eq!(median(&mut values), expected);
            for guess in values.clone() {
                prop_assert_eq!(update_median(&mut values, guess), expected);
            }
        }
    }

    #[test]
    fn spread_tolerates_forty_percent_outliers() {
        let spread = Spread::of([20.0, 21.0, 22.0, 23.0, 24.0, 25.0, 1e9, 1e9, 1e9, 1e9]);
        assert_eq!(
            spread,
            Spread {
                median: 25.0,
                sigma: 1.4826 * 5.0
            }
        );
    }
}
