//! Unicast DNS over UDP and TCP: queries, and the responses that match them.

use std::time::Duration;

use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::dns_message::{HEADER_BYTES, Message, Name, Record, record_type};
use super::framer::MessageLength;
use super::message_stream::MessageStream;
use super::observation::{DnsQuery, DnsResponse, Observation};
use super::parser::{Emit, Input, Interest, ProtocolParser};
use crate::config;
use crate::packet::{Packet, PacketKind, be16};
use crate::types::address::Addr;
use crate::types::ports;

const TCP_PREFIX_BYTES: usize = 2;
const MAX_PENDING_QUERIES: usize = 64;
const MAX_CNAME_DEPTH: usize = 12;
/// Addresses are taken from this many answer records.
const MAX_ANSWERS: usize = 64;

/// The DNS state of one flow.
#[derive(Default)]
pub(super) struct Dns {
    pending: PendingQueries,
    /// Indexed by [`Input::from_client`].
    streams: [MessageStream; 2],
}

/// A hash of the direction, id and name of each query without a response, oldest first.
#[derive(Default)]
struct PendingQueries(SmallVec<u64, 2>);

impl ProtocolParser for Dns {
    const TRANSPORTS: &[PacketKind] = &[PacketKind::Udp, PacketKind::Tcp];

    fn get_ports(_config: &config::Readings) -> &[u16] {
        &[ports::DNS]
    }

    fn parse(&mut self, input: &Input<'_>, emit: &mut impl Emit) -> Interest {
        if input.packet.kind == PacketKind::Udp {
            self.pending.handle_message(input.bytes, input.packet, emit);
        } else {
            self.streams[usize::from(input.from_client)].feed(input, measure_message, |message| {
                self.pending
                    .handle_message(&message[TCP_PREFIX_BYTES..], input.packet, emit);
            });
        }
        Interest::Continue
    }

    fn has_datagram_state(&self) -> bool {
        !self.pending.0.is_empty()
    }

    fn count_buffered_bytes(&self) -> usize {
        let stream_bytes = self.streams.iter().map(MessageStream::count_buffered_bytes);
        self.pending.0.capacity() * size_of::<u64>() + stream_bytes.sum::<usize>()
    }
}

fn measure_message(bytes: &[u8], resynchronizing: bool) -> MessageLength {
    let message = bytes.get(TCP_PREFIX_BYTES..).and_then(Message::parse);
    let (Some(length), Some(message)) = (be16(bytes, 0), message) else {
        return MessageLength::Incomplete;
    };
    let is_plausible = message.has_query_opcode() && message.question_count == 1;
    if usize::from(length) < HEADER_BYTES || resynchronizing && !is_plausible {
        return MessageLength::Invalid;
    }
    MessageLength::Message(TCP_PREFIX_BYTES + usize::from(length))
}

impl PendingQueries {
    fn handle_message(
        &mut self,
        bytes: &[u8],
        packet: &Packet,
        emit: &mut impl Emit,
    ) -> Option<()> {
        let message = Message::parse(bytes).filter(|message| message.has_query_opcode())?;
        let question = message.iter_questions().next()?;
        let name = question.name.to_text()?;
        let client_is_lower = packet.from_lower != message.is_response();
        let seed = u64::from(message.id) << 1 | u64::from(client_is_lower);
        let key = xxh3_64_with_seed(name.as_bytes(), seed);
        let index = self.0.iter().position(|&pending| pending == key);
        if message.is_response() {
            self.0.remove(index?);
            let (addresses, ttl) = resolve_addresses(message, question.name);
            let answer_bytes = iter_answers(message).map(|record| record.data.len() as u32);
            emit(Observation::DnsResponse(DnsResponse {
                name: &name,
                record_type: question.record_type,
                response_code: message.get_response_code(),
                addresses: &addresses,
                ttl,
                answer_bytes: answer_bytes.sum(),
            }));
        } else if packet.dst_port == ports::DNS {
            if index.is_none() {
                if self.0.len() == MAX_PENDING_QUERIES {
                    self.0.remove(0);
                }
                self.0.push(key);
            }
            emit(Observation::DnsQuery(DnsQuery {
                name: &name,
                record_type: question.record_type,
            }));
        }
        Some(())
    }
}

