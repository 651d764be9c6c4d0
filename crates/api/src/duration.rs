//! Lengths of time in specs and flags.

use std::{borrow::Cow, time::Duration};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// A CEL rule for a [`Span`]. It passes a malformed one, which the schema's own rule reports.
pub(crate) const AT_LEAST_A_SECOND: &str =
    "!self.matches('^([0-9]{1,5}([.][0-9]{1,3})?(ms|s|m|h))+$') || duration(self) >= duration('1s')";

/// A length of time as Kubernetes writes it: `500ms`, `5s`, `1h30m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span(kube::core::Duration);

impl From<Span> for Duration {
    fn from(span: Span) -> Self {
        span.0.into()
    }
}

impl std::str::FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse::<kube::core::Duration>() {
            Ok(duration) if !duration.is_negative() => Ok(Self(duration)),
            _ => Err(format!("`{text}` is not a length of time; write one such as 500ms, 5s or 10m")),
        }
    }
}

impl JsonSchema for Span {
    fn schema_name() -> Cow<'static, str> {
        "Span".into()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": "string",
            "maxLength": 24,
            "x-kubernetes-validations": [{
                "rule": "self.matches('^([0-9]{1,5}([.][0-9]{1,3})?(ms|s|m|h))+$')",
                "message": "write a length of time with its unit, such as 500ms, 5s or 10m",
            }],
        })
    }
}
