//! Publishes a job's events to Kubernetes, the log and the metrics.

use k8s_openapi::api::core::v1::ObjectReference;
use kube::runtime::events::{self, EventType, Recorder, Reporter};

use super::context::Context;
use crate::{job::Event, metrics};

const CONTROLLER: &str = "elastic.iml.github.io/flexor";
/// The API server's limit on an event's note.
const MAX_NOTE_BYTES: usize = 1024;

/// A failed write is not retried, because status holds everything that matters.
pub async fn publish(context: &Context, job: &ObjectReference, event: &Event) {
    metrics::record_event(event);
    tracing::info!(job = job.name, namespace = job.namespace, reason = event.reason, "{}", event.message);

    // Do not share the recorder. It merges events with the same reason into a series that keeps only the first note,
    // so a second fault within six minutes would show the pod and the traceback of the first.
    let reporter = Reporter { controller: CONTROLLER.into(), instance: Some(context.config.pod_name.clone()) };
    let recorder = Recorder::new(context.client.clone(), reporter);
    let event = events::Event {
        type_: if event.warning { EventType::Warning } else { EventType::Normal },
        reason: event.reason.into(),
        note: Some(abridged(&event.message)),
        action: "Reconcile".into(),
        secondary: None,
    };
    if let Err(error) = recorder.publish(&event, job).await {
        tracing::debug!("cannot write an event: {error}");
    }
}

/// Keeps both ends of a long message, because the last line of a traceback matters most.
fn abridged(message: &str) -> String {
    if message.len() <= MAX_NOTE_BYTES {
        return message.into();
    }
    let head = &message[..message.floor_char_boundary(256)];
    let tail = &message[message.ceil_char_boundary(message.len() - 760)..];
    format!("{head}\n...\n{tail}")
}
