//! Decides who may make an HTTP request: the token, DNS rebinding and cross-site requests.

use std::net::{IpAddr, SocketAddr};

use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, Method, header};

use super::Access;
use crate::config;

/// Why a request is refused.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("this needs a token; run `edgetrust console` on the gateway")]
    NoToken,
    #[error("the console is served only on loopback, unless http.publish-page is set")]
    NotPublished,
    #[error("the Host header must be an IP address, localhost, or a name in http.hosts")]
    UnknownHost,
    #[error("the request does not come from the console")]
    CrossSite,
}

/// The rules of one listener.
pub struct Guard {
    pub settings: config::Http,
    /// Cookies are not separated by port, so the name includes it.
    pub cookie_name: String,
}

impl Guard {
    pub fn new(settings: config::Http) -> Self {
        Self {
            cookie_name: format!("edgetrust-{}", settings.listen.port()),
            settings,
        }
    }

    /// Returns the authenticated user.
    pub fn authorize_request(
        &self,
        access: &Access,
        method: &Method,
        headers: &HeaderMap,
        client: SocketAddr,
    ) -> Result<String, Refusal> {
        // A browser never adds this header by itself, so it needs no check of the origin.
        if let Some((scheme, token)) = get_header(headers, header::AUTHORIZATION).split_once(' ')
            && scheme.eq_ignore_ascii_case("bearer")
        {
            let user = access.verify_token(token.trim()).ok_or(Refusal::NoToken)?;
            self.check_host(headers)?;
            return Ok(user.into());
        }
        let cookies = get_header(headers, header::COOKIE)
            .split(';')
            .filter_map(|cookie| cookie.trim().split_once('='));
        let user = cookies
            .filter(|(name, _)| *name == self.cookie_name)
            .find_map(|(_, token)| access.verify_token(token))
            .ok_or(Refusal::NoToken)?;
        self.check_browser(headers, client)?;
        let origin = get_header(headers, header::ORIGIN)
            .split_once("://")
            .map(|(_, authority)| authority);
        if !method.is_safe() && origin != Some(get_header(headers, header::HOST)) {
            return Err(Refusal::CrossSite);
        }
        Ok(user.into())
    }

    /// Checks that a browser at `client` may use the console.
    pub fn check_browser(&self, headers: &HeaderMap, client: SocketAddr) -> Result<(), Refusal> {
        if !self.settings.publish_page && !client.ip().to_canonical().is_loopback() {
            return Err(Refusal::NotPublished);
        }
        self.check_host(headers)
    }

    /// A name that an attacker's DNS server maps to this address is refused here.
    pub fn check_host(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        let authority: Authority = get_header(headers, header::HOST)
            .parse()
            .map_err(|_| Refusal::UnknownHost)?;
        let host = authority.host();
        let is_known = host.eq_ignore_ascii_case("localhost")
            || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || self
                .settings
                .hosts
                .iter()
                .any(|name| name.eq_ignore_ascii_case(host));
        is_known.then_some(()).ok_or(Refusal::UnknownHost)
    }
}

/// Returns an empty text for a missing header.
pub fn get_header(headers: &HeaderMap, name: HeaderName) -> &str {
    headers
        .get(name)
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn authorize(method: Method, client: &str, lines: &[&str]) -> Result<String, Refusal> {
        let access = Access::create_temporary().unwrap();
        let mut headers = HeaderMap::new();
        for line in lines {
            let line = line.replace("TOKEN", &access.issue_token("ann"));
            let (name, value) = line.split_once(": ").unwrap();
            headers.insert(name.parse::<HeaderName>().unwrap(), value.parse().unwrap());
        }
        let guard = Guard::new(config::Http {
            hosts: vec!["gateway.example".into()],
            ..Default::default()
        });
        guard.authorize_request(&access, &method, &headers, client.parse().unwrap())
    }

    const LOCAL: &str = "127.0.0.1:5000";
    const HOST: &str = "host: 127.0.0.1:9477";
    const COOKIE: &str = "cookie: a=b; edgetrust-9477=TOKEN";

    #[test]
    fn cookie_needs_same_origin_for_changes() {
        assert_eq!(
            authorize(Method::GET, LOCAL, &[HOST, COOKIE]),
            Ok("ann".into())
        );
        assert!(
            authorize(
                Method::POST,
                LOCAL,
                &[HOST, COOKIE, "origin: http://127.0.0.1:9477"]
            )
            .is_ok()
        );
        for origin in [
            "accept: */*",
            "origin: null",
            "origin: http://127.0.0.1:8000",
        ] {
            assert_eq!(
                authorize(Method::POST, LOCAL, &[HOST, COOKIE, origin]),
                Err(Refusal::CrossSite)
            );
        }
    }

    #[test]
    fn unknown_host_and_remote_browser_are_refused() {
        let bearer = "authorization: Bearer TOKEN";
        assert_eq!(
            authorize(Method::GET, LOCAL, &["host: other.example", bearer]),
            Err(Refusal::UnknownHost)
        );
        assert!(authorize(Method::GET, LOCAL, &["host: gateway.example:443", bearer]).is_ok());
        assert_eq!(
            authorize(Method::GET, "192.0.2.1:5000", &[HOST, COOKIE]),
            Err(Refusal::NotPublished)
        );
        assert_eq!(
            authorize(Method::GET, LOCAL, &[HOST]),
            Err(Refusal::NoToken)
        );
    }
}
