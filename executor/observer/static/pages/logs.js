// The tab of a task's logs, where the reader picks a log, and follows or searches it.
import { address, changed, go, query, taskPath } from "../address.js";
import { h } from "../dom.js";
import { visible } from "../format.js";
import "../log-view.js";
import { choices } from "../parts.js";

const STREAMS = { stdout: "Output", stderr: "Errors", executor: "gpuexec's own" };
let typing;

const menu = (label, current, options, change) =>
  h("select", { "aria-label": label, onchange: ({ target }) => go(changed({ ...change(target.value), at: null })) },
    options.map(([value, text]) => h("option", { value, selected: `${value}` === `${current}` }, visible(text))));

function searchSoon({ target }) {
  clearTimeout(typing);
  typing = setTimeout(() => target.isConnected && go(changed({ q: target.value, at: null }), { replace: true }), 250);
}

export function logsTab({ row, processes }) {
  const { stream = "stdout", q: words, at, ...chosen } = query();
  const isRunning = ({ runs }) => runs.length && !runs.at(-1).ended;
  const usual = processes.find(({ runs }) => row.state === "failed" && runs.at(-1)?.exit_code) ?? processes.find(isRunning) ?? processes[0];
  const process = stream === "executor" ? null : chosen.process === "-" ? null : (processes.find(({ name }) => name === chosen.process) ?? usual);
  const log = { stream, process: process?.name, run: process && (chosen.run ?? process.runs.at(-1)?.run ?? 0) };
  // The chosen run goes into the address, so that the page does not switch logs when the process ends.
  if (process && chosen.run == null) history.replaceState(null, "", changed({ process: log.process, run: log.run }));
  const spec = { path: taskPath(row.id), log, words, at, isLive: row.ended == null };
  const names = [...processes.map(({ name }) => [name, name]), ["-", "(the console)"]];
  const later = process?.runs.at(-1)?.run > log.run && h("a", { href: changed({ run: null, at: null }) }, "A later run has begun");
  return [
    h(".toolbar",
      stream !== "executor" && processes.length > 0 && h("span.tools", { key: "process" },
        menu("Process", process?.name ?? "-", names, (name) => ({ process: name, run: null })),
        process?.runs.length > 1 && menu("Run", log.run, process.runs.map(({ run, exit_code: code }) => [run, `run ${run}${code ? `, exit ${code}` : ""}`]), (run) => ({ run })),
        later),
      choices("Stream", "stream", stream, STREAMS, { at: null }),
      h("input", { type: "search", value: words ?? "", maxlength: 200, placeholder: "Search the whole log", "aria-label": "Search the log", oninput: searchSoon }),
      words && at && h("a.button", { key: "back", href: changed({ at: null }) }, "All matches"),
      h("a.button", { href: address(`/download/${row.id}/log`, log), download: true }, "Download")),
    h(words && !at ? "gx-search.card" : "gx-log.card", { key: JSON.stringify([row.id, log, words, at]), spec }),
  ];
}
