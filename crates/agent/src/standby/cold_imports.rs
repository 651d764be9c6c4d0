//! The imports that are left to the workers, with the reasons and the cost.

use std::collections::BTreeMap;

use super::import::Rejection;

/// How many are named in the summary.
const MAX_NAMED: usize = 3;

#[derive(Debug, Default)]
pub struct ColdImports {
    /// The time of each excludes that of its dependencies, which are warm or are counted separately.
    imports: BTreeMap<String, Rejection>,
    has_changed: bool,
}

impl ColdImports {
    pub fn add(&mut self, target: String, rejection: Rejection) {
        self.imports.insert(target, rejection);
        self.has_changed = true;
    }

    /// Takes the time of one of `target`'s own imports off its cost.
    pub fn discount(&mut self, target: &str, seconds: f64) {
        if let Some(cold) = self.imports.get_mut(target) {
            cold.seconds = (cold.seconds - seconds).max(0.0);
        }
    }

    /// Whether `target` is cold, or lies in a package that is.
    pub fn covers(&self, target: &str) -> bool {
        let packages = target.match_indices(['.', ':']).map(|(end, _)| &target[..end]);
        packages.chain([target]).any(|package| self.imports.contains_key(package))
    }

    pub fn modules(&self) -> Vec<&str> {
        self.imports.keys().map(String::as_str).collect()
    }

    /// A line for the log about all of them, if one has been added since the last call.
    pub fn take_summary(&mut self) -> Option<String> {
        if !std::mem::take(&mut self.has_changed) {
            return None;
        }
        let mut causes = Vec::from_iter(&self.imports);
        causes.sort_by(|(_, a), (_, b)| a.is_consequence.cmp(&b.is_consequence).then(b.seconds.total_cmp(&a.seconds)));
        let named = causes.iter().take(MAX_NAMED).map(|(target, cold)| format!("{target} {}", cold.why));
        let mut reasons = Vec::from_iter(named).join("; ");
        if causes.len() > MAX_NAMED {
            reasons += &format!("; and {} more", causes.len() - MAX_NAMED);
        }
        let seconds: f64 = self.imports.values().map(|cold| cold.seconds).sum();
        Some(format!("some imports stay cold, which adds about {seconds:.1} s to each restart: {reasons}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rejection(why: &str, seconds: f64, is_consequence: bool) -> Rejection {
        Rejection { why: why.into(), seconds, is_consequence, dependencies: Vec::new() }
    }

    #[test]
    fn a_cold_package_covers_its_modules_and_no_namesake() {
        let mut cold = ColdImports::default();
        cold.add("lib.core".into(), rejection("", 0.0, false));
        assert!(["lib.core", "lib.core.ops", "lib.core:Model"].iter().all(|target| cold.covers(target)));
        assert!(!["lib", "lib.core2", "lib:core"].iter().any(|target| cold.covers(target)));
    }

    #[test]
    fn the_summary_comes_once_and_names_causes_before_their_consequences() {
        let mut cold = ColdImports::default();
        cold.add("big".into(), rejection("imports small", 5.0, true));
        cold.add("small".into(), rejection("reads RANK", 1.0, false));
        cold.discount("big", 3.0);
        let summary = cold.take_summary().unwrap();
        assert!(summary.ends_with("about 3.0 s to each restart: small reads RANK; big imports small"), "{summary}");
        assert_eq!(cold.take_summary(), None);
    }
}
