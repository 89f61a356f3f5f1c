//! Other gateways' reports on devices, and the credibility of each gateway.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::model::beta::{self, Beta};
use crate::model::opinion::{Consensus, Opinion};
use crate::types::address::Identity;

const MAX_GATEWAYS: usize = 256;
/// The initial credibility of a gateway. It is positive, because the gateway is authenticated.
const PRIOR_CREDIBILITY: Beta = Beta {
    good: 4.0,
    bad: 0.0,
};
/// Opinions with a higher uncertainty are not used to verify a report.
const MAX_UNCERTAINTY: f32 = 0.33;

/// One gateway's own view of one device.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// The opinion from that gateway's checks.
    pub opinion: Opinion,
    /// The device's reputation at that gateway.
    pub record: Beta,
}

impl Report {
    /// Returns true if all values are in range.
    pub fn is_valid(&self) -> bool {
        self.opinion.is_valid()
            && [self.record.good, self.record.bad]
                .iter()
                .all(|count| (0.0..=1e4).contains(count))
    }

    fn mean(&self) -> f32 {
        self.opinion.expectation(0.8)
    }
}

/// The discounted sum of the reports on one device.
#[derive(Clone, Copy, Debug, Default)]
pub struct RemoteAggregate {
    /// The weighted opinions.
    pub consensus: Consensus,
    /// The highest discounted offense count.
    pub record: Beta,
    /// The number of included reports.
    pub gateways: usize,
}

/// The reports of other gateways.
#[derive(Default)]
pub struct RemoteReports {
    /// The credibility of each gateway, by name.
    pub credibility: BTreeMap<String, Beta>,
    reports: BTreeMap<Identity, BTreeMap<String, Report>>,
}

impl RemoteReports {
    /// Stores a report, or removes it if `report` is `None`. Returns false if a limit is reached.
    pub fn store_report(
        &mut self,
        gateway: &str,
        device: Identity,
        report: Option<Report>,
        local: Option<Opinion>,
        limit: usize,
    ) -> bool {
        let Some(report) = report else {
            if let Some(reports) = self.reports.get_mut(&device)
                && reports.remove(gateway).is_some()
                && reports.is_empty()
            {
                self.reports.remove(&device);
            }
            return true;
        };
        let is_new = !self.credibility.contains_key(gateway);
        if is_new && self.credibility.len() >= MAX_GATEWAYS {
            self.remove_idle_gateways();
        }
        if is_new && self.credibility.len() >= MAX_GATEWAYS
            || self.reports.len() >= limit && !self.reports.contains_key(&device)
        {
            return false;
        }
        let credibility = self
            .credibility
            .entry(gateway.into())
            .or_insert(PRIOR_CREDIBILITY);
        if let Some(local) = local
            && local.uncertainty < MAX_UNCERTAINTY
            && report.opinion.uncertainty < MAX_UNCERTAINTY
        {
            credibility.score_report(local.expectation(0.8), report.mean());
        }
        self.reports
            .entry(device)
            .or_default()
            .insert(gateway.into(), report);
        true
    }

    /// Removes the gateways that have no current report.
    fn remove_idle_gateways(&mut self) {
        let active = BTreeSet::from_iter(self.reports.values().flat_map(BTreeMap::keys));
        self.credibility
            .retain(|gateway, _| active.contains(gateway));
    }

    /// Aggregates the reports on `device`. If the `local` opinion is certain, outliers are excluded.
    pub fn aggregate_reports(&self, device: Identity, local: Opinion) -> Option<RemoteAggregate> {
        let is_plausible = |report: &Report| {
            local.uncertainty > MAX_UNCERTAINTY
                || beta::is_within_deviation(local.expectation(0.8), report.mean())
        };
        let mut aggregate = RemoteAggregate::default();
        for (gateway, report) in self.reports.get(&device)? {
            if !is_plausible(report) {
                continue;
            }
            let credibility = *self.credibility.get(gateway).unwrap_or(&PRIOR_CREDIBILITY);
            let weight = beta::compute_report_weight(report.mean(), credibility.mean());
            let opinion = report.opinion.discount_by(credibility.opinion());
            // Offenses are discounted separately, so that a high `good` count does not mask them.
            let offenses = Beta {
                good: 0.0,
                bad: report.record.bad,
            };
            aggregate.consensus = aggregate.consensus.join(Consensus::of(opinion, weight));
            aggregate.record.bad = aggregate
                .record
                .bad
                .max(offenses.discount_by(credibility).bad);
            aggregate.gateways += 1;
        }
        (aggregate.gateways > 0).then_some(aggregate)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::address::Mac;

    #[test]
    fn full_table_prunes_only_gateways_without_reports() {
        let mut reports = RemoteReports::default();
        let report = Some(Report {
            opinion: PRIOR_CREDIBILITY.opinion(),
            record: Beta::default(),
        });
        let mut store = |gateway: &str, report| {
            reports.store_report(gateway, Identity::Mac(Mac::from_bits(2)), report, None, 10)
        };
        assert!((0..MAX_GATEWAYS).all(|number| store(&number.to_string(), report)));
        assert!(!store("new", report));
        store("0", None);
        assert!(store("new", report));
    }
}
