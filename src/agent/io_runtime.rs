//! The thread that serves sockets and signals, off the packet path.

use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::net::{TcpListener, UnixListener};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
use tokio::task::LocalSet;

use super::input::Input;
#[cfg(feature = "mqtt")]
use super::mqtt_subscriber::Subscription;
use crate::api::{Access, ClientTasks, EngineClient, Handler, http, socket};
use crate::config::{Config, Http};
use crate::export::EventLog;
use crate::platform::{Mailbox, get_gateway_name};

/// Starts the thread. The sockets are bound first, so a failure to bind stops the agent's start.
/// `decision_signal` is `None` without a fleet.
pub fn start(
    config: &Config,
    mailbox: Mailbox<Input>,
    engine: EngineClient,
    log: Arc<EventLog>,
    #[cfg_attr(not(feature = "fleet"), expect(unused_variables))] decision_signal: Option<
        Arc<Notify>,
    >,
) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let runtime_guard = runtime.enter();
    #[cfg(feature = "mqtt")]
    let subscription = Subscription::new(&config.broker)?;
    let address = config.http.listen;
    let http_listener = runtime
        .block_on(TcpListener::bind(address))
        .with_context(|| {
            format!("cannot listen on {address}; name another address with --listen")
        })?;
    let control_listener = socket::bind_listener(&config.socket)?;
    control_listener.set_nonblocking(true)?;
    let control_listener = UnixListener::from_std(control_listener)?;
    let mut hangup = signal(SignalKind::hangup())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    drop(runtime_guard);
    let settings = Http {
        listen: http_listener.local_addr()?,
        ..config.http.clone()
    };
    let access = Access::open(&config.state_dir)?;
    let gateway = Some(get_gateway_name(config).into());
    let handler = Arc::new(Handler::new(
        engine.clone(),
        log,
        access,
        settings.listen,
        gateway,
    ));
    let router = http::build_router(handler.clone(), settings);
    #[cfg(feature = "fleet")]
    let config = config.clone();
    let serve = move || async move {
        #[cfg(feature = "fleet")]
        if let Some(signal) = decision_signal {
            let mailbox = mailbox.clone();
            let on_update = async move |update| mailbox.send(Input::Fleet(update)).await;
            tokio::task::spawn_local(crate::fleet::run(
                config.clone(),
                engine.clone(),
                signal,
                on_update,
            ));
        }
        #[cfg(feature = "mqtt")]
        if let Some(subscription) = subscription {
            tokio::task::spawn_local(subscription.run(mailbox.clone()));
        }

        let mut http_clients = ClientTasks::default();
        let mut control_clients = ClientTasks::default();
        loop {
            tokio::select! {
                _ = hangup.recv() => mailbox.send(Input::Reload).await,
                _ = terminate.recv() => mailbox.send(Input::Stop).await,
                _ = interrupt.recv() => mailbox.send(Input::Stop).await,
                accepted = http_listener.accept() => {
                    let task = accepted.map(|(stream, client)| {
                        http::serve_connection(stream, client, router.clone())
                    });
                    http_clients.spawn_task(task).await;
                }
                accepted = control_listener.accept() => {
                    let task = accepted.map(|(stream, _)| socket::serve_connection(stream, handler.clone()));
                    control_clients.spawn_task(task).await;
                }
            }
        }
    };
    std::thread::Builder::new()
        .name("io".into())
        .spawn(move || LocalSet::new().block_on(&runtime, serve()))?;
    Ok(())
}
