//! The certificate authority that agents trust, and the key that their tokens come from.
//!
//! Both are in one Secret that the operator makes and Helm does not own, so running jobs outlive a reinstall.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, PoisonError},
    time::SystemTime,
};

use flexor_api::labels;
use flexor_rendezvous::client::SERVER_NAME;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, api::ObjectMeta};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use ring::hmac;
use rustls::{
    pki_types::PrivatePkcs8KeyDer,
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};

use crate::error::Error;

const SECRET: &str = "flexor-authority";
const DAY: SignedDuration = SignedDuration::from_hours(24);
const VALID_DAYS: i32 = 7;

#[derive(Debug)]
pub struct Authority {
    /// In PEM.
    pub certificate: String,
    issuer: Arc<Issuer<'static, KeyPair>>,
    token_key: hmac::Key,
}

/// Holds the server's certificate, and issues a new one when it is a day old.
#[derive(Debug)]
struct Renewer {
    issuer: Arc<Issuer<'static, KeyPair>>,
    latest: Mutex<(Timestamp, Arc<CertifiedKey>)>,
}

impl Authority {
    pub async fn load_or_create(secrets: &Api<Secret>) -> Result<Self, Error> {
        let secret = match secrets.get_opt(SECRET).await.map_err(Error::api("read the certificate authority"))? {
            Some(secret) => Ok(secret),
            None => match secrets.create(&Default::default(), &new_secret()?).await {
                Err(kube::Error::Api(status)) if status.is_already_exists() => secrets.get(SECRET).await,
                result => result,
            },
        };
        let data = secret.map_err(Error::api("store the certificate authority"))?.data.unwrap_or_default();
        let field = |name| data.get(name).map(|bytes| String::from_utf8_lossy(&bytes.0)).ok_or(Error::Authority(name));

        Ok(Self {
            certificate: field("ca.crt")?.into(),
            issuer: Issuer::new(parameters(), KeyPair::from_pem(&field("ca.key")?)?).into(),
            token_key: hmac::Key::new(hmac::HMAC_SHA256, field("token.key")?.as_bytes()),
        })
    }

    /// A job's token. It is derived and not stored, so the operator needs no right to read the jobs' Secrets.
    pub fn token(&self, job_uid: &str) -> String {
        hex::encode(hmac::sign(&self.token_key, job_uid.as_bytes()))
    }

    /// Serves with keys and certificates that never leave this process's memory, and are replaced every day.
    pub fn server_config(&self) -> Result<rustls::ServerConfig, Error> {
        let config = rustls::ServerConfig::builder_with_provider(flexor_rendezvous::crypto_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth();
        Ok(config.with_cert_resolver(Arc::new(Renewer::new(self.issuer.clone(), Timestamp::now())?)))
    }
}

impl Renewer {
    fn new(issuer: Arc<Issuer<'static, KeyPair>>, now: Timestamp) -> Result<Self, Error> {
        Ok(Self { latest: Mutex::new((now, issue(&issuer, now)?)), issuer })
    }

    fn certificate(&self, now: Timestamp) -> Arc<CertifiedKey> {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        if now.duration_since(latest.0).abs() >= DAY {
            match issue(&self.issuer, now) {
                Ok(new) => *latest = (now, new),
                Err(error) => tracing::warn!("{error}"),
            }
        }
        latest.1.clone()
    }
}

impl ResolvesServerCert for Renewer {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.certificate(Timestamp::now()))
    }
}

/// The certificate is valid for some days before `now` too, for nodes whose clocks are wrong.
fn issue(issuer: &Issuer<'static, KeyPair>, now: Timestamp) -> Result<Arc<CertifiedKey>, Error> {
    let key = KeyPair::generate()?;
    let mut parameters = CertificateParams::new([SERVER_NAME.into()])?;
    parameters.not_before = SystemTime::from(now - DAY * VALID_DAYS).into();
    parameters.not_after = SystemTime::from(now + DAY * VALID_DAYS).into();
    let chain = vec![parameters.signed_by(&key, issuer)?.into()];
    let key = PrivatePkcs8KeyDer::from(key.serialize_der());
    Ok(CertifiedKey::from_der(chain, key.into(), &flexor_rendezvous::crypto_provider())?.into())
}

fn parameters() -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name.push(DnType::CommonName, SECRET);
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters
}

fn new_secret() -> Result<Secret, Error> {
    let key = KeyPair::generate()?;
    let random = ring::rand::generate::<[u8; 32]>(&ring::rand::SystemRandom::new())
        .map_err(|_| rcgen::Error::RingUnspecified)?;
    let fields = [
        ("ca.crt", parameters().self_signed(&key)?.pem()),
        ("ca.key", key.serialize_pem()),
        ("token.key", hex::encode(random.expose())),
    ];
    Ok(secret(SECRET.into(), fields))
}

/// A Secret with the operator's label.
pub fn secret<const N: usize>(name: String, fields: [(&str, String); N]) -> Secret {
    let labels = BTreeMap::from([(labels::MANAGED_BY.into(), labels::MANAGER.into())]);
    Secret {
        metadata: ObjectMeta { name: Some(name), labels: Some(labels), ..Default::default() },
        string_data: Some(fields.into_iter().map(|(name, value)| (name.into(), value)).collect()),
        ..Default::default()
    }
}

#[cfg(test)]
mod tests {
    use rustls::{
        client::{WebPkiServerVerifier, danger::ServerCertVerifier},
        pki_types::UnixTime,
    };

    use super::*;

    #[test]
    fn a_certificate_expires_and_an_operator_that_runs_for_years_has_a_valid_one() {
        let key = KeyPair::generate().unwrap();
        let mut roots = rustls::RootCertStore::empty();
        roots.add(parameters().self_signed(&key).unwrap().into()).unwrap();
        let provider = flexor_rendezvous::crypto_provider().into();
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider).build().unwrap();
        let is_valid = |key: &CertifiedKey, at: Timestamp| {
            let at = UnixTime::since_unix_epoch(at.as_duration().unsigned_abs());
            verifier.verify_server_cert(&key.cert[0], &[], &SERVER_NAME.try_into().unwrap(), &[], at).is_ok()
        };

        let now = Timestamp::now();
        let later = Timestamp::now() + DAY * 4000;
        let renewer = Renewer::new(Issuer::new(parameters(), key).into(), now).unwrap();
        let first = renewer.certificate(now);
        assert!(is_valid(&first, now) && !is_valid(&first, now + DAY * 8));
        assert!(is_valid(&renewer.certificate(later), later));
    }
}
