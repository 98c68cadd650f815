// Each part of the page, from an answer of /v1/status.

import { chart, linear, logarithmic } from "./charts.js";
import { bar, element, empty, name, show, table } from "./elements.js";
import { NONE, ago, compact, count, counted, duration, money, rate } from "./numbers.js";

const SPANS = { "15m": "15 minutes", "1h": "hour", "24h": "24 hours" };
const SOURCES = { file: "file", batch: "batch", jobs: "" };
const TONES = { running: "good", serving: "good", waiting: "warn", paused: "warn", stopped: "warn", failed: "bad" };
const COLOURS = { interactive: "first", standard: "second", bulk: "third" };

const at = (id) => document.getElementById(id);
const code = (text) => element("code", {}, text);
const state = (text) => element("span", { class: `state ${TONES[text] ?? ""}` }, text);
const small = (...words) => element("small", {}, ...words);
const details = (...parts) => small(parts.filter(Boolean).flatMap((part, place) => [place ? " · " : "", name(part)]));
const prose = (text) => name(text.split(/`([^`]+)`/).map((part, place) => (place % 2 ? code(part) : part)));
const why = (text) => text && element("small", { class: "warn" }, prose(text));
const away = (what) => empty(`Unknown while the ${what} is away.`);
const nothing = (what, glance) => empty(`No ${what} in the last ${SPANS[glance.span]}.`);
const more = (glance, list) => glance.left_out[list] && small(`${count(glance.left_out[list])} more ${list} are not shown.`);
const whose = (glance, row) => glance.tenant === null && row.tenant;

export function draw(glance) {
  const operator = glance.tenant === null;
  at("farm").classList.toggle("tenant", !operator);
  at("workers").parentElement.hidden = !operator;
  for (const [id, part] of Object.entries({ figures, runs, queues, workers, spend, errors })) show(at(id), part(glance));
  charts(glance);
}

export function clear() {
  for (const place of document.querySelectorAll("#farm [id]")) place.replaceChildren();
}

function figures({ activity, unfinished, serving_workers, queues, tenant, span }) {
  const figure = (label, value, note, tone = "quiet") => element("div", {},
    element("dt", {}, label),
    element("dd", { class: "figure" }, value ?? NONE),
    element("dd", {}, element("small", { class: tone }, note)));
  const total = activity?.total;
  const latency = activity?.latencies[0];
  const stuck = (queues ?? []).reduce((jobs, row) => jobs + (row.reason ? row.jobs : 0), 0);
  const serving = serving_workers === null ? "waiting or running" : `${counted(serving_workers, "worker")} serving`;
  return [
    figure("Tokens a second", activity && rate(activity.tokens_per_s), activity && `${rate(activity.jobs_per_s)} jobs a second`),
    figure("Unfinished jobs", queues && count(unfinished), stuck ? `${count(stuck)} cannot start` : queues && serving, stuck ? "warn" : "quiet"),
    figure(`Latency, ${latency?.priority ?? "p95"}`, latency && duration(latency.p95_s), latency && `p95; median ${duration(latency.p50_s)}`),
    figure("Succeeded", total?.jobs ? `${Math.floor(1000 * (1 - total.failed / total.jobs)) / 10}%` : null, total && `of ${counted(total.jobs, "job")}`),
    figure("Billed", total && money(total.billed), `in the last ${SPANS[span]}`),
    tenant === null && figure("Cost per M tokens", total && money(total.cost_per_million),
      total?.billed_per_million && (total.cost ? `billed at ${money(total.billed_per_million)}` : "no hourly cost is set")),
  ];
}

function charts(glance) {
  const { activity } = glance;
  const [throughput, latency] = [at("throughput"), at("latency")];
  // A farm that has only just got busy gets more of the width.
  const steps = activity?.prompt_tokens_per_s ?? [];
  const from = Math.max(0, Math.min(steps.findIndex(Boolean) - 1, Math.floor((steps.length * 2) / 3)));
  const times = activity && { start_s: activity.start_s + from * activity.step_s, step_s: activity.step_s };
  if (activity?.total.jobs) {
    const series = [
      { name: "prompt", kind: "second", values: steps.slice(from) },
      { name: "completion", kind: "first", values: activity.completion_tokens_per_s.slice(from) },
    ];
    const label = `Throughput over the last ${SPANS[glance.span]}; now ${rate(activity.tokens_per_s)} tokens a second`;
    chart(throughput, times, series, { scale: linear, words: compact, filled: true, label });
  } else show(throughput, activity ? nothing("job has finished", glance) : away("database"));
  if (activity?.latencies.length) {
    const series = activity.latencies.map((each) => ({ name: each.priority, kind: COLOURS[each.priority], values: each.p95_steps_s.slice(from) }));
    const label = `Latency, 95th percentile: ${activity.latencies.map((each) => `${each.priority} ${duration(each.p95_s)}`).join(", ")}`;
    chart(latency, times, series, { scale: logarithmic, words: duration, label });
  } else show(latency, activity ? nothing("job has succeeded", glance) : away("database"));
}

function runs(glance) {
  if (!glance.runs.length) {
    if (!glance.activity) return away("database");
    return empty(`No run in the last ${SPANS[glance.span]}. Start one with `, code("jetfarm run"), ", or send a batch.");
  }
  const progress = (row) => [
    row.total ? `${count(row.done)} of ${row.estimated ? "about " : ""}${count(row.total)}` : counted(row.done, "job"),
    row.failed > 0 && element("span", { class: "bad" }, ` · ${count(row.failed)} failed`),
    row.total && bar(row.done, row.total, "Done"),
  ];
  const ended = (row) => ["done", "stopped", "idle"].includes(row.state) && row.last_s > 0;
  return [
    table(glance.runs,
      ["Run", "", (row) => [name(row.run), details(SOURCES[row.source], whose(glance, row), row.model)]],
      ["Progress", "progress", progress],
      ["State", "", (row) => [state(row.state), ended(row) && small(ago(glance.now_s - row.last_s))]],
      ["Time left", "number", (row) => [
        duration(row.left_s === null ? null : Math.ceil(row.left_s)),
        row.state === "running" && row.jobs_per_s > 0 && small(`${rate(row.jobs_per_s)} jobs/s`)]],
      ["Billed", "number", (row) => money(glance.activity && row.billed)]),
    more(glance, "runs"),
  ];
}

function queues(glance) {
  if (!glance.queues) return away("broker");
  if (!glance.queues.length) return empty("Nothing is waiting or running.");
  return [
    table(glance.queues,
      ["Model", "", (row) => [name(row.model), details(row.priority, whose(glance, row)), why(row.reason && `Waiting: ${row.reason}.`)]],
      ["Unfinished", "number", (row) => count(row.jobs)],
      ["Oldest", "number", (row) => duration(row.oldest_s)]),
    more(glance, "queues"),
  ];
}

function workers(glance) {
  if (!glance.workers) return glance.tenant === null && away("broker");
  const wanted = glance.scaling.map((row) =>
    element("p", {}, small(name(row.model), ` should have ${counted(row.desired, "worker")} (`, name(row.reason), ").")));
  if (!glance.workers.length) return [empty("No worker holds a lease. Start one with ", code("jetfarm worker --model"), "."), ...wanted];
  // Interactive jobs may come on top of a full worker.
  const slots = (row) => row.slots - Math.max(row.free_slots, 0);
  const kv = (row) => row.kv_tokens - Math.max(row.free_tokens, 0);
  return [
    table(glance.workers,
      ["Worker", "", (row) => [name(row.worker), details(row.model, row.provider || row.host, row.role !== "both" && `${row.role} worker`), why(row.reason)]],
      ["Lease", "", (row) => state(row.state)],
      ["Slots", "number", (row) => [`${count(slots(row))} / ${count(row.slots)}`, bar(slots(row), row.slots, "Slots in use")]],
      ["KV", "number", (row) => [`${count((100 * kv(row)) / (row.kv_tokens || 1))}%`, bar(kv(row), row.kv_tokens, "KV cache in use")]],
      ["Tokens/s", "number", (row) => rate(row.tokens_per_s)]),
    more(glance, "workers"),
    ...wanted,
  ];
}

function spend(glance) {
  if (!glance.activity) return away("database");
  const { paid, hourly } = glance.activity;
  const fleet = paid && element("p", {}, small(
    `Workers paid by the hour have cost ${money(paid)}, idle time included, and now cost ${money(hourly)} an hour.`));
  if (!glance.activity.total.jobs) return [nothing("bill", glance), fleet];
  const amount = (sum, perMillion) => [money(sum), sum && perMillion && small(`${money(perMillion)} per M`)];
  const by = (label, list) => glance.activity[list].length ? [
    table(glance.activity[list],
      [label, "", (row) => name(row.name)],
      ["Tokens", "number amount", (row) => [compact(row.prompt_tokens + row.completion_tokens), small(counted(row.jobs, "job"))]],
      ["Billed", "number amount", (row) => amount(row.billed, row.billed_per_million)],
      glance.tenant === null && ["Cost", "number amount", (row) => amount(row.cost, row.cost_per_million)]),
    more(glance, list),
  ] : [];
  return [...by("Model", "models"), ...by("Tenant", "tenants"), fleet];
}

function errors(glance) {
  if (!glance.errors) return away("database");
  if (!glance.errors.length) return nothing("job has failed", glance);
  const item = (row) => element("li", {},
    element("p", {}, element("code", { class: "bad" }, row.code), small(`${counted(row.jobs, "job")} · ${ago(glance.now_s - row.last_s)}`)),
    element("p", {}, prose(row.message)),
    details(whose(glance, row), row.run, row.model));
  return [element("ul", { class: "errors" }, glance.errors.map(item)), more(glance, "errors")];
}
