//! How long an application's steps really take, and how many it needs. No policy sees this.

use std::{collections::BTreeMap, path::Path};

use super::{
    Error, GPUS_PER_NODE,
    csv_table::{Column, Table},
};

/// The benchmark runs YOLOv3 with at most 8 samples on a GPU, though it has measured more.
const LARGEST_PASS: [(&str, u32); 1] = [("yolov3", 8)];
/// Nor does it let any policy grow NCF.
const NEVER_GROWN: [&str; 1] = ["ncf"];
/// Up to this many nodes, each placement has been measured.
const LISTED_NODES: usize = 4;

/// A step's seconds, and those of them that exchange gradients.
type Times = [f64; 2];
/// Measured values, by a whole number that they are linear in.
type Line<T> = BTreeMap<u32, T>;

#[derive(Debug)]
pub struct Application {
    pub name: String,
    /// By the GPUs on each node, then by the samples in a pass.
    placements: BTreeMap<Vec<u32>, Line<Times>>,
    /// By nodes, then by GPUs, then by the samples in a pass.
    scalability: Line<Line<Line<Times>>>,
    /// By the global batch: each epoch's progress, and its gradients' square and variance.
    epochs: Line<Vec<[f64; 3]>>,
    smallest_pass: u32,
    largest_pass: u32,
}

impl Application {
    /// Reads the `files` of its `folder`, each a name and a text.
    pub fn parse(name: &str, folder: &Path, files: &BTreeMap<String, String>) -> Result<Self, Error> {
        let text = |file: &str| files.get(file).ok_or_else(|| Error::in_file(folder, format!("it lacks {file}")));
        let most = LARGEST_PASS.iter().find(|(known, _)| *known == name).map_or(u32::MAX, |(_, most)| *most);
        let placements = parse_placements(&folder.join("placements.csv"), text("placements.csv")?, most)?;
        let mut scalability = average(&placements);
        if let Ok(text) = text("scalability.csv") {
            let columns = ["num_nodes", "num_replicas", "local_bsz", "step_time", "sync_time"].map(Column::Number);
            for [nodes, gpus, pass, step, sync] in Table::parse(&folder.join("scalability.csv"), text, columns)?.rows()
            {
                let line = scalability.entry(nodes.count()?).or_default().entry(gpus.count()?).or_default();
                line.insert(pass.count()?, [step.number()?, sync.number()?]);
            }
        }

        let mut epochs = Line::new();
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
        let passes = || placements.values().flat_map(Line::keys).copied();
        let (smallest_pass, largest_pass) = (passes().min().unwrap_or(1), passes().max().unwrap_or(1));
        Ok(Self { name: name.into(), placements, scalability, epochs, smallest_pass, largest_pass })
    }

    /// The most GPUs that a job with this global batch may be given, if it asks for `asked`.
    pub fn most_gpus(&self, batch: u32, asked: u32) -> u32 {
        let measured = self.scalability.values().flat_map(Line::keys).copied().max().unwrap_or(1);
        if NEVER_GROWN.contains(&self.name.as_str()) {
            asked
        } else {
            (batch / self.smallest_pass).min(measured).max(asked)
        }
    }

    /// The seconds of a step, with so many GPUs on each node, in the order in which they were taken.
    pub fn step_seconds(&self, batch: u32, placement: &[u32]) -> f64 {
        let (gpus, nodes) = (placement.iter().sum::<u32>(), placement.len());
        let share = batch.div_ceil(gpus);
        let passes =
            share.div_ceil(self.largest_pass).max(if gpus == 1 && batch > self.smallest_batch() { 2 } else { 1 });
        let at_pass = |line: &Line<Times>| interpolate(line, share.div_ceil(passes).into(), |_, times| *times);

        let rotations = (0..nodes).map(|start| [&placement[start..], &placement[..start]].concat());
        let listed = rotations.min().filter(|_| nodes <= LISTED_NODES).and_then(|key| self.placements.get(&key));
        let [step, sync] = listed.map(at_pass).unwrap_or_else(|| {
            let as_dense = |measured: u32| f64::from(gpus) * f64::from(measured) / nodes as f64;
            interpolate(&self.scalability, nodes as f64, |measured, by_gpus| {
                interpolate(by_gpus, as_dense(measured), |_, line| at_pass(line))
            })
        });
        (step + f64::from(passes - 1) * (step - sync).max(0.0)).max(1e-4)
    }

    /// The steps that it takes at a global batch. A larger batch gains less from each sample, by its gradients' noise.
    pub fn steps(&self, batch: u32) -> f64 {
        let (mut steps, mut before) = (0.0, 0.0);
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

fn parse_placements(path: &Path, text: &str, largest_pass: u32) -> Result<BTreeMap<Vec<u32>, Line<Times>>, Error> {
    let mut placements = BTreeMap::<_, Line<_>>::new();
    let table = Table::parse(path, text, ["placement", "local_bsz", "step_time", "sync_time"].map(Column::Number))?;
    for [placement, pass, step, sync] in table.rows() {
        let digits = placement.count()?.to_string();
        let gpus = digits.chars().map(|digit| digit.to_digit(10).filter(|gpus| (1..=GPUS_PER_NODE).contains(gpus)));
        let gpus =
            gpus.collect::<Option<_>>().ok_or_else(|| placement.refuse("write a digit from 1 to 4 for each node"))?;
        if pass.count()? <= largest_pass {
            placements.entry(gpus).or_default().insert(pass.count()?, [step.number()?, sync.number()?]);
        }
    }
    if placements.is_empty() { Err(Error::in_file(path, "it has no usable row")) } else { Ok(placements) }
}

/// The mean over placements with like numbers of nodes and GPUs.
fn average(placements: &BTreeMap<Vec<u32>, Line<Times>>) -> Line<Line<Line<Times>>> {
    let mut groups = BTreeMap::<_, Vec<Times>>::new();
    for (placement, line) in placements {
        for (&pass, &times) in line {
            groups.entry((placement.len() as u32, placement.iter().sum(), pass)).or_default().push(times);
        }
    }
    let mut means = Line::<Line<Line<Times>>>::new();
    for ((nodes, gpus, pass), all) in groups {
        let mean = [0, 1].map(|index| all.iter().map(|times| times[index]).sum::<f64>() / all.len() as f64);
        means.entry(nodes).or_default().entry(gpus).or_default().insert(pass, mean);
    }
    means
}

/// Linear between the two entries around `at`, and past either end along the last two. `line` is not empty.
fn interpolate<T>(line: &Line<T>, at: f64, value: impl Fn(u32, &T) -> [f64; 2]) -> [f64; 2] {
    let entries = Vec::from_iter(line);
    let above = entries.partition_point(|(key, _)| f64::from(**key) < at).max(1).min(entries.len() - 1);
    let ((&low, below), (&high, above)) = (entries[above.saturating_sub(1)], entries[above]);
    let share = if low == high { 0.0 } else { (at - f64::from(low)) / f64::from(high - low) };
    let (below, above) = (value(low, below), value(high, above));
    [0, 1].map(|index| below[index] + share * (above[index] - below[index]))
}
