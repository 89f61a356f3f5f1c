//! One device's parser sessions, which turn its payloads into readings.

use smallvec::SmallVec;

use super::framer::Framer;
use super::payload::{self, Format, JsonTemplates, SparkplugAliases};
use super::{Fields, Message, Protocol, coap, modbus, mqtt};
use crate::flow::{Segment, StreamEvent, TcpReassembler};
use crate::packet::TcpFlags;
use crate::types::time::Time;

/// The maximum number of sessions of one device. A new one replaces the oldest.
const MAX_SESSIONS: usize = 16;

/// The relation of a payload to the device whose sessions receive it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// The device sent the payload.
    Sent,
    /// The device received this request, which identifies the values in its response.
    Requested,
}

/// One packet's payload.
pub struct Chunk<'a> {
    /// `None` for a payload that is not parsed.
    pub protocol: Option<Protocol>,
    /// The relation of the payload to the device.
    pub role: Role,
    /// A hash of the peer's address and both ports.
    pub connection: u64,
    /// The TCP flags.
    pub flags: TcpFlags,
    /// The payload and its sequence number.
    pub segment: Segment<'a>,
}

/// The parser state of all connections of one device.
#[derive(Default)]
pub struct DeviceSessions {
    sessions: SmallVec<Session, 1>,
    coap: coap::Endpoint,
    publisher: Publisher,
}

/// The MQTT state that is kept across connections.
#[derive(Default)]
struct Publisher {
    clients: mqtt::Clients,
    sparkplug: Option<Box<SparkplugAliases>>,
}

struct Session {
    connection: u64,
    reassembler: TcpReassembler,
    framer: Framer,
    parser: SessionParser,
}

enum SessionParser {
    Mqtt(mqtt::Connection),
    Modbus(Box<modbus::PendingReads>),
}

/// Buffers that all sessions of a shard share.
#[derive(Default)]
pub struct SessionBuffers {
    fields: Fields,
    templates: JsonTemplates,
    channel: Vec<u8>,
}

