// The pieces that several pages use.
import { address, changed, go, query, taskPath } from "./address.js";
import { h } from "./dom.js";
import { NONE, ago, bytes, duration, moment, percent, sentence, visible } from "./format.js";

const TONES = {
  good: ["running", "held", "shared", "active", "ok"],
  warn: [
    "waiting", "launching", "starting", "staging", "stopping", "killing", "idle", "warning",
    "promised", "occupied", "unknown", "draining", "drained", "deactivated", "returning",
  ],
  bad: ["failed", "lost", "unkillable", "quarantined", "faulty", "fault", "disconnected", "unreachable"],
  done: ["finished", "succeeded"],
};
const GPU_STATES = { mig: "partitioned", not_leasable: "not leasable" };

export const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state));
export const pill = (state, text = state) => h("span.pill", { class: toneOf(state) }, text);
export const nameOf = (task) => visible(task.name ?? task.mesos_task_id ?? task.id);
export const userOf = ({ owner }) => visible(owner.user ?? owner.framework ?? NONE);
export const since = (at) => h("time", { title: moment(at) }, ago(at));
export const gpuState = (gpu) => (gpu.quarantined ? "quarantined" : (GPU_STATES[gpu.state] ?? gpu.state));
export const idlePill = (seconds) => pill("idle", `idle ${duration(Math.round(seconds)).split(" ")[0]}`);

/** Shows a task's state in the words of `gpuexec ps`. */
export function statePill(task) {
  if (task.state === "running" && task.idle_seconds != null) return idlePill(task.idle_seconds);
  return pill(task.missing ? "failed" : task.state, task.cause === "gpu_fault" ? "GPU fault" : task.status);
}

export function jobPill({ ended, exit_code: code, results, counts }) {
  if (!ended) return pill(["launching", "starting", "running"].some((state) => counts[state]) ? "running" : "waiting");
  const state = counts.failed || results === "missing" ? "failed" : counts.killed ? "killed" : "finished";
  const details = [code, results && `results ${results}`].filter(Boolean).join(", ");
  return pill(state, details ? `${state} (${details})` : state);
}

/** Shows one of gpuexec's messages, with what it has between backticks as code. */
export const prose = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", visible(part)) : visible(part)));

export const heading = (title, detail, ...tools) => h(".heading", h("", h("h1", title), detail && h("p.soft", detail)), h(".tools", tools));
export const card = (title, aside, ...content) => h("section.card", { key: title }, h("header", h("h2", title), aside && h("span.soft", aside)), content);
export const stat = (label, value, detail, tone) => h(".stat", { class: tone }, h("span.soft", label), h("strong", value), h("span.soft.small", detail));
export const empty = (title, ...advice) => h(".empty", h("strong", title), h("p.soft", advice));
export const meter = (share, tone) => h("span.meter", { class: tone }, h("span", { style: `width:${Math.min(share * 100, 100).toFixed(1)}%` }));

export const notice = (tone, title, detail) =>
  h(".notice", { class: tone, key: `notice ${tone}`, role: tone === "bad" ? "alert" : null }, h("strong", prose(sentence(title))), [detail].flat().map((part) => part && h("p", part instanceof Node ? part : prose(part))));

/** Says that an answer of the server's, which it got from `source`, is missing or out of date. */
export function staleNotice({ value, at, is_current, trouble }, source) {
  const age = value && `What follows is from ${ago(at).replace("just now", "a moment ago")}.`;
  if (trouble) return notice("bad", trouble.problem, [trouble.remedy, age].filter(Boolean).join(" "));
  return value && !is_current && notice("warn", `${source} is slow to answer`, age);
}

export const searchField = (label, placeholder) =>
  h("input", {
    type: "search", value: query().q ?? "", placeholder, "aria-label": label,
    oninput: ({ target }) => go(changed({ q: target.value, page: null }), { replace: true }),
    onkeydown: (event) => {
      if (event.key !== "Enter") return;
      // Without this, the same key press would also follow the link that has just got the focus.
      event.preventDefault();
      document.querySelector("tbody a, article a")?.focus();
    },
  });

/** Links to the pages before and after this one. A link that leads nowhere is still there, so that it keeps the focus. */
export function pager(label, { page, pages }, back = "Previous", on = "Next") {
  const turn = (text, to) => h("a.button", { href: changed({ page: Math.min(Math.max(to, 1), pages) }), "aria-disabled": (to < 1 || to > pages) && "true" }, text);
  return pages > 1 && h("nav.pager", { key: "pager", "aria-label": label }, turn(back, page - 1), h("span.soft", `Page ${page} of ${pages}`), turn(on, page + 1));
}

/** Lists facts by their names, and leaves out those that have no value. */
export const factList = (facts) =>
  h("dl", Object.entries(facts).map(([name, value]) => value && h("", { key: name }, h("dt", name), h("dd", typeof value === "string" ? visible(value) : value))));

export const labelTags = (labels) =>
  Object.keys(labels).length > 0 && Object.entries(labels).map(([key, value]) => h("a.tag", { href: address("/tasks", { by: `label:${key}`, is: value }) }, visible(`${key}=${value}`)));

/** Links that each set one value of the address. `options` maps values to labels. */
export const choices = (label, key, current, options, also = {}) =>
  h("nav.choices", { "aria-label": label },
    (options instanceof Map ? [...options] : Object.entries(options)).map(([value, text]) =>
      h("a", { href: changed({ [key]: value, ...also }), "aria-current": value === current && "true" }, text)));

/** Builds a table. Each column is [heading, cell, class], and a phone leaves out columns of the class `wide`. */
export const table = (columns, rows, keyOf) =>
  h(".scroll", h("table",
    h("thead", h("tr", columns.map(([title, , kind]) => h("th", { class: kind, scope: "col" }, title)))),
    h("tbody", rows.map((row) => h("tr", { key: keyOf(row) }, columns.map(([, cell, kind]) => h("td", { class: kind }, cell(row))))))));

export const taskTable = (tasks) =>
  table([
    ["Task", (task) => [
      h("a.name", { href: taskPath(task.id) }, nameOf(task)), h("span.soft.narrow", ` · ${userOf(task)}`),
      h("span.soft.small.line.clipped", visible(task.image ?? task.mesos_task_id ?? task.id)), h(".narrow", statePill(task)),
    ], "grow"],
    ["State", statePill, "wide"],
    ["User", userOf, "wide user"],
    ["GPUs", (task) => task.gpu_count || h("span.soft", NONE), "number"],
    ["GPU use", (task) => (task.utilization == null ? h("span.soft", NONE) : h("span.gauge", meter(task.utilization / 100), percent(task.utilization))), "wide"],
    ["Time", (task) => duration(task.seconds), "number"],
    tasks.some((task) => task.size != null) && ["Keeps", (task) => bytes(task.size), "wide number"],
    ["Began", (task) => since(task.created), "wide number soft"],
  ].filter(Boolean), tasks, (task) => task.id);

/** Stands in for an empty list of tasks. An observer that is not root's sees only its user's own. */
export const noTasks = (isRoots, title) => (isRoots ? empty(title, prose("Start a task with `gpuexec run --gpus 1 -- nvidia-smi`, and it appears here."))
  : empty("You have no task of your own here", "Only root's observer shows other users' tasks, and those that the team's scheduler runs. Your jobs are in ", h("a", { href: "/queue" }, "the queue"), "."));
