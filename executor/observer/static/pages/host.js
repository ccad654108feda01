// This host: its GPUs, what runs on them, how they are connected, and the doctor's findings.
import { ask, query, taskPath } from "../address.js";
import { chart, legend } from "../chart.js";
import { h } from "../dom.js";
import { NONE, ago, bytes, count, percent, sentence, sum, visible } from "../format.js";
import { card, choices, empty, gpuState, heading, idlePill, nameOf, noTasks, notice, pill, prose, since, stat, taskTable, userOf } from "../parts.js";

const RANGES = { 300: "5m", 900: "15m", 3600: "1h", 21600: "6h", 86400: "24h" };
const USE = { label: "Utilisation", colour: "accent", format: percent };
const MEMORY = { label: "Memory", colour: "violet", format: bytes, fill: false };
const PATHS = { PIX: "one PCIe switch", PXB: "several PCIe switches", PHB: "a host bridge", NODE: "one NUMA node", SYS: "across NUMA nodes" };
const UNHELD = { mig: "Split into MIG instances", not_leasable: "Not in `gpu.leasable`", unknown: "No holder is known" };
const MOST_TASKS = 20;

const taskAndUser = (task) => [h("a.name", { href: taskPath(task.id) }, nameOf(task)), h("span.soft", ` · ${userOf(task)}`)];

function shares({ shares, share_use, left_to_share, occupants }, tasks) {
  const line = (share, { utilization, memory_used: used }) => {
    const task = tasks.find(({ id }) => id === share.task_id);
    return h(".share", { key: share.task_id }, h(".line", task ? taskAndUser(task) : prose(share.holder)),
      h(".soft.small", used == null ? `${bytes(share.memory)}, use not known` : `${bytes(used)} of ${bytes(share.memory)} · ${percent(utilization)}`));
  };
  return [shares.map((share, index) => line(share, share_use[index])), occupants.map(occupant), h(".soft.small", `${bytes(left_to_share)} left to share`)];
}

const occupant = ({ pid, user, name, memory }) =>
  h(".line", { key: pid }, visible(name ?? "A process"), h("span.soft", ` · ${visible(user ?? "owner not known")} · pid ${pid}${memory ? ` · ${bytes(memory)}` : ""}`));

/** Says who has the GPU, or why nobody can. */
function whoHas(gpu, tasks) {
  const known = tasks.filter((task) => gpu.holders.includes(task.id)), line = (text) => h(".soft.line", prose(text));
  if (gpu.shares.length) return shares(gpu, tasks);
  if (known.length) return known.map((task) => h(".line", { key: task.id }, taskAndUser(task)));
  if (gpu.holder) return h(".line", prose(gpu.holder));
  if (gpu.fault) return line(gpu.fault);
  if (gpu.occupied_by) return gpu.occupants.length ? gpu.occupants.map(occupant) : line(gpu.occupied_by);
  if (gpu.drained) return null;
  if (gpu.promised_to) return line(`Kept for ${gpu.promised_to}`);
  return line(UNHELD[gpu.state] ?? (gpu.utilization >= 5 ? "Busy outside gpuexec" : "No holder"));
}

function gpuCard(gpu, { tasks, at }) {
  const series = [{ ...USE, values: gpu.series.utilization }, { ...MEMORY, values: gpu.series.memory, scale: 100 / (gpu.memory || Infinity) }];
  const isIdle = !gpu.fault && gpu.idle_seconds != null;
  return h("article.card.gpu", { key: gpu.uuid, class: gpu.fault ? "bad" : gpu.holder && "held", "aria-label": `GPU ${gpu.id}` },
    h("header", h("h2", { title: `${gpu.model}\n${gpu.uuid}\n${gpu.pci}` }, `${gpu.mig_parent ? "MIG" : "GPU"} ${gpu.id}`), isIdle ? idlePill(gpu.idle_seconds) : pill(gpuState(gpu))),
    h(".holders", whoHas(gpu, tasks), gpu.drained && h(".soft.line", `${gpu.holder ? "Draining" : "Drained"}: ${visible(gpu.drained)}`)),
    h(".figures", h("strong", percent(gpu.utilization)), h("span.soft.small", gpu.memory_used == null ? bytes(gpu.memory || null) : `${bytes(gpu.memory_used)} of ${bytes(gpu.memory)}`)),
    chart(`Utilisation and memory of GPU ${gpu.id} over time`, { at, series, max: 100, height: 64, isBare: true }));
}

