//! Builds the application messages that name endpoints and identify devices.

use crate::types::address::{Addr, Mac};

/// The DNS record types A and TXT.
pub const DNS_ADDRESS: u16 = 1;
pub const DNS_TEXT: u16 = 16;
pub const NTP_REQUEST: [u8; 48] = [0x23; 48];
pub const NTP_RESPONSE: [u8; 48] = [0x24; 48];
const DNS_QUERY_FLAGS: u16 = 0x0100;
const DNS_RESPONSE_FLAGS: u16 = 0x8180;
const DNS_INTERNET_CLASS: u16 = 1;
/// A compression pointer to the name of the question.
const DNS_QUESTION_POINTER: u16 = 0xc00c;
const DNS_TTL_SECONDS: u16 = 60;
const TLS_HANDSHAKE: u8 = 22;
const TLS_APPLICATION_DATA: u8 = 23;
const TLS_HEADER_BYTES: usize = 5;
const DHCP_COOKIE_OFFSET: usize = 236;

fn encode_words(words: &[u16]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

fn prefix_length(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}

fn get_v4_octets(addr: Addr) -> [u8; 4] {
    (addr.bits() as u32).to_be_bytes()
}

/// Returns a DNS query for `name`, and a response that has `address` if there is one.
pub fn encode_dns_exchange(
    id: u16,
    name: &str,
    record_type: u16,
    address: Option<Addr>,
) -> [Vec<u8>; 2] {
    let mut question = Vec::new();
    for label in name.split('.').chain([""]) {
        question.push(label.len() as u8);
        question.extend(label.bytes());
    }
    question.extend(encode_words(&[record_type, DNS_INTERNET_CLASS]));
    let encode = |flags, answer_count| {
        [
            encode_words(&[id, flags, 1, answer_count, 0, 0]),
            question.clone(),
        ]
        .concat()
    };
    let mut response = encode(DNS_RESPONSE_FLAGS, address.is_some().into());
    if let Some(address) = address {
        response.extend(encode_words(&[
            DNS_QUESTION_POINTER,
            DNS_ADDRESS,
            DNS_INTERNET_CLASS,
            0,
            DNS_TTL_SECONDS,
        ]));
        response.extend(prefix_length(&get_v4_octets(address)));
    }
    [encode(DNS_QUERY_FLAGS, 0), response]
}

/// Returns a TLS record with a ClientHello for `server_name`.
pub fn encode_client_hello(server_name: &str) -> Vec<u8> {
    let host_name = [&[0][..], &prefix_length(server_name.as_bytes())].concat();
    let extension = [&[0, 0][..], &prefix_length(&prefix_length(&host_name))].concat();
    let version_and_random = [3; 34];
    // No session id, one cipher suite and no compression.
    let parameters = [0, 0, 2, 0x13, 0x01, 1, 0];
    let body = [
        &version_and_random[..],
        &parameters,
        &prefix_length(&extension),
    ]
    .concat();
    let handshake = [&[1, 0][..], &prefix_length(&body)].concat();
    [&[TLS_HANDSHAKE, 3, 1][..], &prefix_length(&handshake)].concat()
}

/// Returns a TLS record of encrypted data that is `length` bytes long, with its header.
pub fn encode_tls_data(length: usize) -> Vec<u8> {
    let ciphertext = vec![0xa5; length - TLS_HEADER_BYTES];
    [
        &[TLS_APPLICATION_DATA, 3, 3][..],
        &prefix_length(&ciphertext),
    ]
    .concat()
}

/// Returns a DHCPREQUEST from a device whose vendor class is `product`.
pub fn encode_dhcp_request(client: Mac, product: &str) -> Vec<u8> {
    let options: [(u8, &[u8]); 3] = [(53, &[3]), (55, &[1, 3, 6, 42]), (60, product.as_bytes())];
    encode_dhcp(1, client, Addr::v4(0), &options)
}

/// Returns a DHCPACK that assigns `address`, `router` and `resolver`.
pub fn encode_dhcp_ack(client: Mac, address: Addr, router: Addr, resolver: Addr) -> Vec<u8> {
    encode_dhcp(
        2,
        client,
        address,
        &[
            (53, &[5]),
            (3, &get_v4_octets(router)),
            (6, &get_v4_octets(resolver)),
        ],
    )
}

fn encode_dhcp(opcode: u8, client: Mac, address: Addr, options: &[(u8, &[u8])]) -> Vec<u8> {
    let mut message = vec![opcode, 1, 6, 0];
    // The transaction id, and then the seconds, the flags and the client's current address.
    message.extend((client.bits() as u32).to_be_bytes());
    message.extend([0; 8]);
    // The assigned address, and then those of the next server and of the relay agent.
    message.extend(get_v4_octets(address));
    message.extend([0; 8]);
    message.extend(client.octets());
    message.resize(DHCP_COOKIE_OFFSET, 0);
    message.extend([99, 130, 83, 99]);
    for &(code, value) in options {
        message.extend([code, value.len() as u8]);
        message.extend(value);
    }
    message.push(255);
    message
}
