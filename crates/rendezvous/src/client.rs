//! The agent's end of the connection to its coordinator.

use std::{io, net::SocketAddr, sync::Arc};

use futures::{SinkExt, StreamExt};
use rustls::pki_types::{CertificateDer, ServerName, pem::PemObject};
use serde::Serialize;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::TlsConnector;
use tokio_tungstenite::{
    WebSocketStream, client_async_with_config,
    tungstenite::{
        self, ClientRequestBuilder, Message,
        http::{StatusCode, Uri, header},
        protocol::WebSocketConfig,
    },
};

use crate::{
    Directive, Hello, MAX_MESSAGE_BYTES, Report, VERSION,
    rate_limit::{CLIENT_BURST, RateLimit},
    server::path_segment,
};

/// The name in the operator's certificate. Agents connect to an IP address, so that they need no DNS.
pub const SERVER_NAME: &str = "flexor-operator";

/// How to reach a job's coordinator.
#[derive(Clone, Debug)]
pub struct Endpoint {
    /// Where it listens.
    pub address: SocketAddr,
    /// The job's UID, or off Kubernetes its `--rdzv-id`.
    pub job: String,
    /// The job's token, or off Kubernetes nothing.
    pub token: String,
    /// The PEM certificate of the authority that signed the coordinator's. `None` is plain TCP.
    pub authority: Option<String>,
}

/// Why a connection failed or ended.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The network failed.
    #[error("{0}")]
    Network(#[from] io::Error),
    /// The WebSocket failed.
    #[error("{0}")]
    Socket(#[from] tungstenite::Error),
    /// The coordinator rejected the connection, for a reason that may be temporary.
    #[error("{0}")]
    Rejected(String),
    /// The two speak different protocols.
    #[error("{0}")]
    Version(String),
    /// A message could not be read or written.
    #[error("malformed message: {0}")]
    Malformed(#[from] serde_json::Error),
    /// The coordinator closed the connection.
    #[error("the coordinator closed the connection")]
    Closed,
}

/// An open connection to a coordinator.
pub struct Client {
    socket: WebSocketStream<Box<dyn Stream>>,
    rate_limit: RateLimit,
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

impl Client {
    /// Connects, going on to the leader if it reached a follower.
    pub async fn connect(endpoint: &Endpoint) -> Result<Self, Error> {
        let mut result = Self::connect_at(endpoint, endpoint.address).await;
        if let Err(Error::Socket(tungstenite::Error::Http(response))) = &result
            && let Some(location) = response.headers().get(header::LOCATION)
            && let Some(leader) = location.to_str().ok().and_then(|location| location.split('/').nth(2)?.parse().ok())
        {
            result = Self::connect_at(endpoint, leader).await;
        }
        result.map_err(|error| {
            let Error::Socket(tungstenite::Error::Http(response)) = error else { return error };
            let body = String::from_utf8_lossy(response.body().as_deref().unwrap_or_default());
            let message = format!("{body:.200} ({})", response.status());
            if response.status() == StatusCode::UPGRADE_REQUIRED {
                Error::Version(message)
            } else {
                Error::Rejected(message)
            }
        })
    }

    /// Sends the first message.
    pub async fn send_hello(&mut self, hello: &Hello) -> Result<(), Error> {
        self.send(hello).await
    }

    /// Sends any later one, after a wait if reports come faster than the coordinator allows.
    pub async fn report(&mut self, report: &Report) -> Result<(), Error> {
        self.send(report).await
    }

    /// The next directive. It is safe to cancel.
    pub async fn receive(&mut self) -> Result<Directive, Error> {
        loop {
            if let Message::Text(text) = self.socket.next().await.ok_or(Error::Closed)?? {
                return Ok(serde_json::from_str(&text)?);
            }
        }
    }

    async fn send(&mut self, message: &impl Serialize) -> Result<(), Error> {
        let text = serde_json::to_string(message)?;
        if let Some(wait) = self.rate_limit.spend(text.len()).checked_sub(CLIENT_BURST) {
            tokio::time::sleep(wait).await;
        }
        Ok(self.socket.send(Message::text(text)).await?)
    }

    async fn connect_at(endpoint: &Endpoint, address: SocketAddr) -> Result<Self, Error> {
        let tcp = TcpStream::connect(address).await?;
        tcp.set_nodelay(true)?;
        let stream: Box<dyn Stream> = match &endpoint.authority {
            Some(authority) => {
                let name = ServerName::try_from(SERVER_NAME).map_err(io::Error::other)?;
                Box::new(tls_connector(authority)?.connect(name, tcp).await?)
            }
            None => Box::new(tcp),
        };

        let uri = format!("ws://{SERVER_NAME}/{VERSION}/jobs/{}", path_segment(&endpoint.job));
        let request = ClientRequestBuilder::new(uri.parse::<Uri>().map_err(io::Error::other)?)
            .with_header(header::AUTHORIZATION.as_str(), format!("Bearer {}", endpoint.token));
        let limits = WebSocketConfig::default().read_buffer_size(4096).max_message_size(Some(MAX_MESSAGE_BYTES));
        let (socket, _) = client_async_with_config(request, stream, Some(limits)).await?;
        Ok(Self { socket, rate_limit: RateLimit::new() })
    }
}

fn tls_connector(authority: &str) -> io::Result<TlsConnector> {
    let mut roots = rustls::RootCertStore::empty();
    roots
        .add(CertificateDer::from_pem_slice(authority.as_bytes()).map_err(io::Error::other)?)
        .map_err(io::Error::other)?;
    let config = rustls::ClientConfig::builder_with_provider(crate::crypto_provider().into())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(Arc::new(config).into())
}
