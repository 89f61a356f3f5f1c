//! HTTP/1 on any port: server names, client and server software, and authentication results.
//!
//! Bodies are not parsed. A message is recognized only at the start of a TCP segment.

use memchr::memmem;

use super::domain::emit_server_name;
use super::observation::{AttributeKind, LoginOutcome, LoginProtocol, ServerNameSource};
use super::parser::{Emit, Input, Interest, ProtocolParser, emit_attribute};
use crate::packet::PacketKind;

const METHODS: [&[u8]; 9] = [
    b"GET ",
    b"POST ",
    b"PUT ",
    b"HEAD ",
    b"DELETE ",
    b"OPTIONS ",
    b"PATCH ",
    b"SUBSCRIBE ",
    b"NOTIFY ",
];
pub(super) const RESPONSE_PREFIX: &[u8] = b"HTTP/1.";
const STATUS_RANGE: std::ops::Range<usize> = 9..12;
const MAX_HEAD_BYTES: usize = 4096;
/// Inspection ends after this much payload without a message head.
const MAX_BODY_BYTES: usize = 1 << 20;

/// The HTTP state of one connection.
#[derive(Default)]
pub(super) struct Http {
    /// The incomplete head of the server's and of the client's current message.
    partial_heads: [Vec<u8>; 2],
    /// The login attempt in the latest request, until its response arrives.
    attempt: Option<Attempt>,
    /// Whether the server, and the client, has been reported on.
    has_emitted_identity: [bool; 2],
    body_bytes: usize,
}

#[derive(Clone, Copy)]
struct Attempt {
    credential: Option<u32>,
}

impl ProtocolParser for Http {
    const TRANSPORTS: &[PacketKind] = &[PacketKind::Tcp];
    const SNAP_LENGTH: usize = MAX_HEAD_BYTES;

    fn probe(payload: &[u8]) -> bool {
        is_request(payload) || payload.starts_with(RESPONSE_PREFIX)
    }

    fn parse(&mut self, input: &Input<'_>, emit: &mut impl Emit) -> Interest {
        let side = usize::from(input.from_client);
        let mut head = std::mem::take(&mut self.partial_heads[side]);
        if input.follows_gap {
            head.clear();
        }
        if head.is_empty() && !Self::probe(input.bytes) {
            self.body_bytes += input.wire_length;
            return if self.body_bytes > MAX_BODY_BYTES {
                Interest::Done
            } else {
                Interest::Continue
            };
        }
        self.body_bytes = 0;
        head.extend_from_slice(input.bytes);
        let is_complete = [&b"\n\r\n"[..], b"\n\n"]
            .iter()
            .any(|terminator| memmem::find(&head, terminator).is_some());
        if !is_complete && !input.is_truncated() && head.len() < MAX_HEAD_BYTES {
            self.partial_heads[side] = head;
        } else if input.from_client && is_request(&head) {
            self.handle_request(&head, input, emit);
        } else if !input.from_client && head.starts_with(RESPONSE_PREFIX) {
            self.handle_response(&head, input, emit);
        }
        Interest::Continue
    }

    fn count_buffered_bytes(&self) -> usize {
        self.partial_heads.iter().map(Vec::capacity).sum()
    }
}

impl Http {
    fn handle_request(&mut self, head: &[u8], input: &Input<'_>, emit: &mut impl Emit) {
        if !std::mem::replace(&mut self.has_emitted_identity[1], true) {
            if let Some(host) = find_header(head, "host") {
                let name = &host[..memchr::memchr(b':', host).unwrap_or(host.len())];
                emit_server_name(ServerNameSource::HttpHost, name, emit);
            }
            let user_agent = find_header(head, "user-agent").unwrap_or_default();
            emit_attribute(AttributeKind::HttpUserAgent, user_agent, emit);
        }
        self.attempt =
            find_header(head, "authorization").and_then(|value| parse_attempt(value, input));
    }

    fn handle_response(&mut self, head: &[u8], input: &Input<'_>, emit: &mut impl Emit) {
        if !std::mem::replace(&mut self.has_emitted_identity[0], true) {
            let server = find_header(head, "server").unwrap_or_default();
            emit_attribute(AttributeKind::HttpServer, server, emit);
        }
        let outcome = match head.get(STATUS_RANGE) {
            Some([b'1', ..]) => return,
            Some([b'2' | b'3', ..]) => Some(LoginOutcome::Success),
            Some(b"401" | b"403") if !has_stale_nonce(head) => Some(LoginOutcome::Failure),
            _ => None,
        };
        if let Some(attempt) = self.attempt.take()
            && let Some(outcome) = outcome
        {
            emit(input.build_login_result(LoginProtocol::Http, outcome, attempt.credential));
        }
    }
}

