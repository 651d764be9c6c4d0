// Shows the jobs, or the one that the address names after #. A job's messages are always inserted as text.

import { figure, timeline } from "./chart.js";

const REFRESH_MS = 3000;
const NONE = "–";
const key = new URLSearchParams(location.search).get("key");
let latestLog = null;

function tag(name, properties, ...children) {
  const node = Object.assign(document.createElement(name), properties);
  node.append(...children.filter((child) => child !== null && child !== false));
  return node;
}

const section = (title, ...children) => tag("section", {}, tag("h2", {}, title), ...children);
const text = (words) => tag("pre", {}, words);
const maybe = (value, show) => (value === null || value === undefined ? NONE : show(value));
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const clock = (time) => new Date(time).toLocaleString([], { dateStyle: "short", timeStyle: "medium" });
const phase = (job) => tag("span", { className: job.phase }, job.phase);
const progress = (job) => figure(job.step) + (job.totalSteps ? ` of ${figure(job.totalSteps)}` : "");

function span(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${figure(seconds / size)} ${unit}`;
}

function table(headings, rows) {
  const row = (cell) => (cells) => tag("tr", {}, ...cells.map((content) => tag(cell, {}, content)));
  return tag("table", {}, row("th")(headings), ...rows.map(row("td")));
}

async function read(path) {
  const response = await fetch(path, { headers: { Authorization: `Bearer ${key}` } }).catch(() => {
    throw new Error("flexor has stopped serving this page, which shows what it last knew");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

function list(jobs) {
  const row = (job) => [
    tag("a", { href: `#${job.namespace}/${job.name}` }, job.name),
    job.namespace,
    phase(job),
    job.workers,
    progress(job),
    maybe(job.stepsASecond, (speed) => `${figure(speed)}/s`),
    maybe(job.secondsLeft, span),
    maybe(job.goodput, percent),
    job.incidents.length,
    job.warnings.map(([kind]) => kind).join(", "),
  ];
  const headings = ["Job", "Namespace", "Phase", "Workers", "Step", "Speed", "Left", "Goodput", "Incidents", "Warnings"];
  return [section("Jobs", jobs.length ? table(headings, jobs.map(row)) : "There are none here. -A shows all namespaces.")];
}

function detail(job, log) {
  const facts = {
    Workers: job.workers,
    [job.unit === "step" ? "Step" : "Shards"]: progress(job),
    Speed: maybe(job.stepsASecond, (speed) => `${figure(speed)}/s`),
    Left: maybe(job.secondsLeft, span),
    Goodput: maybe(job.goodput, percent),
    "In storage": maybe(job.storedStep, (step) => `step ${figure(step)}`),
  };
  const fact = ([name, value]) => tag("div", {}, tag("dt", {}, name), tag("dd", {}, value));
  const loss = ([cause, seconds]) => [cause, span(seconds), tag("meter", { max: job.losses[0][1], value: seconds })];
  const incident = (it) => [clock(it.time), it.reason, maybe(it.downtimeSeconds, span), it.lostSteps, text(it.message)];
  const sizes = job.pools.flatMap((pool) => [
    ["now", pool.name, pool.replicas, pool.reason],
    ...pool.decisions.toReversed().map((it) => [clock(it.time), pool.name, it.replicas, it.reason]),
  ]);
  const incidents = job.incidents.toReversed().map(incident);
  return [
    tag("h1", {}, `${job.name} `, phase(job), tag("small", {}, ` in ${job.namespace}`)),
    text(job.activity),
    ...job.warnings.map(([kind, message]) => Object.assign(section(kind, text(message)), { className: "warning" })),
    tag("section", {}, tag("dl", {}, ...Object.entries(facts).map(fact))),
    job.timeline.length > 0 && section("Timeline", timeline(job)),
    job.losses.length > 0 && section("Where the lost time went", table(["Cause", "Time", ""], job.losses.map(loss))),
    section("Incidents", incidents.length ? table(["When", "Kind", "Down", "Steps lost", "What"], incidents) : "None."),
    section("Why this size", table(["When", "Pool", "Pods", "It"], sizes)),
    section("Log", log),
  ].filter(Boolean);
}

// The element fills itself in: a dead node's log takes 10 s to fail, which must not hold up the rest of the page.
function logOf(path) {
  if (latestLog?.path !== path) latestLog = { path, element: text("Reading the log…"), request: null };
  const log = latestLog;
  const lines = (entries) => entries.map(([pod, line]) => `[${pod}] ${line}`).join("\n");
  log.request ??= read(`${path}/log`)
    .then(lines, (error) => error.message)
    .then((words) => {
      if (getSelection().isCollapsed) log.element.textContent = words;
      log.request = null;
    });
  return log.element;
}

async function refresh() {
  const chosen = location.hash.slice(1);
  try {
    const path = `jobs/${chosen.split("/").map(encodeURIComponent).join("/")}`;
    const answer = await read(chosen ? path : "jobs");
    // The user may have opened another job meanwhile, or may be copying a traceback.
    if (chosen !== location.hash.slice(1) || !getSelection().isCollapsed) return;
    document.querySelector("main").replaceChildren(...(chosen ? detail(answer, logOf(path)) : list(answer)));
    document.title = chosen ? `${chosen} · Flexor` : "Flexor";
    document.querySelector("#trouble").textContent = "";
  } catch (error) {
    document.querySelector("#trouble").textContent = error.message;
  }
}

addEventListener("hashchange", () => {
  getSelection().removeAllRanges();
  refresh();
});

async function keepFresh() {
  if (!document.hidden) await refresh();
  setTimeout(keepFresh, REFRESH_MS);
}

keepFresh();
