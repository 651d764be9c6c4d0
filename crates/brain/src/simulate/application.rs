//! How long an application's steps really take, and how many it needs. Policies cannot see this.

use std::{collections::BTreeMap, path::Path};

use super::{
    Error, GPUS_PER_NODE,
    csv_table::{Column, Table},
};

/// The benchmark runs YOLOv3 with at most 8 samples on a GPU, though it has measured more.
const MAX_MICRO_BATCH: [(&str, u32); 1] = [("yolov3", 8)];
/// The benchmark lets no policy grow NCF.
const NEVER_GROWN: [&str; 1] = ["ncf"];
/// Up to this many nodes, each placement has been measured.
const MAX_LISTED_NODES: usize = 4;

/// The seconds of a step, and how many of those are spent exchanging gradients.
type Times = [f64; 2];
/// Measured values, keyed by a whole number. Values in between are interpolated linearly.
type Series<T> = BTreeMap<u32, T>;

#[derive(Debug)]
pub struct Application {
    pub name: String,
    /// By the GPUs on each node, then by the micro-batch.
    placements: BTreeMap<Vec<u32>, Series<Times>>,
    /// By nodes, then by GPUs, then by the micro-batch.
    scalability: Series<Series<Series<Times>>>,
    /// By the global batch: each epoch's progress, and its gradients' square and variance.
    epochs: Series<Vec<[f64; 3]>>,
    min_micro_batch: u32,
    max_micro_batch: u32,
}

impl Application {
    /// Parses the `files` of its `folder`, which map a file's name to its text.
    pub fn parse(name: &str, folder: &Path, files: &BTreeMap<String, String>) -> Result<Self, Error> {
        let text = |file: &str| files.get(file).ok_or_else(|| Error::in_file(folder, format!("it lacks {file}")));
        let max_micro_batch = MAX_MICRO_BATCH
            .iter()
            .find(|(known, _)| *known == name)
            .map_or(u32::MAX, |(_, max_micro_batch)| *max_micro_batch);
        let placements = parse_placements(&folder.join("placements.csv"), text("placements.csv")?, max_micro_batch)?;
        let mut scalability = average(&placements);
        if let Ok(text) = text("scalability.csv") {
            let columns = ["num_nodes", "num_replicas", "local_bsz", "step_time", "sync_time"].map(Column::Number);
            for [nodes, gpus, micro_batch, step, sync] in
                Table::parse(&folder.join("scalability.csv"), text, columns)?.rows()
            {
                let series = scalability.entry(nodes.count()?).or_default().entry(gpus.count()?).or_default();
                series.insert(micro_batch.count()?, [step.number()?, sync.number()?]);
            }
        }

        let mut epochs = Series::new();
        for (file, text) in files {
            let batch = file.strip_prefix("validation-").and_then(|rest| rest.strip_suffix(".csv")?.parse().ok());
            let Some(batch @ 1..) = batch else { continue };
            let table =
                Table::parse(&folder.join(file), text, ["progress", "grad_sqr", "grad_var"].map(Column::Number))?;
            let rows = table
                .rows()
                .map(|[progress, square, variance]| Ok([progress.number()?, square.number()?, variance.number()?]));
            epochs.insert(batch, rows.collect::<Result<Vec<_>, Error>>()?);
        }
        let rows =
            epochs.values().next().ok_or_else(|| Error::in_file(folder, "it lacks a validation-BATCH.csv"))?.len();
        if epochs.values().any(|other| other.len() != rows) {
            return Err(Error::in_file(
                folder,
                "its validation files differ in length: give each a row for every epoch",
            ));
        }
        let micro_batches = || placements.values().flat_map(Series::keys).copied();
        let min_micro_batch = micro_batches().min().unwrap_or(1);
        let max_micro_batch = micro_batches().max().unwrap_or(1);
        Ok(Self { name: name.into(), placements, scalability, epochs, min_micro_batch, max_micro_batch })
    }

    /// The most GPUs that a job with this global batch may be given, if it asks for `asked`.
    pub fn max_gpus(&self, batch: u32, asked: u32) -> u32 {
        let measured = self.scalability.values().flat_map(Series::keys).copied().max().unwrap_or(1);
        if NEVER_GROWN.contains(&self.name.as_str()) {
            asked
        } else {
            (batch / self.min_micro_batch).min(measured).max(asked)
        }
    }

