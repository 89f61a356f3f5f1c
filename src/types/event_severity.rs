//! The severity of an event.

use serde::{Deserialize, Serialize};

/// How urgently an event needs an operator, lowest first.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum EventSeverity {
    /// A recovery, or an operator's action.
    #[default]
    Info,
    /// A new device, or a release.
    Notice,
    /// A finding without a containment.
    Warning,
    /// A containment.
    Critical,
}
