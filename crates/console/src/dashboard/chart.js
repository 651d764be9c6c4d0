// A job's timeline: its size and its speed, with its checkpoints and incidents, on one axis of time.

const WIDTH = 1000;
const LEFT = 48;
const RIGHT = 988;
const BAND = 84;
const GAP = 36;

function shape(name, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.append(...children);
  return node;
}

export function figure(number) {
  return number.toLocaleString("en", number < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });
}

/** `stretches` are [from, to, value], with no gaps. */
function band(title, top, stretches, x) {
  const maximum = Math.max(...stretches.map(([, , value]) => value)) || 1;
  const y = (value) => top + BAND * (1 - value / maximum);
  const edge = stretches.map(([from, to, value]) => `L${x(from)},${y(value)}H${x(to)}`).join("");
  return [
    shape("text", { x: LEFT, y: top - 8 }, title),
    ...[0, maximum].flatMap((value) => [
      shape("line", { class: "rule", x1: LEFT, x2: RIGHT, y1: y(value), y2: y(value) }),
      shape("text", { x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" }, figure(value)),
    ]),
    shape("path", { class: "area", d: `M${LEFT},${y(0)}${edge}V${y(0)}` }),
  ];
}

export function timeline(job) {
  const samples = job.timeline.map((sample) => ({ ...sample, time: Date.parse(sample.time) }));
  const last = samples.at(-1);
  const hasEnded = ["Succeeded", "Failed"].includes(job.phase);
  const begin = samples[0].time;
  const end = Math.max(hasEnded ? last.time : Date.now(), begin + 1000);
  const x = (time) => LEFT + ((RIGHT - LEFT) * (Math.min(Math.max(time, begin), end) - begin)) / (end - begin);

  const pairs = samples.map((sample, index) => [sample, samples[index + 1]]);
  const sizes = pairs.map(([one, next]) => [one.time, next?.time ?? end, one.workers]);
  // Times are whole seconds, so the steps of a short stretch give no rate.
  let speed = 0;
  const speeds = pairs.map(([one, next]) => {
    if (!next) return [one.time, end, job.stepsASecond ?? 0];
    if (next.time - one.time >= 3000) speed = Math.max(0, (1000 * (next.step - one.step)) / (next.time - one.time));
    return [one.time, next.time, one.workers ? speed : 0];
  });

  const first = GAP;
  const second = 2 * GAP + BAND;
  const bottom = second + BAND;
  const checkpoints = pairs.filter(([one, next]) => next?.storedStep !== undefined && next.storedStep !== one.storedStep);
  const form = end - begin > 864e5 ? { dateStyle: "short", timeStyle: "short" } : { timeStyle: "medium" };
  const label = (share, anchor) => {
    const time = begin + share * (end - begin);
    return shape("text", { x: x(time), y: bottom + 34, "text-anchor": anchor }, new Date(time).toLocaleString([], form));
  };
  return shape(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${bottom + 40}`, role: "img", "aria-label": "workers and speed over time" },
    ...band("workers", first, sizes, x),
    ...band(`${job.unit}s a second`, second, speeds, x),
    shape("text", { class: "incident", x: RIGHT - 170, y: 12, "text-anchor": "end" }, "│ incident"),
    shape("text", { class: "checkpoint", x: RIGHT, y: 12, "text-anchor": "end" }, "● checkpoint in storage"),
    ...checkpoints.map(([, { time, storedStep }]) =>
      shape("circle", { class: "checkpoint", cx: x(time), cy: bottom + 11, r: 4 }, shape("title", {}, `step ${storedStep}`)),
    ),
    ...job.incidents.map(({ time, reason }) => {
      const at = x(Date.parse(time));
      return shape("line", { class: "incident", x1: at, x2: at, y1: first, y2: bottom }, shape("title", {}, reason));
    }),
    label(0, "start"),
    label(0.5, "middle"),
    label(1, "end"),
  );
}
