// The master's view: each agent's GPUs, who holds them, and the way to that agent's own observer.
import { ask, changed, go, now, query, taskPath } from "../address.js";
import { h } from "../dom.js";
import { ago, count, duration, sum, visible } from "../format.js";
import { empty, heading, notice, pill, prose, stat } from "../parts.js";

const MOST_AGENTS = 120, MOST_HOLDERS = 8, MOST_SLOTS = 64;

/** Gives the address of an agent's observer, which is taken to listen on the same port as this page's. */
function observerOf({ hostname }, port) {
  const origin = `${location.protocol}//${hostname.includes(":") ? `[${hostname}]` : hostname}:${port}`;
  return /^[\w.:-]+$/.test(hostname) ? origin : null;
}

function agentCard(agent, port) {
  const origin = observerOf(agent, port), held = agent.gpus - agent.free_gpus;
  const link = (path, text) => (origin ? h("a", { href: origin + path }, visible(text)) : visible(text));
  const holders = agent.holders.filter((task) => task.gpus), others = agent.holders.length - Math.min(holders.length, MOST_HOLDERS);
  const { gpu_model: model, gpu_driver: driver } = agent.attributes;
  return h("article.card.agent", { key: agent.id, "aria-label": agent.hostname },
    h("header", h("h2.line", link("/", agent.hostname)), pill(agent.state)),
    h(".soft.small.line", visible([model, driver && `driver ${driver.replace(/^v/, "")}`].filter(Boolean).join(" · ") || agent.address)),
    h(".slots", Array.from({ length: Math.min(agent.gpus, MOST_SLOTS) }, (_, index) => h("i", { class: index < held ? "taken" : null })),
      h("span.soft.small", agent.gpus ? `${agent.free_gpus} of ${agent.gpus} free` : "no GPUs")),
    h("ul", holders.slice(0, MOST_HOLDERS).map((task) => h("li", { key: task.task_id },
      h("span.line", link(taskPath(task.task_id), task.name || task.task_id), h("span.soft", ` · ${visible(task.user ?? task.framework)}`)),
      h("span.soft.small", `${count(task.gpus, "GPU")} · ${task.state === "running" && task.since ? duration(Math.round(now - task.since)) : task.state}`))),
      others > 0 && h("li.soft.small", count(others, holders.length ? "other task" : "task"))));
}

function agents(all, port) {
  const { q = "" } = query(), words = q.toLowerCase().split(/\s+/);
  const textOf = (agent) => [agent.hostname, agent.state, ...Object.values(agent.attributes), ...agent.holders.flatMap((task) => [task.name, task.user, task.framework])].join(" ").toLowerCase();
  const found = all.filter((agent) => words.every((word) => textOf(agent).includes(word)));
  const active = all.filter((agent) => agent.state === "active"), holders = all.flatMap((agent) => agent.holders.filter((task) => task.gpus));
  const mostFree = Math.max(0, ...active.map((agent) => agent.free_gpus));
  const total = sum(all.map((agent) => agent.gpus)), away = all.length - active.length;
  return [
    h(".stats",
      stat("GPUs held", [total - sum(all.map((agent) => agent.free_gpus)), h("span.soft", ` / ${total}`)], `by ${count(holders.length, "task")}`),
      stat("GPUs free", sum(active.map((agent) => agent.free_gpus)), mostFree ? `up to ${mostFree} on one agent` : "new tasks will wait"),
      stat("Users", new Set(holders.map((task) => task.user)).size, "who hold GPUs"),
      stat("Agents", all.length, away ? `${away} not taking tasks` : "all active", away ? "warn" : null)),
    h(".toolbar", { key: "search" }, h("input", {
      type: "search", value: q, placeholder: "Search by agent, task, user or model", "aria-label": "Search agents",
      oninput: ({ target }) => go(changed({ q: target.value }), { replace: true }),
    })),
    found.length ? h(".agents", { key: "agents" }, found.slice(0, MOST_AGENTS).map((agent) => agentCard(agent, port))) : h(".card", empty("No agent fits", "Try fewer words.")),
    found.length > MOST_AGENTS && h("p.soft", `These are the first ${MOST_AGENTS} of ${found.length}. Search to see the others.`),
  ];
}

export async function clusterPage() {
  const { master, value, at, problem, remedy, port } = await ask("/cluster");
  const nothing = !master ? empty("No master is set", prose("Start the observer with `--master HOST:5050` to see every agent's GPUs here."))
    : problem ? empty("The cluster is out of sight", "Its tasks run on without a master, and the other pages still show this host. This page keeps trying.")
    : value ? empty("The master has no agents", "They appear here as they register.") : empty("Asking the master…");
  return {
    title: "Cluster",
    content: [
      heading("Cluster", master ? `As the master at ${master} sees it` : "Every agent of a Mesos master"),
      h(".notices", problem && notice("bad", problem, `${remedy}${value?.length ? ` What follows is from ${ago(at).replace("just now", "a moment ago")}.` : ""}`)),
      value?.length ? h("", { key: "cluster", class: problem && "stale" }, agents(value, port)) : h(".card", nothing),
    ],
  };
}
