//! Bounds the number of connections of one listener.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use tokio::task::{JoinHandle, spawn_local};

/// Above this count the oldest client is disconnected, so idle clients cannot lock others out.
const MAX_CLIENTS: usize = 128;
const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// The connections of one listener, oldest first.
#[derive(Default)]
pub struct ClientTasks(VecDeque<JoinHandle<Option<()>>>);

impl ClientTasks {
    /// Spawns the task for an accepted connection, or backs off after a failure to accept.
    pub async fn spawn_task(
        &mut self,
        task: io::Result<impl Future<Output = Option<()>> + 'static>,
    ) {
        self.0.retain(|client| !client.is_finished());
        if self.0.len() >= MAX_CLIENTS
            && let Some(oldest) = self.0.pop_front()
        {
            oldest.abort();
        }
        match task {
            Ok(task) => self.0.push_back(spawn_local(task)),
            Err(_) => tokio::time::sleep(ACCEPT_RETRY_INTERVAL).await,
        }
        tokio::task::yield_now().await;
    }
}
