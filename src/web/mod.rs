//! What `listen` serves. `/metrics`, `/healthz` and `/readyz` are open; all else needs a token.
//!
//! A token counts only in the `Authorization` header, never in a cookie, so no other site can make
//! a browser act with it.

mod api;
mod metrics;

use crate::config::Access;
use crate::model::{JobDef, Key, Scope, Secret, key};
use crate::node::Control;
use crate::ops::{Operator, Status};

use axum::Router;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

const MOST_CONNECTIONS: usize = 512;
const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
/// However slowly a client sends or reads.
const CONNECTION_LIFE: Duration = Duration::from_secs(30);
const LARGEST_REQUEST: usize = 16 * 1024;

pub struct Server {
    pub address: SocketAddr,
    site: Arc<Site>,
    _task: AbortOnDropHandle<()>,
}

struct Site {
    operator: Operator,
    access: Access,
    /// The node in this process, if there is one, and its host's name.
    node: Option<(Control, String)>,
    /// The jobs that get series of their own in `/metrics`.
    watched: Mutex<Vec<Key>>,
    /// Every job's status and when it was read, shared by all viewers.
    snapshot: tokio::sync::Mutex<Option<(Instant, Arc<Status>)>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Reader,
    Operator,
}

impl Server {
    pub fn start(
        address: SocketAddr,
        operator: Operator,
        access: Access,
        node: Option<(Control, String)>,
    ) -> std::io::Result<Server> {
        let cannot = |error: std::io::Error| {
            std::io::Error::new(error.kind(), format!("cannot listen on {address}: {error}"))
        };
        let listener = std::net::TcpListener::bind(address).map_err(cannot)?;
        listener.set_nonblocking(true)?;
        let (address, listener) = (listener.local_addr()?, TcpListener::from_std(listener)?);
        metrics::install();
        let site = Arc::new(Site {
            operator,
            access,
            node,
            watched: Mutex::default(),
            snapshot: Default::default(),
        });
        let routes = Router::new()
            .route("/", get(page))
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(readiness))
            .route("/metrics", get(metrics::render))
            .nest("/api", api::routes(site.clone()))
            .layer(DefaultBodyLimit::max(LARGEST_REQUEST))
            .layer(axum::middleware::map_response(async |response| harden(response)))
            .with_state(site.clone());
        Ok(Server {
            address,
            site,
            _task: AbortOnDropHandle::new(tokio::spawn(serve(listener, routes))),
        })
    }

    pub fn watch(&self, jobs: &[Arc<JobDef>]) {
        let host = self.site.node.as_ref().map(|(_, host)| &**host);
        let keys = jobs
            .iter()
            .map(|job| key::job(&job.name, host.filter(|_| job.policy.scope == Scope::Node)));
        *self.site.watched.lock().unwrap() = keys.take(metrics::MOST_JOBS).collect();
    }
}

async fn serve(listener: TcpListener, routes: Router) {
    let mut connections = JoinSet::new();
    let mut upkeep = tokio::time::interval(metrics::UPKEEP_PERIOD);
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept(), if connections.len() < MOST_CONNECTIONS => accepted,
            Some(_) = connections.join_next() => continue,
            _ = upkeep.tick() => {
                metrics::upkeep();
                continue;
            }
        };
        let Ok((stream, _)) = accepted else {
            // Most likely out of descriptors, which trying again at once will not mend.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let connection = hyper::server::conn::http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIMEOUT)
            .max_buf_size(4 * LARGEST_REQUEST)
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes.clone()));
        connections.spawn(tokio::time::timeout(CONNECTION_LIFE, connection));
    }
}

fn harden(mut response: Response) -> Response {
    let headers = response.headers_mut();
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(header::REFERRER_POLICY, HeaderValue::from_static("no-referrer"));
    if response.status() == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

impl Site {
    fn role(&self, headers: &HeaderMap) -> Option<Role> {
        let (scheme, offered) =
            headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
        let matches = |token: &Option<Secret>| {
            token.as_ref().is_some_and(|token| {
                token.expose().as_bytes().ct_eq(offered.trim().as_bytes()).into()
            })
        };
        let roles = [(&self.access.read_token, Role::Reader), (&self.access.token, Role::Operator)];
        roles
            .into_iter()
            .find(|(token, _)| scheme.eq_ignore_ascii_case("bearer") && matches(token))
            .map(|(_, role)| role)
    }
}

/// The page holds no data. A browser cannot send the header when it opens it, so it gets the page
/// with status 401, and the page asks for the token.
async fn page(State(site): State<Arc<Site>>, headers: HeaderMap) -> Response {
    let nonce = uuid::Uuid::new_v4().simple().to_string();
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; \
         img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    );
    let html = include_str!("page/index.html")
        .replace("NONCE", &nonce)
        .replace("/*STYLE*/", include_str!("page/style.css"))
        .replace(
            "/*SCRIPT*/",
            concat!(
                include_str!("page/parts.js"),
                include_str!("page/views.js"),
                include_str!("page/app.js")
            ),
        );
    let status =
        if site.role(&headers).is_some() { StatusCode::OK } else { StatusCode::UNAUTHORIZED };
    (status, [(header::CONTENT_SECURITY_POLICY, policy)], Html(html)).into_response()
}

async fn readiness(State(site): State<Arc<Site>>) -> (StatusCode, &'static str) {
    match site.node.as_ref().is_none_or(|(control, _)| control.can_claim()) {
        true => (StatusCode::OK, "ready\n"),
        false => (
            StatusCode::SERVICE_UNAVAILABLE,
            "not claiming: starting, stopping, or waiting for the store\n",
        ),
    }
}
