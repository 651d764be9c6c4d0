//! `flexor validate`: checks manifests and strategies with no cluster.

use std::path::{Path, PathBuf};

use flexor_api::{
    Problem,
    manifest::{self, Document},
};

/// Prints a verdict on each object in each file. An invalid one does not stop the checks.
pub fn all_are_valid(files: &[PathBuf]) -> bool {
    files.iter().filter(|file| !is_valid(file)).count() == 0
}

fn is_valid(file: &Path) -> bool {
    let name = file.display();
    let documents = match manifest::read(file) {
        Ok(documents) if !documents.is_empty() => documents,
        Ok(_) => {
            eprintln!("{name}: it is empty: write an ElasticJob or a strategy in it");
            return false;
        }
        Err(error) => {
            eprintln!("{name}: {error}");
            return false;
        }
    };

    let count = documents.len();
    let mut is_valid = true;
    for (document, number) in documents.into_iter().zip(1..) {
        let location = if count > 1 { format!("{name}, object {number}") } else { name.to_string() };
        match verdict(document) {
            Ok(verdict) => println!("{location}: {verdict}"),
            Err(problems) => {
                is_valid = false;
                for problem in problems {
                    let line = problem.line.map(|line| format!(", line {line}")).unwrap_or_default();
                    eprintln!("{location}{line}: {problem}");
                }
            }
        }
    }
    is_valid
}

fn verdict(document: Document) -> Result<String, Vec<Problem>> {
    match document {
        Document::Job(mut job) => {
            job.spec.translate();
            match job.spec.checkpoint_path_problem() {
                Some(problem) => Err(vec![problem]),
                None => Ok(format!("ElasticJob {} is valid", job.metadata.name.unwrap_or_default())),
            }
        }
        Document::Plan(plan) => Ok(format!("ScalePlan {} is valid", plan.metadata.name.unwrap_or_default())),
        Document::Strategy(_) => Ok("the strategy is valid".into()),
        Document::ConfigMap(_) => Ok("a ConfigMap is checked only as the strategy of a job beside it".into()),
        Document::Other { kind } => Ok(format!("a {kind} is not checked")),
        Document::Refused(problems) => Err(problems),
    }
}
