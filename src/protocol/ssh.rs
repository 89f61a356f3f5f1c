//! SSH logins (RFC 4252), inferred from the lengths of the server's encrypted messages.
//!
//! The first short server message after the key exchange is SERVICE_ACCEPT. Its plaintext has a
//! fixed length, so it calibrates for the cipher: USERAUTH_SUCCESS is shorter, and USERAUTH_FAILURE
//! is at least as long. Only the server's lengths are used, so a client's padding has no effect.
//!
//! Healthy clients have methods and keys refused before they succeed. Refusals are therefore held
//! back until the connection closes, and are discarded if the login succeeds.

use std::ops::RangeInclusive;
use std::time::Duration;

use smallvec::SmallVec;

use super::observation::{LoginOutcome, LoginProtocol};
use super::parser::{Emit, Input, Interest, ProtocolParser};
use crate::config;
use crate::packet::PacketKind;
use crate::types::ports;
use crate::types::time::Time;

const BANNER_PREFIX: &[u8] = b"SSH-";
/// A server segment of this length holds key exchange data.
const MIN_KEY_EXCHANGE_BYTES: usize = 150;
/// The data after a segment of this length may be the remainder of the same message.
const MIN_FULL_SEGMENT_BYTES: usize = 500;
/// The length of SERVICE_ACCEPT, from the shortest to the longest authentication code.
const ACCEPT_BYTES: RangeInclusive<usize> = 36..=100;
/// How much longer than SERVICE_ACCEPT a USERAUTH_FAILURE with every standard method can be.
const MAX_REFUSAL_EXCESS_BYTES: usize = 56;
/// OpenSSH's default limit of attempts. This many refusals are reported without waiting.
const MAX_HELD_REFUSALS: usize = 6;
/// Servers delay the refusal of a password, but not of a key. Such a refusal is reported at once.
const MIN_PENALTY_DELAY: Duration = Duration::from_secs(1);
const MAX_DISTINCT_LENGTHS: usize = 16;
/// More server output than this means that the login succeeded without being recognized.
const MAX_AUTHENTICATION_BYTES: usize = 16 << 10;
const MAX_SERVER_BYTES: usize = 64 << 10;

/// The SSH state of one connection, until a login succeeds.
#[derive(Default)]
pub(super) struct Ssh {
    server_bytes: usize,
    previous_length: usize,
    previous_time: Time,
    has_key_exchange: bool,
    /// Whether the client has sent data since the server's previous segment.
    has_new_request: bool,
    /// `None` before SERVICE_ACCEPT.
    authentication: Option<Authentication>,
}

#[derive(Default)]
struct Authentication {
    accept_length: usize,
    reply_bytes: usize,
    /// The number of client requests that the server has answered.
    request_count: usize,
    /// Each length of a reply that is not a success, and how many attempts got such a reply.
    attempts_by_length: SmallVec<(usize, usize), 2>,
    reported_failures: usize,
    /// Whether the latest reply was short enough to be USERAUTH_SUCCESS.
    is_success_pending: bool,
}

impl ProtocolParser for Ssh {
    const TRANSPORTS: &[PacketKind] = &[PacketKind::Tcp];
    const SNAP_LENGTH: usize = BANNER_PREFIX.len();

    fn get_ports(_config: &config::Readings) -> &[u16] {
        &[ports::SSH]
    }

    fn probe(payload: &[u8]) -> bool {
        payload.starts_with(BANNER_PREFIX)
    }

    fn parse(&mut self, input: &Input<'_>, emit: &mut impl Emit) -> Interest {
        let is_first_payload = self.server_bytes == 0 && !self.has_new_request;
        if is_first_payload && input.is_midstream && !Self::probe(input.bytes) {
            return Interest::Done;
        }
        if input.from_client {
            self.has_new_request = true;
            return Interest::Continue;
        }
        // A header-only capture has an empty prefix of the banner.
        let is_other_protocol = self.server_bytes == 0 && !BANNER_PREFIX.starts_with(input.bytes);
        if is_other_protocol || self.server_bytes > MAX_SERVER_BYTES {
            return Interest::Done;
        }
        let interest = self.handle_server_segment(input, emit);
        self.server_bytes += input.wire_length;
        self.previous_length = input.wire_length;
        self.previous_time = input.now;
        self.has_new_request = false;
        interest
    }

