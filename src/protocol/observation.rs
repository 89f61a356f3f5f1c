//! The facts that protocol parsers extract from packets.
//!
//! Every value is a claim of the packet's sender. Byte strings are not sanitized.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::pfcp::PfcpMessage;
use crate::types::address::{Addr, Mac};

/// One fact from one packet. It describes the packet's sender, except where a variant says otherwise.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Observation<'a> {
    /// A message from a DHCP client, or from a relay agent on its behalf.
    DhcpRequest(DhcpRequest<'a>),
    /// An offer or an acknowledgement from a DHCP server or relay agent.
    DhcpReply(DhcpReply<'a>),
    /// The first label of the name that an mDNS record gives to the packet's source address.
    MdnsHostName(&'a [u8]),
    /// A unicast DNS query.
    DnsQuery(DnsQuery<'a>),
    /// A DNS response that matches an earlier query of the packet's receiver.
    DnsResponse(DnsResponse<'a>),
    /// The name by which a client addresses the packet's destination.
    ServerName(ServerName<'a>),
    /// A server's verdict on a login of the connection's client.
    LoginResult(LoginResult),
    /// A request in an industrial protocol.
    Operation(Operation),
    /// An input to the sender's fingerprint.
    DeviceAttribute(DeviceAttribute<'a>),
    /// A message between the control plane and the user plane of a mobile core.
    Pfcp(&'a PfcpMessage),
}

/// A BOOTREQUEST message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DhcpRequest<'a> {
    /// The `chaddr` field, which may differ from the frame's source.
    pub client_mac: Mac,
    /// The `xid` field, which replies repeat.
    pub transaction_id: u32,
    /// Whether the `giaddr` field is set.
    pub is_relayed: bool,
    /// Option 12, or empty.
    pub host_name: &'a [u8],
    /// Option 55, or empty.
    pub parameter_list: &'a [u8],
    /// Option 60, or empty.
    pub vendor_class: &'a [u8],
}

/// The type of a [`DhcpReply`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DhcpReplyKind {
    /// DHCPOFFER.
    Offer,
    /// DHCPACK.
    Ack,
}

/// A DHCPOFFER or DHCPACK message. It is not matched to a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DhcpReply<'a> {
    /// The message type.
    pub kind: DhcpReplyKind,
    /// The `chaddr` field.
    pub client_mac: Mac,
    /// The `xid` field of the request.
    pub transaction_id: u32,
    /// Whether the `giaddr` field is set.
    pub is_relayed: bool,
    /// The `yiaddr` field. It is 0.0.0.0 in the reply to a DHCPINFORM.
    pub address: Addr,
    /// Option 54.
    pub server_id: Option<Addr>,
    /// The first address of option 3.
    pub router: Option<Addr>,
    /// Option 6.
    pub dns_servers: &'a [Addr],
    /// Option 42.
    pub ntp_servers: &'a [Addr],
}

/// The question of a DNS query.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DnsQuery<'a> {
    /// Lowercase ASCII without a trailing dot. Other bytes in a label are escaped as `\DDD`.
    pub name: &'a str,
    /// The QTYPE field.
    pub record_type: u16,
}

/// A DNS response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DnsResponse<'a> {
    /// The question's name, in the format of [`DnsQuery::name`].
    pub name: &'a str,
    /// The QTYPE field.
    pub record_type: u16,
    /// The RCODE field: 0 for success, 3 for a name that does not exist.
    pub response_code: u8,
    /// The addresses of `name`, or of the end of its CNAME chain.
    pub addresses: &'a [Addr],
    /// The minimum TTL of those address and CNAME records, or zero without addresses.
    pub ttl: Duration,
    /// The total RDATA length of the captured answer records.
    pub answer_bytes: u32,
}

/// The field that a [`ServerName`] comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServerNameSource {
    /// The server name extension of a TLS ClientHello.
    Tls,
    /// The same extension in QUIC Initial packets.
    Quic,
    /// The HTTP `Host` header.
    HttpHost,
}

/// A server name that only the client asserts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServerName<'a> {
    /// A lowercase host name without port or trailing dot. It is never an address literal.
    pub name: &'a str,
    /// The field that held the name.
    pub source: ServerNameSource,
}

