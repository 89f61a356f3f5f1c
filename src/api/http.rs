//! The HTTP server: `/metrics`, `/healthz`, the JSON API and the console.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{self, Path, Query, State};
use axum::http::header::{self, HeaderName, HeaderValue};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::{self, Next};
use axum::response::{Html, IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use hyper::service::Service;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use serde::Deserialize;
use tokio::net::TcpStream;

use super::guard::{Guard, Refusal, get_header};
use super::{EventQuery, Handler, Reply, Request, StatusQuery, pages};
use crate::config;
use crate::export::console;
use crate::trust::State as DeviceState;
use crate::types::duration;

/// The time limit for a request and its response. A decision may wait for two runs of `nft`.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_HEADER_BYTES: usize = 16 << 10;
const METRICS_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";
const SECURITY_HEADERS: [(HeaderName, &str); 5] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "same-origin"),
    (header::CACHE_CONTROL, "no-store"),
    (
        HeaderName::from_static("cross-origin-resource-policy"),
        "same-origin",
    ),
];

/// The state that all routes share.
pub(super) struct Server {
    pub handler: Arc<Handler>,
    guard: Guard,
}

pub(super) type ServerState = State<Arc<Server>>;

/// The authenticated user of a request.
#[derive(Clone)]
pub(super) struct User(pub String);

/// A response with the status 503, for a request that the engine did not answer.
pub(super) struct Unavailable;

impl IntoResponse for Unavailable {
    fn into_response(self) -> Response {
        (
            StatusCode::SERVICE_UNAVAILABLE,
            "the agent is unavailable\n",
        )
            .into_response()
    }
}

pub(super) type HttpResult = Result<Response, Unavailable>;

/// Builds the routes. `settings.listen` must be the bound address.
pub fn build_router(handler: Arc<Handler>, settings: config::Http) -> Router {
    let server = Arc::new(Server {
        handler,
        guard: Guard::new(settings),
    });
    pages::build_routes()
        .route("/api/v1/devices", get(list_devices))
        .route("/api/v1/devices/{id}", get(explain_device))
        .route("/api/v1/events", get(list_events))
        .route("/api/v1/actions", post(apply_action))
        .fallback(async || (StatusCode::NOT_FOUND, "there is no such path\n"))
        .layer(middleware::from_fn_with_state(
            server.clone(),
            require_token,
        ))
        .route("/metrics", get(get_metrics))
        .route("/healthz", get(get_health))
        .route("/login", get(log_in))
        .layer(middleware::map_response(add_security_headers))
        .with_state(server)
}

