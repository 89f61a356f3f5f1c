//! Builds the response to every request, whichever transport it arrived on.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use super::device_filter::{DeviceFilter, DeviceTotals};
use super::{
    Access, AgentStatus, Call, Confirmation, Decision, EngineClient, Login, Reply, Request,
    StatusQuery,
};
use crate::engine::{CommandError, DeviceView, Engine, Explanation};
use crate::export::{EventLog, Metrics, Summary, Vendors};

/// The number of devices whose metrics are read in one call.
const METRICS_BATCH_SIZE: usize = 512;

/// Handles requests. Methods return `None` if the agent is stopping.
pub struct Handler {
    pub(super) engine: EngineClient,
    pub(super) log: Arc<EventLog>,
    pub(super) access: Access,
    pub(super) gateway: Option<Arc<str>>,
    pub(super) is_read_only: bool,
    http_address: SocketAddr,
    vendors: Vendors,
}

impl Handler {
    /// Creates a handler for the engine behind `engine`. A replay has no `gateway` name.
    pub fn new(
        engine: EngineClient,
        log: Arc<EventLog>,
        access: Access,
        http_address: SocketAddr,
        gateway: Option<Arc<str>>,
    ) -> Self {
        Self {
            engine,
            log,
            access,
            gateway,
            is_read_only: false,
            http_address,
            vendors: Vendors::default(),
        }
    }

    /// Returns the reply to the `request` of the user `actor`.
    pub async fn handle_request(&self, request: Request, actor: &str) -> Option<Reply> {
        let to_duration = |seconds: u32| Duration::from_secs(seconds.into());
        let decision = match request {
            Request::Status(query) => return self.get_status(query).await,
            Request::Explain { device } => {
                let result = self.explain_device(device).await?;
                return Some(into_reply(
                    result.map(|explanation| Reply::Explanation(Box::new(explanation))),
                ));
            }
            Request::Events(query) => return self.list_events(query).await,
            Request::Acknowledge { ids, through } => {
                return Some(self.acknowledge_events(&ids, through, actor));
            }
            Request::Note { id, text } => return Some(self.add_note(id, &text, actor)),
            Request::Console { rotate } => return self.handle_console(rotate, actor).await,
            Request::Label { device, kind, text } => Decision::Label(device, kind, text),
            Request::Rank {
                service,
                client,
                size,
                load,
            } => {
                let rank_providers = move |engine: &mut Engine| {
                    engine.flush_queues();
                    engine.rank(service.as_deref(), client.as_deref(), size, load)
                };
                let providers = self.engine.run(rank_providers).await?;
                return Some(into_reply(providers.map(Reply::Providers)));
            }
            Request::Rate(rating) => {
                let credibility = self.engine.run(move |engine| engine.rate(&rating)).await?;
                return Some(into_reply(credibility.map(|credibility| {
                    Reply::Done(Confirmation {
                        message: format!("noted; the reporter's credibility is {credibility:.2}"),
                        ..Confirmation::default()
                    })
                })));
            }
            Request::Quarantine { devices, seconds } => {
                Decision::Quarantine(devices, seconds.map(to_duration))
            }
            Request::Restrict { devices, seconds } => {
                Decision::Restrict(devices, seconds.map(to_duration))
            }
            Request::Approve { devices } => Decision::Approve(devices),
            Request::Release { devices } => Decision::Release(devices),
            Request::ReleaseAll => Decision::ReleaseAll,
            Request::Pause { seconds } => Decision::Pause(to_duration(seconds)),
        };
        self.submit_decision(decision, actor).await
    }

    async fn submit_decision(&self, decision: Decision, actor: &str) -> Option<Reply> {
        self.engine
            .0
            .call(|reply| Call::Decide(decision, actor.into(), reply))
            .await
    }

    async fn handle_console(&self, should_rotate: bool, actor: &str) -> Option<Reply> {
        if should_rotate {
            let result = self.access.replace_key();
            self.submit_decision(Decision::Record("all console tokens revoked"), actor)
                .await?;
            if let Err(error) = result {
                return Some(Reply::Error(format!("{error:#}")));
            }
        }
        Some(Reply::Login(self.create_login(actor)))
    }

    pub(super) fn create_login(&self, user: &str) -> Login {
        let mut address = self.http_address;
        if address.ip().is_unspecified() {
            address.set_ip(IpAddr::V4(Ipv4Addr::LOCALHOST));
        }
        let token = self.access.issue_token(user);
        Login {
            url: format!("http://{address}/login?token={token}"),
            token,
        }
    }

