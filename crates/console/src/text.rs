//! Summaries and stacks as text for a terminal. Control characters in a job's messages are escaped.

use std::fmt::Write;

use flexor_api::{Incident, MAX_INCIDENTS, Resume, ResumeSource};
use jiff::Timestamp;

use crate::{Stack, Summary};

/// These two limits make a status fit on one screen.
const MAX_SHOWN_INCIDENTS: usize = 5;
const MAX_MESSAGE_LINES: usize = 14;
const LABEL_WIDTH: usize = 12;

/// The headings of [`row`].
pub const HEADINGS: [&str; 10] =
    ["NAMESPACE", "NAME", "PHASE", "WORKERS", "STEP", "RATE", "LEFT", "GOODPUT", "INCIDENTS", "AGE"];

/// A job's line in a list.
pub fn row(job: &Summary, now: Timestamp) -> [String; 10] {
    let or_none = |text: Option<String>| text.unwrap_or("-".into());
    [
        job.namespace.clone(),
        job.name.clone(),
        format!("{:?}", job.phase),
        job.workers.to_string(),
        job.total_steps.map_or(job.step.to_string(), |total| format!("{}/{total}", job.step)),
        or_none(job.steps_a_second.map(|speed| format!("{}/s", rounded(speed)))),
        or_none(job.seconds_left.map(duration)),
        or_none(job.goodput.map(percent)),
        incident_count(job),
        or_none(job.created.map(|time| age(time, now))),
    ]
}

/// Aligns `rows` in columns. It updates `widths`, so that later rows can be aligned with these.
pub fn table<'a>(rows: impl Iterator<Item = &'a [String]> + Clone, widths: &mut Vec<usize>) -> String {
    for row in rows.clone() {
        widths.resize(widths.len().max(row.len()), 0);
        widths.iter_mut().zip(row).for_each(|(width, cell)| *width = cell.chars().count().max(*width));
    }
    let line =
        |row: &[String]| String::from_iter(row.iter().zip(&*widths).map(|(cell, width)| format!("{cell:width$}   ")));
    rows.map(|row| format!("{}\n", line(row).trim_end())).collect()
}

/// A job's whole summary, on one screen.
pub fn status(job: &Summary, now: Timestamp) -> String {
    let since = job.since.map(|time| format!(", since {} ago", age(time, now))).unwrap_or_default();
    let mut text = format!("{}/{}: {:?}{since}\n\n", job.namespace, job.name, job.phase);
    let mut add = |label: &str, lines: &str| {
        for (line, number) in escape_controls(lines).lines().zip(0..) {
            _ = writeln!(text, "{:LABEL_WIDTH$}{line}", if number == 0 { label } else { "" });
        }
    };
    add("Now", &abridged(&job.activity, MAX_MESSAGE_LINES));
    job.warnings
        .iter()
        .for_each(|(kind, message)| add("Warning", &format!("{kind}: {}", abridged(message, MAX_MESSAGE_LINES / 2))));

    let unit = job.unit;
    let total = job.total_steps.map(|total| format!(" of {total} ({:.0}%)", 100.0 * job.step as f64 / total as f64));
    let stored_age = job.stored_time.map(|time| format!(" ({} ago)", age(time, now))).unwrap_or_default();
    let stored = job.stored_step.map(|step| format!(", and step {step} is in storage{stored_age}"));
    add("Progress", &format!("{unit} {}{}{}", job.step, total.unwrap_or_default(), stored.unwrap_or_default()));
    match &job.resume {
        Some(Resume { round, step, in_place: true, .. }) => {
            add("Resumed", &format!("round {round} at step {step}, in place"))
        }
        Some(Resume { source: ResumeSource::Nothing, lost_steps: 0, .. }) | None => {}
        Some(Resume { round, step, source, why_restarted, .. }) => {
            let source = format!("{source:?}").to_lowercase();
            let why =
                why_restarted.as_ref().map(|why| format!(". It was a restart, because {why}")).unwrap_or_default();
            add("Resumed", &format!("round {round} at step {step}, from {source}{why}"))
        }
    }
    if let Some(speed) = job.steps_a_second {
        let samples = job.samples_a_second.map(|samples| format!(" and {} samples", rounded(samples)));
        add("Speed", &format!("{} {unit}s{} a second", rounded(speed), samples.unwrap_or_default()));
    }
    match job.seconds_left {
        Some(left) => add("Ends", &format!("in about {}", duration(left))),
        None if job.steps_a_second.is_some() && unit == "step" => add("Ends", "unknown: set spec.totalSteps"),
        None => {}
    }
    add("Size", &String::from_iter(job.pools.iter().map(|pool| format!("pool {} {}\n", pool.name, pool.reason))));
    if let Some(goodput) = job.goodput {
        let losses =
            Vec::from_iter(job.losses.iter().map(|(cause, seconds)| format!("{} to {cause}", duration(*seconds))));
        let losses = if losses.is_empty() { String::new() } else { format!(". Lost: {}", losses.join(", ")) };
        add("Goodput", &format!("{}{losses}", percent(goodput)));
    }
    if job.incidents.is_empty() {
        add("Incidents", "none");
        return text;
    }
    let count = incident_count(job);
    let name = &job.name;
    add(
        "Incidents",
        &format!("{count}, and maxRestarts counts {}. `flexor logs {name} --incident N` has more", job.restarts),
    );
    let latest = job.incidents.iter().zip(1..).skip(job.incidents.len().saturating_sub(MAX_SHOWN_INCIDENTS));
    let row = |(it, number): (&Incident, u32)| {
        [
            number.to_string(),
            format!("{} ago", age(it.time.0, now)),
            it.reason.clone(),
            cost(it),
            last_line(&it.message),
        ]
    };
    add("", &table(Vec::from_iter(latest.map(row)).iter().map(|row| &row[..]), &mut Vec::new()));
    text
}

