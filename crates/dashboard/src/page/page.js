
// Fills the page from its data, and on the live page keeps asking for more.

const POLL_MILLISECONDS = 2000;
const PATIENCE_MILLISECONDS = 30000;
const MOST_EVENTS_LISTED = 300;
const CHARTS = ["loss", "learning_rate", "throughput", "grad_norm"];
const STATE_TONES = { running: "active", finished: "good", waiting: "warning", failed: "failure" };

const isLive = document.documentElement.dataset.mode === "live";
let job = JSON.parse(byId("data").textContent);
let isCutOff = false;
// What the coordinator answered in place of the data.
let complaint = "";
// What the charts show, and the span under the pointer.
let shown, pointedAt;

// Leaves alone what has not changed, and with it the reader's selection.
function fill(id, children) {
  const element = byId(id);
  const isSame = (child, index) => child.isEqualNode(element.children[index]);
  if (children.length !== element.children.length || !children.every(isSame)) {
    element.replaceChildren(...children);
  }
}

function meter(tone, share) {
  const bar = html("div", tone);
  bar.style.width = `${100 * Math.min(1, share || 0)}%`;
  return html("div", "meter", bar);
}

function allEvents() {
  const describe = (event) => {
    const [tone, label] = EVENTS.get(event.event) ?? ["neutral", event.event];
    const others = event.count > 1 ? `; and ${whole(event.count - 1)} more` : "";
    return { ...event, tone, label, text: event.reason + others };
  };
  return Object.values(job.events).flat().map(describe).sort((a, b) => b.time - a.time);
}

function showHeader() {
  const { state, error, waiting_for } = job.status;
  document.title = `${job.name} · ${state}`;
  byId("name").textContent = job.name;
  byId("state").textContent = isCutOff ? "no answer" : state;
  byId("state").className = (!isCutOff && STATE_TONES[state]) || "neutral";
  byId("updated").textContent = `${isLive ? "Updated" : "Report of"} ${moment(job.time)}`;
  const silence = "The coordinator has ended or cannot be reached. “coord report” shows a job after its end.";
  const notices = [
    ["neutral", isCutOff && (complaint || silence)],
    ["failure", error && `Failed: ${error}`],
    ["warning", waiting_for && `Waiting: ${waiting_for}`],
    ...job.damage.map((damage) => ["warning", damage]),
  ];
  fill("notices", notices.filter(([, text]) => text).map(([tone, text]) => html("p", `notice ${tone}`, text)));
}

function tile(title, value, note) {
  return html("div", "card", html("p", "quiet", title), html("strong", "", value), html("div", "quiet", note));
}

function trainingTiles() {
  const { status, speed, steps, evaluations } = job;
  const [last, evaluated] = [steps.latest.at(-1), evaluations.latest.at(-1)?.loss];
  const saved = job.events.checkpoint?.at(-1);
  const left = status.state === "running" && speed && (status.last_step - status.step) * speed.step_seconds;
  const progress = html("div", "", `of ${whole(status.last_step)}`, meter("active", status.step / status.last_step));
  return [
    tile("Step", whole(status.step), status.last_step > 0 ? progress : ""),
    tile("Loss", last && !last.loss ? "not finite" : short(last?.loss[0]), evaluated && `${short(evaluated[0])} in evaluation`),
    tile("Tokens a second", short(speed?.tokens_per_second), `${short(steps.tokens)} in all`),
    tile("Model FLOP/s", flops(speed?.model_flops_per_second), speed?.mfu != null ? `${Math.round(100 * speed.mfu)}% of peak` : ""),
    tile("Step time", speed ? duration(speed.step_seconds) : "–", left > 0 ? `${duration(left)} left` : ""),
    tile("Last checkpoint", saved ? whole(saved.step) : "none", saved && `${duration(Math.max(0, job.time - saved.time))} ago`),
  ];
}

function showTiles(trains, events) {
  const { ranks } = job.status;
  const hosts = new Set(ranks.map((rank) => rank.host)).size;
  const failures = events.filter((event) => event.tone === "failure").reduce((sum, it) => sum + it.count, 0);
  const note = `${counted(hosts, "host")}, ${counted(failures, "failure")}`;
  fill("tiles", [...(trains ? trainingTiles() : []), tile("Ranks", whole(ranks.length), note)]);
}

