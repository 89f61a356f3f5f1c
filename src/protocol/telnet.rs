//! Telnet logins (RFC 854). Telnet has no reply codes, so results come from the server's prompts.

use memchr::memmem;

use super::observation::{LoginOutcome, LoginProtocol};
use super::parser::{Emit, Input, Interest, ProtocolParser};
use crate::config;
use crate::packet::PacketKind;
use crate::types::ports;

const SUBNEGOTIATION_END: u8 = 240;
const SUBNEGOTIATION_BEGIN: u8 = 250;
const WILL: u8 = 251;
const DONT: u8 = 254;
const INTERPRET_AS_COMMAND: u8 = 255;

const USER_PROMPTS: [&[u8]; 4] = [b"login:", b"username:", b"user name:", b"user:"];
const PASSWORD_PROMPT: &[u8] = b"password:";
const SHELL_PROMPT_ENDINGS: &[u8] = b"#$>%";
const FAILURE_MESSAGES: [&[u8]; 9] = [
    b"login incorrect",
    b"login failed",
    b"login invalid",
    b"authentication failed",
    b"access denied",
    b"bad password",
    b"invalid password",
    b"incorrect password",
    b"password incorrect",
];
const MAX_LINE_BYTES: usize = 128;
/// Inspection ends after this much server output without a password prompt.
const MAX_OUTPUT_BYTES: usize = 64 << 10;

/// The Telnet state of one connection, until a login succeeds.
#[derive(Default)]
pub(super) struct Telnet {
    phase: Phase,
    /// The command filter and the current line of the client.
    client: (CommandFilter, Vec<u8>),
    /// The same for the server, in lowercase.
    server: (CommandFilter, Vec<u8>),
    user_hash: Option<u32>,
    credential: Option<u32>,
    /// Whether the client typed after its password. The server may echo that as a shell prompt.
    has_typed_ahead: bool,
    output_bytes: usize,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Idle,
    ReadingUser,
    ReadingPassword,
    AwaitingResult,
}

/// Removes Telnet commands from one direction of the stream.
#[derive(Clone, Copy, Default)]
enum CommandFilter {
    #[default]
    Text,
    Command,
    OptionCode,
    Subnegotiation,
}

impl CommandFilter {
    /// Consumes `byte`, and returns whether it is text.
    fn accept_byte(&mut self, byte: u8) -> bool {
        *self = match (*self, byte) {
            (Self::Text, INTERPRET_AS_COMMAND) => Self::Command,
            (Self::Text, _) => return byte != 0,
            (Self::Command, WILL..=DONT) => Self::OptionCode,
            (Self::Subnegotiation, SUBNEGOTIATION_END) => Self::Text,
            (Self::Command, SUBNEGOTIATION_BEGIN) | (Self::Subnegotiation, _) => {
                Self::Subnegotiation
            }
            (Self::Command | Self::OptionCode, _) => Self::Text,
        };
        false
    }
}

impl ProtocolParser for Telnet {
    const TRANSPORTS: &[PacketKind] = &[PacketKind::Tcp];
    const SNAP_LENGTH: usize = 2048;

    fn get_ports(_config: &config::Readings) -> &[u16] {
        &[ports::TELNET, ports::TELNET_ALTERNATE]
    }

    fn probe(payload: &[u8]) -> bool {
        // The options that servers and clients negotiate first all have low codes.
        matches!(
            payload,
            [INTERPRET_AS_COMMAND, WILL..=DONT, ..=49]
                | [
                    INTERPRET_AS_COMMAND,
                    WILL..=DONT,
                    ..=49,
                    INTERPRET_AS_COMMAND,
                    ..
                ]
        )
    }

    fn parse(&mut self, input: &Input<'_>, emit: &mut impl Emit) -> Interest {
        if input.from_client {
            self.parse_input(input);
            Interest::Continue
        } else {
            self.parse_output(input, emit)
        }
    }

    fn count_buffered_bytes(&self) -> usize {
        self.client.1.capacity() + self.server.1.capacity()
    }
}

impl Telnet {
    fn parse_input(&mut self, input: &Input<'_>) {
        let (filter, line) = &mut self.client;
        for &byte in input.bytes.iter().filter(|&&byte| filter.accept_byte(byte)) {
            let ends_line = matches!(byte, b'\r' | b'\n');
            match self.phase {
                Phase::ReadingUser if ends_line => {
                    self.user_hash = Some(input.hash_credential(std::mem::take(line)));
                    self.phase = Phase::Idle;
                }
                Phase::ReadingPassword if ends_line => {
                    self.credential =
                        Some(input.hash_credential((self.user_hash, std::mem::take(line))));
                    self.phase = Phase::AwaitingResult;
                }
                Phase::ReadingUser | Phase::ReadingPassword if line.len() < MAX_LINE_BYTES => {
                    line.push(byte)
                }
                _ => self.has_typed_ahead |= !ends_line,
            }
        }
    }

