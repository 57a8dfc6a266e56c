// The four views. Each gets the address's query and an overview, and returns the page's content.

/** @typedef {(query: Record<string, string>, overview: Answers["jobs"]) => Promise<Child[]>} View */

const PAGE = 50;
const STATES = ["failing", "overdue", "no_node", "running", "waiting", "paused", "ok", "removed"];
/** @type {Record<string, number>} */
const SPANS = { "1m": 60e3, "15m": 900e3, "1h": 3600e3, "24h": 86_400e3, "7d": 604_800e3 };
const MOST_TRACKS = 12;

/** @type {(job: JobStatus, now: string) => string} */
const remarks = (job, now) =>
  [
    job.running && `on ${job.running.node} for ${duration(between(job.running.started_at, now))}`,
    job.paused && [`by ${job.paused.by}`, job.paused.reason].filter(Boolean).join(": "),
    job.waiting > 0 && `${job.waiting} waiting`,
    job.nodes_disagree && "nodes disagree on its schedule",
  ]
    .filter(Boolean)
    .join("; ");

/** @type {(job: JobStatus, now: string) => (Child | Child[])[]} */
const jobRow = (job, now) => [
  [h("a", { class: "wrap", href: link("job", { name: job.name }) }, job.name), job.host && small(`on ${job.host}`)],
  [badge(job.state), small(remarks(job, now))],
  [h("code", { class: "wrap" }, job.schedule), small(job.timezone)],
  strip(job.recent),
  job.last_finished_at ? [relative(job.last_finished_at, now), small(words(job.last_outcome ?? ""))] : "–",
  job.next ? [relative(job.next, now), h("small", {}, absolute(job.next, job.timezone))] : "–",
];

/** @type {(jobs: JobStatus[], now: string) => Element} */
const jobTable = (jobs, now) =>
  h(
    "div",
    { class: "card flush" },
    table(["Job", "State", "Schedule", "Recent", "Last", "Next"], jobs.map((job) => jobRow(job, now)), "No job matches."),
  );

/** @type {View} */
const jobsView = async ({ state, search, offset }, { counts, total, jobs, now }) => {
  const [first, all] = [Number(offset ?? 0), Object.values(counts).reduce((sum, count) => sum + count, 0)];
  /** @type {(name: string) => Element} */
  const stateChip = (name) =>
    chip(link("jobs", { state: name, search }), name === state, words(name), h("b", { class: name }, counts[name] ?? 0));
  /** @type {(label: string, to: number) => Element} */
  const page = (label, to) => chip(link("jobs", { state, search, offset: to }), false, label);
  return [
    h(
      "div",
      { class: "bar" },
      h(
        "div",
        { class: "buttons" },
        chip(link("jobs", { search }), !state, "all", h("b", {}, all)),
        STATES.filter((name) => counts[name] || name === state).map(stateChip),
      ),
      h("input", { class: "last", type: "search", value: search, placeholder: "Search  ( / )", "aria-label": "Search jobs" }),
    ),
    jobTable(jobs, now),
    total > PAGE &&
      h(
        "div",
        { class: "bar" },
        h("span", { class: "faint" }, `${first + 1}–${first + jobs.length} of ${total}`),
        h(
          "div",
          { class: "buttons last" },
          first > 0 && page("Previous", Math.max(0, first - PAGE)),
          first + PAGE < total && page("Next", first + PAGE),
        ),
      ),
  ];
};

/** @type {(row: HistoryRow) => number} */
const took = (row) => between(row.started_at ?? row.finished_at, row.finished_at);

/** @type {(row: HistoryRow) => string} */
const attemptLink = (row) => link("job", { name: row.job, attempt: row.fencing_token });

