//! Serves the console read-only for an engine that has finished a replay.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::task::LocalSet;

use super::{Access, AgentStatus, Call, ClientTasks, EngineClient, Handler, http};
use crate::config;
use crate::engine::{Engine, Event};
use crate::export::{EventLog, Health};
use crate::platform::Mailbox;

/// Serves until the process is terminated. `on_ready` gets the login URL.
pub fn serve_replay(
    engine: &mut Engine,
    events: Vec<Event>,
    warnings: &[String],
    address: SocketAddr,
    on_ready: impl FnOnce(&str),
) -> Result<()> {
    let listener = TcpListener::bind(address).with_context(|| {
        format!("cannot listen on {address}; name another address with --listen")
    })?;
    listener.set_nonblocking(true)?;
    let settings = config::Http {
        listen: listener.local_addr()?,
        publish_page: true,
        ..engine.config().http.clone()
    };
    let log = Arc::new(EventLog::default());
    for event in events.into_iter().filter(|event| !event.routine) {
        log.append_event(event);
    }
    let (mailbox, calls) = Mailbox::new();
    let mut handler = Handler::new(
        EngineClient(mailbox),
        log,
        Access::create_temporary()?,
        settings.listen,
        None,
    );
    handler.is_read_only = true;
    let url = handler.create_login("viewer").url;
    let router = http::build_router(Arc::new(handler), settings);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
    let serve =
        async move {
            let mut clients = ClientTasks::default();
            loop {
                let accepted = listener.accept().await;
                clients
                    .spawn_task(accepted.map(|(stream, client)| {
                        http::serve_connection(stream, client, router.clone())
                    }))
                    .await;
            }
        };
    std::thread::Builder::new()
        .name("io".into())
        .spawn(move || LocalSet::new().block_on::<_>(&runtime, serve))?;
    // The simulator marks its own blocks as enforced, but a replay has no firewall.
    engine.set_enforced(|_| false);
    on_ready(&url);
    let engine_warnings = engine.get_overview().warnings;
    for call in calls {
        match call {
            Call::Run(function) => function(engine),
            Call::GetStatus(reply) => drop(
                reply.send(AgentStatus {
                    health: Health::default(),
                    faults: Vec::new(),
                    warnings: warnings
                        .iter()
                        .filter(|warning| !engine_warnings.contains(warning))
                        .cloned()
                        .collect(),
                }),
            ),
            Call::GetRemoteDevices(..) | Call::Decide(..) => {}
        }
    }
    Ok(())
}
