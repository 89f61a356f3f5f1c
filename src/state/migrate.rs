//! Brings the sections of a file to their current versions.

use serde::{Deserialize, Serialize};

use super::schema::format_check_section;
use super::{SectionId, Sections, StateError};
use crate::check::CheckId;
use crate::trust::CheckEvidence;
use crate::types::device_id::DeviceId;
use crate::types::record::RecordOf;

/// The usual and the pending range of a feature, each as its lower and upper bound.
type Ranges = [[f32; 2]; 2];

/// Every duty cycle is usual, until the range has decayed to the observed ones.
const UNKNOWN_DUTY_CYCLE: Ranges = [[0.0, 1.0], [f32::MAX, f32::MIN]];

/// Version 1 of the pattern check's record, which has no duty cycle.
#[derive(Serialize, Deserialize)]
pub(super) struct PatternV1 {
    baseline: Ranges,
    usual: f32,
    latest: f32,
    anomaly_count: u16,
}

/// Applies [`Sections::upgrade`] for each change to a section's records, oldest first.
pub(super) fn upgrade_sections(mut sections: Sections) -> Result<Sections, StateError> {
    let section = SectionId {
        name: &format_check_section(CheckId::Pattern),
        version: 1,
    };
    sections.upgrade(
        section,
        |(id, evidence, old): (DeviceId, RecordOf<CheckEvidence>, PatternV1)| {
            let baselines = [old.baseline, UNKNOWN_DUTY_CYCLE];
            (
                id,
                evidence,
                baselines,
                [old.usual, 0.5_f32],
                [old.latest, 0.5_f32],
                old.anomaly_count,
            )
        },
    )?;
    Ok(sections)
}