function stats({ gpus, waiting, is_current, config_trouble }) {
  // A board in MIG mode counts as its instances.
  const units = gpus.filter((gpu) => !gpus.some(({ mig_parent }) => mig_parent === gpu.uuid)), held = units.filter((gpu) => gpu.holder);
  const measured = held.filter((gpu) => gpu.utilization != null), idle = held.filter((gpu) => gpu.idle_seconds != null);
  const unheld = Map.groupBy(units.filter((gpu) => !gpu.holder && !gpu.fault), gpuState), broken = units.filter((gpu) => gpu.fault).length;
  const rest = [...new Map([...(unheld.has("unknown") ? [] : [["free", []]]), ...unheld])].map(([state, same]) => `${same.length} ${state}`);
  const isKnown = is_current && !config_trouble, unmeasured = held.length - measured.length;
  const idlers = idle.length ? `GPU ${idle.map((gpu) => gpu.id).join(", ")}` : unmeasured ? `${unmeasured} not measured` : "no GPU is idling";
  return h(".stats",
    stat("GPUs held", [held.length, h("span.soft", ` / ${units.length}`)], [...rest, waiting && `${count(waiting, "task")} waiting`].filter(Boolean).join(", ")),
    stat("Utilisation", percent(measured.length ? sum(measured.map((gpu) => gpu.utilization)) / measured.length : null), unmeasured ? `of the ${measured.length} held and measured` : "of those held"),
    stat("Held but idle", held.length && !measured.length ? NONE : idle.length, idlers, idle.length ? "warn" : null),
    stat("Faulty", broken || (isKnown ? 0 : NONE), broken ? "and out of use" : isKnown ? (units.some((gpu) => gpu.drained) ? "drained GPUs are not checked" : "every GPU is healthy") : "not known just now", broken ? "bad" : null));
}

function faultNotice(gpu) {
  const victims = gpu.victims.map((task) => h("span", "The fault came under ", taskAndUser(task)));
  return notice("bad", `GPU ${gpu.id} is out of use: ${gpu.fault}`, [...victims, gpu.remedy]);
}

function notices({ gpus, trouble, config_trouble, expects_driver, is_current, read_at }) {
  const faulty = gpus.filter((gpu) => gpu.fault), age = !is_current && read_at && `It last answered ${ago(read_at)}, so a GPU that was free then may not be now.`;
  // A board's fault is also that of each of its instances, and is told once.
  const told = faulty.filter((gpu) => gpu.victims.length || !faulty.some(({ uuid }) => uuid === gpu.mig_parent));
  return h(".notices",
    config_trouble && notice("bad", config_trouble.problem, [config_trouble.remedy, "No task can start until the config is corrected."]),
    trouble ? expects_driver && notice("bad", trouble.problem, [trouble.remedy, age]) : age && notice("warn", "the driver is slow to answer", age),
    told.map(faultNotice));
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
      h("tr", h("td.self"), linked.map((gpu) => h("th", { scope: "col" }, gpu.id))),
      linked.map((a) => h("tr", h("th", { scope: "row" }, a.id), linked.map((b) => cell(between.get(a.uuid + b.uuid))))))),
    h("p.padded.soft.small.legend", [...new Map(links.map((link) => [word(link), meaning(link)]))].map(([name, text]) => h("span", h("b", name), `: ${text}`))));
}

function health({ value: findings, at, trouble }) {
  if (trouble) return card("Health", null, empty(sentence(trouble.problem), prose(trouble.remedy)));
  if (!findings) return card("Health", null, empty("Checking the host…"));
  const order = ["fault", "warning", "ok"];
  return card("Health", ["checked ", since(at)], h("ul.findings", findings.toSorted((a, b) => order.indexOf(a.status) - order.indexOf(b.status)).map((finding) =>
    h("li", pill(finding.status, finding.check), h("", { class: finding.status === "ok" ? "soft" : null },
      h("span.unseen", `${finding.status}: `), prose(finding.detail), finding.remedy && h("p.soft", prose(finding.remedy)))))));
}

export async function hostPage() {
  const range = query().range ?? "300", host = await ask("/host", { range }), { gpus, tasks } = host;
  const boards = gpus.filter((gpu) => !gpu.mig_parent), faulty = boards.filter((gpu) => gpu.fault);
  const models = [...Map.groupBy(boards, (gpu) => gpu.model)].map(([model, same]) => `${same.length} × ${model}`);
  const facts = [...models, host.driver && `driver ${host.driver}`, host.cuda && `CUDA ${host.cuda}`].filter(Boolean).join(" · ");
  const more = h("a", { href: "/tasks" }, tasks.length > MOST_TASKS ? `All ${tasks.length} live tasks` : "All tasks");
  return {
    title: faulty.length ? `(${faulty.length}) Host` : "Host",
    wait: host.is_pending ? 300 : undefined,
    content: [
      heading("Host", facts || NONE, gpus.length > 0 && [legend([USE, MEMORY]), choices("Period", "range", range, RANGES)]),
      notices(host),
      gpus.length ? [stats(host), h(".gpus", { key: "gpus" }, gpus.map((gpu) => gpuCard(gpu, host)))]
        : h(".card", { key: "none" }, host.is_pending ? empty("Looking for GPUs…") : empty("No GPU is usable here", prose("Tasks that need none still run. To try gpuexec with simulated GPUs, start it under `gpuexec simulate`."))),
      card("Live tasks", more, tasks.length ? taskTable(tasks.slice(0, MOST_TASKS)) : noTasks(host.is_roots, "Nothing is running")),
      h(".columns", { key: "columns" }, health(host.doctor), topology(host)),
    ],
  };
}