/// A protocol whose logins are observed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
pub enum LoginProtocol {
    /// FTP.
    #[strum(serialize = "FTP")]
    Ftp,
    /// HTTP with an `Authorization` header.
    #[strum(serialize = "HTTP")]
    Http,
    /// MQTT.
    #[strum(serialize = "MQTT")]
    Mqtt,
    /// SSH.
    #[strum(serialize = "SSH")]
    Ssh,
    /// Telnet.
    Telnet,
}

/// Whether a server accepted a login.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoginOutcome {
    /// The server accepted the credential.
    Success,
    /// The server refused the credential.
    Failure,
}

/// The result of one login attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoginResult {
    /// The protocol of the login.
    pub protocol: LoginProtocol,
    /// The server's verdict.
    pub outcome: LoginOutcome,
    /// A keyed hash of user name and password, or `None` if they are not visible.
    /// The key is random, so only equality within one process is meaningful.
    pub credential: Option<u32>,
    /// Whether the client sent the packet that produced this result. Usually the server did.
    pub sender_is_client: bool,
}

/// A protocol whose requests are reported as [`Operation`]s.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize,
    strum::Display,
)]
pub enum IndustrialProtocol {
    /// Modbus/TCP.
    Modbus,
    /// Siemens S7comm.
    #[strum(serialize = "S7comm")]
    S7,
    /// DNP3.
    #[strum(serialize = "DNP3")]
    Dnp3,
    /// IEC 60870-5-104.
    #[strum(serialize = "IEC 104")]
    Iec104,
    /// CIP over EtherNet/IP.
    #[strum(serialize = "EtherNet/IP")]
    EthernetIp,
    /// BACnet/IP.
    #[strum(serialize = "BACnet")]
    Bacnet,
}

/// The effect of an [`Operation`] on its server.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize,
    strum::Display,
)]
#[strum(serialize_all = "lowercase")]
pub enum OperationClass {
    /// Reads data, or manages the session.
    Read,
    /// Changes process data or an output. Unknown function codes have this class too.
    Write,
    /// Transfers or changes a program, a file or the configuration.
    Program,
    /// Stops, starts or restarts the server, or disables its reporting.
    Control,
}

/// A request in an industrial protocol.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operation {
    /// The protocol of the request.
    pub protocol: IndustrialProtocol,
    /// The effect on the server.
    pub class: OperationClass,
    /// The lowercase name of the function, such as `write single register`.
    pub name: &'static str,
    /// The function code, service code or type id. Each parser's module documents its encoding.
    pub code: u16,
    /// The Modbus unit id, DNP3 destination or IEC 104 common address.
    pub unit: Option<u16>,
    /// The registers, points or objects that the request addresses.
    pub addresses: Option<RangeInclusive<u32>>,
}

/// The field that a [`DeviceAttribute`] comes from.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize,
    strum::Display,
)]
#[strum(serialize_all = "kebab-case")]
pub enum AttributeKind {
    /// DHCP option 12.
    DhcpHostName,
    /// DHCP option 60.
    DhcpVendorClass,
    /// The codes in DHCP option 55, as comma-separated decimal numbers.
    DhcpParameterList,
    /// The codes of a DHCP message's options in their order, in the same format.
    DhcpOptionList,
    /// An advertised DNS-SD service type, such as `_hap._tcp`.
    MdnsService,
    /// The value of a TXT key that names a model, such as `md` or `model`.
    MdnsModel,
    /// The value of a TXT key that names a manufacturer.
    MdnsManufacturer,
    /// A service type that the sender searches for.
    MdnsQuery,
    /// The `SERVER` or `USER-AGENT` header of an SSDP message.
    SsdpServer,
    /// An advertised UPnP device or service type.
    SsdpType,
    /// The target of an SSDP search.
    SsdpSearch,
    /// The `User-Agent` header of an HTTP request.
    HttpUserAgent,
    /// The `Server` header of an HTTP response.
    HttpServer,
    /// A digest of a ClientHello's version, cipher suites and extension types.
    TlsClient,
}

/// A property that the sender shows of itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceAttribute<'a> {
    /// The field that held the value.
    pub kind: AttributeKind,
    /// Non-empty text of at most [`Self::MAX_VALUE_BYTES`].
    pub value: &'a [u8],
}

impl DeviceAttribute<'_> {
    /// Longer values are truncated.
    pub const MAX_VALUE_BYTES: usize = 160;
}