/// An incident in full.
pub fn incident(incident: &Incident) -> String {
    let Incident { time, round, reason, node, message, .. } = incident;
    let node = node.as_ref().map(|node| format!(" on node {node}")).unwrap_or_default();
    escape_controls(&format!("{reason} at {:.0}, in round {round}{node} ({})\n{message}\n", time.0, cost(incident)))
}

/// Each stack, under the ranks that have it.
pub fn stacks(stacks: &[Stack]) -> String {
    let stack = |Stack { ranks, pods, frames, waits }: &Stack| {
        let runs = ranks.chunk_by(|one, next| one.0 + 1 == next.0).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        let more = if pods.len() > 4 { format!(" and {} more", pods.len() - 4) } else { String::new() };
        let noun = if ranks.len() > 1 { "ranks" } else { "rank" };
        let pods = pods[..pods.len().min(4)].join(", ");
        let no_answer =
            frames.is_empty().then(|| "no answer: it holds the GIL, is stopped, or is no Python".to_owned());
        let lines =
            frames.iter().cloned().chain(no_answer).chain(waits.iter().map(|wait| format!("waits for: {wait}")));
        let lines = String::from_iter(lines.map(|line| format!("  {line}\n")));
        format!("{noun} {}, in {pods}{more}\n{lines}", Vec::from_iter(runs).join(", "))
    };
    escape_controls(&Vec::from_iter(stacks.iter().map(stack)).join("\n"))
}

/// `text` with its control characters escaped, except for line breaks and tabs.
pub fn escape_controls(text: &str) -> String {
    let show = |it: char| {
        if it.is_control() && !matches!(it, '\n' | '\t') { it.escape_default().to_string() } else { it.into() }
    };
    text.chars().map(show).collect()
}

/// A length of time in its two largest units.
fn duration(seconds: f64) -> String {
    match seconds as u64 {
        ..10 => format!("{seconds:.1}s"),
        whole @ ..120 => format!("{whole}s"),
        whole @ ..3600 => format!("{}m{}s", whole / 60, whole % 60),
        whole @ ..172_800 => format!("{}h{}m", whole / 3600, whole / 60 % 60),
        whole => format!("{}d{}h", whole / 86_400, whole / 3600 % 24),
    }
}

/// The number of incidents, with a `+` if status may have dropped older ones.
fn incident_count(job: &Summary) -> String {
    format!("{}{}", job.incidents.len(), if job.incidents.len() < MAX_INCIDENTS { "" } else { "+" })
}

