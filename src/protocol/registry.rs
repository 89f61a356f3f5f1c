//! The list of protocol parsers, and the static dispatch that is generated from it.

use super::parser::{Emit, Input, Interest, ProtocolParser};
use crate::config;
use crate::packet::PacketKind;

macro_rules! register_parsers {
    ($($module:ident::$parser:ident,)*) => {
        /// Identifies one of the registered parsers.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(super) enum ParserId {
            $($parser,)*
        }

        /// The state of one flow in one of the registered parsers.
        pub(super) enum ParserState {
            $($parser(Box<super::$module::$parser>),)*
        }

        impl ParserId {
            pub const ALL: &[Self] = &[$(Self::$parser,)*];

            /// Returns the first parser whose probe accepts `payload`.
            #[inline]
            pub fn probe(transport: PacketKind, payload: &[u8]) -> Option<Self> {
                $(if super::$module::$parser::TRANSPORTS.contains(&transport)
                    && super::$module::$parser::probe(payload)
                {
                    return Some(Self::$parser);
                })*
                None
            }

            pub fn get_snap_length(self) -> usize {
                match self {
                    $(Self::$parser => super::$module::$parser::SNAP_LENGTH,)*
                }
            }

            pub fn create_state(self) -> ParserState {
                match self {
                    $(Self::$parser => ParserState::$parser(Box::default()),)*
                }
            }
        }

        impl ParserState {
            pub fn get_id(&self) -> ParserId {
                match self {
                    $(Self::$parser(_) => ParserId::$parser,)*
                }
            }

            pub fn parse(&mut self, input: &Input<'_>, emit: &mut impl Emit) -> Interest {
                match self {
                    $(Self::$parser(parser) => parser.parse(input, emit),)*
                }
            }

            pub fn close(&mut self, input: &Input<'_>, emit: &mut impl Emit) {
                match self {
                    $(Self::$parser(parser) => parser.close(input, emit),)*
                }
            }

            pub fn has_datagram_state(&self) -> bool {
                match self {
                    $(Self::$parser(parser) => parser.has_datagram_state(),)*
                }
            }

            pub fn count_heap_bytes(&self) -> usize {
                match self {
                    $(Self::$parser(parser) => size_of_val(&**parser) + parser.count_buffered_bytes(),)*
                }
            }
        }

        impl ParserPorts {
            pub fn new(config: &config::Readings) -> Self {
                let mut ports = Self::default();
                $(ports.add_parser::<super::$module::$parser>(ParserId::$parser, config);)*
                ports
            }
        }
    };
}

register_parsers! {
    bacnet::Bacnet,
    dhcp::Dhcp,
    dnp3::Dnp3,
    dns::Dns,
    ethernet_ip::EthernetIp,
    ftp::Ftp,
    http::Http,
    iec104::Iec104,
    mdns::Mdns,
    modbus_operations::ModbusOperations,
    mqtt_login::MqttLogin,
    pfcp::Pfcp,
    quic::Quic,
    s7::S7,
    ssdp::Ssdp,
    ssh::Ssh,
    telnet::Telnet,
    tls::Tls,
}

/// The ports that the registered parsers declare.
#[derive(Default)]
pub(super) struct ParserPorts(Vec<(u16, PacketKind, ParserId)>);

impl ParserPorts {
    fn add_parser<P: ProtocolParser>(&mut self, id: ParserId, config: &config::Readings) {
        for &transport in P::TRANSPORTS {
            for &port in P::get_ports(config) {
                self.0.push((port, transport, id));
            }
        }
    }

    /// Iterates over each declared port and its parser.
    pub fn iter(&self) -> impl Iterator<Item = (u16, ParserId)> {
        self.0.iter().map(|&(port, _, parser)| (port, parser))
    }

    /// Returns the first parser that declares `port`.
    #[inline]
    pub fn find_parser(&self, transport: PacketKind, port: u16) -> Option<ParserId> {
        self.0
            .iter()
            .find(|entry| entry.0 == port && entry.1 == transport)
            .map(|entry| entry.2)
    }
}