/** @type {(history: HistoryRow[]) => Element} */
const durationChart = (history) => {
  const rows = history.filter((row) => row.started_at).reverse();
  const [longest, step, tall] = [Math.max(1, ...rows.map(took)), 100 / Math.max(rows.length, 40), 72];
  /** @type {(row: HistoryRow, index: number) => Element} */
  const bar = (row, index) => {
    const height = Math.max(2, (took(row) / longest) * tall);
    const shape = { x: `${100 - (rows.length - index) * step}%`, width: `${step * 0.75}%`, y: tall - height, height, rx: 2 };
    return h(
      "svg:a",
      { href: attemptLink(row), tabindex: -1 },
      h("rect", { class: row.outcome, ...shape }, h("title", {}, `${row.tick}: ${words(row.outcome)}, ${duration(took(row))}`)),
    );
  };
  return h(
    "section",
    { class: "card" },
    h("h2", {}, "Duration", h("small", {}, `The last ${rows.length} attempts; the longest took ${duration(longest)}.`)),
    h(
      "svg",
      { class: "plot", height: tall, role: "img", "aria-label": "How long each attempt took" },
      h("line", { class: "rule", x2: "100%", y1: tall, y2: tall }),
      rows.map(bar),
    ),
  );
};

/** @type {View} */
const jobView = async ({ name = "", attempt }, { can_act: canAct }) => {
  const { now, records, description, upcoming, actions, history } = await api("job", { name });
  const job = records.find((record) => record.running) ?? records[0];
  const attempts = [...(job.running ? [job.running] : []), ...history];
  const shown = attempts.find((row) => (attempt ? row.fencing_token === Number(attempt) : row.fencing_token));
  const output = shown && (await api("output", { name, token: shown.fencing_token })).text;
  /** @type {(time: string) => string} */
  const local = (time) => absolute(time, job.timezone);
  /** @type {(title: string, value: string, ...notes: Child[]) => Element} */
  const fact = (title, value, ...notes) => h("div", { class: "card" }, small(title), h("b", {}, value), notes.map(small));
  /** @type {(row: HistoryRow) => (Child | Child[])[]} */
  const historyRow = (row) => [
    row.fencing_token
      ? h("a", { href: attemptLink(row), "aria-current": row === shown && "true" }, local(row.tick))
      : local(row.tick),
    badge(row.outcome),
    row.attempt ?? "–",
    row.node ?? "–",
    row.started_at ? duration(took(row)) : "–",
    row.exit_code ?? "–",
    small([row.count && `${row.count} ticks`, row.reason, row.requested_by && `asked for by ${row.requested_by}`].filter(Boolean).join("; ")),
    canAct && records.length === 1 && !row.count && actionButton("Rerun", "rerun", name, { "data-tick": row.tick, "data-outcome": row.outcome }),
  ];
  const titles = ["Tick", "Outcome", "Attempt", "Node", "Took", "Exit", "Notes", ""];
  return [
    h(
      "div",
      { class: "bar" },
      h("h1", {}, name),
      badge(job.state),
      h("span", { class: "faint" }, remarks(job, now)),
      canAct &&
        h(
          "div",
          { class: "buttons last" },
          actionButton("Run now", "trigger", name, { class: "primary" }),
          job.paused ? actionButton("Resume", "resume", name) : actionButton("Pause", "pause", name),
          job.running && actionButton("Cancel", "cancel", name),
        ),
    ),
    h(
      "div",
      { class: "facts" },
      fact("Schedule", description, h("code", {}, job.schedule), job.timezone),
      fact("Next", job.next ? relative(job.next, now) : "–", ...upcoming.slice(0, 2).map(local)),
      fact("Last success", job.last_success_at ? relative(job.last_success_at, now) : "never", job.last_success_at && local(job.last_success_at)),
    ),
    h("div", {}, records.length > 1 && jobTable(records, now), history.some((row) => row.started_at) && durationChart(history)),
    h(
      "section",
      { class: "card" },
      h("h2", {}, "Output", shown && small(`Tick ${local(shown.tick)}, attempt ${shown.attempt}, on ${shown.node}`)),
      h("pre", { tabindex: 0, class: !output && "faint" }, output || "Nothing was printed, or it is no longer kept."),
    ),
    h("div", { class: "card flush scroll" }, table(titles, history.map(historyRow), "It has no outcome yet.")),
    actions.length > 0 &&
      h(
        "div",
        { class: "card flush" },
        table(["Asked at", "By", "Action"], actions.map(({ at, by, what }) => [local(at), by, small(what)]), ""),
      ),
  ];
};

