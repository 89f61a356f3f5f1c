//! Carries a simulation's traffic through a mobile network with two base stations and handovers.

use std::collections::BTreeMap;

use super::frames::{self, Host, TransportPayload};
use super::pfcp::Session;
use crate::config::Config;
use crate::packet::TunnelId;
use crate::types::address::{Addr, Mac, Subnet};
use crate::types::ports;
use crate::types::time::Time;

/// The range of the base stations and the core, for `tunnel-peers`.
const TUNNEL_PEERS: &str = "172.31.0.0/24";
const BASE_STATIONS: [Host; 2] = [create_peer(1), create_peer(2)];
const USER_PLANE: Host = create_peer(100);
const CONTROL_PLANE: Host = create_peer(101);
/// Each subscriber changes its base station this often, at an offset of its own.
const HANDOVER_INTERVAL_SECONDS: u64 = 180;
const DOWNLINK_TEID_FLAG: u32 = 1 << 30;
const FORWARDING_TEID_FLAG: u32 = 1 << 31;

const fn create_peer(number: u32) -> Host {
    Host::numbered(0xff_ff00 | number).at(Addr::v4(0xac1f_0000 | number))
}

/// How the simulated devices are connected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Link {
    /// One Ethernet segment
    #[default]
    Ethernet,
    /// GTP-U with session containers, and PFCP with IMSIs
    #[value(name = "5g")]
    FiveG,
    /// GTP-U alone, with no control plane
    Lte,
}

impl Link {
    /// Returns `config` with the tunnel peers of this link.
    pub fn adapt_config(self, config: &Config) -> Config {
        let mut config = config.clone();
        if self != Self::Ethernet {
            config.tunnel_peers.extend(TUNNEL_PEERS.parse::<Subnet>());
        }
        config
    }
}

/// The state of the mobile network.
#[derive(Default)]
pub struct MobileNetwork {
    /// The index of each attached subscriber's base station.
    base_stations: BTreeMap<Mac, usize>,
}

/// Returns the address that the network assigns to the simulated device with `mac`.
pub fn get_subscriber_address(mac: Mac) -> Addr {
    Host::numbered(get_uplink_teid(mac)).addr
}

/// Returns the MAC of the simulated device that has the uplink tunnel `teid`.
pub fn get_subscriber_mac(teid: u32) -> Mac {
    Host::numbered(teid).mac
}

fn get_uplink_teid(mac: Mac) -> u32 {
    mac.bits() as u32
}

impl MobileNetwork {
    /// Returns the frames that carry `packet` over `link`, with those of an attachment or a handover.
    pub fn build_frames(
        &mut self,
        link: Link,
        time: Time,
        is_uplink: bool,
        packet: (Host, Host, TransportPayload<'_>),
    ) -> Vec<Vec<u8>> {
        let (from, to, payload) = packet;
        let mac = if is_uplink { from.mac } else { to.mac };
        let is_neighbor_discovery = matches!(
            payload,
            TransportPayload::NeighborQuery | TransportPayload::NeighborReply
        );
        if is_neighbor_discovery || !mac.is_unicast() {
            return Vec::new();
        }
        let mut output = Vec::new();
        let mut add_datagram = |from: Host, to: Host, port: u16, datagram: &[u8]| {
            frames::build(
                output.push_mut(Vec::new()),
                from.with_port(port),
                to.with_port(port),
                TransportPayload::Udp(datagram),
            );
        };
        let teid = get_uplink_teid(mac);
        let encode_tunnel =
            |teid| frames::encode_gtp(teid, (link == Link::FiveG).then_some(is_uplink), packet);
        let index = ((time.secs() + 37 * u64::from(teid)) / HANDOVER_INTERVAL_SECONDS % 2) as usize;
        let previous_index = *self.base_stations.entry(mac).or_insert_with(|| {
            if link == Link::FiveG {
                let [request, response] = create_session(mac).encode_establishment();
                add_datagram(CONTROL_PLANE, USER_PLANE, ports::PFCP, &request);
                add_datagram(USER_PLANE, CONTROL_PLANE, ports::PFCP, &response);
            }
            index
        });
        let previous = BASE_STATIONS[previous_index];
        if is_uplink {
            add_datagram(
                BASE_STATIONS[index],
                USER_PLANE,
                ports::GTP_U,
                &encode_tunnel(teid),
            );
            return output;
        }
        add_datagram(
            USER_PLANE,
            previous,
            ports::GTP_U,
            &encode_tunnel(teid | DOWNLINK_TEID_FLAG),
        );
        // The core switches the downlink after one more packet, which the old base station forwards.
        if index != previous_index {
            self.base_stations.insert(mac, index);
            add_datagram(
                previous,
                BASE_STATIONS[index],
                ports::GTP_U,
                &encode_tunnel(teid | FORWARDING_TEID_FLAG),
            );
            add_datagram(
                USER_PLANE,
                previous,
                ports::GTP_U,
                &frames::encode_end_marker(teid | DOWNLINK_TEID_FLAG),
            );
        }
        output
    }
}

fn create_session(mac: Mac) -> Session {
    let teid = get_uplink_teid(mac);
    Session {
        id: teid,
        imsi: Some(format!("00101{teid:010}")),
        dnn: "internet",
        addresses: vec![get_subscriber_address(mac)],
        tunnels: vec![TunnelId {
            receiver: USER_PLANE.addr,
            teid,
        }],
    }
}