function showCharts(events) {
  const isLatest = byId("latest").checked;
  const spans = isLatest ? job.steps.latest : job.steps.whole;
  const from = isLatest && spans.length > 0 ? spans[0].first - 1 : 0;
  const to = Math.max(from + 1, spans.at(-1)?.last ?? 0, ...events.map((event) => event.step));
  const evaluations = job.evaluations[isLatest ? "latest" : "whole"].filter((it) => it.first >= from && it.last <= to);
  const logarithmic = byId("logarithmic").checked;
  shown = { spans, range: [from, to], events: events.filter((event) => event.step >= from) };
  drawChart("loss", shown, { evaluations, logarithmic });
  drawChart("learning_rate", shown, { fromZero: true });
  drawChart("throughput", shown, { fromZero: true });
  drawChart("grad_norm", shown, { fromZero: true, logarithmic });
  drawTimeline(shown);
  point(pointedAt);
  const keys = [
    ["active", spans[0]?.last > spans[0]?.first ? `mean and range of ${whole(spans[0].last - spans[0].first + 1)} steps` : "training"],
    ...(evaluations.length > 0 ? [["evaluation", "evaluation"]] : []),
    ["failure", "failure"],
    ["warning", "warning"],
    ["good", "checkpoint"],
    ["neutral", "join or leave"],
  ];
  fill("legend", keys.map(([tone, text]) => html("span", "", icon(tone), text)));
}

function point(span) {
  pointedAt = span;
  for (const key of CHARTS) drawCursor(key, span, shown);
}

const deviceOf = (rank) => rank.device_name ?? (rank.device === "cpu" ? "CPU" : rank.device);

function rankCell(rank, slowest) {
  const isTimed = rank.step_seconds != null;
  const cell = html(
    "div",
    `rank ${rank.straggler ? "warning" : "active"}`,
    html("b", "", String(rank.rank)),
    isTimed ? duration(rank.step_seconds) : null,
    isTimed ? meter("", rank.step_seconds / slowest) : null,
  );
  cell.title = `Rank ${rank.rank} on ${deviceOf(rank)}\n${rank.device}, process ${rank.pid ?? "not started"}`;
  return cell;
}

function hostCard(host, ranks, slowest) {
  const { machine } = ranks[0];
  const name = html("h3", "", host, machine && machine !== host ? html("span", "quiet", machine) : null);
  const devices = html("p", "quiet", [...new Set(ranks.map(deviceOf))].join(", "));
  const stragglers = ranks.filter((rank) => rank.straggler).map((rank) => rank.rank);
  const warning = stragglers.length > 0 ? html("p", "verdict warning", `Straggling: rank ${stragglers.join(", ")}`) : null;
  const cells = html("div", "ranks", ...ranks.map((rank) => rankCell(rank, slowest)));
  return html("div", ranks.length > 4 ? "host large" : "host", html("div", "title", name, devices), cells, warning);
}

function idleCard({ host, is_reachable }) {
  const [tone, why] = is_reachable ? ["neutral", "Has no rank"] : ["failure", "Does not answer"];
  return html("div", `host idle ${tone}`, html("h3", "", host), html("p", "verdict", why));
}

// Hosts in trouble come first, since a large cluster has to be scrolled.
function showHosts() {
  const { ranks, idle_hosts = [] } = job.status;
  const slowest = ranks.reduce((most, rank) => Math.max(most, rank.step_seconds ?? 0), 0);
  const hosts = new Map([...ranks.filter((rank) => rank.straggler), ...ranks].map((rank) => [rank.host, []]));
  for (const rank of ranks) hosts.get(rank.host).push(rank);
  const cards = [...idle_hosts.map(idleCard), ...[...hosts].map(([host, own]) => hostCard(host, own, slowest))];
  fill("hosts", cards.length > 0 ? cards : [html("p", "quiet", "No ranks yet")]);
}

function showEvents(trains, events) {
  const wanted = byId("troubles").checked ? events.filter(isTrouble) : events;
  const item = (event) => {
    const when = html("span", "quiet", trains ? `step ${whole(event.step)}` : moment(event.time));
    const row = html("li", "", html("b", "", icon(event.tone), event.label), html("p", "", event.text), when);
    row.title = moment(event.time);
    return row;
  };
  const items = wanted.slice(0, MOST_EVENTS_LISTED).map(item);
  const note = items.length === 0 ? "None" : wanted.length > items.length && "events.jsonl has the rest";
  fill("events", note ? [...items, html("li", "", html("p", "quiet", note))] : items);
}

function show() {
  const events = allEvents();
  // A job that runs another program has ranks and events, but no steps.
  const trains = job.status.last_step > 0 || job.steps.whole.length > 0;
  showHeader();
  showTiles(trains, events);
  byId("training").hidden = !trains;
  if (trains) showCharts(events);
  showHosts();
  showEvents(trains, events);
}

async function poll() {
  if (!document.hidden) {
    try {
      const answer = await fetch("data.json", { signal: AbortSignal.timeout(PATIENCE_MILLISECONDS) });
      if (answer.ok) [job, isCutOff] = [await answer.json(), false];
      else [complaint, isCutOff] = [await answer.text(), true];
    } catch {
      [complaint, isCutOff] = ["", true];
    }
  }
  setTimeout(poll, POLL_MILLISECONDS);
  if (!document.hidden) show();
}

for (const key of CHARTS) {
  byId(key).addEventListener("pointermove", (pointer) => point(spanUnder(pointer, shown)));
  byId(key).addEventListener("pointerleave", () => point(undefined));
}
addEventListener("change", show);
addEventListener("resize", show);
show();
if (isLive) setTimeout(poll, POLL_MILLISECONDS);
