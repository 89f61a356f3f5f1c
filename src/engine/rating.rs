//! Applications' ratings, and providers ranked by what the service model predicts.

use serde::{Deserialize, Serialize};

use super::{CommandError, Engine};
use crate::check::monitor::MAX_SERVICES;
use crate::check::service::{RequestFeatures, Service};
use crate::trust::{MAX_REPORTERS, State};
use crate::types::device_id::DeviceId;
use crate::types::text::sanitize_text;

/// "`reporter` found `device` good, or bad."
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rating {
    /// A device, or any name that an application goes by.
    pub reporter: String,
    pub device: String,
    pub good: bool,
    pub service: String,
    /// The request's size in bytes, and the requests a second that the provider had.
    #[serde(default)]
    pub size: u32,
    #[serde(default)]
    pub load: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Provider {
    pub id: String,
    pub name: Option<String>,
    pub service: String,
    /// The chance that its next answer is good.
    pub predicted: f32,
    pub outcomes: f32,
    pub state: State,
    pub trust: f32,
}

impl Engine {
    /// Records a rating, and returns the reporter's credibility.
    pub fn rate(&mut self, rating: &Rating) -> Result<f32, CommandError> {
        let provider = self.tracker.devices.resolve(&self.config, &rating.device)?;
        let voter = self
            .tracker
            .devices
            .resolve_identity(&self.config, &rating.reporter);
        let reporter = voter
            .and_then(|id| self.get_device_id(id))
            .unwrap_or_else(|| sanitize_text(rating.reporter.as_bytes()));
        let features = self.build_features(voter, provider, rating.size, rating.load);
        let name = sanitize_text(rating.service.as_bytes());
        let services = &mut self.tracker.monitor.get_stats_mut(provider).services;
        let index = services
            .iter()
            .position(|service| service.name == name)
            .unwrap_or(services.len());
        if index == MAX_SERVICES {
            let device = self.get_device_id(provider).unwrap_or_default();
            return Err(CommandError::ServiceLimit {
                service: name,
                device,
                limit: MAX_SERVICES,
            });
        }
        if index == services.len() {
            services.push(Service::new(name, 0));
        }
        if self
            .ratings
            .apply(&reporter, &mut services[index], features, rating.good)
            .is_none()
        {
            return Err(CommandError::ReporterLimit {
                reporter,
                limit: MAX_REPORTERS,
            });
        }
        self.tracker.monitor.mark_served(provider);
        if let Some(voter) = voter {
            self.ratings.record_vote(voter, provider, rating.good);
            self.population.is_network_stale = true;
        }
        Ok(self.ratings.get_credibility(&reporter))
    }

    /// Ranks the providers of `service`, or of all services, best first. With a `client`, `size` or
    /// `load`, the prediction is for such a request.
    pub fn rank(
        &mut self,
        service: Option<&str>,
        client: Option<&str>,
        size: Option<u32>,
        load: Option<u32>,
    ) -> Result<Vec<Provider>, CommandError> {
        let client = client
            .map(|client| self.tracker.devices.resolve(&self.config, client))
            .transpose()?;
        let is_specific = client.is_some() || size.is_some() || load.is_some();
        let is_selected = |offered: &Service| {
            service.is_none_or(|name| offered.name == name || name.parse() == Ok(offered.port))
        };
        let mut providers = Vec::new();
        for device in self.tracker.devices.iter() {
            let id = device.id;
            if !self
                .tracker
                .monitor
                .get_stats(id)
                .is_some_and(|stats| stats.services.iter().any(is_selected))
            {
                continue;
            }
            let features = is_specific
                .then(|| self.build_features(client, id, size.unwrap_or(0), load.unwrap_or(0)));
            let (state, trust) = self
                .get_device(id)
                .map_or((State::Learning, 0.0), |device| {
                    (device.get_state(), device.state.trust.score)
                });
            for offered in self.tracker.monitor.get_stats_mut(id).services.iter_mut() {
                if is_selected(offered) {
                    providers.push(Provider {
                        id: self.tracker.devices.format_id(device),
                        name: device.get_display_name(&self.config),
                        service: offered.name.clone(),
                        predicted: if state == State::Quarantined {
                            0.0
                        } else {
                            offered.predict(features)
                        },
                        outcomes: offered.sum_outcomes().total(),
                        state,
                        trust,
                    });
                }
            }
        }
        providers.sort_by(|a, b| {
            a.service
                .cmp(&b.service)
                .then(b.predicted.total_cmp(&a.predicted))
        });
        Ok(providers)
    }

    fn build_features(
        &self,
        client: Option<DeviceId>,
        provider: DeviceId,
        size: u32,
        load: u32,
    ) -> RequestFeatures {
        let get_peer_sets = |id: Option<DeviceId>| {
            id.and_then(|id| self.tracker.monitor.get_stats(id))
                .map(|stats| stats.peer_sets)
                .unwrap_or_default()
        };
        RequestFeatures::new(
            size,
            load,
            &get_peer_sets(client),
            &get_peer_sets(Some(provider)),
        )
    }
}
