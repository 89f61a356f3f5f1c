//! FTP logins (RFC 959), from the reply codes on the control connection.

use std::collections::VecDeque;

use memchr::memmem;

use super::message_stream::LineStream;
use super::observation::{LoginOutcome, LoginProtocol};
use super::parser::{Emit, Input, Interest, ProtocolParser};
use crate::config;
use crate::packet::PacketKind;
use crate::types::ports;

const SERVICE_READY: &[u8] = b"220";
const LOGGED_IN: &[u8] = b"230 ";
const TLS_ACCEPTED: &[u8] = b"234 ";
const PASSWORD_REQUIRED: &[u8] = b"331 ";
const INVALID_CREDENTIALS: &[u8] = b"430 ";
const NOT_LOGGED_IN: &[u8] = b"530 ";
/// The length of a reply code or a login command, with the space after it.
const CODE_BYTES: usize = 4;
const COMMAND_BYTES: usize = 5;
const MAX_PROBED_BYTES: usize = 96;
const MAX_PENDING_PASSWORDS: usize = 16;

/// The FTP state of one control connection.
#[derive(Default)]
pub(super) struct Ftp {
    commands: LineStream,
    replies: LineStream,
    user_hash: Option<u32>,
    /// The credential of each PASS command without a reply, oldest first.
    pending_credentials: VecDeque<Option<u32>>,
    is_password_requested: bool,
}

impl ProtocolParser for Ftp {
    const TRANSPORTS: &[PacketKind] = &[PacketKind::Tcp];
    const SNAP_LENGTH: usize = 2048;

    fn get_ports(_config: &config::Readings) -> &[u16] {
        &[ports::FTP]
    }

    /// SMTP servers greet with the same code, so the greeting must name the protocol.
    fn probe(payload: &[u8]) -> bool {
        payload.starts_with(SERVICE_READY) && {
            let greeting = payload[..payload.len().min(MAX_PROBED_BYTES)].to_ascii_lowercase();
            memmem::find(&greeting, b"ftp").is_some()
        }
    }

    fn parse(&mut self, input: &Input<'_>, emit: &mut impl Emit) -> Interest {
        if input.from_client {
            self.parse_commands(input);
            Interest::Continue
        } else {
            self.parse_replies(input, emit)
        }
    }

    fn count_buffered_bytes(&self) -> usize {
        self.commands.count_buffered_bytes()
            + self.replies.count_buffered_bytes()
            + self.pending_credentials.capacity() * size_of::<Option<u32>>()
    }
}

impl Ftp {
    fn parse_commands(&mut self, input: &Input<'_>) {
        self.commands.feed(input, |line, is_complete| {
            let (command, argument) = line.split_at(line.len().min(COMMAND_BYTES));
            let command = command.trim_ascii_end();
            if command.eq_ignore_ascii_case(b"USER") {
                self.user_hash = is_complete.then(|| input.hash_credential(argument));
            } else if command.eq_ignore_ascii_case(b"PASS")
                && self.pending_credentials.len() < MAX_PENDING_PASSWORDS
            {
                let credential =
                    is_complete.then(|| input.hash_credential((self.user_hash, argument)));
                self.pending_credentials.push_back(credential);
            }
        });
    }

    fn parse_replies(&mut self, input: &Input<'_>, emit: &mut impl Emit) -> Interest {
        if input.follows_gap {
            self.pending_credentials.clear();
            self.is_password_requested = false;
        }
        let mut interest = Interest::Continue;
        self.replies.feed(input, |line, _| {
            let outcome = match line.get(..CODE_BYTES) {
                Some(LOGGED_IN) => LoginOutcome::Success,
                Some(NOT_LOGGED_IN | INVALID_CREDENTIALS) => LoginOutcome::Failure,
                Some(PASSWORD_REQUIRED) => {
                    self.is_password_requested = true;
                    return;
                }
                Some(TLS_ACCEPTED) => {
                    interest = Interest::Done;
                    return;
                }
                _ => return,
            };
            // Code 530 also answers any command that is sent before the login.
            let credential = self.pending_credentials.pop_front();
            if std::mem::take(&mut self.is_password_requested) || credential.is_some() {
                emit(input.build_login_result(LoginProtocol::Ftp, outcome, credential.flatten()));
            }
        });
        interest
    }
}

#[cfg(test)]
mod tests {
    use super::super::test_flow::TestFlow;

    #[test]
    fn reply_codes_give_login_results() {
        let mut flow = TestFlow::tcp(2121);
        flow.send_from_server(b"220 (vsFTPd 3.0.3)\r\n");
        flow.send_from_client(b"SYST\r\n");
        assert!(flow.send_from_server(b"530 Please login\r\n").is_empty());
        for (password, reply, expected) in [
            ("a", "530 Login incorrect\r\n", "FTP Failure"),
            ("a", "530 Login incorrect\r\n", "FTP Failure"),
            ("b", "230-Welcome\r\n230 Logged in\r\n", "FTP Success"),
        ] {
            flow.send_from_client(b"USER camera\r\n");
            flow.send_from_server(b"331 Password?\r\n");
            flow.send_from_client(b"pa");
            flow.send_from_client(format!("ss {password}\r\n").as_bytes());
            assert_eq!(flow.send_from_server(reply.as_bytes()), [expected]);
        }
        assert_eq!(flow.credentials[0], flow.credentials[1]);
        assert_ne!(flow.credentials[1], flow.credentials[2]);
    }

    #[test]
    fn pipelined_attempts_fail_separately_and_client_cannot_reply() {
        let mut flow = TestFlow::tcp(21);
        assert!(
            flow.send_from_client(b"USER a\r\nPASS 1\r\n230 ok\r\nUSER a\r\nPASS 2\r\n")
                .is_empty()
        );
        assert_eq!(
            flow.send_from_server(b"220 a\r\n331 b\r\n530 c\r\n331 b\r\n530 c\r\n"),
            ["FTP Failure"; 2]
        );
        assert_ne!(flow.credentials[0], flow.credentials[1]);
    }

    #[test]
    fn truncated_capture_gives_result_without_credential() {
        let mut flow = TestFlow::tcp(21);
        flow.captured_bytes = 6;
        flow.send_from_client(b"PASS secret\r\n");
        assert_eq!(
            flow.send_from_server(b"530 Login incorrect\r\n"),
            ["FTP Failure"]
        );
        assert_eq!(flow.credentials, [None]);
    }
}
