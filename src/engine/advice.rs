//! A finding in plain words, and how an operator accepts the behavior.

use super::DeviceRef;
use crate::trust::State;
use crate::types::containment::Origin;
use crate::types::finding_kind::FindingKind;

impl DeviceRef<'_> {
    /// Returns the kind of the finding that explains its state.
    pub(super) fn get_finding_kind(&self) -> Option<FindingKind> {
        match self.get_containment() {
            Some(containment) => containment.get_finding_kind(),
            None if self.get_state() <= State::Silent => {
                Some(self.state.trust.finding.as_ref()?.kind)
            }
            None => None,
        }
    }

    /// Returns the commands and settings that would accept its behavior.
    pub(super) fn list_accepting_steps(&self) -> Vec<String> {
        let id = self.format_id();
        let kind = self.get_finding_kind();
        let mut steps = Vec::new();
        match self.get_containment().map(|containment| containment.origin) {
            Some(Origin::Admission) => steps.push(format!("`edgetrust approve {id}` admits it")),
            Some(Origin::Config) => {
                steps.push("its `[[group]]` in the config sets this restriction".into())
            }
            Some(_) => steps.push(format!(
                "`edgetrust release {id}` ends the block, and accepts what it does now"
            )),
            None if kind.is_some_and(|kind| kind != FindingKind::Silence) => {
                steps.push(format!("`edgetrust approve {id}` accepts what it does now"))
            }
            None => {}
        }
        if let Some(kind) = kind {
            let identity = self.device.identity;
            steps.push(format!("`[[excuse]]` in the config, with `devices = [\"{identity}\"]` and `from = [\"{kind}\"]`, always ignores this kind of finding"));
        }
        steps
    }
}

/// Returns what a finding of `kind` means, for a reader who knows none of the checks.
pub(super) fn describe_meaning(kind: FindingKind) -> &'static str {
    match kind {
        FindingKind::Scan => {
            "It probed many hosts or ports that did not answer, as a worm or a scanner does."
        }
        FindingKind::ForgedSource => "It sent packets from addresses that are not its own.",
        FindingKind::Takeover => {
            "It claimed another host's address, which diverts that host's traffic."
        }
        FindingKind::Flood => "It sent one host far more packets than normal use needs.",
        FindingKind::Guessing => "It tried to log in again and again, as a password guesser does.",
        FindingKind::ReportFlood => {
            "It sent readings much faster than it and its peers usually do."
        }
        FindingKind::Noise => "Its readings jump about in a way that a physical quantity does not.",
        FindingKind::FalseData => {
            "Its readings changed abruptly, and its peers saw no such change."
        }
        FindingKind::Bias => {
            "Its readings have moved to a constant offset from those of its peers."
        }
        FindingKind::Drift => "Its readings are slowly moving away from those of its peers.",
        FindingKind::Frozen => {
            "It keeps reporting the same value, although the quantity usually varies."
        }
        FindingKind::Replayed => "Its readings repeat an earlier sequence.",
        FindingKind::Spectrum => "Its readings fluctuate differently than they used to.",
        FindingKind::Outlier => "The amount of its traffic is unlike its own past and its peers.",
        FindingKind::Pattern => "The timing of its traffic is unlike its own past and its peers.",
        FindingKind::Silence => {
            "It used to send regularly, and has stopped. Check its power and its link."
        }
        FindingKind::Distrust => "Ratings from other devices or applications are poor.",
        FindingKind::SensorFault => {
            "The sensor sends an error value in place of a reading. Check the probe, its cable and its power supply."
        }
        FindingKind::Discovery => {
            "It looked for hosts across its subnet, which it has not done before."
        }
        FindingKind::NewEndpoint => {
            "It connected to a host or service that it has not used before."
        }
        FindingKind::Beacon => {
            "It contacts a new endpoint at regular intervals, as remotely controlled malware does."
        }
        FindingKind::Exfiltration => "It uploaded far more data than usual to a new endpoint.",
        FindingKind::DnsTunnel => "Its DNS queries appear to carry data instead of host names.",
        FindingKind::RogueServer => {
            "It acts as a second DHCP server or IPv6 router, which can divert other hosts' traffic."
        }
        FindingKind::NewOperation => {
            "It sent a write, program or stop command that it has not sent before."
        }
        FindingKind::Service => "It fails requests that it should be able to answer.",
    }
}
