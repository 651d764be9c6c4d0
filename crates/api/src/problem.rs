//! One reason why a manifest or a strategy is refused.

use std::fmt;

/// What is wrong with one field.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// The path of the field, such as `spec.replicaSpecs.worker.replicas`.
    pub field: String,
    /// What is wrong with it, and the cure.
    pub message: String,
    /// The field's line, if it was read from a file.
    pub line: Option<usize>,
}

impl Problem {
    /// All of `problems` in one sentence, with their lines.
    pub fn list(problems: &[Self]) -> String {
        let with_line = |problem: &Self| match problem.line {
            Some(line) => format!("{problem} (line {line})"),
            None => problem.to_string(),
        };
        Vec::from_iter(problems.iter().map(with_line)).join("; ")
    }

    pub(crate) fn at(field: &str, message: impl ToString) -> Self {
        Self { field: field.into(), message: message.to_string(), line: None }
    }

    /// The same problem, with `parent` put in front of its path.
    pub(crate) fn within(self, parent: &str) -> Self {
        let dot = if parent.is_empty() || self.field.is_empty() { "" } else { "." };
        Self { field: format!("{parent}{dot}{}", self.field), ..self }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.field.as_str() {
            "" => f.write_str(&self.message),
            field => write!(f, "{field}: {}", self.message),
        }
    }
}