impl DeviceSessions {
    /// Parses `chunk`, and passes each message with readings to `sink`.
    #[inline]
    pub fn handle(
        &mut self,
        chunk: &Chunk<'_>,
        scratch: &mut SessionBuffers,
        sink: &mut impl FnMut(&Message<'_>),
    ) {
        let segment = &chunk.segment;
        match (chunk.protocol, chunk.role) {
            (Some(Protocol::Coap), Role::Requested) => {
                self.coap.handle_query(chunk.connection, segment.bytes)
            }
            (Some(Protocol::Coap), Role::Sent)
                if segment.bytes.len() == segment.length as usize =>
            {
                if let Some((format, body)) =
                    self.coap
                        .read(chunk.connection, segment.bytes, &mut scratch.channel)
                {
                    let fields = scratch.templates.decode(format, body, &mut scratch.fields);
                    emit_message(
                        segment.time,
                        Protocol::Coap,
                        &scratch.channel,
                        b"",
                        fields,
                        sink,
                    );
                }
            }
            (Some(Protocol::Bacnet), Role::Sent) => {
                let SessionBuffers {
                    fields, channel, ..
                } = scratch;
                fields.clear();
                super::bacnet_readings::read_present_values(segment.bytes, channel, fields);
                emit_message(segment.time, Protocol::Bacnet, channel, b"", fields, sink);
            }
            (Some(Protocol::Mqtt | Protocol::Modbus), _) => self.handle_tcp(chunk, scratch, sink),
            _ => {}
        }
    }

    /// Reads a message that a subscription to the broker delivered.
    pub fn handle_published(
        &mut self,
        time: Time,
        topic: &[u8],
        payload: &[u8],
        scratch: &mut SessionBuffers,
        sink: &mut impl FnMut(&Message<'_>),
    ) {
        self.publisher.read(
            time,
            &mqtt::Publish {
                topic,
                client: &mqtt::Client::default(),
                payload,
            },
            scratch,
            sink,
        );
    }

    /// Skips segments that have been missing since before `deadline`.
    /// Returns whether any session still waits for a segment.
    pub fn flush(
        &mut self,
        deadline: Time,
        scratch: &mut SessionBuffers,
        sink: &mut impl FnMut(&Message<'_>),
    ) -> bool {
        let mut is_waiting = false;
        for Session {
            reassembler,
            framer,
            parser,
            ..
        } in &mut self.sessions
        {
            if let SessionParser::Modbus(requests) = parser {
                requests.flush();
            }
            if reassembler.is_waiting() {
                reassembler.flush(deadline, &mut |event| {
                    parser.read(framer, event, &mut self.publisher, scratch, sink)
                });
                is_waiting |= reassembler.is_waiting();
            }
        }
        is_waiting
    }

    /// The bytes buffered for incomplete messages and for aliases.
    #[inline]
    pub fn count_buffered_bytes(&self) -> usize {
        let count_session_bytes = |session: &Session| match &session.parser {
            SessionParser::Mqtt(connection) => connection.count_buffered_bytes(),
            SessionParser::Modbus(requests) => requests.count_buffered_bytes(),
        } + session.reassembler.count_buffered_bytes() + session.framer.count_buffered_bytes();
        let aliases = self
            .publisher
            .sparkplug
            .as_deref()
            .map_or(0, SparkplugAliases::count_buffered_bytes);
        self.sessions.iter().map(count_session_bytes).sum::<usize>()
            + self.coap.count_buffered_bytes()
            + aliases
    }

    #[inline]
    fn handle_tcp(
        &mut self,
        chunk: &Chunk<'_>,
        scratch: &mut SessionBuffers,
        sink: &mut impl FnMut(&Message<'_>),
    ) {
        let segment = &chunk.segment;
        let is_syn = chunk.flags.has(TcpFlags::SYN);
        let index = match self
            .sessions
            .iter()
            .position(|session| session.connection == chunk.connection)
        {
            Some(index) => index,
            None if is_syn || segment.length > 0 => self.open_session(chunk),
            None => return,
        };
        let Session {
            reassembler,
            framer,
            parser,
            ..
        } = &mut self.sessions[index];
        if let (Role::Requested, SessionParser::Modbus(requests)) = (chunk.role, &mut *parser) {
            return requests.push(segment);
        }
        if is_syn {
            *reassembler = TcpReassembler::starting_at(segment.seq.wrapping_add(1));
            *framer = Framer::new_synchronized();
            return;
        }
        let mut deliver =
            |event: StreamEvent<'_>| parser.read(framer, event, &mut self.publisher, scratch, sink);
        if segment.length > 0 {
            reassembler.push(segment, &mut deliver);
        }
        // A closed session is kept, so that late retransmissions are recognized.
        if chunk.flags.has(TcpFlags::RST) {
            reassembler.flush(Time::NEVER, &mut deliver);
        }
    }

    #[cold]
    fn open_session(&mut self, chunk: &Chunk<'_>) -> usize {
        if self.sessions.len() == MAX_SESSIONS {
            self.sessions.remove(0);
        }
        let parser = match chunk.protocol {
            Some(Protocol::Modbus) => SessionParser::Modbus(Box::default()),
            _ => SessionParser::Mqtt(mqtt::Connection::default()),
        };
        self.sessions.push(Session {
            connection: chunk.connection,
            reassembler: TcpReassembler::default(),
            framer: Framer::default(),
            parser,
        });
        self.sessions.len() - 1
    }
}

impl SessionParser {
    #[inline]
    fn read(
        &mut self,
        framer: &mut Framer,
        event: StreamEvent<'_>,
        publisher: &mut Publisher,
        scratch: &mut SessionBuffers,
        sink: &mut impl FnMut(&Message<'_>),
    ) {
        let StreamEvent::Bytes(time, bytes) = event else {
            *framer = Framer::default();
            return;
        };
        match self {
            Self::Mqtt(connection) => framer.feed(bytes, mqtt::measure_message, |message| {
                if let Some(publish) = connection.read(message) {
                    publisher.read(time, &publish, scratch, sink);
                }
            }),
            Self::Modbus(requests) => framer.feed(bytes, modbus::measure_message, |reply| {
                scratch.fields.clear();
                requests.read(reply, &mut scratch.channel, &mut scratch.fields);
                emit_message(
                    time,
                    Protocol::Modbus,
                    &scratch.channel,
                    b"",
                    &scratch.fields,
                    sink,
                );
            }),
        }
    }
}

impl Publisher {
    #[inline]
    fn read(
        &mut self,
        time: Time,
        publish: &mqtt::Publish<'_>,
        scratch: &mut SessionBuffers,
        sink: &mut impl FnMut(&Message<'_>),
    ) {
        let SessionBuffers {
            fields,
            templates,
            channel,
        } = scratch;
        if payload::is_sparkplug(publish.topic) {
            self.sparkplug.get_or_insert_default().decode(
                publish.topic,
                publish.payload,
                channel,
                fields,
            );
            return emit_message(time, Protocol::Mqtt, channel, b"", fields, sink);
        }
        let fields = templates.decode(Format::Unknown, publish.payload, fields);
        emit_message(
            time,
            Protocol::Mqtt,
            publish.topic,
            self.clients.get_distinguishing_name(publish.client),
            fields,
            sink,
        );
    }
}

#[inline]
fn emit_message(
    time: Time,
    protocol: Protocol,
    channel: &[u8],
    client: &[u8],
    fields: &Fields,
    sink: &mut impl FnMut(&Message<'_>),
) {
    if !fields.is_empty() {
        sink(&Message {
            time,
            protocol,
            channel,
            client,
            fields,
        });
    }
}
