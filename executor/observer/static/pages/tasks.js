// Live and ended tasks, with search and filters.
import { ask, changed, go, query } from "../address.js";
import { h } from "../dom.js";
import { count } from "../format.js";
import { choices, empty, heading, prose, taskTable } from "../parts.js";

const STATES = { all: "All", live: "Live", idle: "Idle", finished: "Finished", failed: "Failed", killed: "Killed" };

export async function tasksPage() {
  const { q = "", state = "all", gpus, page: wanted } = query();
  const { tasks, counts, known, page, pages } = await ask("/tasks", { q, state, gpus, page: wanted });
  const labels = Object.fromEntries(Object.entries(STATES).map(([key, text]) => [key, [text, h("span.count", counts[key].toLocaleString())]]));
  const turn = (text, to) => (to >= 1 && to <= pages ? h("a.button", { href: changed({ page: to }) }, text) : h("span.button.off", text));
  const nothing = known
    ? empty("No task fits", "Try fewer words, or ", h("a", { href: "/tasks" }, "clear the filters"), ".")
    : empty("No task has run here yet", prose("Start one with `gpuexec run --gpus 1 -- nvidia-smi`, and it appears here."));
  return {
    title: "Tasks",
    content: [
      heading("Tasks", `${count(known, "task")} on this host, live ones first`),
      h(".toolbar",
        h("input", {
          type: "search", value: q, placeholder: "Search by name, id, user, image or label", "aria-label": "Search tasks",
          oninput: ({ target }) => go(changed({ q: target.value, page: null }), { replace: true }),
          onkeydown: (event) => {
            if (event.key !== "Enter") return;
            // Without this, the same key press would also follow the link that has just got the focus.
            event.preventDefault();
            document.querySelector("tbody a")?.focus();
          },
        }),
        choices("State", "state", state, labels, { page: null }),
        h("a.button", { href: changed({ gpus: gpus ? null : 1, page: null }), "aria-current": Boolean(gpus) && "true" }, "With GPUs")),
      h(".card", tasks.length ? taskTable(tasks) : nothing),
      pages > 1 && h("nav.pager", { "aria-label": "Pages of tasks" }, turn("Newer", page - 1), h("span.soft", `Page ${page} of ${pages}`), turn("Older", page + 1)),
    ],
  };
}