/**
 * One node's attempts. Those that would cover each other get tracks of their own.
 * @type {(rows: HistoryRow[], percent: (time: string) => number, rules: () => Element[]) => Element}
 */
const lane = (rows, percent, rules) => {
  /** @type {number[]} */
  const trackEnds = [];
  const spans = rows.map((row) => ({ row, from: percent(row.started_at ?? row.finished_at), to: percent(row.finished_at) }));
  const marks = spans
    .sort((a, b) => a.from - b.from)
    .map(({ row, from, to }) => {
      const free = trackEnds.findIndex((end) => end + 1.2 < from);
      const track = free >= 0 ? free : Math.min(trackEnds.length, MOST_TRACKS - 1);
      trackEnds[track] = Math.max(to, trackEnds[track] ?? 0);
      const y = 18 + track * 13;
      return h(
        "svg:a",
        { href: attemptLink(row), class: row.outcome },
        h("title", {}, `${row.job}: ${words(row.outcome)}, ${duration(took(row))}`),
        h("line", { x1: `${from}%`, x2: `${to}%`, y1: y, y2: y }),
      );
    });
  const height = 24 + Math.max(trackEnds.length, 2) * 13;
  return h("svg", { class: "plot", height }, rules(), h("line", { class: "rule", x2: "100%", y1: height, y2: height }), marks);
};

/** @type {View} */
const timelineView = async ({ span }) => {
  const { now, nodes, attempts, running, complete } = await api("timeline");
  const unfinished = running.flatMap(({ name, running: run }) =>
    run ? [{ ...run, job: name, outcome: "running", finished_at: now, exit_code: null }] : [],
  );
  const all = [...attempts, ...unfinished];
  // Unless one is picked, the shortest span that shows the last few attempts.
  const reach = between(attempts.slice(0, 10).at(-1)?.finished_at ?? now, now);
  const chosen = span ?? Object.keys(SPANS).find((name) => (SPANS[name] ?? 0) > reach) ?? "7d";
  const length = SPANS[chosen] ?? 3600e3;
  const rows = all.filter((row) => between(row.finished_at, now) < length);
  const names = [...new Set([...nodes.filter((node) => node.alive).map((node) => node.name), ...rows.map((row) => row.node)])];
  /** @type {(time: string) => number} */
  const percent = (time) => Math.max(0, 100 - (between(time, now) / length) * 100);
  const quarters = [0, 25, 50, 75, 100];
  const rules = () => quarters.map((at) => h("line", { class: "rule", x1: `${at}%`, x2: `${at}%`, y2: "100%" }));
  const labels = quarters.map((at) =>
    h("text", { x: `${at}%`, y: 18, "text-anchor": "middle" }, at === 100 ? "now" : `−${duration(length * (1 - at / 100))}`),
  );
  return [
    h(
      "div",
      { class: "bar" },
      Object.keys(SPANS).map((name) => chip(link("timeline", { span: name }), name === chosen, name)),
      h("div", { class: "buttons last" }, [...new Set(rows.map((row) => row.outcome))].sort().map(badge)),
    ),
    h(
      "div",
      { class: "card lanes" },
      names.sort().flatMap((name) => [h("b", {}, name), lane(rows.filter((row) => row.node === name), percent, rules)]),
      h("span"),
      h("svg", { class: "plot", height: 22 }, labels),
    ),
    small(`The last 30 attempts of ${complete ? "each job" : "the 100 jobs that were active most recently"}.`),
  ];
};

/** @type {View} */
const nodesView = async (_, { nodes, now }) => {
  const rows = nodes.map((node) => [
    h("b", {}, node.name),
    badge(node.state),
    node.alive ? node.running : "–",
    node.jobs,
    h("code", {}, node.job_list),
    node.version,
    relative(node.started_at, now),
    relative(node.last_seen_at, now),
    small(node.labels.join(", ")),
  ]);
  const titles = ["Node", "State", "Running", "Jobs", "Job list", "Version", "Started", "Seen", "Labels"];
  return [h("div", { class: "card flush" }, table(titles, rows, "No node has been here."))];
};
