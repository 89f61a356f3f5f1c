//! Calls from the I/O thread to the engine thread.

use std::time::Duration;

use tokio::sync::oneshot;

use super::Reply;
use crate::engine::{DeviceView, Engine, LabelKind};
use crate::export::Health;
use crate::platform::Mailbox;
use crate::types::address::Identity;

/// A gateway's name, and a device that it reports.
pub type RemoteKey = (String, Identity);

/// A bounded unit of work for the engine thread.
pub enum Call {
    /// Runs a function on the engine.
    Run(Box<dyn FnOnce(&mut Engine) + Send>),
    /// Returns the state of everything around the engine.
    GetStatus(oneshot::Sender<AgentStatus>),
    /// Returns the next page of other gateways' devices after a key, or `None` without a fleet.
    GetRemoteDevices(
        Option<RemoteKey>,
        oneshot::Sender<Option<Vec<(RemoteKey, DeviceView)>>>,
    ),
    /// Applies a named user's decision, and replies once it is on disk and in the firewall.
    Decide(Decision, String, oneshot::Sender<Reply>),
}

/// An operator's request that changes the agent's state.
pub enum Decision {
    /// Quarantines devices for a duration, or until a release.
    Quarantine(Vec<String>, Option<Duration>),
    /// Restricts devices for a duration, or until a release.
    Restrict(Vec<String>, Option<Duration>),
    /// Accepts devices and their pending endpoints.
    Approve(Vec<String>),
    /// Releases devices.
    Release(Vec<String>),
    /// Releases every contained device.
    ReleaseAll,
    /// Suspends new automatic quarantines. Zero ends a pause.
    Pause(Duration),
    /// Sets a device's name or type.
    Label(String, LabelKind, String),
    /// Changes nothing, and records this text as an action.
    Record(&'static str),
}

/// The state of the agent outside the engine.
pub struct AgentStatus {
    /// The values for the metrics.
    pub health: Health,
    /// Failures of capture or enforcement, which make `/healthz` fail.
    pub faults: Vec<String>,
    /// Other conditions that `status` shows.
    pub warnings: Vec<String>,
}

/// A task's access to the engine thread. Methods return `None` if the agent is stopping.
#[derive(Clone)]
pub struct EngineClient(pub Mailbox<Call>);

impl EngineClient {
    /// Runs `function` on the engine thread, between two rounds of packets.
    pub async fn run<T: Send + 'static>(
        &self,
        function: impl FnOnce(&mut Engine) -> T + Send + 'static,
    ) -> Option<T> {
        let build_call = |reply: oneshot::Sender<T>| {
            Call::Run(Box::new(move |engine| drop(reply.send(function(engine)))))
        };
        self.0.call(build_call).await
    }

    /// Runs `read` on the engine thread for each slice of the device table, and passes each
    /// result to `consume` on this thread. Packets are processed between slices.
    pub async fn read_slices<T: Send + 'static>(
        &self,
        read: impl Fn(&Engine, usize) -> T + Clone + Send + 'static,
        mut consume: impl FnMut(T),
    ) -> Option<()> {
        let slice_count = self.run(|engine| engine.get_view_slice_count()).await?;
        let mut previous = None;
        for slice in 0..slice_count {
            let read = read.clone();
            let (reply, receiver) = oneshot::channel();
            self.0
                .send(Call::Run(Box::new(move |engine| {
                    drop(reply.send(read(engine, slice)))
                })))
                .await;
            // The engine thread reads this slice while the previous one is consumed.
            if let Some(result) = previous.take() {
                consume(result);
            }
            previous = Some(receiver.await.ok()?);
        }
        if let Some(result) = previous {
            consume(result);
        }
        Some(())
    }
}
