//! Detects data in DNS queries, and runs of generated names that do not exist.
//!
//! A tunnel must put its data in names that no cache has seen, so the measure is the size of the
//! distinct names under one registrable domain. It decays with [`HALF_LIFE_SECONDS`].

use std::collections::VecDeque;
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64;

use crate::check::{Finding, Severity};
use crate::protocol::{DnsQuery, get_registrable_domain};
use crate::types::finding_kind::FindingKind;
use crate::types::text::sanitize_text;
use crate::types::time::Time;

const HALF_LIFE_SECONDS: f32 = 600.0;
/// The decayed score and the number of distinct names that are a tunnel.
const MIN_TUNNEL_SCORE: f32 = 1200.0;
const MIN_TUNNEL_NAMES: u32 = 24;
/// A host name this long is ordinary in an address query, and counts only by the second factor.
const ORDINARY_NAME_BYTES: usize = 24;
const ORDINARY_NAME_WEIGHT: f32 = 0.1;
/// Other record types carry data back, which this stands for.
const DATA_TYPE_SCORE: f32 = 16.0;
/// A, PTR, AAAA, SRV, SVCB and HTTPS.
const ORDINARY_TYPES: [u16; 6] = [1, 12, 28, 33, 64, 65];
const MAX_DOMAINS: usize = 16;
const MAX_RECENT_NAMES: usize = 64;
/// This many failed domains within the window are generated, if they outnumber the successes.
const MIN_FAILED_DOMAINS: usize = 24;
const FAILURE_WINDOW: Duration = Duration::from_secs(600);
const MIN_GENERATED_LABEL_BYTES: usize = 6;
const NAME_ERROR: u8 = 3;

#[derive(Clone, Debug)]
struct DomainScore {
    hash: u64,
    score: f32,
    name_count: u32,
    byte_count: usize,
    start: Time,
    last: Time,
}

