// The hosts, with each rank's time for a step and its GPU's sensors.

const deviceOf = (rank) => rank.device_name ?? (rank.device === "cpu" ? "CPU" : rank.device);
const gibibytes = (bytes) => (bytes / 2 ** 30).toFixed(1);
const needsLooking = (rank) => rank.straggler || rank.gpu?.throttled_by;

// A column is shown if any rank of the host has a value for it.
const SENSORS = [
  ["Load", (gpu) => gpu.utilization != null && percent(gpu.utilization)],
  [
    "GiB",
    (gpu) =>
      gpu.memory_total_bytes != null && `${gibibytes(gpu.memory_used_bytes)}/${gibibytes(gpu.memory_total_bytes)}`,
  ],
  ["°C", (gpu) => gpu.temperature_celsius != null && String(gpu.temperature_celsius)],
  [
    "Watts",
    (gpu) =>
      [gpu.power_watts, gpu.power_limit_watts]
        .filter((it) => it != null)
        .map(Math.round)
        .join("/"),
  ],
  ["MHz", (gpu) => gpu.clock_mhz != null && String(gpu.clock_mhz)],
];

function rankRow(rank, sensors, slowest) {
  const isTimed = rank.step_seconds != null;
  const time = html(
    "td",
    "pace",
    isTimed ? duration(rank.step_seconds) : "–",
    isTimed && meter("", rank.step_seconds / slowest),
  );
  const readings = sensors.map(([, read]) => html("td", "", read(rank.gpu ?? {}) || "–"));
  const row = html(
    "tr",
    `rank ${needsLooking(rank) ? "warning" : "active"}`,
    html("th", "", String(rank.rank)),
    time,
    ...readings,
  );
  row.title = `${rank.device}, process ${rank.pid ?? "not started"}`;
  return row;
}

function verdictOn({ rank, straggler, gpu }) {
  const cause = gpu?.throttled_by && `throttled by ${gpu.throttled_by}`;
  return html(
    "p",
    "verdict warning",
    straggler ? `Straggling: rank ${rank}${cause ? `, ${cause}` : ""}` : `Rank ${rank} is ${cause}`,
  );
}

function hostCard(host, ranks, slowest) {
  const { machine } = ranks[0];
  const name = html("h3", "", host, machine && machine !== host && html("span", "quiet", machine));
  const devices = html("p", "quiet", [...new Set(ranks.map(deviceOf))].join(", "));
  const sensors = SENSORS.filter(([, read]) => ranks.some((rank) => read(rank.gpu ?? {})));
  const head = html(
    "tr",
    "quiet",
    ...["Rank", "Step time", ...sensors.map(([title]) => title)].map((title) => html("th", "", title)),
  );
  const table = html("table", "", head, ...ranks.map((rank) => rankRow(rank, sensors, slowest)));
  return html(
    "div",
    sensors.length > 0 ? "host large" : "host",
    html("div", "title", name, devices),
    table,
    ...ranks.filter(needsLooking).map(verdictOn),
  );
}

function idleCard({ host, is_reachable }) {
  const [tone, why] = is_reachable ? ["neutral", "Has no rank"] : ["failure", "Does not answer"];
  return html("div", `host idle ${tone}`, html("h3", "", host), html("p", "verdict", why));
}

// Hosts in trouble come first, since a large cluster has to be scrolled.
function showHosts({ status: { ranks, idle_hosts = [] } }, isCurrent) {
  const slowest = ranks.reduce((most, rank) => Math.max(most, rank.step_seconds ?? 0), 0);
  const hosts = new Map([...ranks.filter(needsLooking), ...ranks].map((rank) => [rank.host, []]));
  for (const rank of ranks) hosts.get(rank.host).push(rank);
  const cards = [...idle_hosts.map(idleCard), ...[...hosts].map(([host, own]) => hostCard(host, own, slowest))];
  byId("hosts-note").textContent = isCurrent ? "" : "as last seen";
  fill(byId("hosts"), cards.length > 0 ? cards : [html("p", "quiet", "No ranks")]);
}
