// For a report of several jobs: one table of their results, and of the settings in which they differ.

// The sets of data that the runs were evaluated on. Only losses on the same one can be compared.
const digestsOf = (runs) => [
  ...new Set(runs.flatMap((run) => run.evaluations.curves.map((curve) => curve.data_digest))),
];

const RESULTS = [
  ["State", (run) => badge(stateOf(run))],
  ["Steps", (run) => whole(run.status.step)],
  ["Tokens", (run) => short(run.overview.tokens.reduce((sum, it) => sum + it, 0))],
  ["Last loss", ({ steps }) => steps.newest && lossText(steps.newest.loss)],
  ["Best held-out loss", ({ status: { best } }) => best && `${lossText(best.loss)} at step ${whole(best.step)}`],
  [
    "Held-out data",
    (run, digests) => lastEvaluation(run) && `data set ${digests.indexOf(lastEvaluation(run).digest) + 1}`,
  ],
  ["Tokens a second", ({ whole_run }) => short(whole_run.tokens / whole_run.seconds)],
  ["Duration", ({ whole_run }) => duration(whole_run.seconds)],
];

function showComparison({ runs, differences }) {
  const digests = digestsOf(runs);
  const column = (run, index) => {
    const choice = Object.assign(html("input"), {
      type: "radio",
      name: "run",
      value: index,
      defaultChecked: index === 0,
    });
    return html("th", "", html("label", "", choice, swatch(hueOf(index), `dash-${lapOf(index)}`), run.name));
  };
  const row = (title, cells) =>
    html("tr", "", html("th", "", title), ...cells.map((cell) => html("td", "", cell || "–")));
  const heading = html("th", "section", differences.length > 0 ? "Settings that differ" : "No stored setting differs");
  heading.colSpan = runs.length + 1;
  byId("comparison").hidden = false;
  byId("jobs").append(
    html("thead", "", html("tr", "", html("td"), ...runs.map(column))),
    html(
      "tbody",
      "",
      ...RESULTS.map(([title, of]) =>
        row(
          title,
          runs.map((run) => of(run, digests)),
        ),
      ),
    ),
    html("tbody", "settings", html("tr", "", heading), ...differences.map(({ name, values }) => row(name, values))),
  );
}
