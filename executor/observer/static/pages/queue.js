// The queue: who runs, who waits in what order and why, and each user's share.
import { ask, changed, jobPath, now, query } from "../address.js";
import { h } from "../dom.js";
import { NONE, bytes, clock, count, day, duration, percent, sum, visible } from "../format.js";
import { card, empty, heading, jobPill, meter, pager, prose, searchField, since, staleNotice, stat, table } from "../parts.js";

const HALF_A_DAY = 12 * 3600;

function nameOf(job, ...details) {
  const name = visible(job.name ?? job.id);
  return [job.is_readable === false ? h("b", name) : h("a.name", { href: jobPath(job.id) }, name), h("span.soft.small.line", visible(details.filter(Boolean).join(" · ")))];
}

function expected({ starts, ends }) {
  const at = Math.ceil((starts ?? ends) / 60) * 60;
  return !at ? NONE : `${starts ? "starts" : "ends"} by ${at - now < HALF_A_DAY ? "" : `${day(at)}, `}${clock(at)}`;
}

function rowsTable(rows, hasSeveralPools) {
  const isWaiting = rows[0].state === "waiting";
  const job = (row) => [
    nameOf(row, row.user, row.priority !== "normal" && `${row.priority} priority`, hasSeveralPools && (row.master ?? "this host"), row.name && row.id),
    row.why && h(".why", prose(row.why)),
    expected(row) !== NONE && h(".soft.small.narrow", expected(row)),
  ];
  return table([
    isWaiting && ["Place", (row) => row.place ?? h("span.soft", { title: "It waits for something other than room." }, "held"), "place"],
    [isWaiting ? "Job, and why it waits" : "Job", job, "grow most"],
    ["Tasks", (row) => row.instances.toLocaleString(), "wide number"],
    ["GPUs", (row) => (row.instances * row.gpus).toLocaleString(), "number"],
    [isWaiting ? "Waited" : "Time", (row) => duration(Math.round(now - row.since)), "number"],
    ["Expected", expected, "wide number soft expected"],
  ].filter(Boolean), rows, (row) => row.id);
}

function usersTable(users) {
  const share = ({ share }) => (share == null ? h("span.soft", "not known") : h("span.gauge", meter(share), percent(100 * share)));
  return table([
    ["User", ({ user }) => h("a.name", { href: changed({ q: user, page: null }) }, visible(user)), "fill"],
    ["Share of recent use", share, "wraps"],
    ["GPUs held", (user) => user.running_gpus.toLocaleString(), "number wraps"],
    ["GPUs asked for", (user) => user.waiting_gpus.toLocaleString(), "number wide"],
    ["Jobs waiting", (user) => user.waiting_jobs, "number wraps"],
  ], users.toSorted((a, b) => (b.share ?? 0) - (a.share ?? 0)), ({ user }) => user);
}

const endedTable = (jobs) => table([
  ["Job", (job) => nameOf(job, job.user, job.tally), "grow most"],
  ["State", jobPill],
  ["Keeps", (job) => bytes(job.size), "wide number"],
  ["Ended", (job) => since(job.ended), "wide number soft"],
], jobs, (job) => job.id);

function queue(found) {
  const { rows, users, ended, longest_since, has_several_pools } = found, total = (key) => sum(users.map((user) => user[key]));
  const part = (title, state, aside) => {
    const own = rows.filter((row) => row.state === state);
    return own.length > 0 && card(title, aside, rowsTable(own, has_several_pools));
  };
  const isEmpty = !total("running_jobs") && !total("waiting_jobs");
  return [
    h(".stats",
      stat("Jobs running", total("running_jobs"), `on ${count(total("running_gpus"), "GPU")}`),
      stat("Jobs waiting", total("waiting_jobs"), `for ${count(total("waiting_gpus"), "GPU")}`),
      stat("Longest wait", longest_since ? duration(Math.round(now - longest_since)) : NONE, longest_since ? "of a job that waits for room" : "no job waits for room"),
      stat("Users", users.filter((user) => user.running_jobs || user.waiting_jobs).length, "with jobs in the queue")),
    !isEmpty && h(".toolbar", { key: "search" }, searchField("Search the queue", "Search by job, user or priority")),
    part("Running", "running"),
    part("Waiting", "waiting", "in the queue's order"),
    !rows.length && h(".card", { key: "none" }, isEmpty ? empty("No job runs or waits", prose("Submit one with `gpuexec submit -d --gpus 1 -- nvidia-smi`.")) : empty("No job fits", "Try fewer words.")),
    pager("Pages of the queue", found),
    users.length > 0 && card("Fair share", "within a priority, the smallest share goes first", usersTable(users)),
    ended.length > 0 && card("Ended last", null, endedTable(ended)),
  ];
}

export async function queuePage() {
  const { q, page } = query(), answer = await ask("/queue", { q, page }), { value, trouble, is_current } = answer;
  const nothing = trouble ? empty("The queue is out of sight", "Running tasks do not depend on the scheduler. This page keeps trying.") : empty("Asking the scheduler…");
  return {
    title: "Queue",
    content: [
      heading("Queue", "The jobs of this machine's schedulers"),
      h(".notices", staleNotice(answer, "the scheduler")),
      value ? h("", { key: "queue", class: !is_current && "stale" }, queue(value)) : h(".card", nothing),
    ],
  };
}
