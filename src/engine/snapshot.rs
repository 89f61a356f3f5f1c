//! Converts between the engine and the sections of the state files.

use std::collections::BTreeMap;

use strum::VariantArray;

use super::device_state::DeviceState;
use super::{Engine, LabelKind};
use crate::check::monitor::FlowStats;
use crate::check::{Check, CheckId, CheckVisitor};
use crate::device::{Attachment, Device, FingerprintEntry, Interface, SessionRecord};
use crate::model::beta::Beta;
use crate::state::schema::{self, DecisionRecord, LearningRecord, PolicyRecord, SiteRecord};
use crate::state::{SectionId, Sections, StateError};
use crate::trust::{CheckEvidence, Ratings, State, TrustState};
use crate::types::address::Identity;
use crate::types::device_id::DeviceId;
use crate::types::record::{Persist, RecordOf};
use crate::types::time::Time;

/// A later saved time is damage, and would make time arithmetic saturate.
const MAX_RESTORED_TIME: Time = Time::from_secs(1 << 40);

/// A decoded baselines file.
pub struct Baselines {
    topology: SiteRecord,
    /// By the ids in the file.
    devices: BTreeMap<DeviceId, SavedDevice>,
    ratings: Ratings,
    gateways: BTreeMap<String, Beta>,
}

struct SavedDevice {
    device: Device,
    state: DeviceState,
    flow_stats: Option<FlowStats>,
    sessions: Vec<SessionRecord>,
    fingerprint: FingerprintEntry,
}

/// A decoded decisions file.
pub struct Decisions {
    topology: SiteRecord,
    policy: PolicyRecord,
    decisions: Vec<DecisionRecord>,
    labels: Vec<((LabelKind, Identity), String)>,
}

impl Baselines {
    /// Decodes every section, so that a damaged file is rejected before the engine changes.
    pub fn decode(sections: &Sections) -> Result<Self, StateError> {
        let topology: SiteRecord = sections.read(schema::SITE)?.pop().unwrap_or_default();
        let mut devices = BTreeMap::new();
        for device in Vec::<Device>::from_record(sections.read(schema::DEVICES)?) {
            let state = DeviceState::new(device.id, topology.now);
            devices.insert(
                device.id,
                SavedDevice {
                    device,
                    state,
                    flow_stats: None,
                    sessions: Vec::new(),
                    fingerprint: FingerprintEntry::default(),
                },
            );
        }
        read_per_device(
            sections,
            schema::LEARNING,
            &mut devices,
            |saved, record: LearningRecord| {
                saved.state.observed_since = record.observed_since;
                saved.state.window_count = record.window_count;
            },
        )?;
        read_per_device(sections, schema::TRUST, &mut devices, |saved, record| {
            saved.state.trust = TrustState::from_record(record);
        })?;
        read_per_device(
            sections,
            schema::FLOW_STATS,
            &mut devices,
            |saved, record| {
                saved.flow_stats = Some(FlowStats::from_record(record));
            },
        )?;
        read_per_device(
            sections,
            schema::FINGERPRINTS,
            &mut devices,
            |saved, record| saved.fingerprint = record,
        )?;
        read_per_device(sections, schema::PROFILES, &mut devices, |saved, record| {
            saved.flow_stats.get_or_insert_default().profile = Persist::from_record(record);
        })?;
        read_per_device(sections, schema::SESSIONS, &mut devices, |saved, record| {
            saved.sessions.push(record)
        })?;
        for &check in CheckId::VARIANTS {
            let section = SectionId {
                name: &schema::format_check_section(check),
                version: check.get_record_version(),
            };
            sections.read_with(section, |bytes| {
                let ((id, evidence), bytes) = postcard::take_from_bytes(bytes).ok()?;
                let state = &mut devices.get_mut::<DeviceId>(&id)?.state;
                state
                    .trust
                    .restore_check_evidence(check, CheckEvidence::from_record(evidence));
                state.checks.restore(check, bytes)
            })?;
        }
        Ok(Self {
            topology,
            devices,
            ratings: sections
                .read(schema::RATINGS)?
                .pop()
                .map(Ratings::from_record)
                .unwrap_or_default(),
            gateways: Persist::from_record(sections.read(schema::GATEWAYS)?),
        })
    }

    /// Returns the engine's time at which it was saved.
    pub fn get_time(&self) -> Time {
        self.topology.now
    }
}

fn read_per_device<T: serde::de::DeserializeOwned>(
    sections: &Sections,
    section: SectionId<'_>,
    devices: &mut BTreeMap<DeviceId, SavedDevice>,
    apply: impl Fn(&mut SavedDevice, T),
) -> Result<(), StateError> {
    sections.read_with(section, |bytes| {
        let ((id, record), rest) = postcard::take_from_bytes(bytes).ok()?;
        apply(devices.get_mut::<DeviceId>(&id)?, record);
        Some(rest)
    })
}

