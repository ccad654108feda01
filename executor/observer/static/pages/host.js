// This host: its GPUs, what runs on them, how they are connected, and the doctor's findings.
import { ask, query, taskPath } from "../address.js";
import { chart, legend } from "../chart.js";
import { h } from "../dom.js";
import { NONE, bytes, count, percent, sentence, sum, visible } from "../format.js";
import { card, choices, empty, heading, isIdle, nameOf, notice, pill, prose, since, stat, statePill, taskTable } from "../parts.js";

const RANGES = { 300: "5m", 900: "15m", 3600: "1h", 21600: "6h", 86400: "24h" };
const USE = { label: "Utilisation", colour: "accent", format: percent };
const MEMORY = { label: "Memory", colour: "violet", format: bytes, fill: false };
const PATHS = { PIX: "one PCIe switch", PXB: "several PCIe switches", PHB: "a host bridge", NODE: "one NUMA node", SYS: "across NUMA nodes" };
const MOST_TASKS = 20;

function holders(gpu, tasks) {
  const known = tasks.filter((task) => gpu.holders.includes(task.id));
  if (!known.length) return h(".line", { title: gpu.holder }, prose(gpu.holder));
  return known.map((task) => h(".line", h("a.name", { href: taskPath(task.id) }, nameOf(task)), h("span.soft", ` · ${visible(task.user ?? task.framework ?? "")}`)));
}

function gpuCard(gpu, { tasks, at }) {
  const idler = gpu.state === "held" && tasks.find((task) => task.gpus.includes(gpu.uuid) && isIdle(task));
  const series = [{ ...USE, values: gpu.series.utilization }, { ...MEMORY, values: gpu.series.memory, scale: 100 / (gpu.memory || Infinity) }];
  const unheld = gpu.fault ? visible(gpu.fault) : gpu.state === "partitioned" ? "Split into MIG instances" : gpu.utilization >= 5 ? "Busy outside gpuexec" : "No holder";
  return h("article.card.gpu", { key: gpu.uuid, class: gpu.fault ? "bad" : gpu.state, "aria-label": `GPU ${gpu.label}` },
    h("header", h("h2", { title: `${gpu.model}\n${gpu.uuid}\n${gpu.pci}` }, `${gpu.is_instance ? "MIG" : "GPU"} ${gpu.label}`), idler ? statePill(idler) : pill(gpu.state)),
    gpu.holder ? holders(gpu, tasks) : h(".soft.line", { title: gpu.fault }, unheld),
    h(".figures", h("strong", percent(gpu.utilization)), h("span.soft.small", gpu.memory_used == null ? bytes(gpu.memory || null) : `${bytes(gpu.memory_used)} of ${bytes(gpu.memory)}`)),
    chart(`Utilisation and memory of GPU ${gpu.label} over time`, { at, series, max: 100, height: 64, isBare: true }));
}

function stats({ gpus, tasks, waiting }) {
  const units = gpus.filter((gpu) => gpu.state !== "partitioned"), inState = (state) => units.filter((gpu) => gpu.state === state);
  const measured = inState("held").filter((gpu) => gpu.utilization != null);
  const idle = sum(tasks.filter(isIdle).map((task) => task.gpus.length)), broken = units.filter((gpu) => gpu.fault).length;
  return h(".stats",
    stat("GPUs held", [inState("held").length, h("span.soft", ` / ${units.length}`)], `${inState("free").length} free${waiting ? `, ${count(waiting, "task")} waiting` : ""}`),
    stat("Utilisation", percent(measured.length ? sum(measured.map((gpu) => gpu.utilization)) / measured.length : null), "of those held"),
    stat("Held but idle", idle, idle ? h("a", { href: "/tasks?state=idle" }, `by ${count(tasks.filter(isIdle).length, "task")}`) : "no task is idling", idle ? "warn" : null),
    stat("Out of use", broken, broken ? "with a hardware fault" : "every GPU is healthy", broken ? "bad" : null));
}

