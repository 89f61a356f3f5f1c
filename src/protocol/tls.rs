//! TLS on any port: the server name and the client's traits in a ClientHello.

use super::client_hello::{CLIENT_HELLO, HelloReader};
use super::observation::ServerNameSource;
use super::parser::{Emit, Input, Interest, ProtocolParser};
use crate::flow::Segment;
use crate::packet::PacketKind;

const HANDSHAKE_RECORD: u8 = 22;
const MAX_SEGMENTS: u8 = 32;

/// The TLS state of one connection, until its ClientHello is complete.
#[derive(Default)]
pub(super) struct Tls {
    /// The reader, and whether the sender of the ClientHello is the flow's lower endpoint.
    client: Option<(HelloReader, bool)>,
    segment_count: u8,
}

impl ProtocolParser for Tls {
    const TRANSPORTS: &[PacketKind] = &[PacketKind::Tcp];

    fn probe(payload: &[u8]) -> bool {
        matches!(
            payload,
            [HANDSHAKE_RECORD, 3, 0..=4, _, _, CLIENT_HELLO, ..]
        )
    }

    fn parse(&mut self, input: &Input<'_>, emit: &mut impl Emit) -> Interest {
        let (reader, client_is_lower) = self
            .client
            .get_or_insert_with(|| (HelloReader::new(input.seq), input.packet.from_lower));
        self.segment_count += 1;
        if input.packet.from_lower != *client_is_lower || self.segment_count > MAX_SEGMENTS {
            return Interest::Done;
        }
        reader.add_segment(&Segment {
            time: input.now,
            seq: input.seq,
            bytes: input.bytes,
            length: input.wire_length as u32,
        });
        reader.emit_observations(ServerNameSource::Tls, join_handshake_records, emit)
    }

    fn count_buffered_bytes(&self) -> usize {
        self.client
            .as_ref()
            .map_or(0, |(reader, _)| reader.count_buffered_bytes())
    }
}

/// Concatenates the content of the leading handshake records. The last one may be incomplete.
fn join_handshake_records(mut stream: &[u8]) -> Vec<u8> {
    let mut handshake = Vec::with_capacity(stream.len());
    while let [HANDSHAKE_RECORD, _, _, high, low, rest @ ..] = stream {
        let length = usize::from(u16::from_be_bytes([*high, *low]));
        let (content, rest) = rest.split_at(length.min(rest.len()));
        handshake.extend_from_slice(content);
        stream = rest;
    }
    handshake
}

#[cfg(test)]
mod tests {
    use super::super::client_hello::build_client_hello;
    use super::super::test_flow::TestFlow;
    use super::*;

    fn build_records(name: &str, record_bytes: usize) -> Vec<u8> {
        let mut stream = Vec::new();
        for content in build_client_hello(name, &[(51, 1800)]).chunks(record_bytes) {
            stream.extend([HANDSHAKE_RECORD, 3, 1]);
            stream.extend((content.len() as u16).to_be_bytes());
            stream.extend(content);
        }
        stream
    }

    #[test]
    fn server_name_is_found_on_any_port() {
        for port in [443, 1883, 55_443] {
            let mut flow = TestFlow::tcp(port);
            let observations = flow.send_from_client(&build_records("API.example.com.", 4000));
            assert_eq!(observations[0], "Tls api.example.com");
            assert!(observations[1].starts_with("tls-client 0303-"));
            assert_eq!(flow.interest, Interest::Done);
            assert_eq!(flow.inspector.get_state_bytes(), 0);
        }
    }

    #[test]
    fn hello_spans_records_and_reordered_segments() {
        let stream = build_records("api.example.com", 100);
        let mut flow = TestFlow::tcp(443);
        assert!(flow.send_from_client(&stream[..500]).is_empty());
        flow.seek_client(500);
        assert!(flow.send_from_client(&stream[1000..]).is_empty());
        flow.seek_client(500 - stream.len() as i32);
        assert_eq!(
            flow.send_from_client(&stream[500..1000])[0],
            "Tls api.example.com"
        );
    }

    #[test]
    fn truncated_hello_yields_name_without_digest() {
        let mut stream = build_records("api.example.com", 4000);
        let mut flow = TestFlow::tcp(443);
        flow.captured_bytes = stream.len();
        // Declare 256 more bytes in the handshake message than are captured.
        stream[7] += 1;
        stream.extend([0; 256]);
        assert_eq!(flow.send_from_client(&stream), ["Tls api.example.com"]);
        assert_eq!(flow.interest, Interest::Done);
    }

    #[test]
    fn invalid_names_and_addresses_are_not_reported() {
        for name in ["", "192.0.2.1", "a..b", "a\x1b[2J.example", "2001:db8::1"] {
            let observations = TestFlow::tcp(443).send_from_client(&build_records(name, 4000));
            assert_eq!(observations.len(), 1, "{name:?}: {observations:?}");
            assert!(observations[0].starts_with("tls-client"));
        }
    }
}
