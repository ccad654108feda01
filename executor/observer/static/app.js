// Picks the page for the address, and keeps it up to date for as long as it is in view.
import { Refusal, ask, go } from "./address.js";
import { h, show } from "./dom.js";
import { sentence } from "./format.js";
import { clusterPage } from "./pages/cluster.js";
import { hostPage } from "./pages/host.js";
import { jobPage } from "./pages/job.js";
import { queuePage } from "./pages/queue.js";
import { taskPage } from "./pages/task.js";
import { tasksPage } from "./pages/tasks.js";
import { usagePage } from "./pages/usage.js";
import { empty, prose } from "./parts.js";

// Each page takes the rest of the path and gives {title, content}. It may add `wait`, the time until its next refresh.
const PAGES = { "": hostPage, tasks: tasksPage, task: taskPage, queue: queuePage, job: jobPage, usage: usagePage, cluster: clusterPage };
const LISTS = { task: ["/tasks", "See all tasks"], job: ["/queue", "See the queue"] };
const USUAL_WAIT = 2000;
const element = (id) => document.getElementById(id);
let turn = 0, timer, shownPath, site;

function setLive(isLive) {
  show(element("live"), isLive ? "Live" : "Reconnecting…");
  document.body.classList.toggle("offline", !isLive);
}

async function load(name, rest) {
  try {
    site ??= await ask("/site");
    return await PAGES[name](...rest.map(decodeURIComponent));
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    const [href, text] = LISTS[name] ?? [location.pathname, "Start again"], back = h("a", { href }, text);
    return { title: error.status === 404 ? "Not found" : "Not available", content: h(".card", empty(sentence(error.message), prose(error.remedy), " ", back)) };
  }
}

async function refresh() {
  clearTimeout(timer);
  const mine = ++turn, path = location.pathname, [, name, ...rest] = path.split("/");
  for (const link of document.querySelectorAll(".top nav a")) {
    link.ariaCurrent = link.pathname === (LISTS[name]?.[0] ?? `/${name}`) ? "page" : null;
  }
  const page = await load(name, rest).catch((error) => console.warn(error));
  if (mine !== turn) return;
  setLive(Boolean(page));
  if (!document.hidden) timer = setTimeout(refresh, page?.wait ?? USUAL_WAIT);
  if (page) {
    document.title = `${page.title} · ${site.host} · gpuexec`;
    show(element("host"), site.host);
    show(element("version"), `gpuexec ${site.version}`);
    const focused = document.activeElement;
    show(element("page"), h("", { key: name }, page.content));
    if (shownPath && path !== shownPath) arrive(focused);
    shownPath = path;
  } else if (path !== shownPath) {
    show(element("page"), h(".card", empty("The observer does not answer", "Tasks do not depend on it. This page keeps trying.")));
  }
}

let wantsSearch = false;

function arrive(focused) {
  scrollTo(0, 0);
  if (wantsSearch) document.querySelector("input[type=search]")?.focus();
  else if (focused === document.body || !focused.isConnected) element("page").focus({ preventScroll: true });
  wantsSearch = false;
}

addEventListener("navigated", refresh);
addEventListener("popstate", refresh);
document.addEventListener("visibilitychange", () => document.hidden || refresh());

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href]");
  const isPlain = !(event.button || event.metaKey || event.ctrlKey || event.shiftKey || event.altKey);
  if (link && isPlain && link.origin === location.origin && !link.matches("[download], [target], .skip")) {
    event.preventDefault();
    if (link.ariaDisabled !== "true") go(link.href);
  }
});

document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.matches("input, select")) return;
  event.preventDefault();
  const field = document.querySelector("input[type=search]");
  if (field) return field.select();
  wantsSearch = true;
  go("/tasks");
});

element("theme").onclick = () => {
  localStorage.theme = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  applyTheme();
};

refresh();
