//! The kinds of finding.

use crate::types::record::persist_enum;
/// A kind of finding. It opens the finding's sentence, and is what the config can excuse.
#[derive(
    Debug,
    enumset::EnumSetType,
    PartialOrd,
    Ord,
    Hash,
    serde::Serialize,
    serde::Deserialize,
    strum::Display,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum FindingKind {
    Scan,
    ForgedSource,
    Takeover,
    Flood,
    #[serde(rename = "password-guessing")]
    #[strum(serialize = "password-guessing")]
    Guessing,
    ReportFlood,
    Noise,
    FalseData,
    Bias,
    Drift,
    Frozen,
    Replayed,
    Spectrum,
    Outlier,
    Pattern,
    Silence,
    Distrust,
    Service,
    SensorFault,
    Discovery,
    NewEndpoint,
    Beacon,
    Exfiltration,
    DnsTunnel,
    RogueServer,
    NewOperation,
}

persist_enum!(FindingKind => FindingKindRecord {
    Scan,
    ForgedSource,
    Takeover,
    Flood,
    Guessing,
    ReportFlood,
    Noise,
    FalseData,
    Bias,
    Drift,
    Frozen,
    Replayed,
    Spectrum,
    Outlier,
    Pattern,
    Silence,
    Distrust,
    Service,
    SensorFault,
    Discovery,
    NewEndpoint,
    Beacon,
    Exfiltration,
    DnsTunnel,
    RogueServer,
    NewOperation,
});
