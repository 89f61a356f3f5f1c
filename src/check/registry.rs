//! Generates the ids of the checks, their per-device struct and the loops over it.

use super::{Check, CheckId};

/// An operation that is generic over the type of a check.
pub trait CheckVisitor {
    /// Visits one check.
    fn visit<C: Check>(&mut self, id: CheckId, check: &C);
}

macro_rules! register_checks {
    ($($field:ident: $id:ident($type:ty),)*) => {
        /// The name of a check.
        #[derive(Debug, PartialOrd, Ord, Hash, enumset::EnumSetType, serde::Serialize, serde::Deserialize)]
        #[derive(strum::Display, strum::IntoStaticStr, strum::VariantArray, strum::EnumCount)]
        #[serde(rename_all = "kebab-case")]
        #[strum(serialize_all = "kebab-case")]
        pub enum CheckId {
            $($id,)*
        }

        /// The state of every check for one device.
        #[derive(Default)]
        #[repr(C)]
        pub struct Checks {
            $(pub $field: $type,)*
        }

        impl CheckId {
            /// Returns the check's [`Check::RECORD_VERSION`].
            pub fn get_record_version(self) -> u32 {
                match self {
                    $(Self::$id => <$type>::RECORD_VERSION,)*
                }
            }
        }

        impl Checks {
            /// Calls [`Check::record_packet`] on every check.
            #[inline]
            pub fn record_packet(&mut self, packet: &SentPacket) {
                $(Check::record_packet(&mut self.$field, packet);)*
            }

            /// Evaluates the checks of `stage`, and passes each outcome to `record`.
            #[inline(always)]
            pub fn evaluate_stage(
                &mut self,
                stage: Stage,
                window: &DeviceWindow<'_>,
                workspace: &mut Workspace<'_>,
                mut record: impl FnMut(CheckId, Outcome),
            ) {
                $(if <$type>::STAGE == stage
                    && let Some(outcome) = self.$field.evaluate_window(window, workspace)
                {
                    record(CheckId::$id, outcome);
                })*
            }

            /// Calls [`Check::summarize`] on the check `id`.
            pub fn summarize(
                &self,
                id: CheckId,
                window: &DeviceWindow<'_>,
                flow_stats: Option<&FlowStats>,
            ) -> CheckSummary {
                match id {
                    $(CheckId::$id => Check::summarize(&self.$field, window, flow_stats),)*
                }
            }

            /// Calls [`Check::accept_behavior`] on every check.
            pub fn accept_behavior(&mut self) {
                $(self.$field.accept_behavior();)*
            }

            /// Calls [`Check::discard_anomalies`] on every check.
            pub fn discard_anomalies(&mut self) {
                $(self.$field.discard_anomalies();)*
            }

            /// Calls [`Check::discard_window_baseline`] on every check.
            pub fn discard_window_baseline(&mut self) {
                $(self.$field.discard_window_baseline();)*
            }

            /// Passes every check to `visitor`.
            pub fn visit(&self, visitor: &mut impl CheckVisitor) {
                $(visitor.visit(CheckId::$id, &self.$field);)*
            }

            /// Replaces the check `id` with the record at the start of `bytes`, and returns the rest.
            pub fn restore<'a>(&mut self, id: CheckId, bytes: &'a [u8]) -> Option<&'a [u8]> {
                match id {
                    $(CheckId::$id => {
                        let (record, rest) = postcard::take_from_bytes(bytes).ok()?;
                        self.$field = Persist::from_record(record);
                        Some(rest)
                    })*
                }
            }
        }
    };
}
pub(super) use register_checks;
