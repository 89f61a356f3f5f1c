//! Connection settings of the MQTT client.

use std::path::Path;

use anyhow::{Context, Result};
use rumqttc::{MqttOptions, TlsConfiguration, Transport};

use crate::config;

const SYSTEM_CA_FILE: &str = "/etc/ssl/certs/ca-certificates.crt";

/// Reads the credentials and certificates of `settings`, and selects a random client id.
pub fn build_options(host: &str, settings: &config::Broker) -> Result<MqttOptions> {
    let random_suffix = ahash::RandomState::new().hash_one(host) as u32;
    let mut options = MqttOptions::new(format!("edgetrust-{random_suffix:x}"), host, settings.port);
    if let Some(path) = &settings.credentials_file {
        let (user, password) = config::parse_credentials(&read_file(path)?)
            .with_context(|| format!("{} must contain USER:PASSWORD", path.display()))?;
        options.set_credentials(user, password);
    }
    if settings.tls {
        let ca_file = settings
            .ca_file
            .as_deref()
            .unwrap_or(Path::new(SYSTEM_CA_FILE));
        options.set_transport(Transport::Tls(TlsConfiguration::Simple {
            ca: read_file(ca_file)?.into_bytes(),
            alpn: None,
            client_auth: None,
        }));
    }
    Ok(options)
}

fn read_file(path: &Path) -> Result<String> {
    std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}
