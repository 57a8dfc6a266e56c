// Signing in, following the address, refreshing, and acting.

const REFRESH_MILLIS = 1000;
/** @type {Record<string, View>} */
const VIEWS = { jobs: jobsView, job: jobView, timeline: timelineView, nodes: nodesView };
/** The question, what follows from a yes, and the words for having done it. @type {Record<string, string[]>} */
const ACTIONS = {
  trigger: ["Run JOB now?", "This is a tick of its own, dated now. To repeat a past one, use Rerun.", "Triggered."],
  rerun: ["Run this tick of JOB again?", "It keeps its original idempotency key.", "Asked for a rerun."],
  pause: ["Pause JOB?", "No tick starts until it is resumed. A running attempt goes on.", "Paused."],
  resume: ["Resume JOB?", "Its ticks start again.", "Resumed."],
  cancel: ["Cancel the running attempt of JOB?", "It is stopped, and not retried.", "Asked it to stop."],
};

/** @type {(selector: string) => HTMLElement} */
const one = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));
/** @type {(name: string) => HTMLInputElement} */
const field = (name) => /** @type {HTMLInputElement} */ (one(`input[name=${name}]`));

class SignInNeeded extends Error {}

/** @type {<K extends keyof Answers>(path: K, query?: Attributes, body?: object) => Promise<Answers[K]>} */
const api = async (path, query = {}, body = undefined) => {
  // Relative, so that a proxy may serve the page under a path.
  const response = await fetch(`api${link(path, query).slice(1)}`, {
    headers: { authorization: `Bearer ${sessionStorage.getItem("token") ?? ""}`, "content-type": "application/json" },
    signal: AbortSignal.timeout(15_000),
    ...(body && { method: "POST", body: JSON.stringify(body) }),
  });
  if (response.ok) return response.json();
  const { error } = await response.json().catch(() => ({ error: `HTTP ${response.status}` }));
  throw response.status === 401 ? new SignInNeeded(error) : new Error(error);
};

const route = () => {
  const [path = "", query] = location.hash.replace(/^#\/?/, "").split("?");
  return { name: Object.hasOwn(VIEWS, path) ? path : "jobs", query: Object.fromEntries(new URLSearchParams(query)) };
};

/** @type {(token: string) => void} */
const keepToken = (token) => sessionStorage.setItem("token", token.replace(/[^!-~]/g, ""));

let [round, timer, shownAddress] = [0, 0, ""];

/** @type {(name: string, overview: Answers["jobs"], content: Child[]) => void} */
const show = (name, overview, content) => {
  const alive = overview.nodes.filter((node) => node.alive).length;
  one("#namespace").textContent = overview.namespace;
  morph(one("#pulse"), [alive ? h("span", {}, `${alive} ${alive === 1 ? "node" : "nodes"} alive`) : badge("no_node")]);
  document.title = `${name === "job" ? route().query.name : overview.namespace} · solocron`;
  for (const tab of document.querySelectorAll("nav a")) {
    tab.ariaCurrent = tab.getAttribute("href")?.startsWith(`#/${name}`) ? "page" : null;
  }
  morph(one("main"), [...h("div", {}, content).childNodes]);
};

const refresh = async () => {
  const [mine, { name, query }] = [++round, route()];
  clearTimeout(timer);
  const address = `${name} ${query.name}`;
  let failure;
  try {
    const overview = await api("jobs", name === "jobs" ? { ...query, limit: PAGE } : { limit: 1 });
    const content = await VIEWS[name]?.(query, overview);
    if (mine !== round) return;
    if (address !== shownAddress) one("main").replaceChildren();
    show(name, overview, content ?? []);
  } catch (error) {
    if (mine !== round) return;
    failure = /** @type {Error} */ (error);
    if (address !== shownAddress) one("main").replaceChildren();
  }
  if (address !== shownAddress && shownAddress) one("main").focus({ preventScroll: true });
  shownAddress = address;
  const needsToken = failure instanceof SignInNeeded;
  [one("#sign-in").hidden, one("main").hidden] = [!needsToken, needsToken];
  one("#trouble").hidden = !failure || needsToken;
  one(needsToken ? "#refusal" : "#trouble").textContent = needsToken ? `${failure?.message}` : `Not up to date: ${failure?.message}`;
  if (needsToken) field("token").focus();
  else if (!document.hidden) timer = window.setTimeout(refresh, REFRESH_MILLIS);
};

const navigate = () => {
  if (location.hash.startsWith("#token=")) {
    keepToken(location.hash.slice("#token=".length));
    history.replaceState(null, "", "#/jobs");
  }
  void refresh();
};

let noticeTimer = 0;

/** @type {(order: DOMStringMap) => Promise<void>} */
const act = async ({ action = "", job = "", tick, outcome = "" }) => {
  const [question = "", consequence, done] = ACTIONS[action] ?? [];
  const dialog = /** @type {HTMLDialogElement} */ (one("dialog"));
  one("#question").textContent = question.replace("JOB", () => job);
  one("#consequence").textContent = [tick && `Tick ${tick}: ${words(outcome)}.`, consequence].filter(Boolean).join(" ");
  one("#reason").hidden = action !== "pause";
  [field("reason").value, field("by").value, dialog.returnValue] = ["", localStorage.getItem("by") ?? "", ""];
  dialog.showModal();
  await new Promise((closed) => dialog.addEventListener("close", closed, { once: true }));
  if (dialog.returnValue !== "yes") return;
  const [by, reason] = [field("by").value, field("reason").value];
  localStorage.setItem("by", by);
  const answer = api("actions", {}, { action, job, tick, reason, by });
  one("#notice").textContent = await answer.then(
    ({ warning }) => (warning ? `${done} But ${warning}.` : `${done}`),
    (/** @type {Error} */ error) => error.message,
  );
  clearTimeout(noticeTimer);
  noticeTimer = window.setTimeout(() => one("#notice").replaceChildren(), 8000);
  // Follows the new attempt, not the one that was being looked at.
  history.replaceState(null, "", link("job", { name: job }));
  await refresh();
};

one("main").addEventListener("click", ({ target }) => {
  if (target instanceof HTMLButtonElement) void act({ ...target.dataset });
});
one("main").addEventListener("input", ({ target }) => {
  if (!(target instanceof HTMLInputElement)) return;
  history.replaceState(null, "", link("jobs", { state: route().query.state, search: target.value }));
  void refresh();
});
one("#sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  keepToken(field("token").value);
  field("token").value = "";
  void refresh();
});
one("#theme").addEventListener("click", () => {
  const root = document.documentElement;
  const isDark = root.className ? root.className === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.className = isDark ? "light" : "dark";
  localStorage.setItem("theme", root.className);
});
addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search instanceof HTMLElement && !(event.target instanceof HTMLInputElement)) {
    event.preventDefault();
    search.focus();
  }
});
addEventListener("hashchange", navigate);
document.addEventListener("visibilitychange", navigate);
document.documentElement.className = localStorage.getItem("theme") ?? "";
navigate();
