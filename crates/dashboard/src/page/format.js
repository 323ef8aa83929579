// Elements and numbers. Strings become text nodes, never markup.

const byId = (id) => document.getElementById(id);

function html(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children.filter((child) => child != null));
  return element;
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const WHOLE = new Intl.NumberFormat("en");
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });
const MOMENT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

const whole = (number) => WHOLE.format(number);
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const moment = (seconds) => (Math.abs(seconds) < 1e12 ? MOMENT.format(seconds * 1000) : "–");

function short(number) {
  if (number == null) return "–";
  const size = Math.abs(number);
  const isExtreme = size >= 1e15 || (size > 0 && size < 0.01);
  return isExtreme ? Number(number.toPrecision(3)).toExponential() : COMPACT.format(number);
}

function flops(number) {
  if (number == null) return "–";
  const [size, prefix] = [[1e15, "P"], [1e12, "T"], [1e9, "G"]].find(([size]) => number >= size) ?? [1e6, "M"];
  return `${Number((number / size).toPrecision(3))} ${prefix}`;
}

function duration(seconds) {
  if (seconds < 0.9995) return `${Number((seconds * 1000).toPrecision(3))} ms`;
  if (seconds < 60) return `${Number(seconds.toPrecision(3))} s`;
  const part = (size, limit) => Math.floor(seconds / size) % limit;
  if (seconds < 3600) return `${part(60, 60)} min ${part(1, 60)} s`;
  if (seconds < 86400) return `${part(3600, 24)} h ${part(60, 60)} min`;
  return `${whole(Math.floor(seconds / 86400))} d ${part(3600, 24)} h`;
}

// Each kind of event has a tone, and each tone a shape, so that colour is never the only sign.
const EVENTS = new Map([
  ["join", ["neutral", "Joined"]],
  ["leave", ["neutral", "Left"]],
  ["stopped", ["neutral", "Stopped"]],
  ["finished", ["neutral", "Finished"]],
  ["checkpoint", ["good", "Checkpoint"]],
  ["recovered", ["neutral", "Loss came back"]],
  ["forked", ["good", "Forked"]],
  ["thinned", ["warning", "Checkpoints thinned"]],
  ["low_disk", ["warning", "Disk nearly full"]],
  ["slow", ["warning", "Straggler"]],
  ["waiting", ["warning", "Waiting"]],
  ["skipped", ["warning", "Step skipped"]],
  ["folder_moved", ["neutral", "Folder moved"]],
  ["folder_restored", ["warning", "Folder made again"]],
  ["metrics_missing", ["warning", "Metrics missing"]],
  ["rewound", ["warning", "Went back"]],
  ["loss", ["failure", "Rank lost"]],
  ["set_aside", ["failure", "Set aside"]],
  ["disconnected", ["failure", "Disconnected"]],
  ["checkpoint_failed", ["failure", "Not saved"]],
  ["diverged", ["failure", "Diverged"]],
  ["failed", ["failure", "Failed"]],
]);
const SHAPES = {
  active: "M-6,-1h12v2h-12z",
  evaluation: "M-3.5,0a3.5,3.5 0 1 0 7,0a3.5,3.5 0 1 0 -7,0",
  neutral: "M-3.5,0a3.5,3.5 0 1 0 7,0a3.5,3.5 0 1 0 -7,0",
  good: "M0,-5.5l5.5,5.5l-5.5,5.5l-5.5,-5.5z",
  warning: "M-4,-4h8v8h-8z",
  failure: "M0,-6.5l6.5,11.5h-13z",
};

function mark(tone, x, y, ...children) {
  const attributes = { class: `mark ${tone}`, d: SHAPES[tone], transform: `translate(${x},${y})` };
  return svg("path", attributes, ...children);
}

const icon = (tone) => svg("svg", { "aria-hidden": true }, mark(tone, 7, 7));
const isTrouble = (event) => event.tone === "failure" || event.tone === "warning";
