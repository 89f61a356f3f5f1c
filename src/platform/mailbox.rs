//! A bounded channel that both threads and async tasks can send to, and a thread can select on.

use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, TrySendError};
use tokio::sync::oneshot;

const CAPACITY: usize = 512;
const RETRY_INTERVAL: Duration = Duration::from_millis(2);

/// The sending end. Messages are discarded once the receiver has been dropped.
pub struct Mailbox<T>(Sender<T>);

impl<T> Clone for Mailbox<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Mailbox<T> {
    /// Creates both ends of a channel.
    pub fn new() -> (Self, Receiver<T>) {
        let (sender, receiver) = crossbeam_channel::bounded(CAPACITY);
        (Self(sender), receiver)
    }

    /// Sends `message`, blocking the thread while the channel is full.
    pub fn send_blocking(&self, message: T) {
        let _ = self.0.send(message);
    }

    /// Sends `message`, yielding to other tasks while the channel is full.
    pub async fn send(&self, mut message: T) {
        while let Err(TrySendError::Full(rejected)) = self.0.try_send(message) {
            message = rejected;
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }

    /// Sends a message that carries a reply channel, and awaits the reply. Returns `None` if the
    /// receiver drops the message.
    pub async fn call<R>(&self, build_message: impl FnOnce(oneshot::Sender<R>) -> T) -> Option<R> {
        let (sender, receiver) = oneshot::channel();
        self.send(build_message(sender)).await;
        receiver.await.ok()
    }
}
