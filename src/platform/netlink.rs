//! The machine's interfaces and routes, and notifications of changes to them.

use std::collections::BTreeSet;
use std::io;

use anyhow::{Result, anyhow};
use ipnet::IpNet;
use libc::NETLINK_ROUTE;
use netlink_packet_core::{Emitable, NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::link::{
    InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage,
};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteMessage, RouteNextHopAttribute, RouteProtocol, RouteType,
};
use netlink_sys::{Socket, SocketAddr};
use pnet::datalink::NetworkInterface;

use crate::device::Gateway;
use crate::types::address::{Addr, Mac, Subnet};

/// Shorter prefixes, such as a VPN's `0.0.0.0/1`, act as default routes and are not local subnets.
const MIN_SUBNET_PREFIX_LENGTH: u8 = 4;
const MESSAGE_ALIGNMENT: usize = 4;

/// A network interface.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    /// The kernel's interface index, which survives a rename.
    pub index: u32,
    /// The interface name.
    pub name: String,
    /// Whether it is administratively up.
    pub is_up: bool,
    /// Whether its frames have an Ethernet header.
    pub is_ethernet: bool,
    is_bridge: bool,
    controller_index: Option<u32>,
}

/// What added a route.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RouteOrigin {
    /// An IPv6 router advertisement, which any host on the link can send.
    Advertisement,
    /// An administrator, or a daemon on this machine.
    Configuration,
}

struct Route {
    /// `None` for a default route.
    destination: Option<IpNet>,
    origin: RouteOrigin,
    interfaces: Vec<u32>,
    next_hops: Vec<Addr>,
}

/// A snapshot of the interfaces, addresses and unicast routes.
pub struct Links {
    links: Vec<Link>,
    routes: Vec<Route>,
    interfaces: Vec<NetworkInterface>,
}

impl Links {
    /// Reads a snapshot from the kernel.
    pub fn read() -> Result<Self> {
        let mut links = Vec::new();
        for message in request_dump(Message::GetLink(LinkMessage::default()))? {
            if let Message::NewLink(link) = message {
                links.push(link.into());
            }
        }
        let mut routes = Vec::new();
        for message in request_dump(Message::GetRoute(RouteMessage::default()))? {
            if let Message::NewRoute(route) = message
                && route.header.kind == RouteType::Unicast
            {
                routes.push(route.into());
            }
        }
        Ok(Self {
            links,
            routes,
            interfaces: pnet::datalink::interfaces(),
        })
    }

    /// Calls `on_change` from a new thread whenever a link, an address or a route changes.
    pub fn watch_changes(on_change: impl Fn() + Send + 'static) -> io::Result<()> {
        let groups = libc::RTMGRP_LINK
            | libc::RTMGRP_IPV4_IFADDR
            | libc::RTMGRP_IPV6_IFADDR
            | libc::RTMGRP_IPV4_ROUTE
            | libc::RTMGRP_IPV6_ROUTE;
        let socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind(&SocketAddr::new(0, groups as u32))?;
        let receive_changes = move || {
            loop {
                // ENOBUFS means that notifications were lost, so it counts as a change.
                if let Err(error) = socket.recv_from_full()
                    && !matches!(error.raw_os_error(), Some(libc::ENOBUFS | libc::EINTR))
                {
                    return;
                }
                on_change();
            }
        };
        std::thread::Builder::new()
            .name("links".into())
            .spawn(receive_changes)?;
        Ok(())
    }

    /// Finds a link by its name.
    pub fn find_link(&self, name: &str) -> Option<&Link> {
        self.links.iter().find(|link| link.name == name)
    }

    /// Returns the names of all links.
    pub fn get_names(&self) -> Vec<&str> {
        self.links.iter().map(|link| link.name.as_str()).collect()
    }

    /// Returns the links to capture for the interface `name`. For a bridge those are its ports,
    /// which still see the packets of a blocked device.
    pub fn get_ports(&self, name: &str) -> Vec<&Link> {
        match self.find_link(name) {
            Some(bridge) if bridge.is_bridge => self
                .links
                .iter()
                .filter(|link| link.controller_index == Some(bridge.index))
                .collect(),
            link => link.into_iter().collect(),
        }
    }

    /// Finds the bridge that `port` belongs to.
    pub fn find_bridge(&self, port: &Link) -> Option<&Link> {
        self.links
            .iter()
            .find(|link| link.is_bridge && port.controller_index == Some(link.index))
    }

    /// Returns the origin of the default route through `link`. A configured one takes precedence.
    pub fn find_default_route(&self, link: &Link) -> Option<RouteOrigin> {
        self.routes
            .iter()
            .filter(|route| route.destination.is_none() && route.interfaces.contains(&link.index))
            .map(|route| route.origin)
            .max()
    }

    /// Returns this machine's addresses, and the subnets that are reached through `ports`.
    pub fn get_gateway(&self, ports: &[&Link]) -> Gateway {
        let connected = self.get_interfaces(ports).flat_map(get_prefixes);
        let routed = self.get_routes(ports).filter_map(|route| route.destination);
        let addresses = self.interfaces.iter().flat_map(|interface| &interface.ips);
        Gateway {
            macs: collect_sorted(self.interfaces.iter().filter_map(get_mac)),
            addresses: collect_sorted(addresses.map(|network| network.ip().into())),
            next_hops: collect_sorted(self.routes.iter().flat_map(|route| route.next_hops.clone())),
            subnets: collect_subnets(connected.chain(routed)),
        }
    }

    /// Returns the MACs of `ports` and their bridges.
    pub fn get_macs(&self, ports: &[&Link]) -> Vec<Mac> {
        collect_sorted(self.get_interfaces(ports).filter_map(get_mac))
    }

