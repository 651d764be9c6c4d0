//! Reads the requests that `flexor persist` and `flexor retry` put in a job's annotations.

use flexor_api::{ElasticJob, ElasticJobStatus, labels};
use kube::ResourceExt;

/// A request is cut to this length, so that it cannot make a message or the status too large.
const MAX_BYTES: usize = 128;

/// The request to store the latest snapshot, if it has no answer yet.
pub fn pending_persist(job: &ElasticJob, status: &ElasticJobStatus) -> Option<String> {
    let answered = status.last_persist.as_ref().map(|record| &record.request);
    request(job, labels::PERSIST).filter(|request| Some(request) != answered)
}

/// The request to run the job again, if it has not been handled yet.
pub fn pending_retry(job: &ElasticJob, status: &ElasticJobStatus) -> Option<String> {
    request(job, labels::RETRY).filter(|request| Some(request) != status.last_retry.as_ref())
}

fn request(job: &ElasticJob, annotation: &str) -> Option<String> {
    job.annotations().get(annotation).map(|value| value[..value.floor_char_boundary(MAX_BYTES)].into())
}
