//! Reads the job from its manifest, and again whenever the file is edited.

use std::{fs, path::Path, time::SystemTime};

use flexor_api::{
    ElasticJob, Problem, StrategySource,
    manifest::{self, Document},
};

use crate::{error::Error, server::random_hex, template};

/// The manifest file, and the latest valid job in it.
pub struct ManifestFile<'a> {
    path: &'a Path,
    pub job: ElasticJob,
    read_version: Option<(SystemTime, u64)>,
}

impl<'a> ManifestFile<'a> {
    pub fn open(path: &'a Path) -> Result<Self, Error> {
        let read_version = version(path);
        let mut job = Self::read(path).map_err(|why| Error::Manifest(path.into(), why))?;
        // Each run is a new job. The prefix tells workers that they are not on a cluster.
        job.metadata.uid = Some(format!("local-{:.16}", random_hex()?));
        template::warn_of_ignored_settings(&job, None);
        Ok(Self { path, job, read_version })
    }

    /// An edit that is not valid is logged and ignored.
    pub fn reload_if_changed(&mut self) {
        let current = version(self.path);
        if current.is_none() || std::mem::replace(&mut self.read_version, current) == current {
            return;
        }
        match Self::read(self.path) {
            Ok(job) if job.spec.is_parameter_server_job() != self.job.spec.is_parameter_server_job() => {
                tracing::warn!(
                    "{}: the job goes on unchanged: it cannot gain or lose its pool `ps`",
                    self.path.display()
                )
            }
            Ok(job) => {
                template::warn_of_ignored_settings(&job, Some(&self.job));
                self.job.spec = job.spec;
                self.job.metadata.annotations = job.metadata.annotations;
            }
            Err(why) => tracing::warn!("{}: the job goes on unchanged, because {why}", self.path.display()),
        }
    }

    fn read(path: &Path) -> Result<ElasticJob, String> {
        let documents = manifest::read(path).map_err(|error| error.to_string())?;
        let mut jobs = Vec::new();
        let has_no_effect =
            |kind: &str| tracing::warn!("the {kind} in {} has no effect on this machine", path.display());
        for document in &documents {
            match document {
                Document::Job(job) => jobs.push(job.clone()),
                Document::Refused(problems) => return Err(Problem::list(problems)),
                Document::Strategy(_) => return Err("a strategy stands beside the job: put it in spec.strategy".into()),
                Document::ConfigMap(_) => {}
                Document::Plan(_) => has_no_effect("ScalePlan"),
                Document::Other { kind } => has_no_effect(kind),
            }
        }
        let [mut job] = <[_; 1]>::try_from(jobs)
            .map_err(|jobs| format!("it must hold one ElasticJob, and holds {}", jobs.len()))?;
        job.spec.translate().iter().for_each(|note| tracing::warn!("{note}"));

        let mut config_maps = documents.iter().filter(|document| matches!(document, Document::ConfigMap(_))).count();
        if let Some((name, _)) = job.spec.strategy_from.as_ref().and_then(StrategySource::config_map) {
            let strategy = manifest::strategy_from_config_map(&job, &documents)
                .ok_or_else(|| format!("the ConfigMap {name} is not in it: add that, after a line with ---"))?;
            job.spec.strategy = Some(strategy.map_err(|error| error.to_string())?);
            job.spec.strategy_from = None;
            config_maps -= 1;
        }
        if config_maps > 0 {
            has_no_effect("ConfigMap");
        }
        Ok(*job)
    }
}

/// The file's time of modification and its length.
fn version(path: &Path) -> Option<(SystemTime, u64)> {
    let metadata = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
    Some((metadata.modified().ok()?, metadata.len()))
}