impl DomainScore {
    fn get_score(&self, now: Time) -> f32 {
        self.score * (-now.secs_since(self.last) / HALF_LIFE_SECONDS).exp2()
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct DnsDetector {
    domains: Vec<DomainScore>,
    recent_names: VecDeque<u32>,
    /// The time and the hash of each domain that does not exist.
    failures: VecDeque<(Time, u64)>,
    success_count: usize,
}

/// Whether `name` is the reverse of an address. Those are bounded in size, and cannot leave the site as data.
fn is_reverse_name(name: &str) -> bool {
    let has_labels = |suffix: &str, max_length: usize, max_count: usize| {
        name.strip_suffix(suffix).is_some_and(|labels| {
            labels.split('.').count() <= max_count
                && labels.split('.').all(|label| {
                    label.len() <= max_length && label.bytes().all(|byte| byte.is_ascii_hexdigit())
                })
        })
    };
    has_labels(".in-addr.arpa", 3, 4) || has_labels(".ip6.arpa", 1, 32)
}

/// Returns the score of a first query for `subdomain_bytes` below a domain.
pub(super) fn compute_query_score(query: &DnsQuery<'_>) -> f32 {
    let subdomain_bytes = query.name.len() - get_registrable_domain(query.name).len();
    if subdomain_bytes == 0 || is_reverse_name(query.name) {
        0.0
    } else if ORDINARY_TYPES.contains(&query.record_type) {
        let ordinary_bytes = subdomain_bytes.min(ORDINARY_NAME_BYTES);
        ORDINARY_NAME_WEIGHT * ordinary_bytes as f32 + (subdomain_bytes - ordinary_bytes) as f32
    } else {
        DATA_TYPE_SCORE + subdomain_bytes as f32
    }
}

impl DnsDetector {
    pub fn record_query(&mut self, query: &DnsQuery<'_>, now: Time) -> Option<Finding> {
        let name_hash = xxh3_64(query.name.as_bytes()) as u32;
        if self.recent_names.contains(&name_hash) {
            return None;
        }
        self.recent_names.truncate(MAX_RECENT_NAMES - 1);
        self.recent_names.push_front(name_hash);
        let domain = get_registrable_domain(query.name);
        let entry = self.get_domain(xxh3_64(domain.as_bytes()), now);
        entry.score = entry.get_score(now) + compute_query_score(query);
        entry.last = now;
        entry.name_count = entry.name_count.saturating_add(1);
        entry.byte_count += query.name.len() - domain.len();
        if entry.score < MIN_TUNNEL_SCORE || entry.name_count < MIN_TUNNEL_NAMES {
            return None;
        }
        let detail = format!(
            "{} queries for new names under {} in {} s, with {} bytes in their labels",
            entry.name_count,
            sanitize_text(domain.as_bytes()),
            now.secs_since(entry.start).ceil().max(1.0),
            entry.byte_count
        );
        // The finding repeats while the tunnel lasts, also at the rate that a restriction allows.
        entry.score = 0.95 * MIN_TUNNEL_SCORE;
        Some(Finding::new(
            FindingKind::DnsTunnel,
            Severity::Elevated,
            detail,
        ))
    }

    fn get_domain(&mut self, hash: u64, now: Time) -> &mut DomainScore {
        self.domains
            .retain(|domain| domain.get_score(now) >= 1.0 || domain.hash == hash);
        let index = self
            .domains
            .iter()
            .position(|domain| domain.hash == hash)
            .unwrap_or_else(|| {
                if self.domains.len() == MAX_DOMAINS {
                    let lowest = (0..MAX_DOMAINS)
                        .min_by_key(|&index| self.domains[index].get_score(now).to_bits());
                    self.domains.swap_remove(lowest.unwrap_or(0));
                }
                self.domains.push(DomainScore {
                    hash,
                    score: 0.0,
                    name_count: 0,
                    byte_count: 0,
                    start: now,
                    last: now,
                });
                self.domains.len() - 1
            });
        &mut self.domains[index]
    }

    /// Discounts a name whose address the device has connected to, as it does with a CDN's.
    pub fn record_connection(&mut self, domain: &str) {
        let hash = xxh3_64(domain.as_bytes());
        if let Some(entry) = self.domains.iter_mut().find(|entry| entry.hash == hash) {
            entry.score = (entry.score - ORDINARY_NAME_BYTES as f32).max(0.0);
        }
    }

    pub fn record_response(&mut self, name: &str, response_code: u8, now: Time) -> Option<Finding> {
        self.failures
            .retain(|(time, _)| now.since(*time) <= FAILURE_WINDOW);
        if self.failures.is_empty() {
            self.success_count = 0;
        }
        self.success_count += usize::from(response_code == 0);
        let domain = get_registrable_domain(name);
        let hash = xxh3_64(domain.as_bytes());
        let is_candidate = domain.split_once('.').is_some_and(|(label, suffix)| {
            label.len() >= MIN_GENERATED_LABEL_BYTES
                && !suffix.ends_with("arpa")
                && !matches!(
                    suffix,
                    "local" | "lan" | "home" | "localdomain" | "internal"
                )
        });
        if response_code != NAME_ERROR
            || !is_candidate
            || self.failures.iter().any(|(_, known)| *known == hash)
        {
            return None;
        }
        self.failures.push_back((now, hash));
        if self.failures.len() < MIN_FAILED_DOMAINS {
            return None;
        }
        let failures = std::mem::take(&mut self.failures);
        let detail = format!(
            "{} different domains that do not exist in {} s, such as {}",
            failures.len(),
            now.secs_since(failures[0].0).ceil().max(1.0),
            sanitize_text(domain.as_bytes())
        );
        (self.success_count < failures.len())
            .then(|| Finding::new(FindingKind::DnsTunnel, Severity::Medium, detail))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_tunnel(record_type: u16, format_name: impl Fn(u64) -> String) -> bool {
        let mut detector = DnsDetector::default();
        (0..300).any(|number| {
            let query = DnsQuery {
                name: &format_name(number),
                record_type,
            };
            detector
                .record_query(&query, Time::from_secs(number))
                .is_some()
        })
    }

    #[test]
    fn long_or_data_carrying_names_are_tunnel() {
        assert!(is_tunnel(1, |number| format!(
            "{number:060x}.t.example.com"
        )));
        assert!(is_tunnel(16, |number| format!("{number:08x}.example.com")));
    }

    #[test]
    fn cdn_and_reverse_names_are_not_tunnel() {
        assert!(!is_tunnel(1, |number| format!(
            "rr{number}---sn-4g5e6nzz.example.com"
        )));
        assert!(!is_tunnel(12, |number| format!(
            "{}.{}.0.10.in-addr.arpa",
            number % 256,
            number / 256
        )));
        assert!(!is_tunnel(16, |_| "status.example.com".into()));
    }

    #[test]
    fn run_of_missing_domains_alerts() {
        let mut detector = DnsDetector::default();
        let mut findings = (0..30).filter_map(|number| {
            detector.record_response(
                &format!("qzx{number:06}.com"),
                NAME_ERROR,
                Time::from_secs(number),
            )
        });
        assert_eq!(
            findings.next().map(|finding| finding.severity),
            Some(Severity::Medium)
        );
    }
}
