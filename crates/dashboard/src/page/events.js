// A run's events, and the list of them.

const MOST_EVENTS_LISTED = 300;

// Each kind of event has a tone, and each tone a shape, so that colour is never the only sign.
const EVENTS = new Map([
  ["join", ["neutral", "Joined"]],
  ["rejoined", ["neutral", "Back"]],
  ["leave", ["neutral", "Left"]],
  ["restarted", ["neutral", "Restarted"]],
  ["evaluated", ["neutral", "Evaluated"]],
  ["stopped", ["neutral", "Stopped"]],
  ["finished", ["neutral", "Finished"]],
  ["recovered", ["neutral", "Loss came back"]],
  ["folder_moved", ["neutral", "Folder moved"]],
  ["checkpoint", ["good", "Checkpoint"]],
  ["best", ["best", "Best checkpoint"]],
  ["forked", ["fork", "Forked"]],
  ["spike", ["warning", "Loss spike"]],
  ["thinned", ["warning", "Checkpoints thinned"]],
  ["low_disk", ["warning", "Disk nearly full"]],
  ["slow", ["warning", "Straggler"]],
  ["stalled", ["warning", "Stalled"]],
  ["waiting", ["warning", "Waiting"]],
  ["skipped", ["warning", "Step skipped"]],
  ["folder_restored", ["warning", "Folder made again"]],
  ["metrics_missing", ["warning", "Metrics missing"]],
  ["rewound", ["warning", "Went back"]],
  ["loss", ["failure", "Rank lost"]],
  ["coordinator_lost", ["failure", "Coordinator lost"]],
  ["set_aside", ["failure", "Set aside"]],
  ["disconnected", ["failure", "Disconnected"]],
  ["checkpoint_failed", ["failure", "Not saved"]],
  ["diverged", ["failure", "Diverged"]],
  ["failed", ["failure", "Failed"]],
]);
const SHAPES = {
  neutral: "M-3.5,0a3.5,3.5 0 1 0 7,0a3.5,3.5 0 1 0 -7,0",
  good: "M0,-5.5l5.5,5.5l-5.5,5.5l-5.5,-5.5z",
  best: "M0,-7l2.1,4.6l4.9,0.5l-3.7,3.4l1.1,5l-4.4,-2.6l-4.4,2.6l1.1,-5l-3.7,-3.4l4.9,-0.5z",
  fork: "M-6,-6h3.5l2.5,4l2.5,-4h3.5l-4.5,7v5h-3v-5z",
  warning: "M-4,-4h8v8h-8z",
  failure: "M0,-6.5l6.5,11.5h-13z",
};

function icon(tone) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("class", `icon ${tone}`);
  svg.setAttribute("viewBox", "-7 -7 14 14");
  svg.setAttribute("aria-hidden", true);
  path.setAttribute("d", SHAPES[tone]);
  svg.append(path);
  return svg;
}

const isTrouble = (event) => event.tone === "failure" || event.tone === "warning";

// Steps that are skipped in a row make one event. Their records are left to events.jsonl.
function joinSkips(skips) {
  const rows = [];
  for (const skip of skips) {
    const before = rows.at(-1)?.step === skip.step - 1 ? rows.pop().count : 0;
    rows.push({ ...skip, count: before + skip.count, reason: skip.reason.split(". ")[0] });
  }
  return rows;
}

// The newest first. The spikes and the best checkpoint count as events too.
function eventsOf({ events, steps, status: { best } }) {
  const spike = ({ step, time, loss, level }) => ({
    event: "spike",
    step,
    time,
    reason: `the loss rose to ${lossText(loss)}, from about ${short(level)}`,
  });
  const all = [
    ...Object.values({ ...events, skipped: joinSkips(events.skipped ?? []) }).flat(),
    ...steps.spikes.map(spike),
  ];
  if (best) {
    const time = events.checkpoint?.findLast((saved) => saved.step === best.step)?.time;
    all.push({
      event: "best",
      step: best.step,
      time,
      reason: `checkpoint-${best.step} has the lowest held-out loss, ${lossText(best.loss)}`,
    });
  }
  const describe = (event) => {
    const [tone, label] = EVENTS.get(event.event) ?? ["neutral", event.event];
    return {
      count: 1,
      ...event,
      tone,
      label,
      text: event.reason + (event.count > 1 ? `; and ${whole(event.count - 1)} more` : ""),
    };
  };
  return all.map(describe).sort((a, b) => (b.time ?? 0) - (a.time ?? 0));
}

// A quarantine and the job's own failure follow from others, which are counted already.
function countFailures({ status }, events) {
  const causes = events.filter((it) => it.tone === "failure" && it.event !== "set_aside" && it.event !== "failed");
  return causes.reduce((sum, it) => sum + it.count, 0) || Number(status.state === "failed");
}

class EventList {
  #list = byId("events");
  #newer = byId("newer-events");
  #shownUntil = 0;

  // While somebody reads the list, it stands still, and a button counts what is new.
  show(events, hasSteps, isAskedFor) {
    const [troubles, checkpoints] = [byId("troubles").checked, byId("checkpoints").checked];
    const wanted = events.filter((it) =>
      troubles ? isTrouble(it) : it.event !== "best" && (checkpoints || it.event !== "checkpoint"),
    );
    const isRead = this.#list.scrollTop > 0 || this.#list.matches(":hover, :focus-within");
    const waiting = isRead && !isAskedFor ? wanted.filter((it) => it.time > this.#shownUntil).length : 0;
    this.#newer.textContent = `Show ${whole(waiting)} new`;
    this.#newer.classList.toggle("unseen", waiting === 0);
    if (isRead && !isAskedFor) return;
    this.#shownUntil = events[0]?.time ?? 0;
    this.#list.scrollTop = 0;
    const rows = wanted.slice(0, MOST_EVENTS_LISTED).map((event) => this.#row(event, hasSteps));
    const note = rows.length === 0 ? "None" : wanted.length > rows.length && "events.jsonl has the rest";
    fill(this.#list, note ? [...rows, html("li", "", html("p", "quiet", note))] : rows);
  }

  #row(event, hasSteps) {
    const step = html("button", "link", `step ${whole(event.step)}`);
    step.dataset.step = event.step;
    step.title = "Zoom to this step";
    const when = html("span", "quiet", hasSteps && step, html("time", "", moment(event.time)));
    return html("li", "", html("b", "", icon(event.tone), event.label), when, html("p", "", event.text));
  }
}
