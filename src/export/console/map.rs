//! The map of who talks to whom: clients on the left, and their servers on the right.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use askama::Template;
use serde::Deserialize;

use super::{Layout, build_url, text};
use crate::engine::{DeviceView, Link};
use crate::trust::State;
use crate::types::address::Addr;

/// The number of nodes in one column. The lightest beyond it are merged.
const MAX_NODES: usize = 20;
/// The number of contained or suspect devices that keep a node of their own in a large site.
const MAX_HIGHLIGHTED: usize = 8;
const MAX_TABLE_ROWS: usize = 100;
const MAX_SERVICES: usize = 4;
const MIN_STROKE_WIDTH: f64 = 1.5;
const MAX_STROKE_WIDTH: f64 = 9.0;

/// The query string of the map.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct MapParameters {
    /// Selects the devices, like the list's search.
    pub find: String,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Node {
    /// Sorts contained and suspect devices first.
    rank: State,
    title: String,
    subtitle: String,
    url: Option<String>,
    /// The CSS class: a state, `group` or `remote`.
    class: String,
}

impl Node {
    fn new(
        title: impl Into<String>,
        subtitle: impl Into<String>,
        class: &str,
        url: Option<String>,
    ) -> Self {
        Self {
            rank: State::Trusted,
            title: title.into(),
            subtitle: subtitle.into(),
            url,
            class: class.into(),
        }
    }

    fn from_device(device: &DeviceView) -> Self {
        let subtitle = device.device_type.as_deref().unwrap_or(&device.id);
        Self {
            rank: if device.state <= State::Suspect {
                device.state
            } else {
                State::Trusted
            },
            ..Self::new(
                text::get_title(device),
                subtitle,
                &device.state.to_string(),
                Some(format!("/devices/{}", device.id)),
            )
        }
    }

    fn from_peer(link: &Link) -> Self {
        match &link.peer_id {
            Some(id) => Self::new(
                &link.peer,
                "local device",
                "local",
                Some(format!("/devices/{id}")),
            ),
            None if link
                .peer
                .parse::<IpAddr>()
                .is_ok_and(|address| Addr::from(address).is_group()) =>
            {
                Self::new(&link.peer, "multicast or broadcast", "learning", None)
            }
            None => Self::new(&link.peer, "remote", "remote", None),
        }
    }
}

#[derive(Default)]
struct Traffic {
    bytes: u64,
    services: BTreeSet<String>,
}

struct Edge {
    client: usize,
    server: usize,
    bytes: u64,
    services: String,
    width: f64,
}

/// The page at `/map`.
#[derive(Template)]
#[template(path = "map.html")]
pub struct MapPage {
    layout: Layout,
    parameters: MapParameters,
    sampled_count: usize,
    match_count: usize,
    clients: Vec<Node>,
    servers: Vec<Node>,
    /// Heaviest first.
    edges: Vec<Edge>,
}

impl MapPage {
    /// Builds the map from `devices`, which are a sample of `match_count` devices.
    pub fn new(
        layout: Layout,
        parameters: MapParameters,
        devices: &[(DeviceView, Vec<Link>)],
        match_count: usize,
    ) -> Self {
        let mut traffic: BTreeMap<(Node, Node), Traffic> = BTreeMap::new();
        let ids = BTreeSet::from_iter(devices.iter().map(|(device, _)| &device.id));
        for (node, (_, links)) in build_device_nodes(devices).into_iter().zip(devices) {
            for link in links {
                let key = match &link.peer_id {
                    _ if link.is_outbound => (node.clone(), Node::from_peer(link)),
                    // A local client's own profile has this connection.
                    Some(id) if parameters.find.is_empty() || ids.contains(id) => continue,
                    // An inbound endpoint may sum up many clients of a port, and name only one.
                    _ => (
                        Node::new("Clients", format!("such as {}", link.peer), "group", None),
                        node.clone(),
                    ),
                };
                let entry = traffic.entry(key).or_default();
                entry.bytes += link.bytes;
                entry.services.insert(link.service.clone());
            }
        }
        let clients = select_nodes(
            traffic
                .iter()
                .map(|((client, _), traffic)| (client, traffic.bytes)),
        );
        let servers = select_nodes(
            traffic
                .iter()
                .map(|((_, server), traffic)| (server, traffic.bytes)),
        );
        Self {
            edges: build_edges(traffic, &clients, &servers),
            sampled_count: devices.len(),
            layout,
            parameters,
            match_count,
            clients,
            servers,
        }
    }

