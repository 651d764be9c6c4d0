//! Mutual TLS from one shared secret: every keeper derives the same key from it, and trusts that key alone.

use std::{io, sync::Arc};

use rcgen::{CertificateParams, KeyPair, PKCS_ED25519};
use ring::hmac;
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection,
    crypto::{CryptoProvider, ring::kx_group},
    pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName},
    server::WebPkiClientVerifier,
};
use tokio::{io::BufReader, net::TcpStream};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

const NAME: &str = "flexor-keeper";
/// The version of the protocol between keepers, which the handshake checks.
const PROTOCOL: &[u8] = b"flexor-keeper/2";
/// What comes before the 32 bytes of an Ed25519 key in PKCS #8 (RFC 8410).
const KEY_PREFIX: [u8; 16] = [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

/// By default rustls reads 4 KiB and writes 64 KiB at a time, which costs more in system calls than in encryption.
const BUFFER_BYTES: usize = 256 << 10;

pub type Stream = TlsStream<BufReader<TcpStream>>;

#[derive(Clone, Debug)]
pub struct Tls {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

impl Tls {
    pub fn derive(secret: &str) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        let seed = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), NAME.as_bytes());
        let key = PrivatePkcs8KeyDer::from([&KEY_PREFIX, seed.as_ref()].concat());
        let pair = KeyPair::from_pkcs8_der_and_sign_algo(&key, &PKCS_ED25519)?;
        let certificate: CertificateDer = CertificateParams::new([NAME.into()])?.self_signed(&pair)?.into();
        let mut roots = RootCertStore::empty();
        roots.add(certificate.clone())?;

        let roots = Arc::new(roots);
        // ring would choose P-384, which takes longer than all the rest of a handshake. Every round has many
        // handshakes.
        let provider = Arc::new(CryptoProvider { kx_groups: vec![kx_group::X25519], ..crate::crypto_provider() });
        let clients = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone()).build()?;
        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(clients)
            .with_single_cert(vec![certificate.clone()], key.clone_key().into())?;
        let mut client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(roots)
            .with_client_auth_cert(vec![certificate], key.into())?;
        server.alpn_protocols = vec![PROTOCOL.into()];
        client.alpn_protocols = vec![PROTOCOL.into()];
        Ok(Self { client: client.into(), server: server.into() })
    }

    pub async fn connect(self, stream: TcpStream) -> io::Result<Stream> {
        let name = ServerName::try_from(NAME).map_err(io::Error::other)?;
        let widen = |connection: &mut ClientConnection| connection.set_buffer_limit(Some(BUFFER_BYTES));
        Ok(TlsConnector::from(self.client).connect_with(name, buffered(stream)?, widen).await?.into())
    }

    pub async fn accept(self, stream: TcpStream) -> io::Result<Stream> {
        let widen = |connection: &mut ServerConnection| connection.set_buffer_limit(Some(BUFFER_BYTES));
        Ok(TlsAcceptor::from(self.server).accept_with(buffered(stream)?, widen).await?.into())
    }
}

fn buffered(stream: TcpStream) -> io::Result<BufReader<TcpStream>> {
    stream.set_nodelay(true)?;
    Ok(BufReader::with_capacity(BUFFER_BYTES, stream))
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    async fn handshake(server: Tls, client: Tls) -> [bool; 2] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let accepted = listener.accept().await.unwrap().0;
        let (served, connected) = tokio::join!(server.accept(accepted), client.connect(stream));
        [served.is_ok(), connected.is_ok()]
    }

    #[tokio::test]
    async fn only_keepers_with_the_same_secret_can_talk() {
        let [ours, theirs] = ["our job", "another job"].map(|secret| move || Tls::derive(secret).unwrap());
        assert_eq!(handshake(ours(), ours()).await, [true, true]);
        assert_eq!(handshake(ours(), theirs()).await, [false, false]);

        // A client that accepts this server must still show a key of its own.
        let mut keyless = ours();
        Arc::make_mut(&mut keyless.client).client_auth_cert_resolver =
            theirs().client.client_auth_cert_resolver.clone();
        assert!(!handshake(ours(), keyless).await[0]);
    }
}
