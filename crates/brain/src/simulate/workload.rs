//! The jobs to replay.

use std::{collections::BTreeMap, fs, path::Path, sync::Arc};

use flexor_api::text;

use super::{
    Error,
    application::Application,
    csv_table::{Column, Table},
};

const COLUMNS: [Column; 5] = [
    Column::Text("name"),
    Column::Number("time"),
    Column::Text("application"),
    Column::Number("num_replicas"),
    Column::Number("batch_size"),
];
const MAX_JOBS: usize = 10_000;
/// Ten years. A later arrival is more likely a date than a time since the start.
const LATEST_ARRIVAL_S: f64 = 3.2e8;

/// Jobs in the order of their arrival.
#[derive(Debug)]
pub struct Workload {
    pub(super) jobs: Vec<JobRequest>,
}

#[derive(Debug)]
pub struct JobRequest {
    pub name: String,
    pub arrival: f64,
    pub application: Arc<Application>,
    pub gpus: u32,
    pub batch: u32,
    pub steps: f64,
}

/// The files of an application's folder, by name.
type Files = BTreeMap<String, String>;

impl Workload {
    /// Reads the jobs in `path`, and the applications that they name from their folders in `profiles`.
    pub fn read(path: &Path, profiles: &Path) -> Result<Self, Error> {
        let read = |path: &Path| text::read(path).map_err(|error| Error::in_file(path, error));
        let listing = |folder: &Path| {
            let entries =
                fs::read_dir(folder).map_err(|error| Error::in_file(folder, format!("cannot list it: {error}")))?;
            Ok::<_, Error>(Vec::from_iter(entries.flatten().filter_map(|entry| entry.file_name().into_string().ok())))
        };
        let mut names = listing(profiles)?;
        names.retain(|name| profiles.join(name).is_dir());
        Self::parse(path, &read(path)?, names, |name| {
            let folder = profiles.join(name);
            let tables = listing(&folder)?.into_iter().filter(|file| file.ends_with(".csv") && !file.starts_with('.'));
            let files = tables.map(|file| read(&folder.join(&file)).map(|text| (file, text)));
            Application::parse(name, &folder, &files.collect::<Result<Files, _>>()?)
        })
    }

    /// The made-up workload in `examples/simulate`.
    pub fn example() -> Self {
        macro_rules! files {
            ($folder:literal: $($file:literal),*) => {
                Files::from([$(($file.into(), include_str!(concat!("../../../../examples/simulate/", $folder, $file)).into())),*])
            };
        }
        let applications = BTreeMap::from([
            ("language", files!("profiles/language/": "placements.csv", "scalability.csv", "validation-256.csv")),
            ("vision", files!("profiles/vision/": "placements.csv", "scalability.csv", "validation-1024.csv")),
        ]);
        let jobs = &files!("": "workload.csv")["workload.csv"];
        let names = applications.keys().map(|&name| name.into());
        let load = |name: &str| Application::parse(name, name.as_ref(), &applications[name]);
        Self::parse("workload.csv".as_ref(), jobs, names.collect(), load).expect("the example is valid")
    }

    fn parse(
        path: &Path,
        text: &str,
        mut known: Vec<String>,
        load: impl Fn(&str) -> Result<Application, Error>,
    ) -> Result<Self, Error> {
        known.sort();
        let mut loaded = BTreeMap::new();
        let mut jobs = Vec::new();
        let table = Table::parse(path, text, COLUMNS)?;
        if table.rows().count() > MAX_JOBS {
            return Err(Error::in_file(path, format!("it has over {MAX_JOBS} jobs: replay it in parts")));
        }
        for [name, time, application, gpus, batch] in table.rows() {
            let folder = known.iter().find(|folder| folder.eq_ignore_ascii_case(application.text));
            let folder = folder.ok_or_else(|| application.refuse(format!("the profiles are {}", known.join(", "))))?;
            if !loaded.contains_key(folder) {
                loaded.insert(folder, Arc::new(load(folder)?));
            }
            let application = loaded[folder].clone();
            let arrival = time.number()?;
            if arrival > LATEST_ARRIVAL_S {
                return Err(time.refuse("write the seconds since the workload began"));
            }
            let steps = application.steps(batch.count()?);
            if !(1e-3..1e12).contains(&steps) {
                return Err(batch.refuse(format!("{folder} would take {steps} steps: check its validation files")));
            }
            jobs.push(JobRequest {
                name: name.text.into(),
                arrival,
                application,
                gpus: gpus.count()?,
                batch: batch.count()?,
                steps,
            });
        }
        jobs.sort_by(|one, other| one.arrival.total_cmp(&other.arrival));
        Ok(Self { jobs })
    }
}
