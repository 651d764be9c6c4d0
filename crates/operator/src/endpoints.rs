//! Serves `/healthz`, `/readyz` and `/metrics`.

use std::sync::Arc;

use axum::{Router, extract::State, http::header::CONTENT_TYPE, response::IntoResponse, routing::get};

use crate::{metrics, registry::JobRegistry};

/// A replica that does not lead is ready too: it redirects agents to the leader.
pub fn routes(jobs: Arc<JobRegistry>) -> Router {
    let ok = get(async || "ok");
    Router::new().route("/healthz", ok.clone()).route("/readyz", ok).route("/metrics", get(scrape)).with_state(jobs)
}

async fn scrape(State(jobs): State<Arc<JobRegistry>>) -> impl IntoResponse {
    let entries = Vec::from_iter(jobs.by_uid().values().cloned());
    let agents = entries.iter().map(|entry| entry.host.connections()).sum();
    let of_jobs = Vec::from_iter(entries.iter().map(|entry| &entry.metrics));
    ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], metrics::render(jobs.leadership.is_valid(), agents, &of_jobs))
}
