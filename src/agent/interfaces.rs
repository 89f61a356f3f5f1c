//! Maps the configured interfaces to the machine's current links.

use std::collections::BTreeMap;

use anyhow::{Result, bail};

use crate::capture::{LiveCapture, SharedCapture, Source};
use crate::config::{Config, ConfigError, Readings};
use crate::device::Interface;
use crate::enforce::{DesiredState, Network, Port};
use crate::engine::Engine;
use crate::packet::InterfaceId;
use crate::platform::{Link, Links, RouteOrigin};

/// The result of the latest [`Self::update`].
#[derive(Default)]
pub struct InterfaceTracker {
    network: Network,
    /// The last known name of each watched link, by interface index.
    names: BTreeMap<u32, String>,
    /// Configured interfaces that are not captured or not enforced.
    pub faults: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy)]
struct WatchedLink<'a> {
    link: &'a Link,
    is_mirror: bool,
}

/// Fails if a configured interface does not exist, or if blocks on it could disconnect the machine.
pub fn check_interfaces(config: &Config, links: &Links) -> Result<()> {
    let available = links.get_names().join(", ");
    if config.interfaces.is_empty() && config.mirrors.is_empty() {
        bail!(ConfigError(format!(
            "name the interfaces that face the devices, with --interface or `interfaces` in the config; this machine has {available}"
        )));
    }
    for name in config.interfaces.iter().chain(&config.mirrors) {
        if links.find_link(name).is_none() {
            bail!("there is no interface {name}; this machine has {available}");
        }
    }
    if let Some((name, _)) = find_default_routes(config, links).first() {
        bail!(ConfigError(format!(
            "{name} carries the default route, so a block there could disconnect this machine; name the interface that faces the devices, or set firewall.allow-default-route"
        )));
    }
    Ok(())
}

/// Fails if the process may not capture packets.
pub fn probe_capture(config: &Config, links: &Links) -> Result<()> {
    let watched = find_watched_links(config, links);
    match watched.iter().find(|watched| watched.link.is_up) {
        Some(watched) => LiveCapture::probe(&watched.link.name),
        None => Ok(()),
    }
}

impl InterfaceTracker {
    /// Tells `engine` about the watched links, and returns those to capture.
    pub fn update(&mut self, engine: &mut Engine, links: &Links) -> Vec<Source> {
        let config = engine.config().clone();
        let watched = find_watched_links(&config, links);
        self.apply_renames(engine, &watched);
        let mut sources = Vec::new();
        for &entry in &watched {
            let interface_id = engine.port(Interface {
                name: entry.link.name.clone(),
                bridge: links
                    .find_bridge(entry.link)
                    .map(|bridge| bridge.name.clone()),
            });
            if entry.link.is_up {
                sources.push(build_source(entry, interface_id, &config));
            }
        }
        let watched_links: Vec<&Link> = watched.iter().map(|entry| entry.link).collect();
        let gateway = links.get_gateway(&watched_links);
        self.faults = config
            .interfaces
            .iter()
            .chain(&config.mirrors)
            .filter(|name| links.find_link(name).is_none_or(|link| !link.is_up))
            .map(|name| format!("{name} is down or missing, so nothing on it is watched"))
            .collect();
        let suspended_ports = self.apply_default_route_guard(&config, links);
        let ports: Vec<&Link> = watched
            .iter()
            .filter(|entry| !entry.is_mirror && !suspended_ports.contains(&entry.link.name))
            .map(|entry| entry.link)
            .collect();
        let to_port = |link: &&Link| Port {
            index: link.index,
            name: link.name.clone(),
        };
        self.network = Network {
            ports: ports.iter().map(to_port).collect(),
            suspended_ports,
            mirrors: config.mirrors,
            gateway_addresses: gateway.addresses.clone(),
            gateway_macs: links.get_macs(&ports),
            next_hops: links.get_next_hops(&ports),
            ethernet_subnets: links.get_ethernet_subnets(&ports),
        };
        engine.set_gateway(gateway);
        sources
    }

