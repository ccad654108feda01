// The tab of a task's logs, where the reader picks a log, and follows or searches it.
import { address, changed, go, query, taskPath } from "../address.js";
import { h } from "../dom.js";
import { visible } from "../format.js";
import "../log-search.js";
import "../log-view.js";
import { choices } from "../parts.js";

const STREAMS = { stdout: "Output", stderr: "Errors", executor: "gpuexec's own" };
const CONSOLE = "-", MOST_RUNS = 1000;
let typing;

const menu = (label, current, options, change) =>
  h("select", { key: label, "aria-label": label, onchange: ({ target }) => go(changed({ ...change(target.value), at: null })) },
    options.map(([value, text]) => h("option", { value, selected: `${value}` === `${current}` }, visible(text))));

function searchSoon({ target }) {
  clearTimeout(typing);
  typing = setTimeout(() => target.isConnected && go(changed({ q: target.value, at: null }), { replace: true }), 250);
}

function runMenu({ runs, count }, current) {
  const newest = Array.from({ length: Math.min(count, MOST_RUNS) }, (_, index) => count - 1 - index);
  const notes = new Map(runs.map(({ run, state, exit_code: code }) => [run, state === "failed" ? `, exit ${code}` : state === "stopped" ? ", stopped" : ""]));
  return menu("Run", current, [...new Set([...newest, Number(current)])].map((run) => [run, `run ${run}${notes.get(run) ?? ""}`]), (run) => ({ run }));
}

export function logsTab({ row, processes: all, first_log: first }) {
  const { q: words, at, ...chosen } = query(), processes = all.filter(({ has_logs }) => has_logs);
  const stream = chosen.stream ?? (chosen.process ? "stdout" : first.stream), name = chosen.process ?? first.process;
  const process = stream === "executor" ? null : processes.find((one) => one.name === name);
  const log = { stream, process: process?.name, run: process && (chosen.run ?? Math.max(process.count - 1, 0)) };
  // The choice goes into the address, so that the page does not switch logs when the process or the task ends.
  const pinned = changed(process ? log : { stream });
  if (pinned !== changed({})) history.replaceState(null, "", pinned);
  const spec = { path: taskPath(row.id), log, words, at, isLive: row.ended == null };
  const names = [...processes.map((one) => [one.name, one.name]), [CONSOLE, "(the console)"]];
  const later = process?.count - 1 > log.run && h("a", { href: changed({ run: null, at: null }) }, "A later run has begun");
  return [
    h(".toolbar",
      stream !== "executor" && processes.length > 0 && h("span.tools", { key: "process" },
        menu("Process", process?.name ?? CONSOLE, names, (value) => ({ process: value, run: null })),
        process?.count > 1 && runMenu(process, log.run),
        later),
      choices("Stream", "stream", stream, STREAMS, { at: null }),
      h("input", { type: "search", value: words ?? "", maxlength: 200, placeholder: "Search the whole log", "aria-label": "Search the log", oninput: searchSoon }),
      words && at && h("a.button", { key: "back", href: changed({ at: null }) }, "All matches"),
      h("a.button", { href: address(`/download/${row.id}/log`, log), download: true }, "Download")),
    h(words && !at ? "gx-search.card" : "gx-log.card", { key: JSON.stringify([row.id, log, words, at]), spec }),
  ];
}
