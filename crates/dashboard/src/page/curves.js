// What each chart draws. A curve's point has its `x`, the steps from `first` to `step` that it stands
// for, and `values`: its value, or a mean with the least and the greatest. The line goes through `y`.

const HELD_OUT_HUE = 330;
// A smoothed point is the mean of those within this share of the range on either side.
const SMOOTHING = 0.015;
// With more jobs, the evaluations of all but the chosen one are faint too.
const MOST_JOBS_IN_FULL_COLOUR = 4;
const TITLES = {
  loss: "Training loss",
  learning_rate: "Learning rate",
  throughput: "Tokens a second",
  grad_norm: "Gradient norm",
};

// Near the ends the window narrows on both sides, so that a falling curve is not bent.
function smoothed(points) {
  return points.map((point, index) => {
    const reach = Math.min(Math.round(SMOOTHING * points.length), index, points.length - 1 - index);
    const around = points.slice(index - reach, index + reach + 1).filter((it) => it.y != null);
    return { ...point, y: point.y == null ? null : around.reduce((sum, it) => sum + it.y, 0) / around.length };
  });
}

function curveName(curve, followsJobsName) {
  const kind = evaluationName(curve);
  if (curve.source != null) return kind === "held-out" ? curve.source : `${curve.source}, ${kind}`;
  if (followsJobsName) return kind;
  return kind === "held-out" ? "Held-out loss" : `Loss ${kind}`;
}

// Each of `jobs` has a `run`, its `steps` and its `events`. Only the chosen job shows its extremes.
function curvesOf(chart, jobs, chosen, { axis, isSmooth }) {
  const isComparison = jobs.length > 1;
  const sources = [...new Set(jobs.flatMap(({ run }) => run.evaluations.curves.map((curve) => curve.source)))].filter(
    (it) => it != null,
  );
  const digests = digestsOf(jobs.map((job) => job.run));

  function ofSteps({ run, steps }, index) {
    const points = steps.inView.map((span) => ({
      x: span[axis],
      y: span[chart][0],
      first: span.first,
      step: span.step,
      skipped: span.skipped,
      values: span[chart],
    }));
    const label = !isComparison ? TITLES[chart] : chart === "loss" ? `${run.name}: training` : run.name;
    return {
      label,
      hue: hueOf(index),
      dash: DASHES[lapOf(index)],
      hasBand: index === chosen,
      isFaint: index !== chosen,
      points: isSmooth && chart !== "learning_rate" ? smoothed(points) : points,
    };
  }

  function ofEvaluations({ run, steps }, index, curve) {
    const set = digests.indexOf(curve.data_digest);
    const source = sources.indexOf(curve.source);
    return {
      label: `${isComparison ? `${run.name}: ` : ""}${curveName(curve, isComparison)}${digests.length > 1 ? ` (data set ${set + 1})` : ""}`,
      hue: isComparison ? hueOf(index) : source < 0 ? HELD_OUT_HUE : hueOf(source + 1),
      dash: DASHES[(isComparison ? (source < 0 ? lapOf(index) : source) : set) % DASHES.length],
      isEvaluation: true,
      isFaint: index !== chosen && jobs.length > MOST_JOBS_IN_FULL_COLOUR,
      points: curve.points.map(([step, loss]) => ({
        x: steps.convert(step, "step", axis),
        y: loss,
        first: step,
        step,
        values: [loss],
      })),
    };
  }

  const isWanted = (curve) => chart === (curve.source == null ? "loss" : "sources");
  const evaluations = jobs.flatMap((job, index) =>
    job.run.evaluations.curves.filter(isWanted).map((curve) => ofEvaluations(job, index, curve)),
  );
  return chart === "sources" ? evaluations : [...jobs.map(ofSteps), ...evaluations];
}

// The point that stands for `x`: the span that holds it, or the last evaluation before it.
function pointAt({ points, isEvaluation }, x) {
  const index = bisect(points, "x", x);
  return isEvaluation && points[index]?.x !== x ? points[index - 1] : points[index];
}

function describePoint({ first, step, skipped, values: [value, least, greatest] }) {
  const skips = skipped > 0 ? `, ${whole(skipped)} skipped` : "";
  if (first === step) return `at step ${whole(step)}${skips && ", skipped"}`;
  const range = value == null || least === greatest ? "" : `, ${short(least)} to ${short(greatest)}`;
  return `mean of steps ${whole(first)}–${whole(step)}${range}${skips}`;
}
