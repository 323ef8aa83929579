// Elements, numbers and times. Strings become text nodes, never markup.

const byId = (id) => document.getElementById(id);
const isLive = document.documentElement.dataset.mode === "live";

function html(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.filter((child) => child));
  return element;
}

// Leaves alone what has not changed, and with it the reader's selection, focus and place.
function fill(parent, children) {
  const old = new Map([...parent.children].map((child) => [child.outerHTML, child]));
  const wanted = children.map((child) => {
    const same = old.get(child.outerHTML);
    old.delete(child.outerHTML);
    return same ?? child;
  });
  const kept = new Set(wanted);
  for (const child of [...parent.children]) if (!kept.has(child)) child.remove();
  wanted.forEach(
    (child, index) => child === parent.children[index] || parent.insertBefore(child, parent.children[index] ?? null),
  );
}

function meter(tone, share) {
  const bar = html("div", tone);
  bar.style.width = `${(100 * Math.min(1, share || 0)).toFixed(1)}%`;
  return html("div", "meter", bar);
}

const WHOLE = new Intl.NumberFormat("en");
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });
const MOMENTS = {
  second: new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" }),
  minute: new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" }),
};

const whole = (number) => WHOLE.format(number);
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`);
const joined = (...parts) => parts.filter((part) => part).join(" · ");
const moment = (seconds, unit = "second") =>
  seconds != null && Math.abs(seconds) < 1e12 ? MOMENTS[unit].format(seconds * 1000) : "–";

function short(number) {
  if (!Number.isFinite(number)) return "–";
  const size = Math.abs(number);
  const isExtreme = size >= 1e15 || (size > 0 && size < 0.01);
  return isExtreme ? Number(number.toPrecision(4)).toExponential() : COMPACT.format(number);
}

// With the digits of the progress line.
const lossText = (loss) =>
  loss == null ? "not finite" : Math.abs(loss) >= 0.01 && Math.abs(loss) < 1000 ? loss.toFixed(4) : short(loss);

function flops(number) {
  if (!(number > 0 && number < Infinity)) return "–";
  const [size, prefix] = [
    [1e15, "P"],
    [1e12, "T"],
    [1e9, "G"],
  ].find(([size]) => number >= size) ?? [1e6, "M"];
  return `${Number((number / size).toPrecision(3))} ${prefix}`;
}

// In whole seconds at most, for what counts up or down.
function roughly(seconds) {
  const part = (size, limit) => Math.floor(Math.max(0, seconds) / size) % limit;
  if (seconds < 60) return `${part(1, 60)} s`;
  if (seconds < 3600) return `${part(60, 60)} min ${part(1, 60)} s`;
  if (seconds < 86400) return `${part(3600, 24)} h ${part(60, 60)} min`;
  return `${whole(Math.floor(seconds / 86400))} d ${part(3600, 24)} h`;
}

function duration(seconds) {
  if (seconds === 0) return "0 s";
  if (seconds < 0.9995) return `${Number((seconds * 1000).toPrecision(3))} ms`;
  return seconds < 59.95 ? `${Number(seconds.toPrecision(3))} s` : roughly(seconds);
}

// Such as 6:56:07, or 0:00:01.25 with two `decimals`.
function clockTime(seconds, decimals) {
  const [rest, fraction] = seconds.toFixed(decimals).split(".");
  const two = (number) => String(Math.floor(number) % 60).padStart(2, "0");
  return `${Math.floor(rest / 3600)}:${two(rest / 60)}:${two(rest)}${fraction ? `.${fraction}` : ""}`;
}

// The colour of a run, or of a source. The style sheet chooses its lightness for the theme.
const HUES = [258, 50, 155, 330, 200, 20, 110, 295];
const hueOf = (index) => HUES[index % HUES.length];
// When the colours come round again, the lines are dashed in another way.
const DASHES = [[], [7, 4], [2, 3], [10, 3, 2, 3]];
const lapOf = (index) => Math.floor(index / HUES.length) % DASHES.length;

function swatch(hue, shape = "") {
  const element = html("span", `swatch ${shape}`);
  element.style.setProperty("--hue", hue);
  return element;
}