/// Serves one request from `client`.
pub async fn serve_connection(stream: TcpStream, client: SocketAddr, router: Router) -> Option<()> {
    let router = TowerToHyperService::new(router);
    let service =
        hyper::service::service_fn(|mut request: hyper::Request<hyper::body::Incoming>| {
            request.extensions_mut().insert(client);
            router.call(request)
        });
    let connection = hyper::server::conn::http1::Builder::new()
        .keep_alive(false)
        .max_buf_size(MAX_HEADER_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    tokio::time::timeout(CONNECTION_TIMEOUT, connection)
        .await
        .ok()?
        .ok()
}

async fn add_security_headers(mut response: Response) -> Response {
    for (name, value) in SECURITY_HEADERS {
        response
            .headers_mut()
            .insert(name, HeaderValue::from_static(value));
    }
    response
}

async fn require_token(
    State(server): ServerState,
    Extension(client): Extension<SocketAddr>,
    mut request: extract::Request,
    next: Next,
) -> Response {
    match server.guard.authorize_request(
        &server.handler.access,
        request.method(),
        request.headers(),
        client,
    ) {
        Ok(user) => {
            request.extensions_mut().insert(User(user));
            next.run(request).await
        }
        Err(refusal) => build_refusal(&refusal, request.headers()),
    }
}

fn build_refusal(refusal: &Refusal, headers: &HeaderMap) -> Response {
    if *refusal != Refusal::NoToken {
        return (StatusCode::FORBIDDEN, format!("{refusal}\n")).into_response();
    }
    let challenge = [(header::WWW_AUTHENTICATE, "Bearer")];
    if get_header(headers, header::ACCEPT).contains("text/html") {
        return (
            StatusCode::UNAUTHORIZED,
            challenge,
            Html(console::LOGIN_PAGE),
        )
            .into_response();
    }
    (StatusCode::UNAUTHORIZED, challenge, format!("{refusal}\n")).into_response()
}

#[derive(Deserialize)]
struct LoginParameters {
    #[serde(default)]
    token: String,
}

/// Moves the token from the URL into a cookie.
async fn log_in(
    State(server): ServerState,
    Extension(client): Extension<SocketAddr>,
    Query(parameters): Query<LoginParameters>,
    headers: HeaderMap,
) -> Response {
    let access = &server.handler.access;
    let user = server.guard.check_browser(&headers, client).and_then(|()| {
        access
            .verify_token(parameters.token.trim())
            .ok_or(Refusal::NoToken)
    });
    match user {
        Ok(user) => {
            let is_https =
                get_header(&headers, HeaderName::from_static("x-forwarded-proto")) == "https";
            let secure = if is_https { "; Secure" } else { "" };
            let cookie = format!(
                "{}={}; Path=/; HttpOnly; SameSite=Strict{secure}",
                server.guard.cookie_name,
                access.issue_token(user)
            );
            ([(header::SET_COOKIE, cookie)], Redirect::to("/")).into_response()
        }
        Err(refusal) => build_refusal(&refusal, &headers),
    }
}

async fn get_metrics(State(server): ServerState) -> HttpResult {
    let metrics = server.handler.collect_metrics().await.ok_or(Unavailable)?;
    let text = metrics.render().map_err(|_| Unavailable)?;
    Ok(([(header::CONTENT_TYPE, METRICS_TYPE)], text).into_response())
}

/// A fault's text may name a device, so it needs the token too.
async fn get_health(
    State(server): ServerState,
    Extension(client): Extension<SocketAddr>,
    headers: HeaderMap,
) -> HttpResult {
    let faults = server
        .handler
        .get_agent_status()
        .await
        .ok_or(Unavailable)?
        .faults;
    let user = server.guard.authorize_request(
        &server.handler.access,
        &axum::http::Method::GET,
        &headers,
        client,
    );
    let response = match (&faults[..], user) {
        ([], _) => (StatusCode::OK, "ok\n".into()),
        (_, Ok(_)) => (StatusCode::SERVICE_UNAVAILABLE, faults.join("\n") + "\n"),
        (_, Err(_)) => (
            StatusCode::SERVICE_UNAVAILABLE,
            "unhealthy; see `edgetrust status`\n".into(),
        ),
    };
    Ok(response.into_response())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DeviceParameters {
    state: Option<DeviceState>,
    find: Option<String>,
    #[serde(rename = "type")]
    device_type: Option<String>,
    limit: Option<usize>,
    #[serde(default)]
    offset: usize,
}

async fn list_devices(
    State(server): ServerState,
    Extension(user): Extension<User>,
    Query(parameters): Query<DeviceParameters>,
) -> HttpResult {
    let query = StatusQuery {
        states: Vec::from_iter(parameters.state),
        find: parameters.find,
        device_type: parameters.device_type,
        limit: parameters.limit,
        offset: parameters.offset,
        ..StatusQuery::default()
    };
    respond_with_json(
        &server,
        Request::Status(query),
        &user,
        StatusCode::BAD_REQUEST,
    )
    .await
}

async fn explain_device(
    State(server): ServerState,
    Extension(user): Extension<User>,
    Path(device): Path<String>,
) -> HttpResult {
    respond_with_json(
        &server,
        Request::Explain { device },
        &user,
        StatusCode::NOT_FOUND,
    )
    .await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct EventParameters {
    #[serde(default, with = "duration::optional")]
    since: Option<Duration>,
    device: Option<String>,
    limit: Option<usize>,
}

async fn list_events(
    State(server): ServerState,
    Extension(user): Extension<User>,
    Query(parameters): Query<EventParameters>,
) -> HttpResult {
    let query = EventQuery {
        seconds: parameters.since.map(|since| since.as_secs_f64()),
        device: parameters.device,
        limit: parameters.limit,
    };
    respond_with_json(
        &server,
        Request::Events(query),
        &user,
        StatusCode::NOT_FOUND,
    )
    .await
}

async fn apply_action(
    State(server): ServerState,
    Extension(user): Extension<User>,
    Json(request): Json<Request>,
) -> HttpResult {
    if server.handler.is_read_only || !request.is_operator_action() {
        let reply = Reply::Error("this command is not available here".into());
        return Ok((StatusCode::FORBIDDEN, Json(reply)).into_response());
    }
    respond_with_json(&server, request, &user, StatusCode::CONFLICT).await
}

/// Responds with the JSON that the command line prints for `request`.
async fn respond_with_json(
    server: &Server,
    request: Request,
    user: &User,
    error_status: StatusCode,
) -> HttpResult {
    Ok(
        match server
            .handler
            .handle_request(request, &user.0)
            .await
            .ok_or(Unavailable)?
        {
            Reply::Status(summary) => Json(summary).into_response(),
            Reply::Explanation(explanation) => Json(explanation).into_response(),
            Reply::Events(events) => Json(events).into_response(),
            Reply::Done(confirmation) => Json(confirmation).into_response(),
            reply => (error_status, Json(reply)).into_response(),
        },
    )
}