function topology({ gpus, links }) {
  const linked = gpus.filter((gpu) => links.some(({ first, second }) => gpu.uuid === first || gpu.uuid === second));
  if (!linked.length) return null;
  const between = new Map(links.flatMap((link) => [[link.first + link.second, link], [link.second + link.first, link]]));
  const word = (link) => (link.nvlinks ? `NV${link.nvlinks}` : link.pcie);
  const meaning = (link) => (link.nvlinks ? count(link.nvlinks, "NVLink") : PATHS[link.pcie]);
  const cell = (link) => (link ? h("td", { class: link.nvlinks ? "nvlink" : link.pcie, title: meaning(link) }, word(link)) : h("td.self"));
  return card("Topology", "how each pair is connected",
    h(".scroll.padded", h("table.matrix", { style: `--columns:${linked.length + 1}` },
      h("tr", h("td.self"), linked.map((gpu) => h("th", { scope: "col" }, gpu.label))),
      linked.map((a) => h("tr", h("th", { scope: "row" }, a.label), linked.map((b) => cell(between.get(a.uuid + b.uuid))))))),
    h("p.padded.soft.small.legend", [...new Map(links.map((link) => [word(link), meaning(link)]))].map(([name, text]) => h("span", h("b", name), `: ${text}`))));
}

function health({ value: findings, at, problem, remedy }) {
  if (problem) return card("Health", null, empty(sentence(problem), prose(remedy)));
  if (!findings) return card("Health", null, empty("Checking the host…"));
  const order = ["fault", "warning", "ok"];
  return card("Health", ["checked ", since(at)], h("ul.findings", findings.toSorted((a, b) => order.indexOf(a.status) - order.indexOf(b.status)).map((finding) =>
    h("li", pill(finding.status, finding.check), h("", { class: finding.status === "ok" ? "soft" : null },
      h("span.unseen", `${finding.status}: `), prose(finding.detail), finding.remedy && h("p.soft", prose(finding.remedy)))))));
}

export async function hostPage() {
  const range = query().range ?? "300", host = await ask("/host", { range }), { gpus, tasks } = host;
  const boards = gpus.filter((gpu) => !gpu.is_instance), faulty = boards.filter((gpu) => gpu.fault);
  const models = [...Map.groupBy(boards, (gpu) => gpu.model)].map(([model, same]) => `${same.length} × ${model}`);
  const facts = [...models, host.driver && `driver ${host.driver}`, host.cuda && `CUDA ${host.cuda}`].filter(Boolean).join(" · ");
  const more = h("a", { href: "/tasks" }, tasks.length > MOST_TASKS ? `All ${tasks.length} live tasks` : "All tasks");
  return {
    title: faulty.length ? `(${faulty.length}) Host` : "Host",
    wait: host.is_pending ? 300 : undefined,
    content: [
      heading("Host", facts || NONE, gpus.length > 0 && [legend([USE, MEMORY]), choices("Period", "range", range, RANGES)]),
      h(".notices",
        host.problem && host.expects_driver && notice("bad", host.problem, host.remedy),
        gpus.filter((gpu) => gpu.fault && (!gpu.is_instance || !faulty.length)).map((gpu) => notice("bad", `GPU ${gpu.label} is out of use: ${gpu.fault}`, gpu.remedy))),
      gpus.length ? [stats(host), h(".gpus", { key: "gpus" }, gpus.map((gpu) => gpuCard(gpu, host)))]
        : h(".card", { key: "none" }, host.is_pending ? empty("Looking for GPUs…") : empty("No GPU is usable here", prose("Tasks that need none still run. To try gpuexec with simulated GPUs, start it under `gpuexec simulate`."))),
      card("Live tasks", more, tasks.length ? taskTable(tasks.slice(0, MOST_TASKS)) : empty("Nothing is running", prose("Start a task with `gpuexec run --gpus 1 -- nvidia-smi`, and it appears here."))),
      h(".columns", { key: "columns" }, health(host.doctor), topology(host)),
    ],
  };
}