fn cost(incident: &Incident) -> String {
    let down = incident.downtime_seconds.map(|seconds| format!("{} down", duration(seconds)));
    let lost = (incident.lost_steps > 0).then(|| format!("{} steps lost", incident.lost_steps));
    let pods = Some(incident.lost_pods.join(" and ")).filter(|pods| !pods.is_empty());
    let lost = lost.map(|lost| pods.map_or(lost.clone(), |pods| format!("{lost} with {pods}")));
    let charge = if incident.charged { "counted" } else { "free" };
    Vec::from_iter(down.into_iter().chain(lost).chain([charge.into()])).join(", ")
}

/// The last line that is not blank. In a traceback that is the exception.
fn last_line(message: &str) -> String {
    format!("{:.80}", message.lines().rfind(|line| !line.trim().is_empty()).unwrap_or_default().trim())
}

fn abridged(message: &str, max_lines: usize) -> String {
    let lines = Vec::from_iter(message.lines());
    if lines.len() <= max_lines {
        message.into()
    } else {
        [&lines[..1], &["..."], &lines[lines.len() + 2 - max_lines..]].concat().join("\n")
    }
}

fn age(time: Timestamp, now: Timestamp) -> String {
    duration(now.duration_since(time).as_secs().max(0) as f64).replace(".0s", "s")
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

/// `number` with three significant digits, or with all digits before the point.
fn rounded(number: f64) -> String {
    format!("{number:.*}", (2.0 - number.log10().floor()).clamp(0.0, 6.0) as usize)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_status_answers_on_one_screen_and_escapes_control_characters() {
        let at = |time: &str| format!("2026-01-01T{time}Z");
        let incident = |time, round, reason, message, charged, lost, down| json!({"time": at(time), "round": round, "reason": reason, "message": message, "charged": charged, "lostSteps": lost, "downtimeSeconds": down});
        let condition = |kind, status, reason, message| json!({"type": kind, "status": status, "reason": reason, "message": message, "lastTransitionTime": at("00:50:00")});
        let job = json!({
            "metadata": {"name": "gpt", "namespace": "team"},
            "spec": {"replicaSpecs": {"worker": {"replicas": 2}}},
            "status": {
                "phase": "Running", "worldSize": 4, "step": 7000, "totalSteps": 20_000, "storedStep": 6500,
                "storedTime": at("00:55:00"),
                "resumes": [{"round": 3, "step": 6000, "source": "Memory", "lostSteps": 0}],
                "goodput": 0.99, "restarts": 1, "firstStepTime": at("00:00:00"),
                "timeline": [{"time": at("01:00:00"), "step": 7000, "workers": 4}],
                "usage": {"stepSeconds": 0.5, "globalBatch": 64},
                "sizing": {"worker": {"replicas": 4, "reason": "grows from 2 to 4"}},
                "conditions": [
                    condition("Running", "True", "Training", "round 3 is running"),
                    condition("PodsReady", "False", "Unschedulable", "3 of 4 pods have joined"),
                ],
                "incidents": [
                    incident("00:20:00", 1, "WorkerFailed", "rank 1 raised:\nValueError: \u{1b}[2J\n", true, 40, 1.0),
                    incident("00:50:00", 2, "PodLost", "pod a died", false, 0, 5.5),
                    incident("00:50:00", 2, "PodLost", "pod b died", false, 0, 5.5),
                ],
            },
        });
        let summary = Summary::of(&serde_json::from_value(job).unwrap());
        let expected = r"team/gpt: Running, since 10m0s ago

Now         round 3 is running
Warning     Unschedulable: 3 of 4 pods have joined
Progress    step 7000 of 20000 (35%), and step 6500 is in storage (5m0s ago)
Resumed     round 3 at step 6000, from memory
Speed       2.00 steps and 128 samples a second
Ends        in about 1h48m
Size        pool worker grows from 2 to 4
Goodput     99.0%. Lost: 21s to WorkerFailed, 9.5s to resizes, suspensions and older incidents, 5.5s to PodLost
Incidents   3, and maxRestarts counts 1. `flexor logs gpt --incident N` has more
            1   40m0s ago   WorkerFailed   1.0s down, 40 steps lost, counted   ValueError: \u{1b}[2J
            2   10m0s ago   PodLost        5.5s down, free                     pod a died
            3   10m0s ago   PodLost        5.5s down, free                     pod b died
";
        assert_eq!(status(&summary, at("01:00:00").parse().unwrap()), expected);
    }
}
