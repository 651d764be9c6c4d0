//! The coordinator's end of the connection: a WebSocket at `/{version}/jobs/{job}`, opened with a bearer token.

use std::{collections::VecDeque, io, net::SocketAddr, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::{
        Path, State, WebSocketUpgrade,
        ws::{Message, WebSocket},
    },
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Redirect, Response},
    routing::get,
    serve::Listener,
};
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use serde::de::DeserializeOwned;
use subtle::ConstantTimeEq;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    task::{AbortHandle, JoinSet},
    time::{Instant, sleep_until, timeout},
};
use tokio_rustls::TlsAcceptor;

use crate::{
    Directive, HEARTBEATS_PER_TIMEOUT, Hello, Host, MAX_MESSAGE_BYTES, Refusal, VERSION,
    rate_limit::{RateLimit, SERVER_BURST},
};

/// How long a client has for its handshake and request, and then for its hello.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// A client that has shown no token is dropped once this many newer ones have come, so idle ones lock nobody out.
const MAX_HANDSHAKES: usize = 8192;
const MAX_HEADER_BYTES: usize = 8192;
/// After this many heartbeat timeouts of silence, a connection is dropped.
const IDLE_TIMEOUTS: u32 = 12;

/// Finds a job's coordinator.
pub trait Directory: Send + Sync + 'static {
    /// Where the coordinator of `job` is.
    fn find(&self, job: &str) -> impl Future<Output = CoordinatorLocation> + Send;
}

/// Where a job's coordinator is.
#[derive(Clone, Debug)]
pub enum CoordinatorLocation {
    /// In this process.
    Here {
        /// The coordinator.
        host: Host,
        /// What its agents must present.
        token: String,
    },
    /// In the leader, at this address.
    Elsewhere(SocketAddr),
    /// Nowhere, or not yet.
    Unknown,
}

/// A directory of one job: its name, and where it is.
impl Directory for (String, CoordinatorLocation) {
    async fn find(&self, job: &str) -> CoordinatorLocation {
        if job == path_segment(&self.0) { self.1.clone() } else { CoordinatorLocation::Unknown }
    }
}

/// Serves agents for as long as it is polled, over TLS if there is a configuration for it.
pub async fn serve<D: Directory>(
    mut listener: TcpListener,
    tls: Option<rustls::ServerConfig>,
    directory: Arc<D>,
) -> io::Result<()> {
    let routes = Router::new().route("/{version}/jobs/{job}", get(open::<D>)).with_state(directory);
    let service = TowerToHyperService::new(routes);
    let tls = tls.map(|tls| TlsAcceptor::from(Arc::new(tls)));
    let mut handshakes = JoinSet::new();
    let mut oldest = VecDeque::new();
    loop {
        let (stream, _) = Listener::accept(&mut listener).await;
        _ = stream.set_nodelay(true);
        let service = service.clone();
        let tls = tls.clone();
        oldest.push_back(handshakes.spawn(timeout(HANDSHAKE_TIMEOUT, async {
            match tls {
                Some(tls) => serve_http(tls.accept(stream).await.ok()?, service).await,
                None => serve_http(stream, service).await,
            }
        })));
        while handshakes.try_join_next().is_some() {}
        if oldest.len() > MAX_HANDSHAKES {
            oldest.pop_front().inspect(AbortHandle::abort);
        }
    }
}

/// Speaks HTTP until the connection has become a WebSocket, or has closed.
async fn serve_http(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    service: TowerToHyperService<Router>,
) -> Option<()> {
    let mut http = http1::Builder::new();
    http.max_buf_size(MAX_HEADER_BYTES).serve_connection(TokioIo::new(stream), service).with_upgrades().await.ok()
}

/// Escapes a job's name for use in a path. A UID is unchanged, but `--rdzv-id` may be any text.
pub(crate) fn path_segment(job: &str) -> String {
    let escape = |byte: u8| match byte {
        b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' | b'-' => char::from(byte).to_string(),
        _ => format!("_{byte:02x}"),
    };
    job.bytes().map(escape).collect()
}

async fn open<D: Directory>(
    State(directory): State<Arc<D>>,
    Path((version, job)): Path<(String, String)>,
    headers: HeaderMap,
    upgrade: WebSocketUpgrade,
) -> Response {
    if version != VERSION {
        let advice = format!("this coordinator speaks protocol {VERSION}: use the same release of Flexor everywhere");
        return (StatusCode::UPGRADE_REQUIRED, advice).into_response();
    }
    let presented = headers.get(header::AUTHORIZATION).map_or(&[][..], |value| value.as_bytes());
    let presented = presented.strip_prefix(b"Bearer ").unwrap_or_default();
    match directory.find(&job).await {
        CoordinatorLocation::Here { host, token } if presented.ct_eq(token.as_bytes()).into() => upgrade
            .read_buffer_size(4096)
            .max_frame_size(MAX_MESSAGE_BYTES)
            .max_message_size(MAX_MESSAGE_BYTES)
            .on_upgrade(|socket| async { _ = serve_agent(socket, host).await }),
        CoordinatorLocation::Here { .. } => (StatusCode::UNAUTHORIZED, "the token is not this job's").into_response(),
        CoordinatorLocation::Elsewhere(leader) => {
            Redirect::temporary(&format!("//{leader}/{VERSION}/jobs/{job}")).into_response()
        }
        CoordinatorLocation::Unknown => (
            StatusCode::NOT_FOUND,
            "no job with this id is there yet; with --rdzv-id, each job needs a port of its own",
        )
            .into_response(),
    }
}

/// Runs one agent's connection, until it ends for any reason.
async fn serve_agent(mut socket: WebSocket, host: Host) -> Option<()> {
    let mut rate_limit = RateLimit::new();
    let hello: Hello = timeout(HANDSHAKE_TIMEOUT, receive(&mut socket, &mut rate_limit)).await.ok()??;
    let mut connection = match host.connect(hello) {
        Ok(connection) => connection,
        Err(Refusal::Never(why)) => return send(&mut socket, &Directive::refusal(why)).await,
        Err(Refusal::NotNow) => return None,
    };
    drop(host);

    let mut last_heard = Instant::now();
    loop {
        let directive = connection.directives.borrow_and_update().clone();
        let idle_limit = directive.heartbeat_timeout * IDLE_TIMEOUTS;
        timeout(idle_limit, send(&mut socket, &directive)).await.ok()??;
        let next_beat = Instant::now() + directive.heartbeat_timeout / HEARTBEATS_PER_TIMEOUT;
        loop {
            tokio::select! {
                report = receive(&mut socket, &mut rate_limit) => connection.report(report?),
                changed = connection.directives.changed() => break changed.ok()?,
                () = sleep_until(next_beat) => break (last_heard.elapsed() < idle_limit).then_some(())?,
            }
            last_heard = Instant::now();
        }
    }
}

async fn send(socket: &mut WebSocket, directive: &Directive) -> Option<()> {
    socket.send(Message::text(serde_json::to_string(directive).ok()?)).await.ok()
}

async fn receive<T: DeserializeOwned>(socket: &mut WebSocket, rate_limit: &mut RateLimit) -> Option<T> {
    loop {
        let message = socket.recv().await?.ok()?;
        if rate_limit.spend(message.clone().into_data().len()) > SERVER_BURST {
            tracing::warn!("dropping an agent: it sends over 200 messages or a megabyte in a second");
            return None;
        }
        if let Message::Text(text) = message {
            return serde_json::from_str(&text).inspect_err(|error| tracing::warn!("dropping an agent: {error}")).ok();
        }
    }
}
