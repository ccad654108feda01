// The cluster: each agent's GPUs, who holds them, and the way to that agent's own observer.
import { ask, now, observerOf, query, taskPath } from "../address.js";
import { h } from "../dom.js";
import { NONE, ago, bytes, count, duration, sum, visible } from "../format.js";
import { empty, gpuState, heading, notice, pill, prose, searchField, staleNotice, stat } from "../parts.js";

const MOST_AGENTS = 120, MOST_HOLDERS = 8, MOST_SLOTS = 64;

const isAway = ({ state }) => ["lost", "returning", "disconnected"].includes(state);
/** Only an agent's own host can say that a GPU which Mesos has not allocated is free. It then says what is `withheld`. */
const isChecked = (agent) => agent.state === "active" && agent.withheld != null;
const holdsGpus = (task) => task.gpus || task.gpu_memory;
const allocated = (agent) => (isAway(agent) ? 0 : agent.gpus - agent.free_gpus);
const free = (agent) => Math.max(agent.free_gpus - (agent.withheld?.length ?? 0), 0);

function slots(agent) {
  if (!agent.gpus) return h(".slots", h("span.soft.small", agent.gpus === 0 ? "no whole GPUs" : "its GPUs are not known yet"));
  const kind = (index) => (isAway(agent) ? "unsure" : index < allocated(agent) ? "taken" : index < agent.gpus - free(agent) ? "withheld" : isChecked(agent) ? null : "unsure");
  const text = isAway(agent) ? `${count(agent.gpus, "GPU")} out of reach` : `${free(agent)} of ${agent.gpus} ${isChecked(agent) || !free(agent) ? "free" : "not allocated"}`;
  return h(".slots", Array.from({ length: Math.min(agent.gpus, MOST_SLOTS) }, (_, index) => h("i", { class: kind(index) })), h("span.soft.small", text));
}

function agentCard(agent, port) {
  const origin = observerOf(agent.hostname, port);
  const link = (path, text) => (origin ? h("a", { href: origin + path }, visible(text)) : visible(text));
  const holders = agent.holders.filter(holdsGpus), others = agent.holders.length - Math.min(holders.length, MOST_HOLDERS);
  const { gpu_model: model, gpu_driver: driver } = agent.attributes;
  const doing = (task) => (isAway(agent) ? "not known" : task.state === "running" && task.since ? duration(Math.round(now - task.since)) : task.state);
  const holder = (task) => [
    h("span.line", link(taskPath(task.task_id), task.name || task.task_id), h("span.soft", ` · ${visible(task.user ?? task.framework)}`)),
    h("span.soft.small", `${task.gpus ? count(task.gpus, "GPU") : bytes(task.gpu_memory)} · ${doing(task)}`),
  ];
  const placeholder = (task) => [h("span.line.soft", prose(task.bad_gpu)), pill("faulty", "out of use")];
  const facts = [agent.seen && `last seen ${ago(agent.seen)}`, model, driver && `driver ${driver.replace(/^v/, "")}`];
  return h("article.card.agent", { key: agent.id, "aria-label": agent.hostname },
    h("header", h("h2.line", link("/", agent.hostname)), pill(agent.state)),
    h(".soft.small.line", visible(facts.filter(Boolean).join(" · ") || agent.address)),
    slots(agent),
    h("ul",
      holders.slice(0, MOST_HOLDERS).map((task) => h("li", { key: task.task_id }, task.bad_gpu ? placeholder(task) : holder(task))),
      Object.entries(agent.free_gpu_memory).map(([number, size]) => h("li.soft.small", `GPU ${number} is shared, with ${bytes(size)} not allocated`)),
      agent.withheld?.map((gpu) => h("li", { key: gpu.id }, h("span.line", `GPU ${visible(gpu.id)}`, gpu.why && h("span.soft", " · ", prose(gpu.why))), pill(gpuState(gpu)))),
      others > 0 && h("li.soft.small", count(others, holders.length ? "other task" : "task"))));
}

