//! What the agent, the standby and the workers tell each other about an import.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// An import for a standby to make.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Import {
    /// A module, or `module:a,b` for `from module import a, b`.
    pub target: String,
    /// The script's changes to the environment by then, if they are known.
    pub env: Option<BTreeMap<String, Option<String>>>,
    /// Whether code with side effects may run before it. Only the script's prologue is known to have none.
    pub follows_code: bool,
    /// What else the script has changed by then, as `flexor_shim/settings.py` describes it.
    #[serde(default)]
    pub changed_settings: Vec<String>,
}

/// Why workers must make an import themselves.
#[derive(Debug, Deserialize)]
pub struct Rejection {
    /// The rest of a sentence that begins with the module's name.
    pub why: String,
    /// How long the import took.
    pub seconds: f64,
    /// The modules that it imports, which the standby may still be able to.
    #[serde(default)]
    pub dependencies: Vec<String>,
    /// Whether its only fault is that it imports a cold module.
    #[serde(default)]
    pub is_consequence: bool,
}

/// An import that the standby has made, and that a worker would have made differently.
#[derive(Debug, Deserialize)]
pub struct ImportMismatch {
    pub target: String,
    /// Whether the cause is an install or an edit since the standby began. A new standby may make the import again.
    pub is_outdated: bool,
    /// Whether the script is the cause, so that other pods would find the same.
    pub is_by_script: bool,
    #[serde(flatten)]
    pub rejection: Rejection,
}

impl Import {
    /// An import of which only the name is known.
    pub fn named(target: String) -> Self {
        Self { target, env: None, follows_code: true, changed_settings: Vec::new() }
    }
}

impl Rejection {
    /// One with no known dependencies.
    pub fn new(why: String, seconds: f64) -> Self {
        Self { why, seconds, dependencies: Vec::new(), is_consequence: false }
    }
}
