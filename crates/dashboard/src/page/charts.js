
// The charts. A span of steps has [mean, least, greatest] of each quantity, or null: the mean is
// drawn as a curve and the extremes as a band around it.

const MARGIN = { left: 50, right: 16, top: 8, bottom: 20 };
// A longer series has a curve alone.
const MOST_DOTS = 60;

const middle = (span) => (span.first + span.last) / 2;

function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * ([1, 2, 5].find((factor) => factor * power >= least) ?? 10);
}

function multiples(step, from, to) {
  const first = Math.ceil(from / step - 1e-9);
  const count = Math.floor(to / step + 1e-9) - first + 1;
  return Array.from({ length: Math.min(count, 50) }, (_, index) => (first + index) * step || 0);
}

function scale(from, to, start, end, warp = (value) => value) {
  return (value) => start + ((warp(value) - warp(from)) / (warp(to) - warp(from))) * (end - start);
}

function stepAxis(element, [from, to]) {
  const width = element.clientWidth;
  const step = Math.max(1, roundStep((to - from) / Math.max(2, width / 110)));
  const at = scale(from, to, MARGIN.left, width - MARGIN.right);
  const label = (tick) => (step < to / 1000 || to < 10000 ? whole(tick) : short(tick));
  return { at, label, ticks: multiples(step, from, to) };
}

function valueAxis(element, values, { fromZero, logarithmic }) {
  const [bottom, room] = [element.clientHeight - MARGIN.bottom, element.clientHeight / 42];
  const positive = values.filter((value) => value > 0);
  if (logarithmic && positive.length > 0) {
    const [from, to] = [Math.min(...positive) / 1.05, Math.max(...positive) * 1.05];
    const at = scale(from, to, bottom, MARGIN.top, (value) => Math.log10(Math.max(value, from)));
    const decades = Math.log10(to / from);
    const powers = multiples(Math.ceil(decades / room), Math.floor(Math.log10(from)), Math.log10(to));
    const round = powers.flatMap((power) => (decades < 2.5 ? [1, 2, 5] : [1]).map((it) => it * 10 ** power));
    const ticks = decades < 1 ? multiples(roundStep((to - from) / room), from, to) : round;
    return { at, ticks: ticks.filter((tick) => tick >= from && tick <= to) };
  }
  const [least, greatest] = [Math.min(...values, fromZero ? 0 : Infinity), Math.max(...values)];
  const padding = (greatest - least || Math.abs(greatest) || 1) * 0.05;
  const [from, to] = [least === 0 ? 0 : least - padding, greatest + padding];
  const ticks = multiples(roundStep((to - from) / (room + 1)), from, to);
  return { at: scale(from, to, bottom, MARGIN.top), ticks };
}

// The stretches in which a quantity has values. A skipped step leaves a gap.
function stretches(spans, key) {
  const all = [[]];
  for (const span of spans) span[key] ? all.at(-1).push(span) : all.push([]);
  return all.filter((stretch) => stretch.length > 0);
}

function plot(spans, key, tone, x, y) {
  const point = (index) => (span) => `${x.at(middle(span)).toFixed(1)},${y.at(span[key][index]).toFixed(1)}`;
  const parts = stretches(spans, key);
  const curve = parts.map((part) => `M${part.map(point(0)).join("L")}`);
  const band = parts.map((part) => `M${[...part.map(point(2)), ...part.map(point(1)).reverse()].join("L")}z`);
  const hasDots = (part) => part.length === 1 || (tone === "evaluation" && spans.length <= MOST_DOTS);
  const dot = (span) =>
    svg("circle", { class: `dot ${tone}`, cx: x.at(middle(span)), cy: y.at(span[key][0]), r: 3 });
  return [
    svg("path", { class: `band ${tone}`, d: band.join("") }),
    svg("path", { class: `curve ${tone}`, d: curve.join("") }),
    ...parts.filter(hasDots).flat().map(dot),
  ];
}

function frame(element, x, y) {
  const [right, bottom] = [element.clientWidth - MARGIN.right, element.clientHeight];
  const level = (tick) => [
    svg("line", { class: "grid", x1: MARGIN.left, x2: right, y1: y.at(tick), y2: y.at(tick) }),
    svg("text", { x: MARGIN.left - 7, y: y.at(tick) + 4, "text-anchor": "end" }, short(tick)),
  ];
  const step = (tick) => svg("text", { x: x.at(tick), y: bottom - 4, "text-anchor": "middle" }, x.label(tick));
  return [...y.ticks.flatMap(level), ...x.ticks.map(step)];
}

function upright(element, className, x) {
  return svg("line", { class: className, x1: x, x2: x, y1: MARGIN.top, y2: element.clientHeight - MARGIN.bottom });
}

function drawChart(key, { spans, range, events }, { evaluations = [], ...options }) {
  const element = byId(key);
  const values = [...spans, ...evaluations].flatMap((span) => span[key] ?? []);
  if (values.length === 0) {
    const centre = { x: "50%", y: "50%", "text-anchor": "middle" };
    return element.replaceChildren(svg("text", centre, "Nothing to show yet"));
  }
  const [x, y] = [stepAxis(element, range), valueAxis(element, values, options)];
  const failures = events.filter((event) => event.tone === "failure");
  element.replaceChildren(
    ...frame(element, x, y),
    ...[...new Set(failures.map((event) => Math.round(x.at(event.step))))].map((at) =>
      upright(element, "incident failure", at + 0.5),
    ),
    ...plot(spans, key, "active", x, y),
    ...plot(evaluations, key, "evaluation", x, y),
  );
}

// Troubles have a lane of their own, so that no checkpoint hides one.
function drawTimeline({ range, events }) {
  const element = byId("timeline");
  const x = stepAxis(element, range);
  const lane = (y) =>
    svg("line", { class: "grid", x1: MARGIN.left, x2: element.clientWidth - MARGIN.right, y1: y, y2: y });
  const place = (event) => {
    const title = svg("title", {}, `${event.label} at step ${whole(event.step)}: ${event.text}`);
    return mark(event.tone, x.at(event.step), isTrouble(event) ? 11 : 28, title);
  };
  const layers = ["good", "neutral", "warning", "failure"];
  const marks = layers.flatMap((tone) => events.filter((event) => event.tone === tone).map(place));
  element.replaceChildren(lane(11), lane(28), ...marks);
}

function spanUnder(pointer, { spans, range }) {
  const { left, width } = pointer.currentTarget.getBoundingClientRect();
  const step = scale(left + MARGIN.left, left + width - MARGIN.right, ...range)(pointer.clientX);
  return spans.find((span) => span.last + 0.5 > step) ?? spans.at(-1);
}

// Marks one span on a chart and gives its numbers, or with no span takes the mark away.
function drawCursor(key, span, { range }) {
  const element = byId(key);
  element.querySelector(".cursor")?.remove();
  byId(`${key}-reading`).value = span ? describeSpan(span, key) : "";
  if (span) element.append(upright(element, "cursor", stepAxis(element, range).at(middle(span))));
}

function describeSpan(span, key) {
  const [mean, least, greatest] = span[key] ?? [];
  const value = least === greatest ? short(mean) : `${short(mean)} (${short(least)} to ${short(greatest)})`;
  if (key !== "loss") return value;
  const steps = span.first === span.last ? `step ${whole(span.last)}` : `steps ${whole(span.first)}–${whole(span.last)}`;
  return `${value} at ${steps}${span.skipped ? `, ${whole(span.skipped)} skipped` : ""} · ${moment(span.time)}`;
}
