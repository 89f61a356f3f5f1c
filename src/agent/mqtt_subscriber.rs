//! A subscription to the MQTT broker, for readings that are encrypted on the wire.

use std::time::Duration;

use anyhow::Result;
use rumqttc::{
    AsyncClient, ConnectionError, Event, MqttOptions, Packet, Publish, QoS, SubscribeFilter,
    SubscribeReasonCode,
};

use super::input::Input;
use crate::config;
use crate::platform::{Mailbox, mqtt};
use crate::protocol::MAX_MESSAGE_BYTES;
use crate::types::text::sanitize_text;

const DEVICE_LEVEL: &str = "{device}";
/// A larger packet closes the connection, so this is far above [`MAX_MESSAGE_BYTES`].
const MAX_PACKET_BYTES: usize = 16 << 20;
const REQUEST_QUEUE_CAPACITY: usize = 8;
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(30);
const RECONNECT_INTERVAL: Duration = Duration::from_secs(2);

pub struct Subscription {
    options: MqttOptions,
    /// The entries of `broker.topics`.
    filters: Vec<String>,
}

impl Subscription {
    /// Reads the credentials and certificates. Returns `None` if no broker is configured.
    pub fn new(settings: &config::Broker) -> Result<Option<Self>> {
        let Some(host) = &settings.host else {
            return Ok(None);
        };
        let mut options = mqtt::build_options(host, settings)?;
        options
            .set_keep_alive(KEEP_ALIVE_INTERVAL)
            .set_max_packet_size(MAX_PACKET_BYTES, MAX_MESSAGE_BYTES);
        Ok(Some(Self {
            options,
            filters: settings.topics.clone(),
        }))
    }

    /// Sends messages and status changes to `mailbox`, and reconnects after each failure.
    pub async fn run(self, mailbox: Mailbox<Input>) {
        let (client, mut events) = AsyncClient::new(self.options.clone(), REQUEST_QUEUE_CAPACITY);
        loop {
            match events.poll().await {
                Ok(Event::Incoming(packet)) => {
                    if let Some(input) = self.handle_packet(packet, &client) {
                        mailbox.send(input).await;
                    }
                }
                Ok(Event::Outgoing(_)) => {}
                Err(error) => {
                    mailbox
                        .send(Input::Broker(Err(describe_error(&error))))
                        .await;
                    tokio::time::sleep(RECONNECT_INTERVAL).await;
                }
            }
        }
    }

    fn handle_packet(&self, packet: Packet, client: &AsyncClient) -> Option<Input> {
        match packet {
            Packet::ConnAck(_) => {
                let filters = self.filters.iter().map(|filter| {
                    SubscribeFilter::new(filter.replace(DEVICE_LEVEL, "+"), QoS::AtMostOnce)
                });
                let error = client.try_subscribe_many(filters).err()?;
                Some(Input::Broker(Err(format!(
                    "cannot subscribe to broker.topics: {error}"
                ))))
            }
            Packet::SubAck(ack) if ack.return_codes.contains(&SubscribeReasonCode::Failure) => {
                Some(Input::Broker(Err(
                    "the broker refused a filter of broker.topics".into(),
                )))
            }
            Packet::SubAck(_) => Some(Input::Broker(Ok(()))),
            Packet::Publish(message) => self.handle_message(message),
            _ => None,
        }
    }

    fn handle_message(&self, message: Publish) -> Option<Input> {
        // A retained message is an old reading.
        if message.retain || message.payload.len() > MAX_MESSAGE_BYTES {
            return None;
        }
        let mut filters = self.filters.iter();
        let device = filters
            .find_map(|filter| match_topic(filter, &message.topic))?
            .into();
        Some(Input::Published {
            device,
            topic: message.topic,
            payload: message.payload.into(),
        })
    }
}

fn describe_error(error: &ConnectionError) -> String {
    // The library wraps the certificate error in an I/O error, and only its text names the cause.
    let cause = sanitize_text(error.to_string().as_bytes());
    if cause.contains("UnsupportedCertVersion") {
        "the broker's certificate is X.509 version 1, which is not supported; reissue it as version 3 with the broker's name or address in subjectAltName, for example with `openssl x509 -req ... -extfile <(echo subjectAltName=DNS:HOST)`".into()
    } else {
        format!("the broker cannot be reached: {cause}")
    }
}

/// Returns the level of `topic` at `{device}` if the topic matches `filter` (MQTT 3.1.1, 4.7).
///
/// `rumqttc::matches` panics if the first character is not ASCII, and rejects all `$` topics.
fn match_topic<'a>(filter: &str, topic: &'a str) -> Option<&'a str> {
    let mut levels = topic.split('/');
    let mut device = None;
    for (index, pattern) in filter.split('/').enumerate() {
        let is_wildcard = matches!(pattern, "#" | "+" | DEVICE_LEVEL);
        if index == 0 && is_wildcard && topic.starts_with('$') {
            return None;
        }
        if pattern == "#" {
            return device;
        }
        let level = levels.next()?;
        if pattern == DEVICE_LEVEL {
            device = Some(level);
        } else if !is_wildcard && pattern != level {
            return None;
        }
    }
    if levels.next().is_none() {
        device
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn match_topic_follows_the_mqtt_rules() {
        for (filter, topic, expected) in [
            ("{device}/#", "Überdachung/temperature", Some("Überdachung")),
            ("$aws/things/{device}/+", "$aws/things/a/shadow", Some("a")),
            ("{device}/#", "$SYS/load", None),
            ("plant/{device}/#", "plant/a", Some("a")),
            ("plant/{device}/#", "plant", None),
            ("plant/{device}", "plant/a/b", None),
            ("plant/{device}/t", "plant/a/h", None),
            ("+/{device}", "/a", Some("a")),
            ("plant/{device}", "", None),
        ] {
            assert_eq!(match_topic(filter, topic), expected, "{filter} {topic}");
        }
    }
}
