//! Builds the PFCP messages with which a control plane opens and closes a session.

use std::net::IpAddr;

use crate::packet::TunnelId;
use crate::types::address::Addr;

const ESTABLISHMENT_REQUEST: u8 = 50;
const DELETION_REQUEST: u8 = 54;
const VERSION_1_WITH_SESSION_ID: u8 = 0x21;

const CREATE_PDR: u16 = 1;
const PDI: u16 = 2;
const CREATED_PDR: u16 = 8;
const CAUSE: u16 = 19;
const SOURCE_INTERFACE: u16 = 20;
const F_TEID: u16 = 21;
const PDR_ID: u16 = 56;
const UE_IP_ADDRESS: u16 = 93;
const USER_ID: u16 = 141;
const APN_DNN: u16 = 159;

const ACCESS_INTERFACE: u8 = 0;
const REQUEST_ACCEPTED: u8 = 1;
const USER_PLANE_CHOOSES_V4: u8 = 0x05;
const HAS_IMSI: u8 = 0x01;

/// One session of one subscriber.
#[derive(Clone, Debug)]
pub struct Session {
    /// The session id of both planes.
    pub id: u32,
    /// The digits of the IMSI, if the control plane sends it.
    pub imsi: Option<String>,
    /// The data network, as one label.
    pub dnn: &'static str,
    /// The subscriber's addresses.
    pub addresses: Vec<Addr>,
    /// The uplink tunnel of each bearer, which the user plane chooses.
    pub tunnels: Vec<TunnelId>,
}

impl Session {
    /// Returns the request and the response that establish the session.
    pub fn encode_establishment(&self) -> [Vec<u8>; 2] {
        let mut request = encode_element(APN_DNN, &[&[self.dnn.len() as u8], self.dnn.as_bytes()]);
        let mut response = encode_element(CAUSE, &[&[REQUEST_ACCEPTED]]);
        if let Some(imsi) = &self.imsi {
            let pack_digits =
                |pair: &[u8]| pair[0] & 0x0f | pair.get(1).map_or(0xf0, |digit| digit << 4);
            let packed = Vec::from_iter(imsi.as_bytes().chunks(2).map(pack_digits));
            request.extend(encode_element(
                USER_ID,
                &[&[HAS_IMSI, packed.len() as u8], &packed],
            ));
        }
        let mut detection = encode_element(SOURCE_INTERFACE, &[&[ACCESS_INTERFACE]]);
        detection.extend(encode_element(F_TEID, &[&[USER_PLANE_CHOOSES_V4]]));
        for &address in &self.addresses {
            let flags = if address.is_v4() { 0x02 } else { 0x01 };
            detection.extend(encode_element(
                UE_IP_ADDRESS,
                &[&[flags], &encode_address(address)],
            ));
        }
        for (index, tunnel) in (1_u16..).zip(&self.tunnels) {
            let rule_id = encode_element(PDR_ID, &[&index.to_be_bytes()]);
            request.extend(encode_element(
                CREATE_PDR,
                &[&rule_id, &encode_element(PDI, &[&detection])],
            ));
            let flags = if tunnel.receiver.is_v4() { 0x01 } else { 0x02 };
            let f_teid = encode_element(
                F_TEID,
                &[
                    &[flags],
                    &tunnel.teid.to_be_bytes(),
                    &encode_address(tunnel.receiver),
                ],
            );
            response.extend(encode_element(CREATED_PDR, &[&rule_id, &f_teid]));
        }
        [
            self.encode_message(ESTABLISHMENT_REQUEST, 0, &request),
            self.encode_message(ESTABLISHMENT_REQUEST + 1, self.id, &response),
        ]
    }

    /// Returns the request and the response that delete the session.
    pub fn encode_deletion(&self) -> [Vec<u8>; 2] {
        let cause = encode_element(CAUSE, &[&[REQUEST_ACCEPTED]]);
        [
            self.encode_message(DELETION_REQUEST, self.id, &[]),
            self.encode_message(DELETION_REQUEST + 1, self.id, &cause),
        ]
    }

    fn encode_message(&self, message_type: u8, session_id: u32, elements: &[u8]) -> Vec<u8> {
        let sequence_number = 2 * self.id + u32::from(message_type >= DELETION_REQUEST);
        let header = u16::from_be_bytes([VERSION_1_WITH_SESSION_ID, message_type]);
        let session_id = u64::from(session_id).to_be_bytes();
        encode_element(
            header,
            &[&session_id, &(sequence_number << 8).to_be_bytes(), elements],
        )
    }
}

fn encode_element(element_type: u16, parts: &[&[u8]]) -> Vec<u8> {
    let value = parts.concat();
    [
        &element_type.to_be_bytes()[..],
        &(value.len() as u16).to_be_bytes(),
        &value,
    ]
    .concat()
}

fn encode_address(address: Addr) -> Vec<u8> {
    match address.ip() {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}