fn is_request(payload: &[u8]) -> bool {
    METHODS.iter().any(|method| payload.starts_with(method))
}

fn parse_attempt(authorization: &[u8], input: &Input<'_>) -> Option<Attempt> {
    let scheme = authorization.split(|&byte| byte == b' ').next()?;
    match scheme.to_ascii_lowercase().as_slice() {
        // These schemes receive a 401 response as a step of a successful login.
        b"ntlm" | b"negotiate" => None,
        b"basic" | b"bearer" => Some(Attempt {
            credential: Some(input.hash_credential(authorization)),
        }),
        // A digest or a signature differs in each request, even with the same password.
        _ => Some(Attempt { credential: None }),
    }
}

/// Whether a Digest challenge rejects only the nonce, and not the password.
fn has_stale_nonce(head: &[u8]) -> bool {
    let challenge = find_header(head, "www-authenticate")
        .unwrap_or_default()
        .to_ascii_lowercase();
    [&b"stale=true"[..], b"stale=\"true"]
        .iter()
        .any(|parameter| memmem::find(&challenge, parameter).is_some())
}

/// Returns the value of the first complete header line called `name` in a message's head.
pub(super) fn find_header<'a>(head: &'a [u8], name: &str) -> Option<&'a [u8]> {
    head.split_inclusive(|&byte| byte == b'\n')
        .skip(1)
        .take_while(|line| line.ends_with(b"\n") && !line.trim_ascii().is_empty())
        .find_map(|line| {
            let (field, rest) = line.split_at_checked(name.len())?;
            let value = rest.strip_prefix(b":")?;
            field
                .eq_ignore_ascii_case(name.as_bytes())
                .then(|| value.trim_ascii())
        })
}

#[cfg(test)]
mod tests {
    use super::super::test_flow::TestFlow;

    fn log_in(flow: &mut TestFlow, authorization: &str, response: &str) -> Vec<String> {
        flow.send_from_client(format!("GET / HTTP/1.1\r\n{authorization}\r\n\r\n").as_bytes());
        flow.send_from_server(format!("HTTP/1.1 {response}\r\n\r\n").as_bytes())
    }

    #[test]
    fn head_across_segments_yields_host_and_user_agent() {
        let mut flow = TestFlow::tcp(8080);
        assert!(
            flow.send_from_client(b"POST /a HTTP/1.1\r\nhOSt: Api.Exa")
                .is_empty()
        );
        let rest = format!(
            "mple.com:8080\r\nX: {:300}\r\nUser-Agent: lamp/1.2\r\n\r\nHost: b\r\n",
            ""
        );
        assert_eq!(
            flow.send_from_client(rest.as_bytes()),
            ["HttpHost api.example.com", "http-user-agent lamp/1.2"]
        );
        let response = b"HTTP/1.0 200 OK\r\nServer: lighttpd\r\n\r\n";
        assert_eq!(flow.send_from_server(response), ["http-server lighttpd"]);
    }

    #[test]
    fn truncated_header_is_ignored() {
        let request = b"GET / HTTP/1.1\r\nHost: a.example\r\nUser-Agent: lamp/1.2\r\n\r\n";
        let mut flow = TestFlow::tcp(80);
        flow.captured_bytes = request.len() - 6;
        assert_eq!(flow.send_from_client(request), ["HttpHost a.example"]);
    }

    #[test]
    fn only_requests_with_credentials_have_login_results() {
        let mut flow = TestFlow::tcp(80);
        assert!(log_in(&mut flow, "Accept: */*", "401 Unauthorized").is_empty());
        assert_eq!(
            log_in(&mut flow, "Authorization: Basic YTpi", "401 No"),
            ["HTTP Failure"]
        );
        assert_eq!(
            log_in(&mut flow, "Authorization: Basic YTpi", "403 No"),
            ["HTTP Failure"]
        );
        assert_eq!(
            log_in(&mut flow, "Authorization: Basic YTpj", "200 OK"),
            ["HTTP Success"]
        );
        assert_eq!(flow.credentials[0], flow.credentials[1]);
        assert_ne!(flow.credentials[1], flow.credentials[2]);
    }

    #[test]
    fn challenge_steps_are_not_failures() {
        let mut flow = TestFlow::tcp(80);
        assert!(log_in(&mut flow, "Authorization: NTLM TlRM", "401 No").is_empty());
        let stale = "401 No\r\nWWW-Authenticate: Digest nonce=\"2\", stale=TRUE";
        assert!(log_in(&mut flow, "Authorization: Digest nonce=\"1\"", stale).is_empty());
        assert_eq!(
            log_in(&mut flow, "Authorization: Digest nonce=\"2\"", "401 No"),
            ["HTTP Failure"]
        );
        assert_eq!(flow.credentials, [None]);
    }
}
