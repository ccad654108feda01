// Live and ended tasks, with search and filters.
import { ask, changed, query } from "../address.js";
import { days, instants } from "../days.js";
import { h } from "../dom.js";
import { count, visible } from "../format.js";
import { choices, empty, heading, noTasks, notice, pager, searchField, taskTable } from "../parts.js";

const STATES = { all: "All", live: "Live", idle: "Idle", finished: "Finished", failed: "Failed", killed: "Killed" };

/** A filter that a link has set, as a button that takes it off. */
const chip = (key, text, without) => h("a.button.chip", { key, href: changed({ ...without, page: null }), "aria-current": "true", title: "Take this filter off" }, text, " ×");

export async function tasksPage() {
  const { q = "", state = "all", gpus, by, is, since, page } = query();
  const found = await ask("/tasks", { q, state, gpus, by, is, page, ...instants() });
  const { tasks, counts, known, is_cut } = found;
  const labels = Object.fromEntries(Object.entries(STATES).map(([key, text]) => [key, [text, h("span.count", counts[key].toLocaleString())]]));
  const nothing = known
    ? empty("No task fits", "Try fewer words, or ", h("a", { href: "/tasks" }, "clear the filters"), ".")
    : noTasks(found.is_roots, "No task has run here yet");
  return {
    title: "Tasks",
    content: [
      heading("Tasks", `${is_cut ? "The newest " : ""}${count(known, "task")} on this host, live ones first`, days()),
      h(".toolbar",
        searchField("Search tasks", "Name, id, user, label or outcome"),
        choices("State", "state", state, labels, { page: null }),
        h("a.button", { key: "gpus", href: changed({ gpus: gpus ? null : 1, page: null }), "aria-current": Boolean(gpus) && "true" }, "With GPUs"),
        by && chip("by", `${visible(by)} is ${is ? visible(is) : "not known"}`, { by: null, is: null }),
        since && chip("since", `since ${visible(since)}`, { since: null, until: null })),
      h(".notices", is_cut && notice(null, "older tasks are not searched", "Choose days to find those.")),
      h(".card", { key: "tasks" }, tasks.length ? taskTable(tasks) : nothing),
      pager("Pages of tasks", found, "Newer", "Older"),
    ],
  };
}