    /// The seconds of a step, given the number of GPUs on each node, in the order in which the nodes were taken.
    pub fn step_seconds(&self, batch: u32, placement: &[u32]) -> f64 {
        let gpus = placement.iter().sum::<u32>();
        let nodes = placement.len();
        let share = batch.div_ceil(gpus);
        let passes =
            share.div_ceil(self.max_micro_batch).max(if gpus == 1 && batch > self.smallest_batch() { 2 } else { 1 });
        let at_micro_batch =
            |series: &Series<Times>| interpolate(series, share.div_ceil(passes).into(), |_, times| *times);

        let rotations = (0..nodes).map(|start| [&placement[start..], &placement[..start]].concat());
        let listed = rotations.min().filter(|_| nodes <= MAX_LISTED_NODES).and_then(|key| self.placements.get(&key));
        let [step, sync] = listed.map(at_micro_batch).unwrap_or_else(|| {
            let as_dense = |measured: u32| f64::from(gpus) * f64::from(measured) / nodes as f64;
            interpolate(&self.scalability, nodes as f64, |measured, by_gpus| {
                interpolate(by_gpus, as_dense(measured), |_, series| at_micro_batch(series))
            })
        });
        (step + f64::from(passes - 1) * (step - sync).max(0.0)).max(1e-4)
    }

    /// The steps that it takes at a global batch. A larger batch gains less from each sample, depending on the
    /// noise of the gradients.
    pub fn steps(&self, batch: u32) -> f64 {
        let mut steps = 0.0;
        let mut before = 0.0;
        for epoch in 0..self.epochs.values().next().map_or(0, Vec::len) {
            let progress = self.epochs.values().map(|rows| rows[epoch][0]).fold(f64::INFINITY, f64::min);
            let [square, variance] =
                interpolate(&self.epochs, batch.into(), |_, rows| [rows[epoch][1], rows[epoch][2]]);
            let noise = variance * f64::from(self.smallest_batch()) / f64::from(batch);
            steps += (progress - before) * (square + noise) / (square + variance);
            before = progress;
        }
        steps
    }

    fn smallest_batch(&self) -> u32 {
        self.epochs.keys().next().copied().unwrap_or(1)
    }
}

fn parse_placements(path: &Path, text: &str, max_micro_batch: u32) -> Result<BTreeMap<Vec<u32>, Series<Times>>, Error> {
    let mut placements = BTreeMap::<_, Series<_>>::new();
    let table = Table::parse(path, text, ["placement", "local_bsz", "step_time", "sync_time"].map(Column::Number))?;
    for [placement, micro_batch, step, sync] in table.rows() {
        let digits = placement.count()?.to_string();
        let gpus = digits.chars().map(|digit| digit.to_digit(10).filter(|gpus| (1..=GPUS_PER_NODE).contains(gpus)));
        let gpus =
            gpus.collect::<Option<_>>().ok_or_else(|| placement.refuse("write a digit from 1 to 4 for each node"))?;
        if micro_batch.count()? <= max_micro_batch {
            placements.entry(gpus).or_default().insert(micro_batch.count()?, [step.number()?, sync.number()?]);
        }
    }
    if placements.is_empty() { Err(Error::in_file(path, "it has no usable row")) } else { Ok(placements) }
}

/// The mean over placements with the same numbers of nodes and GPUs.
fn average(placements: &BTreeMap<Vec<u32>, Series<Times>>) -> Series<Series<Series<Times>>> {
    let mut groups = BTreeMap::<_, Vec<Times>>::new();
    for (placement, series) in placements {
        for (&micro_batch, &times) in series {
            groups.entry((placement.len() as u32, placement.iter().sum(), micro_batch)).or_default().push(times);
        }
    }
    let mut means = Series::<Series<Series<Times>>>::new();
    for ((nodes, gpus, micro_batch), all) in groups {
        let mean = [0, 1].map(|index| all.iter().map(|times| times[index]).sum::<f64>() / all.len() as f64);
        means.entry(nodes).or_default().entry(gpus).or_default().insert(micro_batch, mean);
    }
    means
}

/// Interpolates between the two entries around `at`, or extrapolates from the two at that end. `series` is not empty.
fn interpolate<T>(series: &Series<T>, at: f64, value: impl Fn(u32, &T) -> [f64; 2]) -> [f64; 2] {
    let entries = Vec::from_iter(series);
    let above = entries.partition_point(|(key, _)| f64::from(**key) < at).max(1).min(entries.len() - 1);
    let (&low, below) = entries[above.saturating_sub(1)];
    let (&high, above) = entries[above];
    let share = if low == high { 0.0 } else { (at - f64::from(low)) / f64::from(high - low) };
    let below = value(low, below);
    let above = value(high, above);
    [0, 1].map(|index| below[index] + share * (above[index] - below[index]))
}
