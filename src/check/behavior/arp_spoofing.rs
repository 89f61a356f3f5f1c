//! Detects repeated ARP or NDP claims to the address of an owner that is still active.
//!
//! Proxy ARP answers only when asked. After a failover or a new lease, the owner has stopped using
//! the address. A device with a duplicate address uses it as its own, and has no other.

use std::time::Duration;

use thin_vec::ThinVec;

use crate::check::{Finding, Severity};
use crate::types::address::Addr;
use crate::types::finding_kind::FindingKind;
use crate::types::time::Time;

const MIN_CLAIMS: u16 = 5;
const MIN_DURATION: Duration = Duration::from_secs(4);
/// How often the owner must have been active between two claims.
const MIN_OWNER_USES: u16 = 2;
const CONFLICT_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_CONFLICTS: usize = 8;

/// An unsolicited claim to an address that another device owns.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    pub addr: Addr,
    /// When the owner last used the address.
    pub owner_active: Time,
    /// Whether the owner is this gateway or a router.
    pub is_router_address: bool,
    /// Whether it was sent to one victim, and not announced to all.
    pub is_unicast: bool,
    /// Whether the claimant sends its own packets from the address.
    pub uses_address: bool,
    pub has_other_address: bool,
}

impl Claim {
    /// Returns `None` for what a duplicate address explains. A claimant that also uses the address
    /// may be half of a split failover pair; a restriction stops its claims just as well.
    fn get_severity(&self) -> Option<Severity> {
        if self.has_other_address && (self.is_unicast || !self.uses_address)
            || self.is_unicast && !self.uses_address
        {
            Some(Severity::High)
        } else {
            (self.has_other_address || self.is_router_address).then_some(Severity::Elevated)
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct AddressConflict {
    addr: Addr,
    start: Time,
    last: Time,
    claim_count: u16,
    owner_use_count: u16,
}

#[derive(Clone, Debug, Default)]
pub(super) struct TakeoverDetector(ThinVec<AddressConflict>);

impl TakeoverDetector {
    pub fn record_claim(&mut self, claim: Claim, now: Time) -> Option<Finding> {
        self.0
            .retain(|conflict| now.since(conflict.last) < CONFLICT_TIMEOUT);
        let Some(index) = self
            .0
            .iter()
            .position(|conflict| conflict.addr == claim.addr)
        else {
            // The conflict with the fewest claims makes room, so that decoys cannot hide the real one.
            if self.0.len() == MAX_CONFLICTS {
                let index = (0..MAX_CONFLICTS)
                    .min_by_key(|&index| (self.0[index].owner_use_count, self.0[index].last))?;
                self.0.remove(index);
            }
            self.0.push(AddressConflict {
                addr: claim.addr,
                start: now,
                last: now,
                claim_count: 1,
                owner_use_count: 0,
            });
            return None;
        };
        let conflict = &mut self.0[index];
        conflict.owner_use_count = conflict
            .owner_use_count
            .saturating_add(u16::from(claim.owner_active > conflict.last));
        conflict.claim_count = conflict.claim_count.saturating_add(1);
        conflict.last = now;
        if conflict.claim_count < MIN_CLAIMS
            || conflict.owner_use_count < MIN_OWNER_USES
            || now.since(conflict.start) < MIN_DURATION
        {
            return None;
        }
        let severity = claim.get_severity()?;
        let AddressConflict {
            addr,
            start,
            claim_count,
            ..
        } = self.0.remove(index);
        let detail = format!(
            "claimed {addr} unasked {claim_count} times in {:.0} s, while its owner was active (expected never)",
            now.secs_since(start)
        );
        Some(Finding::new(FindingKind::Takeover, severity, detail))
    }
}
