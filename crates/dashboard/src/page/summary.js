// The top of the page: the state, the figures, and where the time has gone.

const ACTIVITIES = ["training", "evaluating", "saving", "recovering", "starting"];
const STATE_TONES = {
  running: "active",
  evaluating: "active",
  saving: "active",
  finished: "good",
  waiting: "warning",
  stalled: "warning",
  unknown: "warning",
  recovering: "warning",
  failed: "failure",
};

const isUnderWay = ({ state }) => ["starting", "running", "waiting"].includes(state);
// A job of `coord run` has ranks and events, but no steps.
const hasSteps = ({ status }) => status.restarts == null;

function stateOf(run) {
  const { state, activity, step } = run.status;
  const word = state === "running" && activity && activity !== "training" ? activity : state;
  return {
    text: word === "stopped" && hasSteps(run) ? `stopped at step ${whole(step)}` : word,
    tone: STATE_TONES[word] ?? "neutral",
  };
}

const evaluationName = (curve) =>
  ({ false: "held-out", true: "on training data" })[curve.has_training_data] ?? "in evaluation";

// Of the curve that goes furthest, and among those the first, which is the job's own.
function lastEvaluation({ evaluations }) {
  const ends = evaluations.curves
    .filter((curve) => curve.source == null)
    .map((curve) => [curve, ...curve.points.at(-1)]);
  const [curve, step, loss] = ends.sort((a, b) => b[1] - a[1])[0] ?? [];
  return curve && { name: evaluationName(curve), step, loss, digest: curve.data_digest };
}

function badge({ text, tone }) {
  return html("span", `badge ${tone}`, text);
}

// `silence` is why the live page has had no answer from a job that was under way.
function showHeader({ time, runs }, run, silence) {
  const { error, waiting_for, activity, stepped_at, ranks } = run.status;
  const state = silence ? { text: "no answer", tone: "failure" } : stateOf(run);
  const isComparison = runs.length > 1;
  const name = isComparison ? counted(runs.length, "job") : run.name;
  document.title = isComparison ? runs.map((it) => it.name).join(", ") : joined(state.text, name);
  byId("name").textContent = name;
  fill(byId("state"), isComparison ? [] : [badge(state)]);
  byId("updated").textContent = `${isLive ? "Updated" : "Report of"} ${moment(time)}`;
  const notices = [
    [
      "failure",
      silence &&
        `${silence} The last answer came at ${moment(time)}, and all below is of that time. The coordinator may have died or hung, or your connection to it: “coord status” tells which.`,
    ],
    ["failure", error && `Failed: ${error}`],
    ["warning", !silence && waiting_for && `Waiting: ${waiting_for}`],
    [
      "warning",
      !silence &&
        activity === "stalled" &&
        `Stalled: no step has ended since ${moment(stepped_at)}. A rank or a host may be hung.`,
    ],
    [
      "neutral",
      state.text === "starting" &&
        (ranks.length > 0
          ? "The ranks are starting."
          : "The launch is preparing its data and its hosts. Making shards of a large corpus takes a while."),
    ],
    [
      "neutral",
      isLive &&
        (silence || !isUnderWay(run.status)) &&
        run.steps.top_level > 0 &&
        "Without its coordinator, this page can zoom only as far as it has loaded. “coord report” has every step.",
    ],
    [
      "warning",
      !silence &&
        activity === "unknown" &&
        `The status has not been renewed since ${moment(run.status.updated_at)}. The job may well be training: see whether its disk is full.`,
    ],
    ...run.damage.map((damage) => ["warning", damage]),
  ];
  const prefix = isComparison ? `${run.name}: ` : "";
  fill(
    byId("notices"),
    notices.filter(([, text]) => text).map(([tone, text]) => html("p", `notice ${tone}`, prefix + text)),
  );
}

function tile(title, value, ...notes) {
  return html(
    "div",
    "card",
    html("p", "quiet", title),
    html("strong", "", value),
    ...notes.map((note) => note && html("div", "quiet", note)),
  );
}

const ofPeak = (share) => share > 0 && `${percent(share)} of peak`;

function presentTiles({ status }, now) {
  const { activity, seconds_left: left, stepped_at } = status;
  const speed = activity === "training" ? status.speed : null;
  return [
    tile("Tokens a second", short(speed?.tokens_per_second), speed && `${duration(speed.step_seconds)} a step`),
    tile("Model FLOP/s", flops(speed?.model_flops_per_second), ofPeak(speed?.mfu)),
    tile("Time left", left == null ? "–" : roughly(left), left != null && `ends ${moment(now + left, "minute")}`),
    tile(
      "Last step",
      stepped_at == null ? "–" : `${roughly(now - stepped_at)} ago`,
      stepped_at != null && moment(stepped_at),
    ),
  ];
}

function wholeRunTiles({ whole_run: { seconds, tokens, model_flops, seconds_at_peak, began_at, ended_at } }) {
  return [
    tile("Tokens a second", short(tokens / seconds), "over the whole run"),
    tile("Model FLOP/s", flops(model_flops / seconds), ofPeak(seconds_at_peak / seconds)),
    tile("Duration", duration(seconds), "over all launches"),
    tile("Began", moment(began_at, "minute"), `until ${moment(ended_at, "minute")}`),
  ];
}

// `now` is null unless the job is under way, and answers.
function trainingTiles(run, now) {
  const { status, steps, events } = run;
  const saved = events.checkpoint?.at(-1);
  const evaluation = lastEvaluation(run);
  return [
    tile(
      "Step",
      whole(status.step),
      status.last_step > 0 && `of ${whole(status.last_step)}`,
      status.last_step > 0 && meter("active", status.step / status.last_step),
    ),
    tile(
      "Loss",
      steps.newest ? lossText(steps.newest.loss) : "–",
      evaluation && `${evaluation.name} ${lossText(evaluation.loss)} at step ${whole(evaluation.step)}`,
    ),
    ...(now == null ? wholeRunTiles(run) : presentTiles(run, now)),
    tile("Last checkpoint", saved ? whole(saved.step) : "none", saved && moment(saved.time)),
  ];
}

function showTiles(run, events, now) {
  const { ranks, restarts } = run.status;
  const hosts = new Set(ranks.map((rank) => rank.host)).size;
  const own = hasSteps(run)
    ? trainingTiles(run, now)
    : [tile("Restarts", whole(restarts)), tile("Began", moment(run.whole_run.began_at))];
  fill(byId("tiles"), [
    ...own,
    tile("Ranks", whole(ranks.length), `${counted(hosts, "host")}, ${counted(countFailures(run, events), "failure")}`),
  ]);
}

function showTimeSpent({ status: { time_spent: spent } }) {
  const total = spent ? ACTIVITIES.reduce((sum, it) => sum + spent[it], 0) : 0;
  byId("time").hidden = !total;
  if (!total) return;
  const bar = (activity) => {
    const part = html("div", activity);
    part.style.width = `${((100 * spent[activity]) / total).toFixed(2)}%`;
    return part;
  };
  const share = (activity) =>
    html(
      "span",
      activity,
      html("span", "swatch square"),
      `${activity} `,
      html("b", "", percent(spent[activity] / total)),
      html("span", "quiet", ` ${duration(spent[activity])}`),
    );
  fill(byId("time-bar"), ACTIVITIES.map(bar));
  fill(byId("time-shares"), ACTIVITIES.map(share));
}