function stats({ agents, unreachable }) {
  const holders = agents.filter((agent) => !isAway(agent)).flatMap((agent) => agent.holders.filter((task) => holdsGpus(task) && !task.bad_gpu));
  const active = agents.filter((agent) => agent.state === "active"), checked = active.filter(isChecked);
  const surelyFree = sum(checked.map(free)), unsure = sum(active.map(free)) - surelyFree, mostFree = Math.max(0, ...checked.map(free));
  const others = [...Map.groupBy(agents.filter((agent) => agent.state !== "active"), ({ state }) => state)].map(([state, same]) => `${same.length} ${state}`);
  const total = sum(agents.map((agent) => agent.gpus)), outOfReach = sum(agents.filter(isAway).map((agent) => agent.gpus));
  // The master counts the agents that it has lost, even those that this observer has never seen.
  const unseen = unreachable - agents.filter(({ state }) => state === "lost").length;
  if (unseen > 0) others.push(`${unseen} lost earlier`);
  return h(".stats",
    stat("GPUs allocated", [sum(agents.map(allocated)), h("span.soft", ` / ${total - outOfReach}`)],
      `to ${count(holders.length, "task")}${outOfReach ? `; ${outOfReach} more are out of reach` : ""}`),
    stat("GPUs free", unsure && !checked.length ? NONE : surelyFree,
      unsure ? `${unsure} not allocated, on agents whose observers do not answer` : mostFree ? `up to ${mostFree} on one agent` : "new tasks will wait"),
    stat("Users", new Set(holders.map((task) => task.user)).size, "who hold GPUs"),
    stat("Agents active", active.length, others.join(", ") || "all of them", active.length < agents.length ? "warn" : null));
}

function cluster(value, port) {
  const words = (query().q ?? "").toLowerCase().split(/\s+/);
  const textOf = (agent) => [agent.hostname, agent.state, ...Object.values(agent.attributes), ...agent.holders.flatMap((task) => [task.name, task.user, task.framework])].join(" ").toLowerCase();
  const found = value.agents.filter((agent) => words.every((word) => textOf(agent).includes(word))).toSorted((a, b) => isAway(b) - isAway(a));
  return [
    stats(value),
    h(".toolbar", { key: "search" }, searchField("Search agents", "Search by agent, task, user or model")),
    found.length ? h(".agents", { key: "agents" }, found.slice(0, MOST_AGENTS).map((agent) => agentCard(agent, port))) : h(".card", empty("No agent fits", "Try fewer words.")),
    found.length > MOST_AGENTS && h("p.soft", `These are the first ${MOST_AGENTS} of ${found.length}. Search to see the others.`),
  ];
}

function nothing({ master, value, trouble }) {
  if (!master) return empty("No master is set", prose("Start the observer with `--master HOST:5050` to see every agent's GPUs here."));
  if (trouble) return empty("The cluster is out of sight", "Its tasks run on without a master, and the other pages still show this host. This page keeps trying.");
  if (!value) return empty("Asking the master…");
  if (value.is_master_new) return empty("The master has only just started", "Any agents are returning, and appear here as they register. Their tasks run on meanwhile.");
  return value.unreachable ? empty(`The master has lost ${count(value.unreachable, "agent")}`, "It has no others.") : empty("The master has no agents", "They appear here as they register.");
}

export async function clusterPage() {
  const answer = await ask("/cluster"), { master, value, is_current, port } = answer;
  const areReturning = is_current && value?.agents.some(({ state }) => state === "returning");
  return {
    title: "Cluster",
    content: [
      heading("Cluster", master ? `The agents of the master at ${master}` : "Every agent of a Mesos master"),
      h(".notices", master && staleNotice(answer, "the master"), areReturning && notice("warn", "the master is new, and agents are returning", "Their tasks run on meanwhile.")),
      value?.agents.length ? h("", { key: "cluster", class: !is_current && "stale" }, cluster(value, port)) : h(".card", nothing(answer)),
    ],
  };
}
