//! The interface between the [`Inspector`](super::Inspector) and one application protocol.

use std::hash::Hash;

use ahash::RandomState;

use super::observation::{
    AttributeKind, DeviceAttribute, LoginOutcome, LoginProtocol, LoginResult, Observation,
};
use crate::config;
use crate::packet::{Packet, PacketKind};
use crate::types::time::Time;

/// The snap length of a parser that reads whole payloads.
pub(super) const WHOLE_PAYLOAD: usize = usize::MAX;

/// Whether the remaining packets of a flow must be inspected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    /// Later packets may produce observations.
    Continue,
    /// No later packet of this flow produces an observation.
    Done,
}

/// A callback that receives observations.
pub(super) trait Emit: FnMut(Observation<'_>) {}

impl<F: FnMut(Observation<'_>)> Emit for F {}

/// The parser of one application protocol. A value of the type is the state of one flow.
pub(super) trait ProtocolParser: Default {
    /// The transports of the protocol: [`PacketKind::Tcp`], [`PacketKind::Udp`] or both.
    const TRANSPORTS: &[PacketKind];

    /// How many bytes of each payload [`Self::parse`] receives, in replay as in live capture.
    ///
    /// Live capture truncates a frame of 1,200 bytes or more unless it is on a declared port of a
    /// whole-payload parser, or starts as text, a TLS handshake or a QUIC long header does.
    const SNAP_LENGTH: usize = WHOLE_PAYLOAD;

    /// The server ports on which every flow is given to this parser.
    fn get_ports(_config: &config::Readings) -> &[u16] {
        &[]
    }

    /// Whether `payload`, on any other port, starts a message of this protocol.
    fn probe(_payload: &[u8]) -> bool {
        false
    }

    /// Parses one payload. TCP retransmissions are already removed.
    fn parse(&mut self, input: &Input<'_>, emit: &mut impl Emit) -> Interest;

    /// Reports what is still pending when a TCP packet has the FIN or RST flag.
    fn close(&mut self, _input: &Input<'_>, _emit: &mut impl Emit) {}

    /// Whether the state must be stored until the next datagram. TCP state is always stored.
    fn has_datagram_state(&self) -> bool {
        false
    }

    /// The heap memory that the state owns, in bytes.
    fn count_buffered_bytes(&self) -> usize {
        0
    }
}

/// One transport payload and its context.
pub(super) struct Input<'a> {
    /// The headers of the packet.
    pub packet: &'a Packet,
    /// The captured part of the payload.
    pub bytes: &'a [u8],
    /// The length of the payload on the wire.
    pub wire_length: usize,
    /// The TCP sequence number of the first byte.
    pub seq: u32,
    /// Whether the client sent the payload.
    pub from_client: bool,
    /// Whether the payload does not continue the previous TCP segment in its direction.
    pub follows_gap: bool,
    /// Whether the TCP handshake was not captured.
    pub is_midstream: bool,
    /// The time of the packet.
    pub now: Time,
    /// The key of [`Self::hash_credential`].
    pub credential_hasher: &'a RandomState,
}

impl Input<'_> {
    /// Whether the end of the payload was not captured.
    pub fn is_truncated(&self) -> bool {
        self.bytes.len() < self.wire_length
    }

    /// Returns the keyed hash for [`LoginResult::credential`].
    pub fn hash_credential(&self, credential: impl Hash) -> u32 {
        self.credential_hasher.hash_one(credential) as u32
    }

    /// Builds the observation of a login result that this payload revealed.
    pub fn build_login_result(
        &self,
        protocol: LoginProtocol,
        outcome: LoginOutcome,
        credential: Option<u32>,
    ) -> Observation<'static> {
        Observation::LoginResult(LoginResult {
            protocol,
            outcome,
            credential,
            sender_is_client: self.from_client,
        })
    }
}

/// Emits `value`, trimmed and truncated, as a device attribute unless it is empty.
pub(super) fn emit_attribute(kind: AttributeKind, value: &[u8], emit: &mut impl Emit) {
    let value = value.trim_ascii();
    let value = &value[..value.len().min(DeviceAttribute::MAX_VALUE_BYTES)];
    if !value.is_empty() {
        emit(Observation::DeviceAttribute(DeviceAttribute {
            kind,
            value,
        }));
    }
}
