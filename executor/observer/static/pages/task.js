// One task: why it ended, what it used, and its processes over time. Its logs and files are further tabs.
import { address, ask, jobPath, now, taskPath } from "../address.js";
import { chart, legend } from "../chart.js";
import { h } from "../dom.js";
import { NONE, bytes, clock, count, duration, hours, moment, percent, sentence, sum, visible } from "../format.js";
import { card, empty, factList, heading, labelTags, nameOf, notice, prose, stat, statePill, toneOf } from "../parts.js";
import { filesTab } from "./files.js";
import { logsTab } from "./logs.js";

const COLOURS = ["accent", "violet", "amber", "blue", "rose", "lime", "slate", "brown"];
const RUN_STATES = [{ label: "Running", colour: "good" }, { label: "Succeeded", colour: "done" }, { label: "Failed", colour: "bad" }, { label: "Stopped", colour: "soft" }];
const BLAME = {
  gpu_fault: "A GPU failed, through no fault of the task's",
  oom: "It ran out of memory",
  host: "The host failed it",
  invalid: "It could not be run as it was written",
  killed: "It was stopped",
  lost: "It was lost",
  unknown: "Its container has ended",
};

const SILENT_SECONDS = 60;

function verdict({ row, is_sampled }) {
  if (row.state === "unkillable") return notice("bad", "a process of it cannot be killed", "Its GPUs stay held until that ends. Look in `dmesg`.");
  if (row.idle_seconds != null) return notice("warn", `its GPUs have been idle for ${duration(Math.round(row.idle_seconds))}`);
  if (row.state === "running" && row.gpus.length && !is_sampled && row.seconds > SILENT_SECONDS) {
    return notice("warn", "its use is not being measured", "Its supervisor or its GPU may not be answering. `gpuexec ps` tells which.");
  }
  if (row.ended == null) return null;
  if (row.missing && row.state === "finished") return notice("bad", "it finished, but its results are missing", sentence(row.missing));
  const title = BLAME[row.cause] ?? (row.state === "finished" ? "It finished" : `It failed with exit code ${row.exit_code}`);
  return notice(toneOf(row.state), title, [row.message, row.missing].map((text) => text && sentence(text)));
}

function stats({ row, entry, series, is_sampled }) {
  const usage = entry?.usage ?? { gpus: [] }, held = (row.seconds * row.gpu_count) / 3600, isLive = row.ended == null;
  const latest = (values) => (isLive && is_sampled ? values.at(-1) : null), cpus = latest(series.cpus), memory = latest(series.memory);
  const unmeasured = isLive ? 0 : Math.max(0, ...usage.gpus.map((gpu) => gpu.unmeasured_seconds ?? 0));
  return h(".stats",
    stat(isLive ? "Running for" : "Ran for", duration(row.seconds), usage.estimated ? "at a guess: nobody saw it end" : entry?.started ? `launched in ${duration(entry.started - row.created)}` : isLive ? "it is being launched" : ""),
    stat(isLive ? "GPU use now" : "Mean GPU use", percent(row.utilization), row.gpus.length ? `${count(row.gpu_count, "GPU")}, ${hours(held)} GPU-hours held${unmeasured >= 1 ? `; ${duration(unmeasured)} not measured` : ""}` : isLive && !entry?.started ? "it has no GPU yet" : "it has no GPU"),
    cpus == null ? stat("CPU time", duration(usage.cpu_seconds), "over all of its processes") : stat("CPUs in use", cpus.toFixed(2), usage.cpu_seconds == null ? "now" : `${duration(usage.cpu_seconds)} in all`),
    memory == null ? stat("Peak memory", bytes(usage.peak_memory), row.gpus.length ? `${bytes(sum(usage.gpus.map((gpu) => gpu.peak_memory)) || null)} on its GPUs` : "with its page cache")
      : stat("Memory", bytes(memory), usage.peak_memory == null ? "now" : `${bytes(usage.peak_memory)} at its peak`));
}

function charts({ row, series: { at, cpus, memory, gpus }, gpus: known }) {
  if (at.length < 2) {
    const why = row.ended == null ? "The charts appear after its second sample." : row.gpus.length ? "It ended too soon, or its samples are no longer kept." : "A task with no GPU is sampled only while the observer is open.";
    return card("Use over time", null, empty("No samples to draw", why));
  }
  const ofGpus = (key, format) => gpus.map((gpu, index) =>
    ({ label: `GPU ${known[row.gpus[index]]?.label ?? index}`, values: gpu[key], colour: COLOURS[index % COLOURS.length], format, fill: gpus.length === 1 }));
  const one = (title, series, options) => card(title, series.length > 1 && legend(series), h(".plot", chart(`${title} over time`, { at, series, height: 170, ...options })));
  return h(".columns", { key: "charts" },
    gpus.length > 0 && [one("GPU utilisation", ofGpus("utilization", percent), { max: 100 }), one("GPU memory", ofGpus("memory", bytes), { isBytes: true })],
    one("CPU", [{ label: "CPUs", values: cpus, colour: "blue", format: (value) => `${+value.toPrecision(2)}` }]),
    one("Memory", [{ label: "Memory", values: memory, colour: "violet", format: bytes }], { isBytes: true }));
}