    fn parse_output(&mut self, input: &Input<'_>, emit: &mut impl Emit) -> Interest {
        if input.follows_gap {
            self.server = Default::default();
        }
        self.output_bytes += input.wire_length;
        for &byte in input.bytes {
            if !self.server.0.accept_byte(byte) {
                continue;
            }
            let line = &mut self.server.1;
            if byte == b'\n' {
                if FAILURE_MESSAGES
                    .iter()
                    .any(|message| memmem::find(line, message).is_some())
                {
                    self.emit_failure(input, emit);
                }
                self.server.1.clear();
            } else if line.len() < MAX_LINE_BYTES {
                line.push(byte.to_ascii_lowercase());
            }
        }
        if self.output_bytes > MAX_OUTPUT_BYTES {
            return Interest::Done;
        }
        if input.is_truncated() {
            self.server = Default::default();
        }
        self.handle_prompt(input, emit)
    }

    /// Interprets the unterminated line at the end of the server's output.
    fn handle_prompt(&mut self, input: &Input<'_>, emit: &mut impl Emit) -> Interest {
        let prompt = self.server.1.trim_ascii();
        let is_user_prompt = USER_PROMPTS.iter().any(|ending| prompt.ends_with(ending))
            && !prompt.starts_with(b"last ");
        let is_shell_prompt = prompt
            .last()
            .is_some_and(|last| SHELL_PROMPT_ENDINGS.contains(last));
        let next_phase = if prompt.ends_with(PASSWORD_PROMPT) {
            Phase::ReadingPassword
        } else if is_user_prompt {
            Phase::ReadingUser
        } else if is_shell_prompt && self.phase == Phase::AwaitingResult && !self.has_typed_ahead {
            emit(input.build_login_result(
                LoginProtocol::Telnet,
                LoginOutcome::Success,
                self.credential,
            ));
            return Interest::Done;
        } else {
            return Interest::Continue;
        };
        // A new prompt refuses the previous password, even without a message.
        self.emit_failure(input, emit);
        self.phase = next_phase;
        self.has_typed_ahead = false;
        self.output_bytes = 0;
        self.client.1.clear();
        self.server.1.clear();
        Interest::Continue
    }

    /// Emits a failure if the server has prompted for a password since the last result.
    fn emit_failure(&mut self, input: &Input<'_>, emit: &mut impl Emit) {
        if matches!(self.phase, Phase::ReadingPassword | Phase::AwaitingResult) {
            self.phase = Phase::Idle;
            let credential = self.credential.take();
            emit(input.build_login_result(
                LoginProtocol::Telnet,
                LoginOutcome::Failure,
                credential,
            ));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::test_flow::TestFlow;

    fn open_connection(port: u16) -> TestFlow {
        let mut flow = TestFlow::tcp(port);
        flow.send_from_server(b"\xff\xfd\x01\xff\xfd\x1f\xff\xfb\x03");
        flow.send_from_client(b"\xff\xfb\x1f\xff\xfa\x1f\0\x50\0\x18\xff\xf0");
        flow.send_from_server(b"\r\ncamera login: ");
        flow
    }

    fn type_credentials(flow: &mut TestFlow, password: &str) {
        for byte in b"root" {
            flow.send_from_client(&[*byte]);
            flow.send_from_server(&[*byte]);
        }
        flow.send_from_client(b"\r\0");
        assert!(flow.send_from_server(b"\r\nPassword: ").is_empty());
        flow.send_from_client(format!("{password}\r\n").as_bytes());
    }

    #[test]
    fn prompts_and_messages_give_login_results() {
        let mut flow = open_connection(9923);
        for (password, output, expected) in [
            (
                "a",
                "\r\nLogin incorrect\r\ncamera login: ",
                "Telnet Failure",
            ),
            ("a", "\r\n\r\ncamera login: ", "Telnet Failure"),
            (
                "b",
                "\r\nLast failed login: today\r\n~ # ",
                "Telnet Success",
            ),
        ] {
            type_credentials(&mut flow, password);
            assert_eq!(flow.send_from_server(output.as_bytes()), [expected]);
        }
        assert_eq!(flow.credentials[0], flow.credentials[1]);
        assert_ne!(flow.credentials[1], flow.credentials[2]);
    }

    #[test]
    fn echoed_shell_prompt_is_not_a_success() {
        let mut flow = open_connection(23);
        type_credentials(&mut flow, "a");
        flow.send_from_client(b"# ");
        assert!(flow.send_from_server(b"# ").is_empty());
        assert_eq!(
            flow.send_from_server(b"\r\nLogin incorrect\r\n"),
            ["Telnet Failure"]
        );
    }
}