fn iter_answers(message: Message<'_>) -> impl Iterator<Item = Record<'_>> {
    message.iter_records().take(message.answer_count.into())
}

/// Follows the CNAME chain from `name`. Returns the addresses at its end and the minimum TTL.
fn resolve_addresses<'a>(
    message: Message<'a>,
    mut name: Name<'a>,
) -> (SmallVec<Addr, 8>, Duration) {
    let iter_records = || iter_answers(message).take(MAX_ANSWERS);
    let mut ttl_seconds = u32::MAX;
    for _ in 0..MAX_CNAME_DEPTH {
        let Some(alias) = iter_records()
            .find(|record| record.record_type == record_type::CNAME && record.name.matches(name))
        else {
            break;
        };
        ttl_seconds = ttl_seconds.min(alias.ttl_seconds);
        name = alias.get_target();
    }
    let mut addresses = SmallVec::new();
    for record in iter_records() {
        if let Some(address) = record.get_address()
            && record.name.matches(name)
        {
            ttl_seconds = ttl_seconds.min(record.ttl_seconds);
            addresses.push(address);
        }
    }
    if addresses.is_empty() {
        ttl_seconds = 0;
    }
    (addresses, Duration::from_secs(ttl_seconds.into()))
}

#[cfg(test)]
mod tests {
    use super::super::dns_message::builder::{build_message, encode_name};
    use super::super::test_flow::TestFlow;
    use super::record_type::{A, CNAME};
    use super::*;

    const RESPONSE_SUMMARY: &str =
        "response api.example.com rcode=0 [192.0.2.1, 192.0.2.2] ttl=30s bytes=30";

    fn build_query(id: u16, name: &str) -> Vec<u8> {
        build_message(id, 0x0100, &[(name, A)], &[])
    }

    /// The answers are out of order, and include an unrelated name.
    fn build_response(id: u16, name: &str) -> Vec<u8> {
        let answers = [
            ("EDGE.example.net", A, 60, &[192, 0, 2, 1][..]),
            ("other.example.org", A, 1, &[192, 0, 2, 99]),
            (name, CNAME, 30, &encode_name("edge.example.net")),
            ("edge.example.net", A, 60, &[192, 0, 2, 2]),
        ];
        build_message(id, 0x8180, &[(name, A)], &answers)
    }

    fn add_length_prefix(message: &[u8]) -> Vec<u8> {
        [&(message.len() as u16).to_be_bytes(), message].concat()
    }

    #[test]
    fn response_yields_addresses_of_cname_chain() {
        let mut flow = TestFlow::udp(ports::DNS);
        let query = build_query(7, "API.example.com");
        assert_eq!(flow.send_from_client(&query), ["query api.example.com 1"]);
        let response = build_response(7, "api.example.com");
        assert_eq!(flow.send_from_server(&response), [RESPONSE_SUMMARY]);
        assert_eq!(flow.inspector.get_state_bytes(), 0);
    }

    #[test]
    fn response_must_match_id_name_and_direction_once() {
        let mut flow = TestFlow::udp(ports::DNS);
        let response = build_response(7, "api.example.com");
        flow.send_from_client(&build_query(7, "api.example.com"));
        assert!(
            flow.send_from_server(&build_response(8, "api.example.com"))
                .is_empty()
        );
        assert!(
            flow.send_from_server(&build_response(7, "www.example.com"))
                .is_empty()
        );
        assert!(flow.send_from_client(&response).is_empty());
        assert_eq!(flow.send_from_server(&response).len(), 1);
        assert!(flow.send_from_server(&response).is_empty());
    }

    #[test]
    fn name_error_is_reported() {
        let mut flow = TestFlow::udp(ports::DNS);
        flow.send_from_client(&build_query(1, "x.example"));
        assert_eq!(
            flow.send_from_server(&build_message(1, 0x8183, &[("x.example", A)], &[])),
            ["response x.example rcode=3 [] ttl=0ns bytes=0"]
        );
    }

    #[test]
    fn tcp_messages_span_segments_and_resume_after_gap() {
        let mut flow = TestFlow::tcp(ports::DNS);
        let query = add_length_prefix(&build_query(7, "api.example.com"));
        assert!(flow.send_from_client(&query[..20]).is_empty());
        flow.seek_client(100);
        assert!(flow.send_from_client(&query[..1]).is_empty());
        assert_eq!(
            flow.send_from_client(&query[1..]),
            ["query api.example.com 1"]
        );
        let response = add_length_prefix(&build_response(7, "api.example.com"));
        assert!(flow.send_from_server(&response[..50]).is_empty());
        assert_eq!(flow.send_from_server(&response[50..]), [RESPONSE_SUMMARY]);
    }

    #[test]
    fn truncated_response_yields_complete_records() {
        let mut flow = TestFlow::udp(ports::DNS);
        flow.send_from_client(&build_query(7, "api.example.com"));
        let response = build_response(7, "api.example.com");
        flow.captured_bytes = response.len() - 1;
        assert_eq!(
            flow.send_from_server(&response),
            ["response api.example.com rcode=0 [192.0.2.1] ttl=30s bytes=26"]
        );
    }
}
