//! The verbs for jobs on a cluster.

mod arguments;

use std::{
    collections::HashMap,
    io::{self, IsTerminal},
    pin::pin,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use flexor_api::{ElasticJob, Phase};
use flexor_console::{
    Cluster, JobEvent, LogFilter, LogLine, Summary,
    dashboard::{Dashboard, JobSource},
    text,
};
use futures::StreamExt;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

pub use self::arguments::Command;
use self::arguments::{Format, Job, Logs, OutputFlags, Submit};
use crate::{output::show, progress};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

pub async fn execute(command: Command) -> Result<()> {
    match command {
        Command::Submit(arguments) => submit(&arguments).await?,
        Command::List { all_namespaces, output, cluster } => {
            list(&Cluster::open(cluster.target(all_namespaces)).await?, output).await?
        }
        Command::Status { job, output } => status(job, output).await?,
        Command::Logs(arguments) => logs(arguments).await?,
        Command::Stacks { job, output } => {
            let (cluster, job) = job.open().await?;
            let stacks = cluster.stacks(&job).await?;
            show(&output.map_or_else(|| Ok(text::stacks(&stacks)), |format| format.write(&stacks))?);
        }
        Command::Scale { job, replicas, pool } => {
            let (cluster, job) = job.open().await?;
            println!("{}", cluster.scale(&job, pool.as_deref(), replicas).await?);
        }
        Command::Suspend(ref job) | Command::Resume(ref job) => {
            let (cluster, job) = job.open().await?;
            println!("{}", cluster.suspend(&job, matches!(command, Command::Suspend(_))).await?);
        }
        Command::Persist { job, timeout } => {
            let (cluster, job) = job.open().await?;
            println!("{}", cluster.persist(&job, timeout.into()).await?);
        }
        Command::Retry(job) => {
            let (cluster, job) = job.open().await?;
            println!("{}", cluster.retry(&job).await?);
        }
        Command::Dashboard { status_file: Some(file), port, .. } => {
            open_dashboard(JobSource::StatusFile(file), port).await?.serve().await?
        }
        Command::Dashboard { all_namespaces, port, cluster, .. } => {
            let cluster = Cluster::open(cluster.target(all_namespaces)).await?;
            cluster.jobs().await?;
            open_dashboard(JobSource::Cluster(cluster), port).await?.serve().await?;
        }
    }
    Ok(())
}

pub async fn open_dashboard(source: JobSource, port: Option<u16>) -> Result<Dashboard> {
    let dashboard = Dashboard::bind(source, port.unwrap_or(0)).await?;
    println!("the dashboard is at {}", dashboard.address()?);
    Ok(dashboard)
}

async fn submit(arguments: &Submit) -> Result<()> {
    let mut job = arguments.submission().manifest()?;
    job.metadata.namespace.clone_from(&arguments.cluster.namespace);
    if arguments.dry_run {
        show(&arguments.output.unwrap_or(Format::Yaml).write(&job)?);
        return Ok(());
    }
    let cluster = Cluster::open(arguments.cluster.target(false)).await?;
    let name = job.metadata.name.clone().unwrap_or_default();
    let job = cluster.submit(&job).await?;
    println!("{name} is submitted to the namespace {}", cluster.namespace);
    if !arguments.wait {
        return Ok(());
    }

    let mut changes = pin!(cluster.watch(Some(&name), vec![job]));
    let bar = progress::of_steps();
    while let Some(JobEvent::Changed(job)) = changes.next().await {
        let job = Summary::of(&job);
        bar.set_length(job.total_steps.unwrap_or(u64::MAX));
        bar.set_position(job.step);
        let message = job.warnings.first().map_or(&job.activity, |(_, message)| message);
        bar.set_message(text::escape_controls(&format!(
            "{} {}: {}",
            job.unit,
            job.step,
            message.lines().next().unwrap_or_default()
        )));
        if job.phase.is_finished() {
            drop(bar);
            show(&text::status(&job, Timestamp::now()));
            return (job.phase == Phase::Succeeded).then_some(()).context("the job has failed");
        }
    }
    bail!("the job was deleted")
}

async fn list(cluster: &Cluster, OutputFlags { output, watch }: OutputFlags) -> Result<()> {
    let jobs = cluster.jobs().await?;
    // The namespace is the first column, and is shown only with -A.
    let first_column = usize::from(!cluster.all_namespaces);
    let row = |job: &ElasticJob| text::row(&Summary::of(job), Timestamp::now());
    let mut widths = Vec::new();
    match output {
        Some(_) if watch => {}
        Some(format) => show(&format.write(&json!({"apiVersion": "v1", "kind": "List", "items": jobs}))?),
        None if jobs.is_empty() && !watch && cluster.all_namespaces => eprintln!("there are no jobs"),
        None if jobs.is_empty() && !watch => eprintln!("the namespace {} has no jobs: -A lists all", cluster.namespace),
        None => {
            let rows = Vec::from_iter([text::HEADINGS.map(String::from)].into_iter().chain(jobs.iter().map(row)));
            show(&text::table(rows.iter().map(|row| &row[first_column..]), &mut widths));
        }
    }
    if !watch {
        return Ok(());
    }

    // A row is printed again only if something other than the job's age has changed.
    let name_and_cells = |row: &[String; 10]| ([row[0].clone(), row[1].clone()], row[2..9].to_vec());
    let mut shown = HashMap::<_, _>::from_iter(jobs.iter().map(|job| name_and_cells(&row(job))));
    let mut changes = pin!(cluster.watch(None, jobs));
    while let Some(event) = changes.next().await {
        let (JobEvent::Changed(job) | JobEvent::Deleted(job)) = &event;
        let mut row = row(job);
        if matches!(event, JobEvent::Deleted(_)) {
            row[2] = "Deleted".into();
        }
        let (name, cells) = name_and_cells(&row);
        match output {
            Some(format) => show(&format.write(job)?),
            None if shown.insert(name, cells.clone()) == Some(cells) => {}
            None => show(&text::table([&row[first_column..]].into_iter(), &mut widths)),
        }
    }
    Ok(())
}

/// With `--watch`, it returns when the job ends.
async fn status(job: Job, OutputFlags { output, watch }: OutputFlags) -> Result<()> {
    let (cluster, job) = job.open().await?;
    let page = |job: &ElasticJob| {
        output.map_or_else(|| Ok(text::status(&Summary::of(job), Timestamp::now())), |it| it.write(job))
    };
    if !watch {
        show(&page(&job)?);
        return Ok(());
    }
    let mut changes = pin!(cluster.watch(job.metadata.name.clone().as_deref(), vec![job]));
    while let Some(JobEvent::Changed(job)) = changes.next().await {
        show(if output.is_none() && io::stdout().is_terminal() { CLEAR_SCREEN } else { "" });
        show(&page(&job)?);
        if job.status.is_some_and(|status| status.phase.is_finished()) {
            return Ok(());
        }
    }
    bail!("the job was deleted")
}

async fn logs(Logs { job, follow, incident, pod, tail, since, timestamps }: Logs) -> Result<()> {
    let (cluster, job) = job.open().await?;
    let print = |LogLine { time, pod, text }| {
        let time = if timestamps { format!("{time:.3} ") } else { String::new() };
        // A progress bar redraws its line after a carriage return.
        let shown = || text::escape_controls(text.rsplit('\r').next().unwrap_or_default());
        show(&format!("{time}[{pod}] {}\n", if io::stdout().is_terminal() { shown() } else { text }));
    };
    let Some(number) = incident else {
        let since = since.and_then(|since| Timestamp::now().checked_sub(Duration::from(since)).ok());
        let filter = LogFilter { pods: pod, tail, since };
        return Ok(if follow {
            cluster.follow_logs(&job, &filter, print).await
        } else {
            cluster.logs(&job, &filter, print).await
        }?);
    };

    let incidents = Summary::of(&job).incidents;
    // If the latest round has several incidents, the first caused the others.
    let latest = || incidents.iter().find(|it| Some(it.round) == incidents.last().map(|last| last.round));
    let incident = number.map_or_else(latest, |number| incidents.get(number.checked_sub(1)?));
    let incident = incident.with_context(|| format!("the job has {} incidents, numbered from 1", incidents.len()))?;
    let lines = cluster.logs_before(&job, incident, tail.unwrap_or(40) as usize).await?;
    if lines.is_empty() {
        tracing::warn!("its pod wrote nothing before it, or that log is gone");
    }
    lines.into_iter().for_each(print);
    show(&format!("\n{}", text::incident(incident)));
    Ok(())
}

impl Job {
    async fn open(&self) -> Result<(Cluster, ElasticJob)> {
        let cluster = Cluster::open(self.cluster.target(false)).await?;
        let job = cluster.job(&self.name).await?;
        Ok((cluster, job))
    }
}

impl Format {
    fn write(self, value: &impl Serialize) -> Result<String> {
        let value = json!(value);
        Ok(match self {
            Self::Json => format!("{value:#}\n"),
            Self::Yaml => format!("---\n{}", serde_saphyr::to_string(&value)?),
        })
    }
}
