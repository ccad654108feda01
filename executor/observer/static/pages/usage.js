// GPU-hours held and used: the report of `gpuexec usage`.
import { address, ask, query } from "../address.js";
import { chart, legend } from "../chart.js";
import { h } from "../dom.js";
import { NONE, count, hours, percent, visible } from "../format.js";
import { card, choices, empty, heading, notice, stat, table } from "../parts.js";

const PERIODS = { "1h": "Hour", "24h": "Day", "7d": "Week", "30d": "30 days", "365d": "Year" };
const GROUPS = { user: "User", name: "Name", role: "Role", framework: "Framework", image: "Image" };
const STEPS = { 300: "every five minutes", 3600: "by hour", 86400: "by day", 604800: "by week" };

// The bars begin on the reader's own hours and days.
const zone = -new Date().getTimezoneOffset();
const share = (row) => (row.gpu_hours_measured ? (100 * row.gpu_hours_used) / row.gpu_hours_measured : null);

function groups(by, rows) {
  const most = rows[0].gpu_hours_held || 1, width = (part, whole) => `width:${((100 * part) / (whole || 1)).toFixed(1)}%`;
  const name = (row) => (row[by] == null ? h("span.soft", "Not known") : h("a.name", { href: address("/tasks", { q: row[by] }) }, visible(row[by])));
  return table([
    [GROUPS[by] ?? visible(by), name, "fill"],
    [h("span.unseen", "Held and used"), (row) => h("span.held", { style: width(row.gpu_hours_held, most) }, h("span", { style: width(row.gpu_hours_used, row.gpu_hours_held) })), "wide bars"],
    ["Held", (row) => hours(row.gpu_hours_held), "number"],
    ["Used", (row) => (row.gpu_hours_measured ? hours(row.gpu_hours_used) : NONE), "number"],
    ["Use", (row) => h("span", { class: (share(row) ?? 100) < 25 ? "low" : null }, percent(share(row))), "number"],
    ["Tasks", (row) => row.tasks.toLocaleString(), "wide number"],
    ["CPU-hours", (row) => hours(row.cpu_hours), "wide number"],
  ], rows, (row) => JSON.stringify(row[by]));
}

export async function usagePage() {
  const { since = "7d", until, by = "user" } = query(), report = await ask("/usage", { since, until, by, zone }), { total, rows } = report;
  const series = [{ label: "Held", values: report.held, colour: "pale", format: hours }, { label: "Used", values: report.used, colour: "accent", format: hours }];
  return {
    title: "Usage",
    wait: 15000,
    content: [
      heading("Usage", "GPU-hours on this host, with the tasks that still run", choices("Period", "since", since, PERIODS, { until: null }),
        h("a.button", { href: address("/usage.csv", { since, until, by }), download: true }, "CSV")),
      h(".notices", report.unreadable > 0 && notice("warn", `${count(report.unreadable, "line")} of the ledger could not be read`, "They are damaged or from a later gpuexec, and are not counted.")),
      !rows.length ? h(".card", { key: "none" }, empty("No task ran in this period", "Choose a longer one. Each task is counted from the moment that it starts.")) : [
        h(".stats",
          stat("GPU-hours held", hours(total.gpu_hours_held), `by ${count(total.tasks, "task")}`),
          stat("GPU-hours used", hours(total.gpu_hours_used), "weighted by utilisation"),
          stat("Held but not used", hours(Math.max(total.gpu_hours_measured - total.gpu_hours_used, 0)), "GPU-hours"),
          stat("Use", percent(share(total)), "of the hours measured")),
        card(`GPU-hours ${STEPS[report.step] ?? "over time"}`, legend(series), h(".plot", chart("GPU-hours held and used over time", { at: report.at, series, height: 220, barStep: report.step }))),
        h("section.card", { key: "groups" }, h("header", h("h2", "Who had them"), choices("Group by", "by", by, GROUPS)), groups(by, rows),
          report.groups > rows.length && h("p.padded.soft", `These are the largest of ${report.groups.toLocaleString()}. The CSV has them all.`)),
      ],
    ],
  };
}
