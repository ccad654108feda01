// One submitted job: its instances, with their parameters and attempts.
import { ask, jobPath, now, observerOf, query, taskPath } from "../address.js";
import { h } from "../dom.js";
import { bytes, count, duration, moment, visible } from "../format.js";
import { card, factList, heading, jobPill, labelTags, notice, pager, pill, prose, table } from "../parts.js";

const MOST_ATTEMPTS = 20;
const LIVE = ["launching", "starting", "running"];

function statePill({ state, exit_code: code, cause, signal, results }) {
  const hasEnded = state !== "waiting" && !LIVE.includes(state);
  const details = hasEnded ? [code, cause === "oom" ? "out of memory" : signal, results && `results ${results}`].filter(Boolean) : [];
  return pill(results === "missing" ? "failed" : state, details.length ? `${state} (${details.join(", ")})` : state);
}

function attemptLine(attempt, { master, port }) {
  const origin = attempt.is_here || !master ? "" : observerOf(attempt.hostname, port), text = `attempt ${attempt.attempts}`;
  const until = LIVE.includes(attempt.state) ? now : attempt.ended;
  const facts = [attempt.state, master && attempt.hostname, attempt.launched && until && duration(until - attempt.launched), attempt.exit_code && attempt.message];
  return h(".small", { key: attempt.attempts },
    origin == null ? text : h("a", { href: origin + taskPath(attempt.mesos_task_id) }, text), h("span.soft", " · ", prose(facts.filter(Boolean).join(" · "))));
}

function instanceCell(instance, job) {
  const { params, history, waits_because, missing } = instance;
  return [
    h("", Object.entries(params).map(([name, value]) => h("span.tag", visible(`${name}=${value}`))), h("span.narrow", statePill(instance))),
    history.length > MOST_ATTEMPTS && h(".soft.small", `${count(history.length - MOST_ATTEMPTS, "earlier attempt")} left out`),
    history.slice(-MOST_ATTEMPTS).map((attempt) => attemptLine(attempt, job)),
    [waits_because, missing].map((text) => text && h(".why", prose(text))),
  ];
}

export async function jobPage(name) {
  const job = await ask(jobPath(name), { page: query().page }), title = visible(job.name ?? job.id);
  const instances = table([
    [h("span", { title: "Instance" }, "No."), (instance) => instance.instance, "place"],
    ["Parameters and attempts", (instance) => instanceCell(instance, job), "grow most"],
    ["State", statePill, "wide"],
    ["Keeps", (instance) => bytes(instance.size), "wide number"],
  ], job.instances, (instance) => instance.instance);
  return {
    title,
    // The scheduler sends the whole journal each time, which is long for a large sweep.
    wait: job.pages > 1 ? 10000 : undefined,
    content: [
      heading([h("span.line", title), jobPill(job)], visible([job.submitter, job.master ?? "on this host", job.image].filter(Boolean).join(" · "))),
      h(".notices", job.trouble && notice("bad", job.trouble, "What follows may be out of date."), job.missing && notice("bad", job.missing)),
      card("Instances", job.tally, instances),
      pager("Pages of instances", job),
      card("Details", null, factList({
        Id: h("code", job.id), Priority: job.priority, Submitted: moment(job.created), Ended: job.ended && moment(job.ended),
        Instances: `${job.count.toLocaleString()}${job.gang ? ", as a gang" : ""}, each with ${count(job.gpus, "GPU")}`,
        Retries: `${job.retries}`, Keeps: job.size != null && bytes(job.size),
        After: job.after.length > 0 && job.after.map((id) => h("", h("a", { href: jobPath(id) }, id))),
        Labels: labelTags(job.labels),
      })),
    ],
  };
}
