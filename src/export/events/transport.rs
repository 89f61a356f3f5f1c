//! Sends one event to one destination, and confirms its receipt as far as the protocol allows.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream, ToSocketAddrs, UdpSocket};
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use ureq::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};

use super::format::{format_message, format_outcome, format_syslog};
use crate::config::{Destination, DestinationUrl, HostPort, MessageFormat};
use crate::engine::Event;
use crate::types::event_severity::EventSeverity;

const SEND_TIMEOUT: Duration = Duration::from_secs(5);
/// The wait for an ICMP error after a datagram.
const ICMP_TIMEOUT: Duration = Duration::from_millis(50);

static HTTP_CLIENT: LazyLock<ureq::Agent> = LazyLock::new(|| {
    let tls = ureq::tls::TlsConfig::builder()
        .root_certs(ureq::tls::RootCerts::PlatformVerifier)
        .build();
    ureq::Agent::config_builder()
        .timeout_global(Some(SEND_TIMEOUT))
        .max_redirects(0)
        .http_status_as_error(false)
        .tls_config(tls)
        .build()
        .into()
});

/// The receiver has refused the message itself, so a retry cannot succeed.
#[derive(Debug, thiserror::Error)]
#[error("it rejected an event with status {0}")]
pub struct Rejected(StatusCode);

/// Reads the files that `destination` names, to report a mistake before the first event.
pub fn check_files(destination: &Destination) -> Result<()> {
    destination
        .headers_file
        .as_deref()
        .map(read_headers)
        .transpose()?;
    #[cfg(feature = "mqtt")]
    if let Ok(DestinationUrl::Mqtt { server, is_tls, .. }) = destination.parse_url() {
        build_mqtt_options(destination, server, is_tls)?;
    }
    Ok(())
}

/// Sends `event`. An error may be [`Rejected`].
pub fn send_event(destination: &Destination, event: &Event) -> Result<()> {
    let body = format_message(event, destination.get_format());
    match destination.parse_url().map_err(|reason| anyhow!(reason))? {
        DestinationUrl::Webhook => post_message(destination, event, body),
        DestinationUrl::SyslogTcp(server) => send_to_any(&server, |address| {
            send_stream(address, &format_syslog(event, &body))
        }),
        DestinationUrl::SyslogUdp(server) => send_to_any(&server, |address| {
            send_datagram(address, &format_syslog(event, &body))
        }),
        #[cfg(feature = "mqtt")]
        DestinationUrl::Mqtt {
            server,
            is_tls,
            topic,
        } => publish_message(
            build_mqtt_options(destination, server, is_tls)?,
            topic,
            body,
        ),
        #[cfg(not(feature = "mqtt"))]
        DestinationUrl::Mqtt { .. } => bail!("this binary was built without the `mqtt` feature"),
    }
}

fn post_message(destination: &Destination, event: &Event, mut body: String) -> Result<()> {
    let format = destination.get_format();
    let mut headers = HeaderMap::new();
    let content_type = match format {
        MessageFormat::Json | MessageFormat::Slack => "application/json",
        _ => "text/plain; charset=utf-8",
    };
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    if format == MessageFormat::Json {
        body.push('\n');
    } else if format == MessageFormat::Ntfy {
        let priority = match event.severity {
            EventSeverity::Info => "low",
            EventSeverity::Notice => "default",
            EventSeverity::Warning => "high",
            EventSeverity::Critical => "urgent",
        };
        headers.insert("priority", HeaderValue::from_static(priority));
        headers.insert(
            "title",
            format!("edgetrust: {}", format_outcome(event)).parse()?,
        );
    }
    if let Some(path) = &destination.headers_file {
        headers.extend(read_headers(path)?);
    }
    let mut request = HTTP_CLIENT.post(&destination.url);
    for (name, value) in &headers {
        request = request.header(name, value);
    }
    let status = match request.send(&body) {
        Ok(response) => response.status(),
        // This error's text contains the URL, which may hold a secret.
        Err(ureq::Error::BadUri(_)) => bail!("its URL is not valid"),
        Err(error) => return Err(error.into()),
    };
    match status {
        _ if status.is_success() => Ok(()),
        StatusCode::BAD_REQUEST
        | StatusCode::PAYLOAD_TOO_LARGE
        | StatusCode::UNPROCESSABLE_ENTITY => Err(Rejected(status).into()),
        _ => bail!("it answered with status {status}"),
    }
}