    /// Returns the next hops of the routes through `ports`.
    pub fn get_next_hops(&self, ports: &[&Link]) -> Vec<Addr> {
        collect_sorted(
            self.get_routes(ports)
                .flat_map(|route| route.next_hops.clone()),
        )
    }

    /// Returns the connected subnets of those `ports` that have a MAC.
    pub fn get_ethernet_subnets(&self, ports: &[&Link]) -> Vec<Subnet> {
        let interfaces = self.get_interfaces(ports);
        let ethernet = interfaces.filter(|interface| get_mac(interface).is_some());
        collect_subnets(ethernet.flat_map(get_prefixes))
    }

    fn get_interfaces(&self, ports: &[&Link]) -> impl Iterator<Item = &NetworkInterface> {
        let interfaces = self.interfaces.iter();
        interfaces.filter(|interface| is_port_or_controller(ports, interface.index))
    }

    fn get_routes(&self, ports: &[&Link]) -> impl Iterator<Item = &Route> {
        self.routes.iter().filter(|route| {
            let mut indices = route.interfaces.iter();
            indices.any(|&index| is_port_or_controller(ports, index))
        })
    }
}

fn is_port_or_controller(ports: &[&Link], index: u32) -> bool {
    ports
        .iter()
        .any(|port| port.index == index || port.controller_index == Some(index))
}

fn get_mac(interface: &NetworkInterface) -> Option<Mac> {
    Mac::at(&interface.mac?.octets(), 0).filter(|mac| mac.is_unicast())
}

fn get_prefixes(interface: &NetworkInterface) -> impl Iterator<Item = IpNet> {
    let networks = interface.ips.iter();
    networks.filter_map(|network| IpNet::new(network.ip(), network.prefix()).ok())
}

fn collect_subnets(prefixes: impl Iterator<Item = IpNet>) -> Vec<Subnet> {
    let subnets = prefixes
        .filter(|prefix| prefix.prefix_len() >= MIN_SUBNET_PREFIX_LENGTH)
        .map(|prefix| prefix.trunc());
    collect_sorted(subnets)
        .into_iter()
        .map(Into::into)
        .collect()
}

/// Sorts `items` and removes duplicates.
fn collect_sorted<T: Ord>(items: impl Iterator<Item = T>) -> Vec<T> {
    items.collect::<BTreeSet<T>>().into_iter().collect()
}

impl From<LinkMessage> for Link {
    fn from(message: LinkMessage) -> Self {
        let mut link = Self {
            index: message.header.index,
            is_ethernet: message.header.link_layer_type == LinkLayerType::Ether,
            is_up: message.header.flags.contains(LinkFlags::Up),
            ..Self::default()
        };
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::Controller(index) => link.controller_index = Some(index),
                LinkAttribute::LinkInfo(info) => {
                    link.is_bridge = info.contains(&LinkInfo::Kind(InfoKind::Bridge))
                }
                _ => {}
            }
        }
        link
    }
}

impl From<RouteMessage> for Route {
    fn from(message: RouteMessage) -> Self {
        let to_ip = |address: RouteAddress| match address {
            RouteAddress::Inet(v4) => Some(std::net::IpAddr::from(v4)),
            RouteAddress::Inet6(v6) => Some(v6.into()),
            _ => None,
        };
        let mut route = Self {
            destination: None,
            origin: match message.header.protocol {
                RouteProtocol::Ra => RouteOrigin::Advertisement,
                _ => RouteOrigin::Configuration,
            },
            interfaces: Vec::new(),
            next_hops: Vec::new(),
        };
        for attribute in message.attributes {
            match attribute {
                RouteAttribute::Destination(address) => {
                    route.destination = to_ip(address).and_then(|ip| {
                        IpNet::new(ip, message.header.destination_prefix_length).ok()
                    })
                }
                RouteAttribute::Gateway(address) => {
                    route.next_hops.extend(to_ip(address).map(Addr::from))
                }
                RouteAttribute::Oif(index) => route.interfaces.push(index),
                RouteAttribute::MultiPath(hops) => {
                    route
                        .interfaces
                        .extend(hops.iter().map(|hop| hop.interface_index));
                    for attribute in hops.into_iter().flat_map(|hop| hop.attributes) {
                        if let RouteNextHopAttribute::Gateway(address) = attribute {
                            route.next_hops.extend(to_ip(address).map(Addr::from));
                        }
                    }
                }
                _ => {}
            }
        }
        route
    }
}

fn request_dump(request: Message) -> Result<Vec<Message>> {
    let mut request = NetlinkMessage::from(request);
    request.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
    let socket = Socket::new(NETLINK_ROUTE)?;
    let mut bytes = Vec::new();
    let mut messages = Vec::new();
    request.emit(&mut bytes)?;
    socket.send_to(&bytes, &SocketAddr::new(0, 0), 0)?;
    loop {
        let (datagram, _) = socket.recv_from_full()?;
        let mut rest = &datagram[..];
        while let Some(length) = rest
            .first_chunk()
            .map(|length| u32::from_ne_bytes(*length) as usize)
        {
            // Skips messages of a newer kernel that the library cannot parse.
            match NetlinkMessage::<Message>::deserialize(rest).map(|message| message.payload) {
                Ok(NetlinkPayload::Done(_)) => return Ok(messages),
                Ok(NetlinkPayload::Error(error)) => {
                    return Err(anyhow!(error.to_io()).context("cannot list the interfaces"));
                }
                Ok(NetlinkPayload::InnerMessage(message)) => messages.push(message),
                _ => {}
            }
            rest = rest
                .get(length.max(1).next_multiple_of(MESSAGE_ALIGNMENT)..)
                .unwrap_or(&[]);
        }
    }
}