impl Decisions {
    /// Decodes every section.
    pub fn decode(sections: &Sections) -> Result<Self, StateError> {
        Ok(Self {
            topology: sections.read(schema::SITE)?.pop().unwrap_or_default(),
            policy: sections.read(schema::POLICY)?.pop().unwrap_or_default(),
            decisions: sections.read(schema::DECISIONS)?,
            labels: sections.read(schema::LABELS)?,
        })
    }

    /// Returns the engine's time at which it was saved.
    pub fn get_time(&self) -> Time {
        self.topology.now
    }
}

/// Appends each check of one device to that check's section.
struct CheckWriter<'a> {
    sections: &'a mut Sections,
    section_names: &'a [String],
    state: &'a DeviceState,
}

impl CheckVisitor for CheckWriter<'_> {
    fn visit<C: Check>(&mut self, id: CheckId, check: &C) {
        let section = SectionId {
            name: &self.section_names[id as usize],
            version: C::RECORD_VERSION,
        };
        let evidence = self.state.trust.get_check_evidence(id);
        self.sections.append(
            section,
            &(self.state.id, evidence.to_record(), check.to_record()),
        );
    }
}

impl Engine {
    /// Appends the baselines of the devices in one slice; see [`Self::get_slice_count`].
    pub fn save_baseline_slice(&self, slice: usize, sections: &mut Sections) {
        let section_names = Vec::from_iter(
            CheckId::VARIANTS
                .iter()
                .copied()
                .map(schema::format_check_section),
        );
        for device in self.iter_slice(slice) {
            let id = device.device.id;
            if device.device.packets <= 1
                && !device.device.is_subscriber()
                && device.get_containment().is_none()
            {
                continue;
            }
            let state = device.state;
            sections.append(schema::DEVICES, &device.device.to_record());
            let learning = LearningRecord {
                observed_since: state.observed_since,
                window_count: state.window_count,
            };
            sections.append(schema::LEARNING, &(id, learning));
            let trust = RecordOf::<TrustState> {
                state: device.get_state().to_record(),
                ..state.trust.to_record()
            };
            sections.append(schema::TRUST, &(id, trust));
            if let Some(stats) = self.tracker.monitor.get_stats(id) {
                sections.append(schema::FLOW_STATS, &(id, stats.to_record()));
                sections.append(schema::PROFILES, &(id, stats.profile.to_record()));
            }
            if let Some(fingerprint) = self.tracker.fingerprints.get(id) {
                sections.append(schema::FINGERPRINTS, &(id, fingerprint));
            }
            for session in self.tracker.devices.iter_session_records(id) {
                sections.append(schema::SESSIONS, &(id, session));
            }
            state.checks.visit(&mut CheckWriter {
                sections,
                section_names: &section_names,
                state,
            });
        }
    }

    /// Appends the slices from `first_slice` on, and the baselines that belong to no device.
    pub fn finish_baselines(&self, first_slice: usize, mut sections: Sections) -> Sections {
        for slice in first_slice..self.get_slice_count() {
            self.save_baseline_slice(slice, &mut sections);
        }
        self.save_site(&mut sections);
        sections.append(schema::RATINGS, &self.ratings.to_record());
        for gateway in self.remote_reports.credibility.to_record() {
            sections.append(schema::GATEWAYS, &gateway);
        }
        sections
    }

    /// Returns the content of the decisions file.
    pub fn save_decisions(&self) -> Sections {
        let mut sections = Sections::default();
        self.save_site(&mut sections);
        let policy = PolicyRecord {
            is_enforcing: self.config.enforce,
            paused_until: self.policy.get_pause_end(),
        };
        sections.append(schema::POLICY, &policy);
        for label in &self.inventory.labels {
            sections.append(schema::LABELS, &label);
        }
        for (id, command) in self.policy.iter_decisions() {
            let Some(device) = self.get_device(id) else {
                continue;
            };
            let record = DecisionRecord {
                identity: device.device.identity,
                attachment: device.device.attachment.to_record(),
                containment: device.get_containment().map(Persist::to_record),
                reputation: device.state.trust.reputation.to_record(),
                grace_until: device.state.trust.grace_until,
                command: command.to_record(),
            };
            sections.append(schema::DECISIONS, &record);
        }
        sections
    }

    fn save_site(&self, sections: &mut Sections) {
        let topology = SiteRecord {
            now: self.clock.now(),
            window_length: self.config.frames.length,
            interfaces: self.tracker.devices.topology.ports.to_record(),
        };
        sections.append(schema::SITE, &topology);
    }

