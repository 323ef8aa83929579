// One chart: uPlot draws the curves, and the legend under them gives their numbers.

const AXIS_WIDTH = 62;
const RIGHT_PADDING = 22;
const DIGIT_WIDTH = 7;
// A longer legend leaves out the steps that its numbers are of.
const MOST_ENTRIES = 6;
// A longer curve of evaluations has no dots.
const MOST_DOTS = 120;
const TIME_TICKS = [
  0.001, 0.01, 0.1, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 21600, 43200,
].concat([1, 2, 5, 10, 20, 50, 100, 1000].map((days) => days * 86400));
const WHOLE_TICKS = Array.from({ length: 17 }, (_, power) => [1, 2, 5].map((it) => it * 10 ** power)).flat();

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);
const colour = (hue, opacity = 1) => `oklch(${themed("--shade")} ${hue} / ${opacity})`;

// With as many digits as tell the ticks apart.
function tickLabels(ticks, axis) {
  const gap = ticks[1] - ticks[0];
  if (axis === "seconds")
    return ticks.map((it) => (gap >= 86400 ? `${it / 86400} d` : clockTime(it, gap < 0.1 ? 3 : gap < 1 ? 1 : 0)));
  const labels = ticks.map(short);
  if (!axis)
    return new Set(labels).size === labels.length ? labels : ticks.map((it) => String(Number(it.toPrecision(7))));
  return ticks.at(-1) < 1e4 || gap < ticks.at(-1) / 1000 ? ticks.map(whole) : labels;
}

function fits(plot, tick, label) {
  const { min, max } = plot.scales.x;
  return (
    ((max - tick) / (max - min)) * (plot.width - AXIS_WIDTH - RIGHT_PADDING) + RIGHT_PADDING >=
    (label.length * DIGIT_WIDTH) / 2
  );
}

class Chart {
  #plot;
  #layout;
  #view = {};
  #legend;
  #text;
  #cursor = html("div", "cursor");
  curves = [];