function timeline({ row, entry, processes, is_kept }) {
  if (!entry?.started && !processes.length) return null;
  const end = row.ended ?? now, started = entry.started ?? end;
  // Where a process has more runs than are shown, the time line begins with the first that is.
  const firsts = processes.filter(({ runs, count: all }) => runs.length && runs.length < all).map(({ runs }) => runs[0].began);
  const begin = firsts.length ? Math.min(...firsts) : row.created, length = Math.max(end - begin, 0.001);
  const share = (at) => Math.min(Math.max((at - begin) / length, 0), 1) * 100;
  const place = (began, ended) => `left:min(${share(began)}%,100% - 5px);width:${share(ended) - share(began)}%`;
  const bar = ({ name, has_logs }, { run, state, began, ended = end, ending }) => {
    const how = state === "stopped" ? `stopped${ending ? `, and ${ending}` : " with the task"}` : (ending ?? state);
    const text = `${run == null ? "The command" : `${name}, run ${run}`}: ${how}, ${duration(ended - began)}`;
    const href = is_kept && address(taskPath(row.id, "logs"), { ...(has_logs && { process: name, run }), stream: state === "failed" ? "stderr" : "stdout" });
    return h(href ? "a.run" : "span.run", { key: run, href, class: [toneOf(state), ended < begin && "earlier"].filter(Boolean).join(" "), style: place(began, ended), title: text, "aria-label": href && text });
  };
  const lane = (name, bars, note) => h(".lane", { key: name }, h("span.line", visible(name)), h(".track", bars), h("span.soft.small", note));
  const runsOf = ({ runs, count: all }) => (!all ? (row.ended == null ? "waiting" : "never ran") : runs.length && runs.length < all ? `last ${runs.length} of ${count(all, "run")}`
    : `${count(all, "run")}${runs.at(-1)?.ended < begin ? ", earlier" : ""}`);
  // gpuexec itself stops a task that is killed or whose GPU fails, and nobody knows how a lost one ended.
  const state = row.ended == null ? "running" : row.state === "killed" || row.cause === "gpu_fault" ? "stopped" : row.state === "finished" ? "succeeded" : row.state;
  const whole = { state, began: started, ending: state === "failed" ? `exit code ${row.exit_code}` : null };
  return card("Processes", legend(RUN_STATES), h(".lanes",
    !firsts.length && lane("launch", h("span.run.launch", { style: place(row.created, started) }), duration(started - row.created)),
    processes.length
      ? processes.map((process) => lane(process.name, process.runs.map((run) => bar(process, run)), runsOf(process)))
      : lane("command", bar({}, whole), duration(end - started)),
    h(".lane.soft.small", h("span.wide"), h(".ends", h("span", clock(begin, true)), h("span", row.ended == null ? "now" : clock(end, true))), h("span.wide"))));
}

function details({ row, entry, job, ports, gpus }) {
  const { user, role, framework, labels } = row.owner;
  return card("Details", null, factList({
    Id: h("code", row.id), Job: job && h("a", { href: jobPath(job) }, job), "Mesos task": row.mesos_task_id, Image: row.image, User: user, Role: role, Framework: framework,
    Created: moment(row.created), Ended: row.ended && moment(row.ended), Keeps: row.size != null && bytes(row.size), Driver: entry?.driver,
    GPUs: row.gpus.length > 0 && row.gpus.map((uuid) => h("", gpus[uuid] && `${gpus[uuid].label} · `, h("span.soft", uuid))),
    Ports: Object.entries(ports).map(([name, port]) => `${name} ${port}`).join(", "),
    Labels: labelTags(labels),
  }));
}

export async function taskPage(name, tab = "") {
  const task = await ask(taskPath(name), { series: tab ? null : 1 }), { row } = task;
  const gone = h(".card", empty("Its logs and files are not kept", prose(row.owner.framework === "another engine" ? "Another engine's container has them there." : "`history` in the config says how many ended tasks keep theirs.")));
  const content = !tab ? [h(".notices", verdict(task)), stats(task), timeline(task), charts(task), details(task)]
    : !task.is_kept ? gone : tab === "logs" ? logsTab(task) : await filesTab(task);
  return {
    title: nameOf(row),
    content: [
      heading([h("span.line", nameOf(row)), statePill(row)], visible([row.owner.user, row.owner.framework, row.image].filter(Boolean).join(" · ")) || NONE),
      h("nav.tabs", { "aria-label": "Parts of the task" }, Object.entries({ "": "Overview", logs: "Logs", files: "Files" }).map(([key, text]) =>
        h("a", { href: taskPath(name, key), "aria-current": key === tab && "page" }, text))),
      h("", { key: tab }, content),
    ],
  };
}
