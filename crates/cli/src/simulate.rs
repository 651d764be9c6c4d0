//! `flexor simulate`: replays a workload under one policy.

use std::{fs, path::PathBuf, time::Duration};

use anyhow::{Result, anyhow, ensure};
use clap::{Args, ValueEnum, value_parser};
use flexor_api::Span;
use flexor_brain::simulate::{self, Faults, Policy, Setup, Workload};

use crate::output::show;

#[derive(Args)]
pub struct Arguments {
    /// The jobs, with the columns name, time, application, num_replicas and batch_size [default: a made-up example]
    #[arg(long, value_name = "CSV", requires = "profiles")]
    workload: Option<PathBuf>,
    /// A folder of measurements for each application
    #[arg(long, value_name = "DIR", requires = "workload")]
    profiles: Option<PathBuf>,
    /// The scheduling policy
    #[arg(long, value_name = "NAME", default_value = "flexor")]
    policy: PolicyName,
    /// The number of nodes, with 4 GPUs each
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u32).range(1..=2500))]
    nodes: u32,
    /// How long a start or a resize stops a job [default: 2s under flexor, else 30s]
    #[arg(long, value_name = "TIME")]
    resize: Option<Span>,
    /// Do not tell the policy how many steps each job will take
    #[arg(long)]
    no_total_steps: bool,
    /// A trace of nodes that fail and return
    #[arg(long, value_name = "JSON")]
    faults: Option<PathBuf>,
    /// The day of that trace on which the workload begins
    #[arg(long, value_name = "DAY", default_value_t = 0.0, requires = "faults")]
    faults_from: f64,
    /// Draw each job's GPUs over time, into this SVG file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Print the results, and each job's, as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum PolicyName {
    Flexor,
    Tiresias,
    Fifo,
}

pub fn execute(arguments: Arguments) -> Result<()> {
    let Arguments { workload, profiles, resize, faults, faults_from, svg, .. } = arguments;
    ensure!((0.0..=1e5).contains(&faults_from), "--faults-from must be a day from 0 to 100000, not {faults_from}");
    let workload = match workload.zip(profiles) {
        Some((workload, profiles)) => Workload::read(&workload, &profiles)?,
        None => Workload::example(),
    };
    let policy = match arguments.policy {
        PolicyName::Flexor => Policy::Flexor,
        PolicyName::Tiresias => Policy::Tiresias,
        PolicyName::Fifo => Policy::Fifo,
    };
    let setup = Setup {
        policy,
        nodes: arguments.nodes as usize,
        resize: resize.map_or(policy.default_resize(), Duration::from),
        knows_steps: !arguments.no_total_steps,
        faults: faults.map(|path| Faults::read(&path, faults_from)).transpose()?.unwrap_or_default(),
    };

    let report = simulate::run(&workload, &setup)?;
    // The chart is written first, because `show` exits if standard output is closed.
    let drawn = svg.map_or(Ok(()), |path| {
        let written = fs::write(&path, report.chart().to_string());
        written.map_err(|error| anyhow!("cannot write {}: {error}", path.display()))
    });
    show(&if arguments.json { serde_json::to_string_pretty(&report)? + "\n" } else { format!("{report}\n") });
    drawn
}
