// Fills the page. Names and reasons come from agents and operators, so they only ever become text nodes.

import { clock, episodeChart, intervalChart, number, returnsChart } from "./charts.js";

const REFRESH_MILLISECONDS = 3000;
const TONES = { promoted: "good", released: "good", rolled_back: "bad", rejected: "bad", held: "bad", forgot: "bad" };
const shown = { range: "1h", overview: null, steps: [], asked: 0 };
const byId = (id) => document.getElementById(id);

function node(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

const long = (text, tone = "") => Object.assign(node("td", `long ${tone}`, text), { title: text });
const pairs = (entries) => entries.flatMap(([key, value]) => [node("dt", "", key), node("dd", "", value)]);
const values = (value) => (Array.isArray(value) ? value.flat(9).map(number).join(", ") : number(+value));
const versionName = (version) => (version ? `v${version}` : "rule");

function table(heads, rows) {
  const cell = (value) => (value instanceof Node ? value : node("td", "", value));
  const head = node("tr", "", ...heads.map((text) => node("th", "", text)));
  return node("table", "", head, ...rows.map((row) => node("tr", "", ...row.map(cell))));
}

function ago(now, micros) {
  if (!micros) return "never";
  const seconds = Math.max(0, (now - micros) / 1e6);
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.round(seconds / size)} ${unit} ago`;
}

async function read(path, query = {}) {
  const answer = await fetch(`api/${path}?${new URLSearchParams(query)}`);
  const body = await answer.json();
  if (!answer.ok) throw new Error(body.error);
  return body;
}

function showHead({ name, status, now, baseline }) {
  document.title = `${name} · Headrace`;
  byId("name").textContent = name;
  const tone = { training: "good", waiting: "quiet" }[status.state] ?? "bad";
  Object.assign(byId("state"), { textContent: status.state, className: `pill ${tone}` });
  byId("reason").textContent = status.reason === status.state ? "" : status.reason;
  const figures = [
    [baseline ? "Live, if no rule" : "Live version", versionName(status.live_version)],
    ["Mean return", number(status.mean_return)],
    ["Steps stored", number(status.stored)],
    ["Updates", number(status.updates)],
    ["Exploration", number(status.epsilon)],
    ["Lag", number(status.lag)],
    ["Checkpoint", ago(now, status.checkpoint_at)],
  ];
  byId("figures").replaceChildren(...figures.map((figure) => node("div", "", ...pairs([figure]))));
}

function showHealth({ status, exclusions }) {
  const alerts = status.alerts.map((text) => node("p", "alert", text));
  const notes = exclusions ? [node("p", "quiet", `${number(status.excluded)} steps are forgotten.`)] : [];
  byId("health").replaceChildren(...(alerts.length ? alerts : [node("p", "good", "✓ Nothing needs you")]), ...notes);
}

function showCanary({ status: { canary, rollout }, candidate, paused }) {
  const box = byId("canary");
  if (!candidate || !canary.share) {
    return box.replaceChildren(node("p", "quiet", `None is running: ${paused ? "promotion is paused" : rollout}.`));
  }
  const arm = (name) => `${number(canary[`${name}_return`])} over ${number(canary[`${name}_episodes`])} episodes`;
  const facts = [
    ["Candidate", `v${candidate}, at ${Math.round(100 * canary.share)}%`],
    ["Its return", arm("candidate")],
    ["Live return", arm("live")],
    ["Difference", `${number(canary.difference_low)} to ${number(canary.difference_high)}`],
  ];
  const interval = intervalChart(box.clientWidth, canary.difference_low, canary.difference_high);
  box.replaceChildren(node("dl", "pairs", ...pairs(facts)), interval);
}

function showFleet({ agents, versions }) {
  const pill = ([version, count]) => node("span", "pill", `${versionName(version)} × ${count}`);
  byId("versions").replaceChildren(...versions.slice(0, 8).map(pill));
  const rows = agents.map((agent) => {
    const problem = agent.problem ?? agent.environment_problem;
    const state = node("td", problem || agent.lost ? "bad" : "good", problem ? "failing" : agent.lost ? "lost steps" : "well");
    return [long(agent.agent), versionName(agent.version), number(agent.waiting), Object.assign(state, { title: problem ?? "" })];
  });
  const none = node("p", "quiet", "No agent has reported in the last 30 s.");
  byId("agents").replaceChildren(rows.length ? table(["Agent", "Version", "Unsent", "State"], rows) : none);
}

function showOverview() {
  const { overview } = shown;
  if (!overview) return;
  for (const show of [showHead, showHealth, showCanary, showFleet]) show(overview);
  const { returns, changes, now } = overview;
  const none = node("p", "empty quiet", "No episode has ended in this range.");
  byId("returns").replaceChildren(returns.length ? returnsChart(byId("returns").clientWidth, returns, changes, now) : none);
  const rows = changes.slice(0, 100).map((change) => {
    const kind = node("td", TONES[change.kind] ?? "", change.kind.replace("_", " "));
    return [clock(change.created_at), kind, versionName(change.version), change.by, long(change.reason)];
  });
  byId("changes").replaceChildren(table(["Time", "Change", "Version", "By", "Reason"], rows));
}

function showStep() {
  const { steps } = shown;
  byId("episode").hidden = !steps.length;
  if (!steps.length) return;
  const place = byId("step").valueAsNumber;
  const step = steps[place];
  byId("rewards").replaceChildren(episodeChart(byId("rewards").clientWidth, steps, place));
  const notes = ["terminated", "truncated", "forgotten"].filter((name) => step[name]);
  const facts = [
    ["Step", [step.index, ...notes].join(", ")],
    ["Time", clock(step.event_time)],
    ["Agent", step.agent],
    ["Version", `${versionName(step.version)}, ${step.arm}`],
    ["Action", values(step.action)],
    ["Applied", values(step.applied)],
    ["Probability", number(step.probability)],
    ["Reward", number(step.reward)],
  ];
  byId("step-facts").replaceChildren(...pairs(facts));
  byId("step-observation").replaceChildren(...pairs(step.observation.map(([key, value]) => [key, value === null ? "NaN" : values(value)])));
}

async function showEpisode(id, recent) {
  const note = byId("episode-note");
  const asked = ++shown.asked;
  note.textContent = "Searching the log…";
  const found = await read("episode", { id, recent }).catch((error) => ({ steps: [], error: error.message }));
  if (asked !== shown.asked) return;
  if (recent && !found.error && found.steps[0]?.index !== 0) return showEpisode(id, false);
  shown.steps = found.steps;
  const total = number(found.steps.reduce((sum, step) => sum + step.reward, 0));
  const summary = found.steps.length ? `${id}: ${number(found.steps.length)} steps, which earned ${total}` : `The log holds no episode ${id}.`;
  note.textContent = found.error ?? summary;
  Object.assign(byId("step"), { max: Math.max(0, found.steps.length - 1), value: 0 });
  showStep();
}

async function listEpisodes() {
  const episodes = await read("episodes");
  const label = (one) => `${clock(one.time)} · ${number(one.steps)} steps · ${one.agent.slice(0, 40)}`;
  byId("recent").replaceChildren(...episodes.map((one) => new Option(label(one), one.id)));
  if (episodes.length && !shown.asked) await showEpisode(episodes[0].id, true);
}

async function refresh() {
  const { range } = shown;
  try {
    const overview = await read("overview", { range });
    if (range === shown.range) shown.overview = overview;
    byId("error").hidden = true;
    showOverview();
    if (!shown.asked) await listEpisodes();
  } catch (error) {
    const text = error instanceof TypeError ? "The dashboard's process does not answer." : error.message;
    Object.assign(byId("error"), { hidden: false, textContent: shown.overview ? `${text} What follows is out of date.` : text });
  }
}

function showRanges() {
  const buttons = ["15m", "1h", "6h", "1d", "7d"].map((range) => {
    const button = Object.assign(node("button", "", range), { ariaPressed: String(range === shown.range) });
    button.onclick = () => {
      shown.range = range;
      showRanges();
      refresh();
    };
    return button;
  });
  byId("ranges").replaceChildren(...buttons);
}

const find = () => byId("wanted").value && showEpisode(byId("wanted").value, false);
byId("find").onclick = find;
byId("wanted").onkeydown = (event) => void (event.key === "Enter" && find());
byId("recent").onchange = () => showEpisode(byId("recent").value, true);
byId("recent").onpointerenter = () => document.activeElement !== byId("recent") && listEpisodes().catch(() => {});
byId("step").oninput = showStep;
window.onresize = () => [showOverview, showStep].forEach((show) => show());
showRanges();
for (;;) {
  if (!document.hidden || !shown.overview) await refresh();
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS));
}