    fn count_rows(&self) -> usize {
        self.clients.len().max(self.servers.len())
    }

    /// Returns an SVG path in a box that is 100 wide and one high for each row. Both columns are
    /// centered vertically.
    fn format_path(&self, edge: &Edge) -> String {
        let get_y = |index: usize, count: usize| {
            index as f64 + 0.5 + (self.count_rows() - count) as f64 / 2.0
        };
        let start = get_y(edge.client, self.clients.len());
        let end = get_y(edge.server, self.servers.len());
        format!("M0 {start}C50 {start} 50 {end} 100 {end}")
    }

    fn get_table_rows(&self) -> &[Edge] {
        &self.edges[..self.edges.len().min(MAX_TABLE_ROWS)]
    }
}

/// Returns each device's node: its own in a small site, and otherwise that of its type.
fn build_device_nodes(devices: &[(DeviceView, Vec<Link>)]) -> Vec<Node> {
    let mut highlighted = Vec::from_iter(
        devices
            .iter()
            .map(|(device, _)| device)
            .filter(|device| device.state <= State::Suspect),
    );
    highlighted.sort_by(|left, right| left.compare_severity(right));
    highlighted.truncate(MAX_HIGHLIGHTED);
    let mut type_counts = BTreeMap::new();
    for (device, _) in devices {
        *type_counts
            .entry(device.device_type.as_deref())
            .or_insert(0_usize) += 1;
    }
    let build_node = |(device, _): &(DeviceView, _)| {
        let device_type = device.device_type.as_deref();
        let count = type_counts[&device_type];
        if devices.len() <= MAX_NODES
            || count == 1
            || highlighted.iter().any(|other| other.id == device.id)
        {
            return Node::from_device(device);
        }
        let url = build_url("/devices", &[("type", device_type.unwrap_or("-"))]);
        Node::new(
            device_type.unwrap_or("No type"),
            format!("{} devices", text::format_count(count)),
            "group",
            Some(url),
        )
    };
    devices.iter().map(build_node).collect()
}

/// Returns the worst and heaviest nodes. If there are too many, the last one stands for the rest.
fn select_nodes<'a>(weights: impl Iterator<Item = (&'a Node, u64)>) -> Vec<Node> {
    let mut totals: BTreeMap<&Node, u64> = BTreeMap::new();
    for (node, bytes) in weights {
        *totals.entry(node).or_default() += bytes;
    }
    let mut nodes = Vec::from_iter(totals);
    nodes.sort_by_key(|&(node, bytes)| (node.rank, std::cmp::Reverse(bytes)));
    let mut selected = Vec::from_iter(nodes.iter().take(MAX_NODES).map(|&(node, _)| node.clone()));
    if nodes.len() > MAX_NODES {
        selected.push(Node::new(
            "Others",
            format!("{} more", text::format_count(nodes.len() - MAX_NODES)),
            "group",
            None,
        ));
    }
    selected
}

fn build_edges(
    traffic: BTreeMap<(Node, Node), Traffic>,
    clients: &[Node],
    servers: &[Node],
) -> Vec<Edge> {
    let find_index = |nodes: &[Node], node: &Node| {
        nodes
            .iter()
            .position(|known| known == node)
            .unwrap_or(MAX_NODES)
    };
    let mut merged: BTreeMap<(usize, usize), Traffic> = BTreeMap::new();
    for ((client, server), traffic) in traffic {
        let entry = merged
            .entry((find_index(clients, &client), find_index(servers, &server)))
            .or_default();
        entry.bytes += traffic.bytes;
        entry.services.extend(traffic.services);
    }
    let max_bytes = merged
        .values()
        .map(|traffic| traffic.bytes)
        .max()
        .unwrap_or(0)
        .max(1);
    let build_edge = |((client, server), traffic): ((usize, usize), Traffic)| {
        let mut services = Vec::from_iter(
            traffic
                .services
                .iter()
                .take(MAX_SERVICES)
                .map(String::as_str),
        )
        .join(", ");
        if traffic.services.len() > MAX_SERVICES {
            services += ", …";
        }
        let width = (MAX_STROKE_WIDTH * (traffic.bytes as f64 / max_bytes as f64).sqrt())
            .max(MIN_STROKE_WIDTH);
        Edge {
            client,
            server,
            bytes: traffic.bytes,
            services,
            width,
        }
    };
    let mut edges = Vec::from_iter(merged.into_iter().map(build_edge));
    edges.sort_by_key(|edge| std::cmp::Reverse(edge.bytes));
    edges
}
