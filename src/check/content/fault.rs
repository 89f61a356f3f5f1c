//! Raw values that are not what they seem: error values, and negative numbers in unsigned words.

use super::stream::{Origin, Stream};
use crate::check::{Finding, Severity};
use crate::model::filter_bank::WINDOW;
use crate::model::robust_stats::fast_min;
use crate::protocol::quantity::{self, Conversion};
use crate::types::finding_kind::FindingKind;
use crate::types::text::format_number;

/// The number of values of a 16-bit word.
const WORD_RANGE: f32 = 65_536.0;
/// A register is signed if that makes its change smaller than this.
const MAX_REGISTER_CHANGE: f32 = WORD_RANGE / 4.0;
/// The same limit for other streams, which are rarely raw words.
const MAX_WRAPPED_CHANGE: f32 = 256.0;
/// An error value is a real reading unless it is this many tolerances from the previous one.
const MIN_FAULT_TOLERANCES: f32 = 3.0;
/// A fault is reported when this many of the latest eight values are error values.
const MIN_FAULT_COUNT: u32 = 3;

impl Stream {
    /// Returns the reading that `raw_value` stands for, or `None` for an error value.
    #[inline]
    pub(super) fn decode_value(&mut self, raw_value: f32) -> Option<f32> {
        let is_ordinary = (raw_value - self.latest()).abs()
            <= fast_min(self.baseline.step_threshold, MAX_REGISTER_CHANGE)
            && self.fault_bits == 0
            && self.count as usize >= WINDOW;
        if is_ordinary || self.is_unconstrained {
            return Some(raw_value);
        }
        self.decode_unusual_value(raw_value)
    }

    #[cold]
    fn decode_unusual_value(&mut self, raw_value: f32) -> Option<f32> {
        let value = self.unwrap_word(raw_value);
        let is_fault = self.is_fault(raw_value, value);
        self.fault_bits = self.fault_bits << 1 | u8::from(is_fault);
        if is_fault {
            self.fault_value = raw_value;
            return None;
        }
        if self.count == 0 {
            self.assume_unit(value);
        }
        Some(value)
    }

    /// Reads a word as signed where that is continuous with the previous reading. If the earlier
    /// readings were the negative ones, it corrects the state instead.
    fn unwrap_word(&mut self, raw_value: f32) -> f32 {
        let is_negative_word =
            |value: f32| (WORD_RANGE / 2.0..WORD_RANGE).contains(&value) && value.fract() == 0.0;
        let max_change = if self.origin == Origin::Register {
            MAX_REGISTER_CHANGE
        } else {
            MAX_WRAPPED_CHANGE
        };
        let previous = self.latest();
        if self.count == 0 {
            return raw_value;
        }
        if is_negative_word(raw_value) && (raw_value - WORD_RANGE - previous).abs() < max_change {
            return raw_value - WORD_RANGE;
        }
        if is_negative_word(previous) && (previous - WORD_RANGE - raw_value).abs() < max_change {
            self.convert_state(Conversion {
                scale: 1.0,
                offset: -WORD_RANGE,
            });
        }
        raw_value
    }

    /// A sensor can really reach 85 °C or 0 °C, so only a jump to an error value is a fault.
    fn is_fault(&self, raw_value: f32, value: f32) -> bool {
        let tolerance = self.baseline.tolerance;
        let change = (value - self.latest()).abs();
        if tolerance == 0.0 {
            return self.is_monitored()
                && change > self.baseline.step_threshold
                && quantity::is_error_value(raw_value);
        }
        let quantity = self.identity.quantity;
        let conversion = self.get_conversion();
        let is_chip_error = quantity.is_chip_error(conversion.apply(value));
        if self.count == 0 {
            // A chip's power-on value is skipped once. It is a reading if it repeats.
            return quantity::is_error_value(raw_value) || is_chip_error && self.fault_bits == 0;
        }
        let became_impossible = quantity.is_possible(conversion.apply(self.latest()))
            && !quantity.is_possible(conversion.apply(value));
        change > MIN_FAULT_TOLERANCES * tolerance
            && (is_chip_error || became_impossible || quantity::is_error_value(raw_value))
    }

    #[inline]
    pub(super) fn has_fault(&self) -> bool {
        self.fault_bits.count_ones() >= MIN_FAULT_COUNT
    }

    pub(super) fn describe_fault(&self, label: &str) -> Finding {
        let previous = match self.count {
            0 => "it has had no valid reading".into(),
            _ => format!(
                "the last valid reading was {}",
                format_number(self.latest())
            ),
        };
        let detail = format!(
            "{label} reads {}, which is an error value ({previous})",
            format_number(self.fault_value)
        );
        Finding::new(FindingKind::SensorFault, Severity::Medium, detail)
    }
}