    fn close(&mut self, input: &Input<'_>, emit: &mut impl Emit) {
        let Some(authentication) = &mut self.authentication else {
            return;
        };
        let refusal_count = authentication.count_refusals();
        if !authentication.is_success_pending {
            // The first request is an attempt too if it was the only one.
            let minimum = authentication.request_count.min(1);
            authentication.emit_failures(refusal_count.max(minimum), input, emit);
        } else if refusal_count > 0 {
            authentication.emit_failures(refusal_count, input, emit);
        } else if authentication.reported_failures == 0 {
            emit(input.build_login_result(LoginProtocol::Ssh, LoginOutcome::Success, None));
            authentication.is_success_pending = false;
            authentication.request_count = 0;
        }
    }
}

impl Ssh {
    fn handle_server_segment(&mut self, input: &Input<'_>, emit: &mut impl Emit) -> Interest {
        let length = input.wire_length;
        let Some(authentication) = &mut self.authentication else {
            let starts_message =
                self.has_new_request || self.previous_length < MIN_FULL_SEGMENT_BYTES;
            let has_accept_length = ACCEPT_BYTES.contains(&length) && length.is_multiple_of(4);
            if self.has_key_exchange && starts_message && has_accept_length {
                self.authentication = Some(Authentication {
                    accept_length: length,
                    ..Authentication::default()
                });
            }
            self.has_key_exchange |= length >= MIN_KEY_EXCHANGE_BYTES;
            return Interest::Continue;
        };
        authentication.reply_bytes += length;
        // The missing segment may have been the success.
        if input.follows_gap || authentication.reply_bytes > MAX_AUTHENTICATION_BYTES {
            return Interest::Done;
        }
        if authentication.is_success_confirmed_by(length) {
            emit(input.build_login_result(LoginProtocol::Ssh, LoginOutcome::Success, None));
            return Interest::Done;
        }
        authentication.is_success_pending = length < authentication.accept_length;
        if authentication.is_success_pending {
            return Interest::Continue;
        }
        authentication.request_count += usize::from(self.has_new_request);
        // The first request normally only asks for the list of methods.
        let is_attempt = authentication.request_count > 1
            || !self.has_new_request && length == self.previous_length;
        let is_repeated_length = authentication.has_replied_with(length);
        authentication.record_reply(length, is_attempt);
        let refusal_count = authentication.count_refusals();
        let is_delayed = input.now.since(self.previous_time) >= MIN_PENALTY_DELAY;
        if refusal_count >= MAX_HELD_REFUSALS || is_delayed && is_repeated_length {
            authentication.emit_failures(refusal_count, input, emit);
        }
        Interest::Continue
    }
}

impl Authentication {
    fn has_replied_with(&self, length: usize) -> bool {
        self.attempts_by_length
            .iter()
            .any(|entry| entry.0 == length)
    }

    /// A client can provoke a short UNIMPLEMENTED message, so a success needs confirmation by the
    /// next message: a channel confirmation, which is as long as SERVICE_ACCEPT, or a new length
    /// that no refusal has.
    fn is_success_confirmed_by(&self, length: usize) -> bool {
        let is_longer_than_refusal = length > self.accept_length + MAX_REFUSAL_EXCESS_BYTES;
        self.is_success_pending
            && (length == self.accept_length
                || is_longer_than_refusal && !self.has_replied_with(length))
    }

    fn record_reply(&mut self, length: usize, is_attempt: bool) {
        if !self.has_replied_with(length) && self.attempts_by_length.len() < MAX_DISTINCT_LENGTHS {
            self.attempts_by_length.push((length, 0));
        }
        if let Some(entry) = self
            .attempts_by_length
            .iter_mut()
            .find(|entry| entry.0 == length)
        {
            entry.1 += usize::from(is_attempt);
        }
    }

    /// All refusals have one length. Other lengths are prompts, banners and accepted key offers.
    fn count_refusals(&self) -> usize {
        let counts = self.attempts_by_length.iter().map(|entry| entry.1);
        counts.max().unwrap_or(0)
    }

