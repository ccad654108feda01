// One task: why it ended, what it used, and its processes over time. Its logs and files are further tabs.
import { address, ask, now, taskPath } from "../address.js";
import { chart, legend } from "../chart.js";
import { h } from "../dom.js";
import { NONE, bytes, clock, count, duration, hours, moment, percent, sum, visible } from "../format.js";
import { card, empty, heading, isIdle, nameOf, notice, prose, stat, statePill, toneOf } from "../parts.js";
import { filesTab } from "./files.js";
import { logsTab } from "./logs.js";

const COLOURS = ["accent", "violet", "amber", "blue", "rose", "lime", "slate", "brown"];
const RUN_STATES = [{ label: "Running", colour: "good" }, { label: "Succeeded", colour: "done" }, { label: "Failed", colour: "bad" }];
const BLAME = {
  gpu_fault: "A GPU failed, through no fault of the task's",
  oom: "It ran out of memory",
  host: "The host failed it",
  invalid: "It could not be run as it was written",
  killed: "It was stopped",
  lost: "It was lost",
  unknown: "Its container has ended",
};

function verdict({ row, entry }) {
  if (row.state === "unkillable") return notice("bad", "a process of it cannot be killed", "Its GPUs stay held until that ends. Look in `dmesg`.");
  if (isIdle(row)) return notice("warn", `its GPUs have been idle for ${duration(Math.round(row.quiet_seconds))}`, row.is_idle ? "This host's idle policy has flagged it." : null);
  if (row.ended == null) return null;
  const title = BLAME[row.cause] ?? (row.state === "finished" ? "It finished" : `It failed with exit code ${row.exit_code}`);
  return notice(toneOf(row.state), title, entry?.message && `${entry.message[0].toUpperCase()}${entry.message.slice(1).replace(/\.?$/, ".")}`);
}

function stats({ row, entry, series }) {
  const usage = entry?.usage ?? { gpus: [] }, held = (row.seconds * row.gpus.length) / 3600, isLive = row.ended == null;
  const cpus = isLive ? series.cpus.at(-1) : null, memory = isLive ? series.memory.at(-1) : null;
  return h(".stats",
    stat(isLive ? "Running for" : "Ran for", duration(row.seconds), usage.estimated ? "at a guess: nobody saw it end" : entry?.started ? `launched in ${duration(entry.started - row.created)}` : isLive ? "it is being launched" : ""),
    stat(isLive ? "GPU use now" : "Mean GPU use", percent(row.utilization), row.gpus.length ? `${count(row.gpus.length, "GPU")}, ${hours(held)} GPU-hours held` : "it has no GPU"),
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
  const end = row.ended ?? now, started = entry.started ?? end, length = Math.max(end - row.created, 0.001);
  const share = (at) => Math.min(Math.max((at - row.created) / length, 0), 1) * 100;
  const place = (began, ended) => `left:min(${share(began)}%,100% - 5px);width:${share(ended) - share(began)}%`;
  const bar = (process, { run, began = started, ended = end, exit_code: code, ending }) => {
    const text = `${process ? `${process}, run ${run}` : "The command"}: ${ending ?? (row.ended == null ? "running" : "ended with the task")}, ${duration(ended - began)}`;
    const tone = code == null ? (row.ended == null ? "good" : null) : code === 0 ? "done" : row.state === "killed" && end - ended < 1 ? null : "bad";
    const href = is_kept && address(taskPath(row.id, "logs"), process ? { process, run, stream: code ? "stderr" : null } : {});
    return h(href ? "a.run" : "span.run", { key: run, href, class: tone, style: place(began, ended), title: text, "aria-label": href && text });
  };
  const lane = (name, bars, note) => h(".lane", h("span.line", visible(name)), h(".track", bars), h("span.soft.small.wide", note));
  const whole = { exit_code: row.state === "killed" ? null : row.exit_code, ending: row.exit_code == null ? undefined : `exit code ${row.exit_code}` };
  return card("Processes", legend(RUN_STATES), h(".lanes",
    lane("launch", h("span.run.launch", { style: place(row.created, started) }), duration(started - row.created)),
    processes.length
      ? processes.map(({ name, runs }) => lane(name, runs.map((run) => bar(name, run)), runs.length ? count(runs.at(-1).run + 1, "run") : row.ended == null ? "waiting" : "never ran"))
      : lane("command", bar(null, whole), duration(end - started)),
    h(".lane.soft.small", h("span"), h(".ends", h("span", clock(row.created, true)), h("span", row.ended == null ? "now" : clock(end, true))), h("span.wide"))));
}

function details({ row, entry, ports, gpus }) {
  const list = (items, make) => items.length > 0 && items.map(make);
  const facts = {
    Id: h("code", row.id), "Mesos task": row.mesos_task_id, Image: row.image, User: row.user, Role: row.role, Framework: row.framework,
    Created: moment(row.created), Ended: row.ended && moment(row.ended), Driver: entry?.driver,
    GPUs: list(row.gpus, (uuid) => h("", gpus[uuid] && `${gpus[uuid].label} · `, h("span.soft", uuid))),
    Ports: Object.entries(ports).map(([name, port]) => `${name} ${port}`).join(", "),
    Labels: list(Object.entries(entry?.owner.labels ?? {}), ([key, value]) => h("a.tag", { href: address("/tasks", { q: `${key}=${value}` }) }, visible(`${key}=${value}`))),
  };
  return card("Details", null, h("dl", Object.entries(facts).map(([name, value]) => value && h("", h("dt", name), h("dd", typeof value === "string" ? visible(value) : value)))));
}

export async function taskPage(name, tab = "") {
  const task = await ask(taskPath(name), { series: tab ? null : 1 }), { row } = task;
  const gone = h(".card", empty("Its logs and files are not kept", prose(row.framework === "another engine" ? "Another engine's container has them there." : "`history` in the config says how many ended tasks keep theirs.")));
  const content = !tab ? [h(".notices", verdict(task)), stats(task), timeline(task), charts(task), details(task)]
    : !task.is_kept ? gone : tab === "logs" ? logsTab(task) : await filesTab(task);
  return {
    title: nameOf(row),
    content: [
      heading([h("span.line", nameOf(row)), statePill(row)], visible([row.user, row.framework, row.image].filter(Boolean).join(" · ")) || NONE),
      h("nav.tabs", { "aria-label": "Parts of the task" }, Object.entries({ "": "Overview", logs: "Logs", files: "Files" }).map(([key, text]) =>
        h("a", { href: taskPath(name, key), "aria-current": key === tab && "page" }, text))),
      h("", { key: tab }, content),
    ],
  };
}
