// All the charts, which share an axis, a range and the point that is read, and the marks under the first.

const CHARTS = ["loss", "sources", "learning_rate", "throughput", "grad_norm"];
const FEWEST_STEPS = 4;
const LATEST_STEPS = 500;
const STEPS_AROUND_AN_EVENT = 100;
// The marks of a lane that are closer than this many pixels are drawn as one, which tells of them all.
const MARK_PIXELS = 8;
const MOST_MARKS_TOLD = 4;
// From the lowest to the one on top.
const MARK_TONES = {
  neutral: "start, join or end",
  good: "checkpoint",
  best: "best checkpoint",
  fork: "fork",
  warning: "spike or warning",
  failure: "failure",
};

class Board {
  #charts = CHARTS.map((name) => new Chart(name, (range) => this.zoomTo(range)));
  #jobs = [];
  #chosen = 0;
  #axis = "step";
  // The end of the longest job.
  #extent = 1;
  // Null while all is in view.
  #zoom = null;
  #drawings = 0;
  // Finds the point under a mouse, which may rest while the range moves.
  #findHovered = null;
  pointed = null;

  constructor() {
    for (const chart of this.#charts) [listenToPointers, listenToKeys].forEach((listen) => listen(chart, this));
    for (const type of ["pointerover", "click"]) {
      byId("marks").addEventListener(
        type,
        ({ target }) => (byId("mark-reading").value = target.closest("button")?.ariaLabel ?? ""),
      );
    }
  }

  get isZoomed() {
    return this.#zoom != null;
  }

  get #range() {
    return this.#zoom ?? [0, this.#extent];
  }

