//! Serves the dashboard on loopback. It is read-only, and answers only a browser that has the key from its address.

use std::{io, net::Ipv4Addr, path::PathBuf, sync::Arc};

use axum::{
    Router,
    extract::{Path, Request, State},
    http::{HeaderName, StatusCode, header},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::get,
};
use flexor_api::ElasticJob;
use kube::ResourceExt;
use serde_json::{Value, json};
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;

use crate::{Cluster, Error, LogFilter, Summary};

const FILES: [(&str, &str, &str); 4] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/page.css", "text/css", include_str!("page.css")),
    ("/page.js", "text/javascript", include_str!("page.js")),
    ("/chart.js", "text/javascript", include_str!("chart.js")),
];
const HEADERS: [(HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'self'; img-src data:; frame-ancestors 'none'; require-trusted-types-for 'script'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::CACHE_CONTROL, "no-store"),
];
/// The lines of a log that the page shows.
const TAIL: usize = 60;

/// Where the dashboard reads its jobs.
pub enum JobSource {
    /// In a cluster.
    Cluster(Cluster),
    /// In the status file of a `flexor local`.
    StatusFile(PathBuf),
}

/// A dashboard that is listening on its port.
pub struct Dashboard {
    listener: TcpListener,
    shared: Arc<Shared>,
}

struct Shared {
    source: JobSource,
    /// Requests must carry it, because other users of this machine can reach the port, as can any web page.
    key: String,
}

impl Dashboard {
    /// Listens on `port`, or on a free port for 0.
    pub async fn bind(source: JobSource, port: u16) -> io::Result<Self> {
        let key = ring::rand::generate::<[u8; 16]>(&ring::rand::SystemRandom::new());
        let key = hex::encode(key.map_err(|_| io::Error::other("no source of random numbers"))?.expose());
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
        let advise = |error| io::Error::other(format!("cannot listen on port {port}: {error}. Choose another"));
        Ok(Self { listener: listener.map_err(advise)?, shared: Arc::new(Shared { source, key }) })
    }

    /// What to open in a browser.
    pub fn address(&self) -> io::Result<String> {
        Ok(format!("http://{}/?key={}", self.listener.local_addr()?, self.shared.key))
    }

    /// Serves for as long as it is polled.
    pub async fn serve(self) -> io::Result<()> {
        let data = Router::new()
            .route("/jobs", get(jobs))
            .route("/jobs/{namespace}/{name}", get(job))
            .route("/jobs/{namespace}/{name}/log", get(log))
            .route_layer(middleware::from_fn_with_state(self.shared.clone(), require_key));
        let file = |routes: Router<_>, (path, kind, text)| {
            routes.route(path, get(move || async move { ([(header::CONTENT_TYPE, kind)], text) }))
        };
        let routes =
            FILES.into_iter().fold(data, file).layer(middleware::map_response(async |it: Response| (HEADERS, it)));
        axum::serve(self.listener, routes.with_state(self.shared)).await
    }
}

impl JobSource {
    async fn jobs(&self) -> Result<Vec<ElasticJob>, Error> {
        let path = match self {
            Self::Cluster(cluster) => return cluster.jobs().await,
            Self::StatusFile(path) => path,
        };
        let job = std::fs::read(path).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
        let advice = "give the --status-file of a `flexor local`";
        Ok(vec![job.map_err(|error| Error::Refused(format!("cannot read {}: {error}: {advice}", path.display())))?])
    }

    async fn job(&self, namespace: &str, name: &str) -> Result<ElasticJob, Error> {
        match self {
            Self::Cluster(cluster) => cluster.in_namespace(namespace)?.job(name).await,
            Self::StatusFile(_) => {
                let found = self.jobs().await?.into_iter().find(|job| job.name_any() == name);
                found.ok_or_else(|| Error::Refused(format!("there is no job {name}")))
            }
        }
    }
}

async fn require_key(State(shared): State<Arc<Shared>>, request: Request, next: Next) -> Response {
    let shown = request.headers().get(header::AUTHORIZATION).and_then(|it| it.as_bytes().strip_prefix(b"Bearer "));
    match bool::from(shown.unwrap_or_default().ct_eq(shared.key.as_bytes())) {
        true => next.run(request).await,
        false => (StatusCode::UNAUTHORIZED, "open the whole address that flexor printed, with its key").into_response(),
    }
}

async fn jobs(State(shared): State<Arc<Shared>>) -> Response {
    let brief = |job: &ElasticJob| Summary { timeline: Vec::new(), ..Summary::of(job) };
    reply(shared.source.jobs().await.map(|jobs| json!(Vec::from_iter(jobs.iter().map(brief)))))
}

async fn job(State(shared): State<Arc<Shared>>, Path((namespace, name)): Path<(String, String)>) -> Response {
    reply(shared.source.job(&namespace, &name).await.map(|job| json!(Summary::of(&job))))
}

/// The last lines of a job's log, from at most a few pods.
async fn log(State(shared): State<Arc<Shared>>, Path((namespace, name)): Path<(String, String)>) -> Response {
    let JobSource::Cluster(cluster) = &shared.source else {
        return reply(Err(Error::Refused("a local job's log is in the terminal that runs it".into())));
    };
    let read = async {
        let cluster = cluster.in_namespace(&namespace)?;
        let mut lines = Vec::new();
        let job = cluster.job(&name).await?;
        let pods = cluster.pods(&job).await?.iter().take(8).map(ResourceExt::name_any).collect();
        let filter = LogFilter { pods, tail: Some(TAIL as u32), since: None };
        cluster.logs(&job, &filter, |line| lines.push([line.pod, line.text])).await?;
        Ok(json!(lines[lines.len().saturating_sub(TAIL)..]))
    };
    reply(read.await)
}

fn reply(result: Result<Value, Error>) -> Response {
    match result {
        Ok(value) => ([(header::CONTENT_TYPE, "application/json")], value.to_string()).into_response(),
        Err(error @ Error::Refused(_)) => (StatusCode::NOT_FOUND, error.to_string()).into_response(),
        Err(error) => (StatusCode::BAD_GATEWAY, error.to_string()).into_response(),
    }
}