    /// Emits failures until `total` have been reported on this connection.
    fn emit_failures(&mut self, total: usize, input: &Input<'_>, emit: &mut impl Emit) {
        while self.reported_failures < total {
            self.reported_failures += 1;
            emit(input.build_login_result(LoginProtocol::Ssh, LoginOutcome::Failure, None));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::test_flow::TestFlow;
    use super::*;

    /// Payload lengths from OpenSSH 9.2, each with its sender: `C` for client and `S` for server.
    const KEY_EXCHANGE: &str = "C41 S41 C1560 S1088 C1208 S1448 S100 C16";
    const SESSION: &str = "C112 S116 S44 C52 S72 C36 S124 C36 C60";

    fn send_segments(flow: &mut TestFlow, segments: &str) -> Vec<String> {
        let mut observations = Vec::new();
        for segment in segments.split_whitespace() {
            let (sender, length) = segment.split_at(1);
            let mut payload = b"SSH-2.0-".to_vec();
            payload.resize(length.parse().unwrap(), b'x');
            observations.extend(match sender {
                "C" => flow.send_from_client(&payload),
                _ => flow.send_from_server(&payload),
            });
        }
        observations
    }

    /// Checks a header-only capture on port 22, and a full capture on another port.
    #[track_caller]
    fn assert_results(segments: &str, expected: &[&str]) {
        for (port, captured_bytes) in [(22, 0), (443, usize::MAX)] {
            let mut flow = TestFlow::tcp(port);
            flow.captured_bytes = captured_bytes;
            let mut observations = send_segments(&mut flow, &format!("{KEY_EXCHANGE} {segments}"));
            observations.extend(flow.close());
            observations.extend(flow.close());
            assert_eq!(observations, expected, "port {port}: {segments}");
        }
    }

    #[test]
    fn successful_login_has_no_failures() {
        for login in [
            "C44 S44 C60 S76 C84 S76 C84 S28",
            "C44 S44 C60 S216 C140 S100 C308 S28",
            "C44 S44 C60 S76 C140 S76 C140 S76 C492 S460 C988 S28",
            "C44 S44 C60 S68 C84 S60 C84 S44 C84 S28",
            "C52 S52 C68 S84 C84 S84 C148 S36",
        ] {
            assert_results(&format!("{login} {SESSION}"), &["SSH Success"]);
        }
        assert_results(
            "C44 S44 C68 S52 C148 S36 C52 S44 C128 S36",
            &["SSH Success"],
        );
        assert_results("C44 S44 C68 S52 C148 S36", &["SSH Success"]);
        assert_results("C60 S44 C68 S52 C500 S28 C112 S670", &["SSH Success"]);
    }

    #[test]
    fn each_refused_attempt_is_a_failure() {
        for (segments, count) in [
            ("C44 S44 C68 S52 C148 S52", 1),
            ("C44 S44 C148 S52", 1),
            ("C44 S44 C60 S140 S76 C84 S76", 1),
            ("C100 S100 C116 S132 C196 S132 C196 S132", 2),
            (
                "C44 S44 C60 S68 C84 S60 C84 S68 C84 S60 C84 S68 C84 S60 C84 S68",
                3,
            ),
            ("C44 S44 C600 S52 S52 S52 S52", 3),
        ] {
            assert_results(segments, &vec!["SSH Failure"; count]);
        }
    }

    #[test]
    fn client_padding_and_provoked_short_replies_are_not_a_success() {
        assert_results(
            "C44 S44 C68 S52 C9000 S52 C28 C9000 C28 C112",
            &["SSH Failure"],
        );
        assert_results("C44 S44 C36 S36 C68 S52 C148 S52", &["SSH Failure"]);
        assert_results("C44 S44 C68 S52 C148 S52 C36 S36", &["SSH Failure"]);
    }

    #[test]
    fn key_scan_has_no_result() {
        assert_results("", &[]);
    }

    #[test]
    fn delayed_refusal_is_reported_before_close() {
        let mut flow = TestFlow::tcp(22);
        assert!(
            send_segments(&mut flow, &format!("{KEY_EXCHANGE} C44 S44 C60 S76 C84")).is_empty()
        );
        flow.advance_time(2 * MIN_PENALTY_DELAY);
        assert_eq!(send_segments(&mut flow, "S76"), ["SSH Failure"]);
        assert!(flow.close().is_empty());
    }

    #[test]
    fn midstream_header_only_session_has_no_result() {
        let mut flow = TestFlow::tcp(22);
        flow.is_midstream = true;
        flow.captured_bytes = 0;
        assert!(send_segments(&mut flow, "C36 S900 C36 S36 C36 S36 C36 S36").is_empty());
        assert!(flow.close().is_empty());
    }
}