  // The steps by which a place on the axis is read: the chosen job's if they reach it, or else the longest.
  #stepsAt(x) {
    const all = this.#jobs.map((job) => job.steps);
    const longest = all.reduce((most, it) => (it.end(this.#axis) > most.end(this.#axis) ? it : most));
    return all[this.#chosen].end(this.#axis) >= x ? all[this.#chosen] : longest;
  }

  show(jobs, chosen, axis) {
    const [before, wasAtTheEnd] = [this.#extent, this.#zoom?.[1] >= this.#extent];
    [this.#jobs, this.#chosen] = [jobs, chosen];
    const end = ({ steps, events }) =>
      Math.max(steps.end(axis), ...events.map((it) => steps.convert(it.step, "step", axis)));
    this.#extent = Math.max(...jobs.map(end)) || 1;
    // A range that reaches the end goes on with the job.
    const follow = (x) =>
      axis === this.#axis
        ? x + (wasAtTheEnd ? this.#extent - before : 0)
        : this.#stepsAt(this.#zoom[1]).convert(x, this.#axis, axis);
    const range = this.#zoom?.map(follow);
    if (axis !== this.#axis) [this.#axis, this.pointed] = [axis, null];
    return this.zoomTo(range);
  }

  // The range is kept within the jobs, and null shows them whole.
  zoomTo(range) {
    const [from, to] = range ?? [0, Infinity];
    const width = Math.max(to - from, this.#narrowest((from + to) / 2));
    const start = Math.max(0, Math.min((from + to - width) / 2, this.#extent - width));
    this.#zoom =
      width < this.#extent ? [start, start + width >= this.#extent * (1 - 1e-12) ? this.#extent : start + width] : null;
    return this.#draw();
  }

  #narrowest(centre) {
    const steps = this.#stepsAt(centre);
    const step = Math.max(FEWEST_STEPS, steps.convert(centre, this.#axis, "step"));
    const [from, to] = [step - FEWEST_STEPS, step].map((it) => steps.convert(it, "step", this.#axis));
    // A long pause nearby must not keep the reader from the steps around it.
    return Math.min(to - from || Infinity, (FEWEST_STEPS * this.#extent) / (steps.end("step") || 1));
  }

  zoomBy(factor, centre = this.pointed ?? (this.#range[0] + this.#range[1]) / 2) {
    const least = this.#narrowest(centre) / (this.#range[1] - this.#range[0]);
    this.zoomTo(this.#range.map((x) => centre + (x - centre) * Math.max(factor, least)));
  }

  panBy(share) {
    this.zoomTo(this.#range.map((x) => x + share * (this.#range[1] - this.#range[0])));
  }

  showLatest() {
    const steps = this.#stepsAt(Infinity);
    this.zoomTo([steps.convert(Math.max(0, steps.end("step") - LATEST_STEPS), "step", this.#axis), this.#extent]);
  }

  async showStep(step) {
    const { steps } = this.#jobs[this.#chosen];
    await this.zoomTo(
      [Math.max(0, step - STEPS_AROUND_AN_EVENT), step + STEPS_AROUND_AN_EVENT].map((it) =>
        steps.convert(it, "step", this.#axis),
      ),
    );
    this.point(steps.convert(step, "step", this.#axis));
    byId("loss").focus();
  }

  async #draw() {
    const [drawing, axis, range] = [++this.#drawings, this.#axis, this.#range];
    byId("charts").ariaBusy = true;
    const spans = await Promise.all(this.#jobs.map(({ steps }) => steps.within(axis, range)));
    if (drawing !== this.#drawings) return;
    this.#jobs.forEach(({ steps }, index) => (steps.inView = spans[index]));
    const isInView = (x) => x >= range[0] && x <= range[1];
    const marks = this.#jobs.flatMap((job, index) => this.#marksOf(job, index)).filter((it) => isInView(it.x));
    const rules = marks.filter((it) => ["failure", "best", "fork"].includes(it.tone));
    const view = { axis, range, rules, isLogarithmic: byId("logarithmic").checked, isSmooth: byId("smooth").checked };
    for (const chart of this.#charts) chart.draw(curvesOf(chart.name, this.#jobs, this.#chosen, view), view);
    // uPlot lays a chart out in a task of its own.
    await null;
    this.#drawMarks(marks, range);
    this.#describeRange(range);
    if (this.#findHovered) this.hover(this.#findHovered);
    else this.point(isInView(this.pointed) ? this.pointed : null);
    byId("charts").ariaBusy = false;
  }

  // All the events of the chosen job, and the forks of the others.
  #marksOf({ run, steps, events }, index) {
    const prefix = this.#jobs.length > 1 ? `${run.name}: ` : "";
    const place = (event) => ({
      ...event,
      label: prefix + event.label,
      x: steps.convert(event.step, "step", this.#axis),
    });
    return events.filter((it) => index === this.#chosen || it.tone === "fork").map(place);
  }

  #describeRange(range) {
    const [brief, exact] = { step: [], tokens: [short], seconds: [duration, (x) => clockTime(x, 2)] }[this.#axis];
    const text = brief && brief(range[0]) !== brief(range[1]) ? brief : (exact ?? ((x) => whole(Math.round(x))));
    byId("range").textContent =
      `${{ step: "Steps", tokens: "Tokens", seconds: "Time" }[this.#axis]} ${text(range[0])} to ${text(range[1])}`;
  }

  // Troubles have a lane of their own, so that no checkpoint hides one.
  #drawMarks(marks, [from, to]) {
    const strip = byId("marks");
    const { offsetLeft, clientWidth } = this.#charts[0].area;
    const tones = Object.keys(MARK_TONES).filter((tone) => marks.some((it) => it.tone === tone));
    const pixel = (mark) => offsetLeft + (clientWidth * (mark.x - from)) / (to - from);
    const place = (together) => {
      const top = together.reduce((one, other) => (tones.indexOf(other.tone) > tones.indexOf(one.tone) ? other : one));
      const button = html("button", `${top.tone} ${isTrouble(top) ? "" : "lower"}`, icon(top.tone));
      const told = [...new Set([top, ...together])]
        .slice(0, MOST_MARKS_TOLD)
        .map((it) => `${it.label} at step ${whole(it.step)}: ${it.text}`);
      button.ariaLabel = button.title = joined(
        ...told,
        together.length > told.length && `${together.length - told.length} more`,
      );
      // The keyboard has the list of events.
      button.tabIndex = -1;
      button.style.left = `${Math.round(pixel(top))}px`;
      return button;
    };
    fill(
      strip,
      [...Map.groupBy(marks, (it) => `${isTrouble(it)} ${Math.round(pixel(it) / MARK_PIXELS)}`).values()].map(place),
    );
    if (![...strip.children].some((button) => button.title === byId("mark-reading").value))
      byId("mark-reading").value = "";
    fill(
      byId("mark-legend"),
      tones.map((tone) => html("span", "", icon(tone), MARK_TONES[tone])),
    );
  }

  hover(find) {
    this.point(find());
    this.#findHovered = find;
  }

  point(x) {
    this.#findHovered = null;
    this.pointed = x ?? null;
    for (const chart of this.#charts) chart.read(this.pointed);
    const spans = x == null ? [] : this.#stepsAt(x).inView;
    const span = spans[bisect(spans, this.#axis, x)];
    byId("position").textContent = span
      ? joined(`step ${whole(span.step)}`, `${short(span.tokens)} tokens`, duration(span.seconds), moment(span.time))
      : "";
  }
}
