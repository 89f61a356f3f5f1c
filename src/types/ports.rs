//! The table of well-known TCP and UDP ports.

use std::ops::RangeInclusive;

/// FTP control connection.
pub const FTP: u16 = 21;
/// SSH.
pub const SSH: u16 = 22;
/// Telnet.
pub const TELNET: u16 = 23;
/// DNS, over UDP and TCP.
pub const DNS: u16 = 53;
/// DHCP server or relay agent.
pub const DHCP_SERVER: u16 = 67;
/// DHCP client.
pub const DHCP_CLIENT: u16 = 68;
/// HTTP.
pub const HTTP: u16 = 80;
/// ISO transport over TCP, which carries S7comm.
pub const S7: u16 = 102;
/// NTP.
pub const NTP: u16 = 123;
/// NetBIOS session service, which carries SMB.
pub const NETBIOS_SESSION: u16 = 139;
/// SNMP.
pub const SNMP: u16 = 161;
/// HTTPS over TCP, and QUIC over UDP.
pub const HTTPS: u16 = 443;
/// SMB.
pub const SMB: u16 = 445;
/// Modbus/TCP.
pub const MODBUS: u16 = 502;
/// DHCPv6 client.
pub const DHCPV6_CLIENT: u16 = 546;
/// DHCPv6 server or relay agent.
pub const DHCPV6_SERVER: u16 = 547;
/// RTSP.
pub const RTSP: u16 = 554;
/// OpenVPN.
pub const OPENVPN: u16 = 1194;
/// RADIUS authentication.
pub const RADIUS: u16 = 1812;
/// MQTT.
pub const MQTT: u16 = 1883;
/// SSDP.
pub const SSDP: u16 = 1900;
/// GTP-U.
pub const GTP_U: u16 = 2152;
/// The alternative Telnet port of many embedded devices.
pub const TELNET_ALTERNATE: u16 = 2323;
/// IEC 60870-5-104.
pub const IEC_104: u16 = 2404;
/// RDP.
pub const RDP: u16 = 3389;
/// STUN and TURN.
pub const STUN: u16 = 3478;
/// WS-Discovery.
pub const WS_DISCOVERY: u16 = 3702;
/// IPsec NAT traversal.
pub const IPSEC_NAT: u16 = 4500;
/// VXLAN.
pub const VXLAN: u16 = 4789;
/// OPC UA.
pub const OPC_UA: u16 = 4840;
/// SIP.
pub const SIP: u16 = 5060;
/// Multicast DNS.
pub const MDNS: u16 = 5353;
/// LLMNR.
pub const LLMNR: u16 = 5355;
/// Android Debug Bridge.
pub const ADB: u16 = 5555;
/// CoAP.
pub const COAP: u16 = 5683;
/// CoAP over DTLS.
pub const COAP_DTLS: u16 = 5684;
/// VNC, display 0.
pub const VNC: u16 = 5900;
/// Geneve.
pub const GENEVE: u16 = 6081;
/// TR-069 connection requests.
pub const TR_069: u16 = 7547;
/// The default VXLAN port of the Linux kernel.
pub const VXLAN_LINUX: u16 = 8472;
/// The alternative RTSP port of many cameras.
pub const RTSP_ALTERNATE: u16 = 8554;
/// PFCP.
pub const PFCP: u16 = 8805;
/// MQTT over TLS.
pub const MQTT_TLS: u16 = 8883;
/// DNP3.
pub const DNP3: u16 = 20_000;
/// TZSP.
pub const TZSP: u16 = 37_008;
/// EtherNet/IP explicit messaging.
pub const ETHERNET_IP: u16 = 44_818;
/// BACnet/IP.
pub const BACNET: u16 = 47_808;
/// WireGuard.
pub const WIREGUARD: u16 = 51_820;

/// The UDP destination ports of traceroute probes.
pub const TRACEROUTE: RangeInclusive<u16> = 33_434..=33_689;

/// The first port above IANA's system range.
const FIRST_USER_PORT: u16 = 1024;

/// Whether `port` is in IANA's system range. Embedded clients use any port above it.
#[inline]
pub fn is_system_port(port: u16) -> bool {
    port < FIRST_USER_PORT
}

/// Whether `port` is a system port, or a user port on which devices commonly serve over UDP.
#[inline]
pub fn is_udp_service_port(port: u16) -> bool {
    is_system_port(port)
        || matches!(
            port,
            OPENVPN
                | RADIUS
                | SSDP
                | STUN
                | WS_DISCOVERY
                | IPSEC_NAT
                | SIP
                | MDNS
                | LLMNR
                | COAP
                | COAP_DTLS
                | BACNET
                | WIREGUARD
        )
}

/// Whether `port` is the UDP port of a tunnel protocol that the decoder supports.
#[inline]
pub fn is_tunnel_port(port: u16) -> bool {
    matches!(port, GTP_U | VXLAN | VXLAN_LINUX | GENEVE | TZSP)
}

/// Whether `port` is the TCP port of an interactive login service.
#[inline]
pub fn is_login_port(port: u16) -> bool {
    matches!(port, FTP | SSH | TELNET | TELNET_ALTERNATE | RDP | VNC)
}

/// Whether `port` belongs to a protocol in which one client polls many servers.
#[inline]
pub fn is_polling_port(port: u16) -> bool {
    matches!(
        port,
        S7 | SNMP | MODBUS | IEC_104 | OPC_UA | COAP | DNP3 | ETHERNET_IP | BACNET
    )
}

/// Whether `port` is the TCP port of a remote administration service.
#[inline]
pub fn is_administration_port(port: u16) -> bool {
    matches!(
        port,
        SSH | TELNET | TELNET_ALTERNATE | NETBIOS_SESSION | SMB | RDP | VNC | ADB | TR_069
    )
}

/// Whether `port` is in the range that operating systems give to clients.
pub fn is_ephemeral_port(port: u16) -> bool {
    port >= 32_768
}