  constructor(name, onSelect) {
    this.name = name;
    this.onSelect = onSelect;
    this.element = byId(name);
    this.#legend = byId(`${name}-legend`);
    this.#text = name === "loss" || name === "sources" ? lossText : short;
    // Only the chart that has the keyboard speaks its numbers.
    this.element.addEventListener("focus", () => (this.#legend.ariaLive = "polite"));
    this.element.addEventListener("blur", () => (this.#legend.ariaLive = "off"));
  }

  // `view` has the `axis`, its `range`, whether it `isLogarithmic`, and the `rules` to draw upright.
  draw(curves, view) {
    const isLogarithmic = view.isLogarithmic && !["learning_rate", "throughput"].includes(this.name);
    this.#view = { ...view, isLogarithmic };
    this.curves = curves;
    this.element.parentElement.hidden = curves.length === 0;
    if (curves.length === 0) return;
    const layout = JSON.stringify([view.axis, themed("--shade"), curves.map(({ points, label, ...look }) => look)]);
    if (layout !== this.#layout) this.#build(layout);
    const table = ({ points: all, hasBand }) => {
      const points = all.slice(...indicesIn(all, "x", view.range));
      const column = (index) => points.map(({ values }) => this.#warp(values[index] ?? values[0]));
      return [
        points.map((point) => point.x),
        ...(hasBand ? [1, 2] : []).map(column),
        points.map((point) => this.#warp(point.y)),
      ];
    };
    this.#plot.batch(() => {
      this.#plot.setSize({ width: this.element.clientWidth, height: this.element.clientHeight });
      this.#plot.setData(uPlot.join(curves.map(table)));
    });
  }

  #warp(value) {
    return value == null || !this.#view.isLogarithmic ? value : value > 0 ? Math.log10(value) : null;
  }

  #build(layout) {
    const { axis } = this.#view;
    const [series, bands] = [[{}], []];
    for (const { hue, dash, hasBand, isEvaluation, isFaint } of this.curves) {
      if (hasBand) {
        bands.push({ series: [series.length + 1, series.length], fill: colour(hue, 0.16) });
        series.push(...[0, 1].map(() => ({ stroke: colour(hue, 0.35), width: 0.75, points: { show: false } })));
      }
      const hasFewPoints = (plot, index) =>
        plot.data[index].filter((it) => it != null).length <= (isEvaluation ? MOST_DOTS : plot.width / 16);
      const stroke = colour(hue, isFaint ? 0.5 : 1);
      series.push({
        stroke,
        width: isEvaluation ? 1.75 : 1.25,
        dash,
        points: { show: hasFewPoints, size: isEvaluation ? 7 : 4, fill: stroke },
      });
    }
    const look = {
      stroke: themed("--quiet"),
      font: "11px system-ui, sans-serif",
      ticks: { show: false },
      grid: { stroke: themed("--rule"), width: 1 },
    };
    this.#layout = layout;
    this.#plot?.destroy();
    this.#plot = new uPlot(
      {
        width: this.element.clientWidth,
        height: this.element.clientHeight,
        padding: [8, RIGHT_PADDING, 0, 0],
        series,
        bands,
        legend: { show: false },
        cursor: {
          x: false,
          y: false,
          points: { show: false },
          drag: { setScale: false, dist: 4 },
          bind: { dblclick: () => null },
        },
        scales: {
          x: { time: false, range: () => this.#view.range },
          y: { range: (_, least, greatest) => this.#valueRange(least, greatest) },
        },
        axes: [
          {
            ...look,
            size: 24,
            space: 110,
            incrs: axis === "seconds" ? TIME_TICKS : WHOLE_TICKS,
            values: (plot, ticks) =>
              tickLabels(ticks, axis).map((label, index) => (fits(plot, ticks[index], label) ? label : "")),
          },
          {
            ...look,
            size: AXIS_WIDTH,
            filter: (_, ticks) => ticks,
            splits: (...given) => this.#valueTicks(...given),
            values: (_, ticks) => tickLabels(ticks.map((it) => (this.#view.isLogarithmic ? 10 ** it : it))),
          },
        ],
        hooks: { drawAxes: [(plot) => this.#drawRules(plot)], setSelect: [(plot) => this.#select(plot)] },
      },
      series.map(() => []),
      this.element,
    );
    this.#plot.over.append(this.#cursor);
  }

  #valueRange(least, greatest) {
    if (least == null) return [0, 1];
    const isFromZero = !this.#view.isLogarithmic && this.#text === short && least >= 0;
    const padding = (greatest - (isFromZero ? 0 : least) || Math.abs(greatest) || 1) * 0.06;
    return [isFromZero ? 0 : least - padding, greatest + padding];
  }

  // On a logarithmic axis, each evenly spaced tick moves to a round number nearby.
  #valueTicks(_plot, _axis, from, to, gap) {
    const first = Math.ceil(from / gap);
    const even = Array.from({ length: Math.floor(to / gap) - first + 1 }, (_, index) => (first + index) * gap || 0);
    if (!this.#view.isLogarithmic) return even;
    const digits = Math.min(7, Math.max(1, Math.ceil(0.3 - Math.log10(gap))));
    return even.map((it) => Math.log10((10 ** it).toPrecision(digits))).filter((it) => it >= from && it <= to);
  }

  #drawRules({ ctx, bbox }) {
    ctx.save();
    ctx.lineWidth = devicePixelRatio;
    ctx.setLineDash([3 * devicePixelRatio, 3 * devicePixelRatio]);
    for (const { x, tone } of this.#view.rules) {
      const at = Math.round(this.#plot?.valToPos(x, "x", true)) + 0.5;
      ctx.strokeStyle = themed(`--${tone}`);
      ctx.stroke(new Path2D(`M${at},${bbox.top}v${bbox.height}`));
    }
    ctx.restore();
  }

  #select(plot) {
    const { left, width } = plot.select;
    plot.setSelect({ width: 0, height: 0 }, false);
    if (width > 0) this.onSelect([left, left + width].map((it) => plot.posToVal(it, "x")));
  }

  // The part within the axes.
  get area() {
    return this.#plot.over;
  }

  // On the axis, whether or not there is a point.
  xOf({ clientX }) {
    const { left, width } = this.area.getBoundingClientRect();
    const [from, to] = this.#view.range;
    return from + (to - from) * Math.min(1, Math.max(0, (clientX - left) / width));
  }

  // Of the point that is meant: an evaluation's dot within `reach` pixels, or else the nearest along the axis.
  pointNear(pointer, reach) {
    const { left, top } = this.area.getBoundingClientRect();
    const x = this.xOf(pointer);
    const around = ({ points }) => points.slice(...indicesIn(points, "x", [x, x]));
    const distance = (point) =>
      Math.hypot(
        left + this.#plot.valToPos(point.x, "x") - pointer.clientX,
        top + this.#plot.valToPos(this.#warp(point.y), "y") - pointer.clientY,
      );
    const dots = this.curves
      .filter((it) => it.isEvaluation)
      .flatMap(around)
      .filter((dot) => distance(dot) <= reach);
    const points = dots.length > 0 ? dots : this.curves.flatMap(around);
    const [from, to] = this.#view.range;
    return (
      points.filter((it) => it.x >= from && it.x <= to).sort((a, b) => Math.abs(a.x - x) - Math.abs(b.x - x))[0]?.x ?? x
    );
  }

  // Those of all its points in view, in order. A range within one span has its own end in their place.
  get xs() {
    const [from, to] = this.#view.range;
    const xs = this.#plot.data[0].filter((x) => x >= from && x <= to);
    return xs.length > 0 ? xs : [to];
  }

  // With no `x`, it gives the last numbers in view.
  read(x) {
    if (this.curves.length === 0) return;
    const [from, to] = this.#view.range;
    this.#cursor.hidden = x == null;
    this.#cursor.style.left = `${(100 * (x - from)) / (to - from)}%`;
    const entry = (curve) => {
      const point =
        x == null
          ? (curve.points.findLast((it) => it.x >= from && it.x <= to) ?? pointAt(curve, to))
          : pointAt(curve, x);
      const shape = `${curve.isEvaluation ? "dot" : ""} dash-${DASHES.indexOf(curve.dash)}`;
      const value = html("b", "", point ? this.#text(point.values[0]) : "–");
      return html(
        "li",
        "",
        html("p", "", swatch(curve.hue, shape), `${curve.label} `, value),
        html("p", "quiet", point && describePoint(point)),
      );
    };
    this.#legend.classList.toggle("long", this.curves.length > MOST_ENTRIES);
    fill(this.#legend, this.curves.map(entry));
  }
}