    /// Combines the links with the engine's blocks.
    pub fn build_desired_state(&self, engine: &Engine) -> DesiredState {
        let config = engine.config();
        DesiredState {
            enforce: config.enforce,
            settings: config.firewall.clone(),
            network: self.network.clone(),
            has_tunnel_peers: !config.tunnel_peers.is_empty(),
            blocks: engine.get_blocks(),
        }
    }

    /// Keeps the devices and blocks of a renamed link attached to it.
    fn apply_renames(&mut self, engine: &mut Engine, watched: &[WatchedLink<'_>]) {
        let previous_names = std::mem::take(&mut self.names);
        for WatchedLink { link, .. } in watched {
            if let Some(previous_name) = previous_names.get(&link.index)
                && *previous_name != link.name
            {
                tracing::info!("{previous_name} was renamed to {}", link.name);
                engine.rename_interface(previous_name, &link.name);
            }
            self.names.insert(link.index, link.name.clone());
        }
    }

    /// Returns the ports on which blocks are suspended because of a default route.
    ///
    /// A route from a router advertisement only causes a warning. Otherwise any device could turn
    /// enforcement off by sending one.
    fn apply_default_route_guard(&mut self, config: &Config, links: &Links) -> Vec<String> {
        let mut suspended_ports = Vec::new();
        self.warnings.clear();
        for (name, origin) in find_default_routes(config, links) {
            if origin == RouteOrigin::Advertisement {
                self.warnings.push(format!(
                    "{name} has gained a default route from a router advertisement; blocks stay in force, but the next start will be refused"
                ));
            } else {
                self.faults.push(format!(
                    "{name} has gained the default route, so its blocks are suspended; remove the route, or set firewall.allow-default-route"
                ));
                suspended_ports.extend(links.get_ports(name).iter().map(|port| port.name.clone()));
            }
        }
        suspended_ports
    }
}

/// Returns the enforced interfaces that carry a default route, unless the config allows that.
fn find_default_routes<'a>(config: &'a Config, links: &Links) -> Vec<(&'a str, RouteOrigin)> {
    if !config.enforce || config.firewall.allow_default_route {
        return Vec::new();
    }
    let names = config.interfaces.iter();
    names
        .filter_map(|name| {
            Some((
                name.as_str(),
                links.find_default_route(links.find_link(name)?)?,
            ))
        })
        .collect()
}

/// Returns each link to capture once. A link that is both a mirror and a port counts as a mirror.
fn find_watched_links<'a>(config: &Config, links: &'a Links) -> Vec<WatchedLink<'a>> {
    let mut watched = BTreeMap::new();
    for link in config
        .interfaces
        .iter()
        .flat_map(|name| links.get_ports(name))
    {
        watched.insert(
            link.index,
            WatchedLink {
                link,
                is_mirror: false,
            },
        );
    }
    for link in config
        .mirrors
        .iter()
        .filter_map(|name| links.find_link(name))
    {
        watched.insert(
            link.index,
            WatchedLink {
                link,
                is_mirror: true,
            },
        );
    }
    watched.into_values().collect()
}

fn build_source(watched: WatchedLink<'_>, interface_id: InterfaceId, config: &Config) -> Source {
    // The shared ring runs its filter on every interface of the machine, so one interface that is
    // not a bridge gets rings of its own.
    let is_only_interface = config.interfaces == [watched.link.name.as_str()];
    Source {
        name: watched.link.name.clone(),
        index: watched.link.index,
        port: interface_id,
        mirror: watched.is_mirror,
        is_shared: SharedCapture::IS_SUPPORTED
            && watched.link.is_ethernet
            && !watched.is_mirror
            && !is_only_interface,
        tunnel_peers: config.tunnel_peers.clone(),
        // Stream filters do not affect the capture, so a change to them must not reopen it.
        readings: Readings {
            include: Vec::new(),
            exclude: Vec::new(),
            ..config.readings.clone()
        },
    }
}
