// The pieces that several pages use.
import { changed, taskPath } from "./address.js";
import { h } from "./dom.js";
import { NONE, ago, duration, moment, percent, sentence, visible } from "./format.js";

const TONES = {
  good: ["running", "held", "active", "ok"],
  warn: ["starting", "staging", "stopping", "killing", "idle", "warning", "draining", "drained", "deactivated"],
  bad: ["failed", "lost", "unkillable", "quarantined", "faulty", "fault", "disconnected", "unreachable"],
  done: ["finished"],
};
const FAILURES = { oom: "out of memory", gpu_fault: "GPU fault", host: "host fault", invalid: "refused" };
const QUIET_SECONDS = 60;

export const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state));
export const pill = (state, text = state) => h("span.pill", { class: toneOf(state) }, text);
export const nameOf = (task) => visible(task.name ?? task.mesos_task_id ?? task.id);
export const isIdle = (task) => task.ended == null && (task.is_idle || task.quiet_seconds >= QUIET_SECONDS);
export const since = (at) => h("time", { title: moment(at) }, ago(at));

export function statePill(task) {
  if (task.state === "running" && isIdle(task)) return pill("idle", `idle ${duration(Math.round(task.quiet_seconds)).split(" ")[0]}`);
  return pill(task.state, task.state === "failed" ? (FAILURES[task.cause] ?? `failed (${task.exit_code})`) : task.state);
}

/** Shows one of gpuexec's messages, with what it has between backticks as code. */
export const prose = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", visible(part)) : visible(part)));

export const heading = (title, detail, ...tools) => h(".heading", h("", h("h1", title), detail && h("p.soft", detail)), h(".tools", tools));
export const card = (title, aside, ...content) => h("section.card", { key: title }, h("header", h("h2", title), aside && h("span.soft", aside)), content);
export const stat = (label, value, detail, tone) => h(".stat", { class: tone }, h("span.soft", label), h("strong", value), h("span.soft.small", detail));
export const empty = (title, ...advice) => h(".empty", h("strong", title), h("p.soft", advice));
export const meter = (share, tone) => h("span.meter", { class: tone }, h("span", { style: `width:${Math.min(share * 100, 100).toFixed(1)}%` }));

export const notice = (tone, title, detail) =>
  h(".notice", { class: tone, key: "notice", role: tone === "bad" ? "alert" : null }, h("strong", prose(sentence(title))), detail && h("p", prose(detail)));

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
    ["Task", (task) => [h("a.name", { href: taskPath(task.id) }, nameOf(task)), h("span.soft.small.line", visible(task.image ?? task.mesos_task_id ?? task.id))], "grow"],
    ["State", statePill],
    ["User", (task) => visible(task.user ?? task.framework ?? NONE), "wide"],
    ["GPUs", (task) => task.gpus.length || h("span.soft", NONE), "number"],
    ["GPU use", (task) => (task.utilization == null ? h("span.soft", NONE) : h("span.gauge", meter(task.utilization / 100), percent(task.utilization))), "wide"],
    ["Time", (task) => duration(task.seconds), "number"],
    ["Began", (task) => since(task.created), "wide number soft"],
  ], tasks, (task) => task.id);
