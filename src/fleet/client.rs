//! Reads the bucket's changes, and reconciles the bucket with the outbox.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::bucket::{self, Bucket, NATS_TIMEOUT};
use super::outbox::{Outbox, refresh_outbox};
use super::{FleetMessage, Ignored, Update, message};
use crate::api::EngineClient;
use crate::config::{self, Config};
use crate::engine::{DeviceReport, OperatorCommand};
use crate::platform::clock;
use crate::types::address::Identity;
use crate::types::time::Time;

const RECONNECT_INTERVAL: Duration = Duration::from_secs(1);
const RECONCILE_INTERVAL: Duration = Duration::from_secs(30);
/// An unchanged report is published again after this long, so that it does not expire.
const REFRESH_INTERVAL: Duration = Duration::from_secs(86_400);
/// The initial entries are considered read once none has arrived for this long.
const INITIAL_READ_IDLE_TIME: Duration = Duration::from_millis(150);
/// Decisions are checked after each batch of reports, so they never wait for all reports.
const REPORT_BATCH_SIZE: usize = 512;
const MAX_CONCURRENT_WRITES: usize = 64;
/// Timestamps lose precision as JSON numbers. Within this difference they are equal.
const TIMESTAMP_TOLERANCE: Duration = Duration::from_millis(1);

struct Client<F> {
    settings: config::Fleet,
    gateway_name: String,
    outbox: watch::Receiver<Outbox>,
    on_update: F,
}

/// The state of one connection.
struct Session {
    bucket: Bucket,
    /// The bucket, opened with the login for decisions.
    operator_bucket: Bucket,
    ignores_decisions: bool,
    /// The timestamp of each decision that the bucket is known to hold.
    stored_commands: RefCell<BTreeMap<Identity, Time>>,
    initial_read_done: Notify,
}

/// This gateway's reports in the bucket, by key, with the time of publication.
type PublishedReports = BTreeMap<String, (Time, DeviceReport)>;

/// Shares the state of `engine` until the agent stops, and reconnects after each failure.
/// `decision_signal` must be notified when the engine's revision changes.
pub async fn run(
    config: Config,
    engine: EngineClient,
    decision_signal: Arc<Notify>,
    on_update: impl AsyncFn(Update),
) {
    let (sender, outbox) = watch::channel(Outbox::default());
    let client = Client {
        gateway_name: crate::platform::get_gateway_name(&config),
        settings: config.fleet,
        outbox,
        on_update,
    };
    tokio::select! {
        _ = refresh_outbox(sender, &engine, &decision_signal, config.frames.length) => {}
        () = client.run_sessions() => {}
    }
}

impl<F: AsyncFn(Update)> Client<F> {
    async fn run_sessions(&self) {
        loop {
            if let Err(error) = self.run_session().await {
                let message = format!(
                    "the fleet cannot be reached: {error}: {}",
                    error.root_cause()
                );
                (self.on_update)(Update::Connection(Err(message))).await;
            }
            sleep(RECONNECT_INTERVAL).await;
        }
    }

    async fn run_session(&self) -> Result<()> {
        let settings = &self.settings;
        let disconnected = Arc::new(Notify::new());
        let open_bucket =
            |login| Bucket::open(settings, &self.gateway_name, login, disconnected.clone());
        let bucket = open_bucket(settings.credentials_file.as_deref()).await?;
        let operator_bucket = match settings.operator_credentials_file.as_deref() {
            Some(login) => open_bucket(Some(login)).await?,
            None => bucket.clone(),
        };
        let session = Session {
            ignores_decisions: !settings.allow_anonymous_decisions
                && bucket.accepts_anonymous_clients(settings).await,
            bucket,
            operator_bucket,
            stored_commands: RefCell::default(),
            initial_read_done: Notify::new(),
        };
        tokio::select! {
            biased;
            () = disconnected.notified() => bail!("the connection was lost"),
            result = self.write_entries(&session) => result,
            result = self.read_entries(&session) => result,
        }
    }

    async fn read_entries(&self, session: &Session) -> Result<()> {
        // Decisions have their own consumer, so they are not queued behind reports.
        let commands = session.bucket.watch_keys("op.>").await?;
        let reports = session.bucket.watch_keys("gw.>").await?;
        let mut entries = stream::select(commands, reports);
        (self.on_update)(Update::IgnoresDecisions(session.ignores_decisions)).await;
        (self.on_update)(Update::Connection(Ok(()))).await;
        while let Ok(entry) = timeout(INITIAL_READ_IDLE_TIME, entries.next()).await {
            self.handle_entry(session, &entry.context("the watch has ended")??.message)
                .await;
        }
        session.initial_read_done.notify_one();
        loop {
            let entry = entries.next().await.context("the watch has ended")??;
            self.handle_entry(session, &entry.message).await;
        }
    }

