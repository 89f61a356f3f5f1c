//! A connection to the key-value bucket.
//!
//! It uses the bucket's stream directly. The library's key-value API needs nats-server 2.10 to
//! create a bucket, and its watcher panics on a message with an unexpected subject.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use async_nats::jetstream::consumer::DeliverPolicy;
use async_nats::jetstream::consumer::push::{Ordered, OrderedConfig};
use async_nats::jetstream::context::CreateStreamErrorKind;
use async_nats::jetstream::{self, ErrorCode, stream};
use async_nats::{Client, ConnectOptions, Event};
use futures_util::future::join_all;
use tokio::sync::Notify;

use crate::config;

pub const NATS_TIMEOUT: Duration = Duration::from_secs(3);
const STREAM_NAME: &str = "KV_edgetrust";
const SUBJECT_PREFIX: &str = "$KV.edgetrust.";
const OPERATION_HEADER: &str = "KV-Operation";
const CLUSTER_REPLICA_COUNT: usize = 3;

/// The bucket, opened with one login.
#[derive(Clone)]
pub struct Bucket {
    client: Client,
    context: jetstream::Context,
    stream: stream::Stream,
}

impl Bucket {
    /// Connects, and creates the bucket if it does not exist. `disconnected` is notified when the
    /// connection is lost.
    pub async fn open(
        settings: &config::Fleet,
        gateway_name: &str,
        credentials_file: Option<&Path>,
        disconnected: Arc<Notify>,
    ) -> Result<Self> {
        let mut options = build_options(settings)
            .name(gateway_name)
            .custom_inbox_prefix(format!("_INBOX.{gateway_name}"))
            .event_callback(move |event| {
                if event == Event::Disconnected {
                    disconnected.notify_one();
                }
                std::future::ready(())
            });
        if let Some(path) = credentials_file {
            options = add_credentials(options, path)?;
        }
        let client = options
            .connect(&settings.get_server_urls()[..])
            .await
            .context("no server accepted the connection")?;
        let mut context = jetstream::new(client.clone());
        context.set_timeout(NATS_TIMEOUT);
        let stream = open_stream(&client, &context, settings.replicas)
            .await
            .context("cannot open or create the bucket (is JetStream enabled?)")?;
        Ok(Self {
            client,
            context,
            stream,
        })
    }

    /// Returns true if a client without a login can connect to one of the servers.
    pub async fn accepts_anonymous_clients(&self, settings: &config::Fleet) -> bool {
        if settings.credentials_file.is_none() || !self.client.server_info().auth_required {
            return true;
        }
        // A server with `no_auth_user` can announce that it requires a login, yet need none.
        let urls = settings.get_server_urls().into_iter();
        let attempts = urls.map(|url| build_options(settings).connect(url));
        join_all(attempts).await.iter().any(Result::is_ok)
    }

    /// Writes `value`, and waits for the server's acknowledgement.
    pub async fn put_value(&self, key: &str, value: Vec<u8>) -> Result<()> {
        let subject = format!("{SUBJECT_PREFIX}{key}");
        self.context.publish(subject, value.into()).await?.await?;
        Ok(())
    }

    /// Streams the current entries whose keys match `pattern`, and then every change.
    pub async fn watch_keys(&self, pattern: &str) -> Result<Ordered> {
        let config = OrderedConfig {
            deliver_subject: self.client.new_inbox(),
            filter_subject: format!("{SUBJECT_PREFIX}{pattern}"),
            deliver_policy: DeliverPolicy::LastPerSubject,
            ..Default::default()
        };
        Ok(self
            .stream
            .create_consumer(config)
            .await?
            .messages()
            .await?)
    }
}

/// Returns the key and value of a message from [`Bucket::watch_keys`]. The value of a deleted key
/// is `None`.
pub fn parse_entry(message: &async_nats::Message) -> Option<(&str, Option<&[u8]>)> {
    let key = message.subject.strip_prefix(SUBJECT_PREFIX)?;
    let operation = message
        .headers
        .as_ref()
        .and_then(|headers| headers.get(OPERATION_HEADER));
    let is_deleted =
        operation.is_some_and(|operation| matches!(operation.as_str(), "DEL" | "PURGE"));
    Some((key, (!is_deleted).then_some(&message.payload[..])))
}

fn build_options(settings: &config::Fleet) -> ConnectOptions {
    let options = ConnectOptions::new()
        .connection_timeout(NATS_TIMEOUT)
        .ping_interval(NATS_TIMEOUT)
        .request_timeout(Some(NATS_TIMEOUT));
    match &settings.ca_file {
        Some(path) => options
            .add_root_certificates(path.clone())
            .require_tls(true),
        None => options,
    }
}

fn add_credentials(options: ConnectOptions, path: &Path) -> Result<ConnectOptions> {
    let text =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    if text.contains("BEGIN NATS USER JWT") {
        return Ok(options.credentials(&text)?);
    }
    let Some((user, password)) = config::parse_credentials(&text) else {
        bail!(
            "{} must be a NATS .creds file, or contain USER:PASSWORD",
            path.display()
        );
    };
    Ok(options.user_and_password(user, password))
}

/// A `replica_count` of zero selects the count from the server's topology.
async fn open_stream(
    client: &Client,
    context: &jetstream::Context,
    replica_count: usize,
) -> Result<stream::Stream> {
    let open_with_replicas = |num_replicas| {
        context.get_or_create_stream(stream::Config {
            name: STREAM_NAME.into(),
            subjects: vec![format!("{SUBJECT_PREFIX}>")],
            max_messages_per_subject: 1,
            num_replicas,
            allow_rollup: true,
            deny_delete: true,
            discard: stream::DiscardPolicy::New,
            ..Default::default()
        })
    };
    if replica_count > 0 || client.server_info().cluster.is_none() {
        return Ok(open_with_replicas(replica_count.max(1)).await?);
    }
    // A single server with a leaf node connection also announces a cluster name.
    match open_with_replicas(CLUSTER_REPLICA_COUNT).await {
        Err(error) if is_unclustered_error(&error.kind()) => Ok(open_with_replicas(1).await?),
        result => Ok(result?),
    }
}

fn is_unclustered_error(kind: &CreateStreamErrorKind) -> bool {
    matches!(kind, CreateStreamErrorKind::JetStream(error)
        if error.error_code() == ErrorCode::STREAM_REPLICAS_NOT_SUPPORTED)
}
