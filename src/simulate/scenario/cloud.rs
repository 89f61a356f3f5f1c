//! The exchanges of a device with named services.

use std::time::Duration;

use rand::RngExt;

use crate::simulate::frames::{Host, TransportPayload};
use crate::simulate::messages::{self, DNS_ADDRESS, NTP_REQUEST, NTP_RESPONSE};
use crate::simulate::network::{Connection, LATENCY, Network, ROUTER};
use crate::types::address::Addr;
use crate::types::ports;
use crate::types::time::Time;

/// The time from a DNS query to the end of the TLS handshake that follows it.
pub(super) const SETUP_TIME: Duration = Duration::from_millis(10);
pub(super) const NTP_SERVER: Host = ROUTER.remote(700).with_port(ports::NTP);
pub(super) const FULL_SEGMENT_BYTES: usize = 1400;

/// Sends one query to the router's resolver.
pub(super) fn send_dns_query(
    net: &mut Network,
    time: Time,
    client: Host,
    name: &str,
    record_type: u16,
    address: Option<Addr>,
) {
    let client = net.assign_ephemeral_port(client);
    let [query, response] =
        messages::encode_dns_exchange(net.rng.random(), name, record_type, address);
    net.exchange(
        time,
        client,
        ROUTER.with_port(ports::DNS),
        TransportPayload::Udp(&query),
        TransportPayload::Udp(&response),
    );
}

/// Resolves `name` to `server`, connects to it, and performs a TLS handshake.
pub(super) fn open_tls(
    net: &mut Network,
    time: Time,
    client: Host,
    name: &str,
    server: Host,
) -> Option<Connection> {
    send_dns_query(net, time, client, name, DNS_ADDRESS, Some(server.addr));
    let mut connection = Connection::open(net, time + 2 * LATENCY, client, server)?;
    let hello = messages::encode_client_hello(name);
    connection.send_request(
        net,
        time + 5 * LATENCY,
        &hello,
        &messages::encode_tls_data(FULL_SEGMENT_BYTES),
    );
    Some(connection)
}

/// Exchanges one short request and its response on `connection`, and closes it.
pub(super) fn send_report(net: &mut Network, time: Time, mut connection: Connection) {
    let [request, response] =
        [0; 2].map(|_| messages::encode_tls_data(net.rng.random_range(100..400)));
    connection.send_request(net, time, &request, &response);
    connection.close(net, time + 2 * LATENCY);
}

/// Runs one whole connection to a named service. Returns whether it could connect.
pub(super) fn run_check_in(
    net: &mut Network,
    time: Time,
    client: Host,
    name: &str,
    server: Host,
) -> bool {
    open_tls(net, time, client, name, server)
        .map(|connection| send_report(net, time + SETUP_TIME, connection))
        .is_some()
}

/// Runs one whole connection to a server that the client has not resolved.
pub(super) fn run_unresolved_check_in(net: &mut Network, time: Time, client: Host, server: Host) {
    if let Some(connection) = Connection::open(net, time, client, server) {
        send_report(net, time + 3 * LATENCY, connection);
    }
}

/// Sends `count` full segments from `side`, at `per_second`. Each is acknowledged.
pub(super) fn transfer_segments(
    net: &mut Network,
    time: Time,
    connection: &mut Connection,
    side: usize,
    count: u32,
    per_second: u32,
) {
    let record = messages::encode_tls_data(FULL_SEGMENT_BYTES);
    for index in 0..count {
        let time = time + Duration::from_secs(index.into()) / per_second;
        if !connection.send_data(net, time, side, &record) {
            return;
        }
        connection.send_data(net, time + LATENCY, 1 - side, &[]);
    }
}

pub(super) fn synchronize_clock(net: &mut Network, time: Time, client: Host) {
    send_dns_query(
        net,
        time,
        client,
        "time.clocks.example",
        DNS_ADDRESS,
        Some(NTP_SERVER.addr),
    );
    let client = net.assign_ephemeral_port(client);
    net.exchange(
        time + 2 * LATENCY,
        client,
        NTP_SERVER,
        TransportPayload::Udp(&NTP_REQUEST),
        TransportPayload::Udp(&NTP_RESPONSE),
    );
}

/// Renews the lease of `client` with `server`.
pub(super) fn renew_lease(
    net: &mut Network,
    time: Time,
    client: Host,
    product: &str,
    server: Host,
) {
    let request = messages::encode_dhcp_request(client.mac, product);
    let ack = messages::encode_dhcp_ack(client.mac, client.addr, server.addr, server.addr);
    let client = client.with_port(ports::DHCP_CLIENT);
    net.send(
        time,
        client,
        Host::BROADCAST.with_port(ports::DHCP_SERVER),
        TransportPayload::Udp(&request),
    );
    net.send(
        time + LATENCY,
        server.with_port(ports::DHCP_SERVER),
        client,
        TransportPayload::Udp(&ack),
    );
}

/// Returns a random label of `length` lowercase letters.
pub(super) fn sample_label(net: &mut Network, length: usize) -> String {
    (0..length)
        .map(|_| net.rng.random_range('a'..='z'))
        .collect()
}