    /// Continues from saved state at the engine's time `now`. Call it before any packet.
    pub fn restore(
        &mut self,
        baselines: Option<Baselines>,
        decisions: Option<Decisions>,
        now: Time,
    ) {
        self.clock.set(now.min(MAX_RESTORED_TIME));
        let baselines_time = baselines.as_ref().map_or(Time::ZERO, Baselines::get_time);
        if let Some(baselines) = baselines {
            self.restore_baselines(baselines);
        }
        if let Some(Decisions {
            topology,
            policy,
            decisions,
            labels,
        }) = decisions
        {
            self.inventory.labels = labels.into_iter().collect();
            let interfaces: Vec<Interface> = Persist::from_record(topology.interfaces);
            self.policy.pause_until(policy.paused_until);
            for decision in decisions {
                self.restore_decision(decision, &interfaces, baselines_time);
            }
            if self.config.enforce && !policy.is_enforcing {
                self.discard_observed_containments();
            }
        }
        self.reconfigure(self.config.clone());
        self.finish_inventory();
    }

    fn restore_baselines(&mut self, baselines: Baselines) {
        let now = self.clock.now();
        let interfaces: Vec<Interface> = Persist::from_record(baselines.topology.interfaces);
        let mut saved_devices = Vec::from_iter(baselines.devices.into_values().map(Box::new));
        saved_devices.sort_by_key(|saved| saved.device.primary_id.is_some());
        let mut new_ids = BTreeMap::new();
        for saved in saved_devices {
            let SavedDevice {
                mut device,
                mut state,
                flow_stats,
                sessions,
                fingerprint,
            } = *saved;
            device.attachment = self.map_attachment(device.attachment, &interfaces);
            let Some(id) = self
                .tracker
                .devices
                .restore(device, now.since(baselines.topology.now))
            else {
                continue;
            };
            self.tracker.fingerprints.restore(id, fingerprint);
            self.inventory.new_devices.mark_known(id);
            new_ids.insert(state.id, id);
            for session in sessions {
                self.tracker.devices.restore_session(id, session, now);
            }
            state.id = id;
            if baselines.topology.window_length != self.config.frames.length {
                state.window_count = 0;
                state.checks.discard_window_baseline();
            }
            // The decisions file says whether the containment is still in force.
            if state.trust.state < State::Suspect {
                state.resume_observation(now);
                state.trust.reset_score(&self.parameters, now);
                state.trust.state = State::Learning;
            }
            // Baselines without interfaces come from a replay, whose offenses were only observed.
            if interfaces.is_empty() {
                state.trust.reputation.record.bad = 0.0;
            }
            state.has_baseline = state.window_count >= self.config.learning.frames;
            let shard = self.shards.get_shard(id);
            shard.insert(state);
            // Detects the silence of a device that never sends again.
            shard.set_heartbeat_timer(id, Some((now, std::time::Duration::ZERO)));
            if let Some(mut flow_stats) = flow_stats {
                flow_stats.profile.resume(
                    &mut self.tracker.monitor.names,
                    now.since(baselines.topology.now),
                    now,
                );
                *self.tracker.monitor.get_stats_mut(id) = flow_stats;
            }
        }
        self.remote_reports.credibility = baselines.gateways;
        self.ratings = baselines.ratings;
        self.ratings
            .remap_ids(|old_id| new_ids.get(&old_id).copied());
    }

    fn restore_decision(
        &mut self,
        decision: DecisionRecord,
        interfaces: &[Interface],
        baselines_time: Time,
    ) {
        let now = self.clock.now();
        let identity = decision.identity;
        let attachment =
            self.map_attachment(Attachment::from_record(decision.attachment), interfaces);
        let devices = &mut self.tracker.devices;
        devices.restore_subscriber_attachment(identity, attachment);
        let mut known_id = devices.find(identity, attachment);
        if attachment == Attachment::Unattached {
            known_id = known_id.or(devices.find_primary(identity));
        }
        let Some(id) = known_id.or_else(|| devices.insert_over_limit(identity, attachment, now))
        else {
            return;
        };
        let trust = &mut self.shards.get_or_insert_state(id, now).trust;
        trust.reputation = Persist::from_record(decision.reputation);
        trust.grace_until = decision.grace_until;
        self.policy
            .set_command(id, Persist::from_record(decision.command));
        if let Some(containment) = decision.containment {
            self.with_subject(id, |policy, subject| {
                policy.start_containment(subject, Persist::from_record(containment))
            });
        } else if decision.grace_until - self.config.quarantine.release_grace > baselines_time {
            // The release is later than the baselines, so they do not reflect it yet.
            self.accept_behavior(id);
        }
    }

    /// Translates a saved interface id. A device from a replay has none, and is attached when it is next seen.
    fn map_attachment(&mut self, attachment: Attachment, interfaces: &[Interface]) -> Attachment {
        let Some(saved_id) = attachment.port() else {
            return attachment;
        };
        let Some(interface) = interfaces.get(usize::from(saved_id.0)) else {
            return Attachment::Unattached;
        };
        let port = self.port(interface.clone());
        match attachment {
            Attachment::Tunnel { receiver, teid, .. } => Attachment::Tunnel {
                port,
                receiver,
                teid,
            },
            _ => Attachment::Interface(port),
        }
    }
}
