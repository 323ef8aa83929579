// Fills the page from its data, and keeps it up to date.

let data = JSON.parse(byId("data").textContent);
// Why the coordinator's last answer is the last.
let silence = null;
const connection = new Connection();
const board = new Board();
const eventList = new EventList();
const steps = data.runs.map(
  (_, run) =>
    new Steps((revision, level, index) =>
      isLive ? connection.tile(revision, level, index) : unpackTile(run, level, index),
    ),
);

const choice = (name) => document.querySelector(`input[name=${name}]:checked`)?.value;

// `isAskedFor` lets the list of events change under the reader.
function show(isAskedFor) {
  const chosen = Number(choice("run") ?? 0);
  const run = data.runs[chosen];
  const isCutOff = silence != null && isUnderWay(run.status);
  showHeader(data, run, isCutOff && silence);
  // The tab's title is all that is seen of a hidden page.
  if (document.hidden && isLive && isUnderWay(run.status)) return;
  const jobs = data.runs.map((run, index) => ({ run, steps: steps[index], events: eventsOf(run) }));
  const isCurrent = isLive && isUnderWay(run.status) && !isCutOff;
  showTiles(run, jobs[chosen].events, isCurrent ? data.time : null);
  showTimeSpent(run);
  showHosts(run, isCurrent);
  eventList.show(jobs[chosen].events, hasSteps(run), isAskedFor);
  for (const note of document.querySelectorAll(".chosen")) note.textContent = jobs.length > 1 ? run.name : "";
  byId("charts").hidden = !data.runs.some((it) => it.steps.count > 0 || it.status.last_step > 0);
  if (!byId("charts").hidden) board.show(jobs, chosen, choice("axis"));
}

function take(answer) {
  [data, silence] = [answer, null];
  data.runs.forEach((run, index) => steps[index].update(run));
  if (isLive && !isUnderWay(data.runs[0].status)) steps[0].keepLastTiles();
  show(false);
}

const CLICKS = {
  "zoom-in": () => board.zoomBy(1 / 2),
  "zoom-out": () => board.zoomBy(2),
  "zoom-latest": () => board.showLatest(),
  "zoom-all": () => board.zoomTo(null),
  "newer-events": () => show(true),
  events: ({ target }) => target.dataset.step && board.showStep(Number(target.dataset.step)),
};
for (const [id, action] of Object.entries(CLICKS)) byId(id).addEventListener("click", action);
addEventListener("change", ({ target }) => show(!target.closest("#charts")));
addEventListener("resize", () => show(false));
document.addEventListener("visibilitychange", () => show(false));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => show(false));

if (data.runs.length > 1) showComparison(data);
byId("tiles").hidden = data.runs.length > 1;
take(data);
if (isLive) {
  connection.follow(take, (why) => {
    silence = why;
    show(false);
  });
}