    async fn handle_entry(&self, session: &Session, entry: &async_nats::Message) {
        let realm = self.settings.realm.as_deref();
        let decoded = match bucket::parse_entry(entry) {
            Some((key, value)) => message::decode(key, value, realm, clock::get_wall_time()),
            None => Err(Ignored::Malformed),
        };
        let update = match decoded {
            Ok(FleetMessage::Report { gateway, .. }) if gateway == self.gateway_name => return,
            Ok(FleetMessage::OperatorCommand(device, command)) => {
                session
                    .stored_commands
                    .borrow_mut()
                    .insert(device, command.time);
                if !session.ignores_decisions {
                    Update::Message(FleetMessage::OperatorCommand(device, command))
                } else if self.is_own_command(device, command) {
                    return;
                } else {
                    Update::Ignored(Ignored::Unauthenticated)
                }
            }
            Ok(message) => Update::Message(message),
            Err(cause) => Update::Ignored(cause),
        };
        (self.on_update)(update).await;
    }

    fn is_own_command(&self, device: Identity, command: OperatorCommand) -> bool {
        let outbox = self.outbox.borrow();
        outbox.commands.get(&device).is_some_and(|own| {
            own.time
                .since(command.time)
                .max(command.time.since(own.time))
                <= TIMESTAMP_TOLERANCE
        })
    }

    async fn write_entries(&self, session: &Session) -> Result<()> {
        // The initial read of a busy fleet never becomes idle, hence the timeout.
        let _ = timeout(NATS_TIMEOUT, session.initial_read_done.notified()).await;
        let mut outbox = self.outbox.clone();
        let mut published = PublishedReports::new();
        let mut has_unshared_commands = false;
        loop {
            outbox.mark_unchanged();
            let result = self.publish_commands(session).await.map_err(|error| {
                format!(
                    "an operator's decision has not reached the fleet (check fleet.operator-credentials-file): {error}"
                )
            });
            if result.is_err() != has_unshared_commands {
                has_unshared_commands = result.is_err();
                (self.on_update)(Update::Connection(result)).await;
            }
            if self
                .publish_reports(&session.bucket, &mut published)
                .await?
                < REPORT_BATCH_SIZE
            {
                let interval = if has_unshared_commands {
                    NATS_TIMEOUT
                } else {
                    RECONCILE_INTERVAL
                };
                let _ = timeout(interval, outbox.changed()).await;
            }
        }
    }

    /// Publishes the local decisions that are newer than the stored ones. If an older decision
    /// overwrites a newer one, the gateway of the newer one publishes it again.
    async fn publish_commands(&self, session: &Session) -> Result<()> {
        let mut pending = self.outbox.borrow().commands.clone();
        pending.retain(|device, command| {
            let stored_time = session.stored_commands.borrow().get(device).copied();
            stored_time.is_none_or(|time| time + TIMESTAMP_TOLERANCE < command.time)
        });
        let publish = async |(device, command): (Identity, OperatorCommand)| {
            if let Some(key) = message::format_device_key(device, self.settings.realm.as_deref()) {
                let value = message::encode_command(&command);
                session
                    .operator_bucket
                    .put_value(&format!("op.{key}"), value)
                    .await?;
                session
                    .stored_commands
                    .borrow_mut()
                    .insert(device, command.time);
            }
            Ok(())
        };
        let writes = stream::iter(pending).map(publish);
        writes
            .buffer_unordered(MAX_CONCURRENT_WRITES)
            .try_collect()
            .await
    }

    /// Publishes one batch of changed reports, and returns its size.
    async fn publish_reports(
        &self,
        bucket: &Bucket,
        published: &mut PublishedReports,
    ) -> Result<usize> {
        let now = clock::get_wall_time();
        let pending = self.find_changed_reports(published, now);
        let publish = async |(key, report): &(String, DeviceReport)| {
            let key = format!("gw.{}.{key}", self.gateway_name);
            bucket
                .put_value(&key, message::encode_report(report, now))
                .await
        };
        stream::iter(&pending)
            .map(publish)
            .buffer_unordered(MAX_CONCURRENT_WRITES)
            .try_collect::<()>()
            .await
            .context("a report was refused")?;
        let report_count = pending.len();
        published.extend(
            pending
                .into_iter()
                .map(|(key, report)| (key, (now, report))),
        );
        published.retain(|_, (time, _)| now.since(*time) < 2 * REFRESH_INTERVAL);
        Ok(report_count)
    }

    fn find_changed_reports(
        &self,
        published: &PublishedReports,
        now: Time,
    ) -> Vec<(String, DeviceReport)> {
        let realm = self.settings.realm.as_deref();
        let outbox = self.outbox.borrow();
        let changed = outbox.reports.iter().filter_map(|(device, report)| {
            let key = message::format_device_key(*device, realm)?;
            let has_changed = published.get(&key).is_none_or(|(time, previous)| {
                now.since(*time) > REFRESH_INTERVAL || report.differs_from(previous)
            });
            has_changed.then(|| (key, report.clone()))
        });
        changed.take(REPORT_BATCH_SIZE).collect()
    }
}
