// GPU-hours held and used: the report of `gpuexec usage`.
import { Refusal, address, ask, query } from "../address.js";
import { chart, legend } from "../chart.js";
import { days, instants } from "../days.js";
import { h } from "../dom.js";
import { NONE, count, hours, percent, sentence, visible } from "../format.js";
import { card, choices, empty, heading, notice, prose, stat, table } from "../parts.js";

const PERIODS = { "1h": "Hour", "24h": "Day", "7d": "Week", "30d": "30 days", "365d": "Year" };
const GROUPS = { user: "User", name: "Name", role: "Role", framework: "Framework", image: "Image" };
const STEPS = { 300: "every five minutes", 3600: "by hour", 86400: "by day", 604800: "by week" };
const USUAL_PERIOD = "7d";

// The bars begin on the reader's own hours and days.
const zone = -new Date().getTimezoneOffset();
const share = (row) => (row.gpu_hours_measured ? (100 * row.gpu_hours_used) / row.gpu_hours_measured : null);
const ifMeasured = (row, value) => (row.gpu_hours_measured ? hours(Math.max(value, 0)) : NONE);
const unmeasured = (row) => Math.max(row.gpu_hours_held - row.gpu_hours_measured, 0);

function groups(by, rows, period) {
  const most = rows[0].gpu_hours_held || 1, width = (part, whole) => `width:${((100 * part) / (whole || 1)).toFixed(1)}%`;
  const name = (row) => h("a.name", { class: row[by] == null && "soft", href: address("/tasks", { by, is: row[by], ...period }) }, visible(row[by] ?? "Not known"));
  const bar = (row) => h("span.hours", { style: width(row.gpu_hours_held, most) },
    h("span.measured", { style: width(row.gpu_hours_measured, row.gpu_hours_held) }, h("span.used", { style: width(row.gpu_hours_used, row.gpu_hours_measured) })));
  return table([
    [GROUPS[by] ?? visible(by), name, "fill"],
    [h("span.unseen", "Held and used"), bar, "wide bars"],
    ["Held", (row) => hours(row.gpu_hours_held), "number"],
    ["Used", (row) => ifMeasured(row, row.gpu_hours_used), "number"],
    ["Use", (row) => h("span", { class: (share(row) ?? 100) < 25 ? "low" : null }, percent(share(row))), "number"],
    ["Not measured", (row) => (unmeasured(row) ? hours(unmeasured(row)) : NONE), "wide number"],
    ["Tasks", (row) => row.tasks.toLocaleString(), "wide number"],
    ["CPU-hours", (row) => (row.cpu_hours ? hours(row.cpu_hours) : NONE), "wide number"],
  ], rows, (row) => JSON.stringify(row[by]));
}

function figures(report, by, period) {
  const { total, rows, held, measured, used } = report, less = (whole, part) => whole.map((value, index) => Math.max(value - part[index], 0));
  // Each bar is drawn over the one before it, so what shows of a bar is its `part`.
  const series = [
    { label: "Not measured", values: held, part: less(held, measured), colour: "unknown", format: hours },
    { label: "Not used", values: measured, part: less(measured, used), colour: "pale", format: hours },
    { label: "Used", values: used, colour: "accent", format: hours },
  ];
  return [
    h(".stats",
      stat("GPU-hours held", hours(total.gpu_hours_held), `by ${count(total.tasks, "task")}`),
      stat("GPU-hours used", ifMeasured(total, total.gpu_hours_used), "weighted by utilisation"),
      stat("Held but not used", ifMeasured(total, total.gpu_hours_measured - total.gpu_hours_used), unmeasured(total) ? `and ${hours(unmeasured(total))} not measured` : "GPU-hours"),
      stat("Use", percent(share(total)), "of the hours measured")),
    card(`GPU-hours ${STEPS[report.step] ?? "over time"}`, legend(series.toReversed()), h(".plot", chart("GPU-hours held and used over time", { at: report.at, series, height: 220, barStep: report.step }))),
    h("section.card", { key: "groups" }, h("header", h("h2", "Who had them"), choices("Group by", "by", by, GROUPS)), groups(by, rows, period),
      report.groups > rows.length && h("p.padded.soft", `These are the largest of ${report.groups.toLocaleString()}. The CSV has them all.`)),
  ];
}

function scope({ has_scheduler, is_roots }) {
  const whose = is_roots === false ? "Your own GPU-hours" : "GPU-hours";
  return `${whose} on this host${has_scheduler ? " and wherever its scheduler's jobs ran" : ""}, with the tasks that still run`;
}

export async function usagePage() {
  const { from, to, by = "user", ...rest } = query(), hasDays = Boolean(from || to), since = hasDays ? null : (rest.since ?? USUAL_PERIOD);
  // With only a last day, the period is that day.
  const asked = hasDays ? instants(from ?? to, to) : { since, until: rest.until };
  const report = await ask("/usage", { ...asked, by, zone }).catch((error) => (error instanceof Refusal ? error : Promise.reject(error)));
  const nothing = report instanceof Refusal ? empty(sentence(report.message), prose(report.remedy))
    : !report.rows.length && (report.warnings.length ? empty("No task could be counted") : empty("No task ran in this period", "Choose a longer one. Each task is counted from the moment that it starts."));
  return {
    title: "Usage",
    wait: 15000,
    content: [
      heading("Usage", scope(report), choices("Period", "since", since, PERIODS, { until: null, from: null, to: null }), days(),
        h("a.button", { href: address("/usage.csv", { ...asked, by }), download: true }, "CSV")),
      h(".notices", report.warnings?.map((warning) => notice("warn", warning))),
      nothing ? h(".card", { key: "none" }, nothing) : figures(report, by, hasDays ? { from: from ?? to, to } : asked),
    ],
  };
}
