//! Writes a job's status to the API server.

use flexor_api::ElasticJob;
use kube::{Api, ResourceExt, api::Patch};
use serde_json::json;

use super::context::Context;
use crate::{
    error::Error,
    tracked_job::{StoredStatus, TrackedJob},
};

pub async fn store(context: &Context, job: &ElasticJob, tracked: &mut TrackedJob) -> Result<(), Error> {
    let status = tracked.live.status();
    if !tracked.stored.needs_update(status) {
        return Ok(());
    }
    // The test keeps the status from reaching a newer job with the same name.
    let patch = json!([
        {"op": "test", "path": "/metadata/uid", "value": job.uid()},
        {"op": "add", "path": "/status", "value": status},
    ]);
    let patch = Patch::Json::<()>(serde_json::from_value(patch).expect("it is a JSON patch"));
    let api: Api<ElasticJob> = context.api(job);
    api.patch_status(&job.name_any(), &Default::default(), &patch).await.map_err(Error::api("write status"))?;
    tracked.stored = StoredStatus::new(Some(status.clone()));
    tracked.live.handle_stored();
    Ok(())
}