fn read_headers(path: &Path) -> Result<HeaderMap> {
    let text =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    parse_headers(&text).map_err(|line_number| {
        anyhow!(
            "line {line_number} of {} must have the form `Name: value`",
            path.display()
        )
    })
}

/// Fails with the number of an invalid line.
fn parse_headers(text: &str) -> Result<HeaderMap, usize> {
    let mut headers = HeaderMap::new();
    for (index, line) in text
        .trim_start_matches('\u{feff}')
        .lines()
        .map(str::trim)
        .enumerate()
    {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let (name, value) = line.split_once(':').ok_or(index + 1)?;
        let name: HeaderName = name.trim().parse().map_err(|_| index + 1)?;
        headers.append(name, value.trim().parse().map_err(|_| index + 1)?);
    }
    Ok(headers)
}

/// Calls `send` for each address of `server` until one succeeds.
fn send_to_any(server: &HostPort, send: impl Fn(SocketAddr) -> io::Result<()>) -> Result<()> {
    let mut result = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in server.to_socket_addrs()? {
        result = result.or_else(|_| send(address));
    }
    Ok(result?)
}

/// Sends `message` with octet counting (RFC 6587). Syslog has no acknowledgement, so each message
/// has its own connection, whose orderly close shows that the server has read it.
fn send_stream(address: SocketAddr, message: &str) -> io::Result<()> {
    let mut stream = TcpStream::connect_timeout(&address, SEND_TIMEOUT)?;
    stream.set_write_timeout(Some(SEND_TIMEOUT))?;
    stream.set_read_timeout(Some(SEND_TIMEOUT))?;
    stream.write_all(format!("{} {message}", message.len()).as_bytes())?;
    stream.shutdown(Shutdown::Write)?;
    stream.read(&mut [0]).map(drop)
}

fn send_datagram(address: SocketAddr, message: &str) -> io::Result<()> {
    let socket = match address {
        SocketAddr::V4(_) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)),
        SocketAddr::V6(_) => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)),
    }?;
    socket.connect(address)?;
    socket.send(message.as_bytes())?;
    socket.set_read_timeout(Some(ICMP_TIMEOUT))?;
    match socket.recv(&mut [0]) {
        Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
        _ => Ok(()),
    }
}

#[cfg(feature = "mqtt")]
fn build_mqtt_options(
    destination: &Destination,
    (host, port): HostPort,
    tls: bool,
) -> Result<rumqttc::MqttOptions> {
    let settings = crate::config::Broker {
        port,
        tls,
        ca_file: destination.ca_file.clone(),
        credentials_file: destination.credentials_file.clone(),
        ..Default::default()
    };
    crate::platform::mqtt::build_options(&host, &settings)
}

/// Publishes with QoS 1, and waits for the broker's acknowledgement.
#[cfg(feature = "mqtt")]
fn publish_message(options: rumqttc::MqttOptions, topic: String, body: String) -> Result<()> {
    use rumqttc::{Event, Outgoing, Packet, QoS};
    let (client, mut connection) = rumqttc::Client::new(options, 2);
    client.publish(topic, QoS::AtLeastOnce, false, body)?;
    let mut is_acknowledged = false;
    loop {
        match connection.recv_timeout(SEND_TIMEOUT) {
            Ok(Ok(Event::Incoming(Packet::PubAck(_)))) => {
                is_acknowledged = true;
                client.disconnect()?;
            }
            Ok(Ok(Event::Outgoing(Outgoing::Disconnect))) => return Ok(()),
            Ok(Ok(_)) => {}
            _ if is_acknowledged => return Ok(()),
            Ok(Err(error)) => bail!("{error}"),
            Err(_) => bail!("the broker did not acknowledge the message"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_headers_accepts_editor_variants() {
        let headers =
            parse_headers("\u{feff}# note\r\n\r\n Authorization : Bearer a:b \r\nX-Site:1")
                .unwrap();
        assert_eq!(headers["authorization"], "Bearer a:b");
        assert_eq!(headers["x-site"], "1");
        assert_eq!(parse_headers("A: b\nsecret"), Err(2));
    }
}