    /// Returns the state of the agent outside the engine.
    pub async fn get_agent_status(&self) -> Option<AgentStatus> {
        self.engine.0.call(Call::GetStatus).await
    }

    /// Collects the values of all metrics.
    pub async fn collect_metrics(&self) -> Option<Metrics> {
        let health = self.get_agent_status().await?.health;
        let create_metrics = |engine: &mut Engine| Metrics::without_devices(engine, health);
        let mut metrics = self.engine.run(create_metrics).await?;
        let add_scores = |scores| metrics.add_scores(scores);
        self.engine
            .read_slices(Engine::get_device_scores, add_scores)
            .await?;
        for batch in metrics.take_series_ids().chunks(METRICS_BATCH_SIZE) {
            let ids = batch.to_vec();
            let read_devices = move |engine: &mut Engine| engine.get_metrics_by_id(&ids);
            metrics.add_series(self.engine.run(read_devices).await?);
        }
        Some(metrics)
    }

    pub(super) async fn explain_device(
        &self,
        device: String,
    ) -> Option<Result<Explanation, CommandError>> {
        let explain = move |engine: &mut Engine| {
            engine.flush_queues();
            engine.explain(&device)
        };
        let mut result = self.engine.run(explain).await?;
        if let Ok(explanation) = &mut result {
            self.vendors.fill_vendor(&mut explanation.device);
            explanation.evidence = self
                .log
                .find_latest_evidence(&explanation.device.id)
                .map(|(_, path)| path);
        }
        Some(result)
    }

    async fn get_status(&self, query: StatusQuery) -> Option<Reply> {
        let includes_fleet = query.all_gateways;
        let mut filter = DeviceFilter::new(query);
        let mut summary = self.get_empty_summary().await?;
        summary.device_counts = self.filter_devices(&mut filter).await?.by_state;
        if includes_fleet && !self.add_remote_devices(&mut filter).await? {
            let message = "this agent is in no fleet; start it with --fleet";
            return Some(Reply::Error(message.into()));
        }
        let is_selective = filter.is_selective();
        summary.devices = filter.into_devices();
        summary.events = self.get_recent_events();
        if is_selective {
            let ids: BTreeSet<&String> = summary.devices.iter().map(|device| &device.id).collect();
            summary.events.retain(|event| ids.contains(&event.device));
        }
        Some(Reply::Status(summary))
    }

    /// Returns the totals and the warnings, without devices and events.
    pub(super) async fn get_empty_summary(&self) -> Option<Summary> {
        let status = self.get_agent_status().await?;
        let create_summary = |engine: &mut Engine| {
            engine.flush_queues();
            Summary::with_devices(engine, Vec::new())
        };
        let mut summary = self.engine.run(create_summary).await?;
        summary.warnings.extend(status.faults);
        summary.warnings.extend(status.warnings);
        Some(summary)
    }

    /// Passes every local device to `visit`.
    pub(super) async fn visit_devices(&self, mut visit: impl FnMut(DeviceView)) -> Option<()> {
        let add_devices = |devices: Vec<_>| {
            for mut device in devices {
                self.vendors.fill_vendor(&mut device);
                visit(device);
            }
        };
        self.engine
            .read_slices(Engine::get_device_views, add_devices)
            .await
    }

    /// Passes every local device to `filter`, and returns their counts.
    pub(super) async fn filter_devices(&self, filter: &mut DeviceFilter) -> Option<DeviceTotals> {
        let mut totals = DeviceTotals::default();
        self.visit_devices(|device| {
            totals.add_device(&device);
            filter.add_device(device);
        })
        .await?;
        Some(totals)
    }

    /// Passes the other gateways' devices to `filter`. Returns false if there is no fleet.
    async fn add_remote_devices(&self, filter: &mut DeviceFilter) -> Option<bool> {
        let mut last_key = None;
        loop {
            let build_call = |reply| Call::GetRemoteDevices(last_key.take(), reply);
            let Some(page) = self.engine.0.call(build_call).await? else {
                return Some(false);
            };
            if page.is_empty() {
                return Some(true);
            }
            for (key, device) in page {
                filter.add_device(device);
                last_key = Some(key);
            }
        }
    }
}

fn into_reply(result: Result<Reply, CommandError>) -> Reply {
    result.unwrap_or_else(|error| Reply::Error(error.to_string()))
}
