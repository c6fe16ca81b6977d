// The goodput, the plan, tenants' usage, the pools, the proxies and the latest events.

import { clock, count, duration, html, percent, pill, quiet, table } from "./dom.js";

// Each pool's title, and the heading and field of what weighs on its workers.
const POOLS = {
  context: ["Context", "Tokens to prefill", "backlog_tokens"],
  generation: ["Generation", "Active tokens", "active_tokens"],
  aggregated: ["Aggregated", "Active tokens", "active_tokens"],
  any: ["Any-role", "Active tokens", "active_tokens"],
};
const TONES = {
  serving: "good",
  joined: "good",
  draining: "warn",
  parked: "warn",
  vanished: "bad",
  evicted: "bad",
};

export function census({ workers, proxies }) {
  const some = (things, one, many) => `${things.length} ${things.length === 1 ? one : many}`;
  const models = modelsOf(workers).join(", ");
  const parts = [some(workers, "worker", "workers"), some(proxies, "proxy", "proxies"), models];
  return parts.filter(Boolean).join(" · ");
}

const modelsOf = (workers) => [...new Set(workers.map(({ model }) => model))].sort();

// Every name that a request may give, with the models first.
export const namesOf = (workers) => {
  const others = workers.flatMap(({ aliases, adapters }) => [...aliases, ...adapters]);
  return [...new Set([...modelsOf(workers), ...others.sort()])];
};

export function notices({ overview, stale_seconds, store_error }) {
  const said = store_error ? ` (${store_error})` : "";
  const stale = `This monitor lost the store ${Math.round(stale_seconds)} s ago${said}, and shows its last view.`;
  const warnings = stale_seconds ? [stale, ...overview.warnings] : overview.warnings;
  return [
    ...overview.unready_reasons.map((text) => html("li", { class: "notice bad" }, text)),
    ...warnings.map((text) => html("li", { class: "notice warn" }, text)),
  ];
}

export function goodput({ overview }) {
  const within = (share, target) => (target === null ? quiet("no target") : `${percent(share)} within ${duration(target)}`);
  const rows = overview.goodput.map((row) => [
    row.model || quiet("not known"),
    count(sum(row.per_second)),
    count(row.per_second.good ?? 0),
    percent(row.good_share),
    within(row.ttft_attainment, row.ttft_target),
    within(row.itl_attainment, row.itl_target),
    largestFirst(row.refusals_per_second, count),
  ]);
  const headings = ["Model", "Requests/s", "Good/s", "Good", "TTFT", "ITL", "Refused/s"];
  return [table(headings, rows, "No request has ended lately.")];
}

export function plan(state) {
  if (typeof state.plan === "string") return [quiet(state.plan)];
  const rows = Object.entries(state.plan.models).flatMap(([model, roles]) =>
    Object.entries(roles).map(([role, { current, desired, reason }]) => [
      model || quiet("no name"),
      role,
      String(current),
      pill(String(desired), desired > current ? "warn" : "good"),
      html("div", { class: "sentence" }, reason),
    ]),
  );
  return [table(["Model", "Role", "Serving", "Desired", "Why"], rows, "No worker has joined.")];
}

const MAX_USAGE_ROWS = 30; // Those with the most tokens. `muster status --json` has all.

export function usage({ overview }) {
  const rows = overview.usage.slice(0, MAX_USAGE_ROWS).map((row) => [
    row.tenant || quiet("no good key"),
    row.model || quiet("not known"),
    ...[row.requests, row.prompt_tokens, row.cached_tokens, row.output_tokens].map(count),
    ...[row.good_share, row.ttft_attainment, row.itl_attainment].map(percent),
    largestFirst(row.refusals, count),
  ]);
  const headings = ["Tenant", "Model", "Requests", "Prompt", "Cached", "Output", "Good", "TTFT", "ITL", "Refused"];
  const more = overview.usage.length - rows.length;
  return [table(headings, rows, ""), ...(more ? [quiet(`and ${more} more`)] : [])];
}

const use = ({ recent_legs: legs }) => largestFirst(legs, (number) => percent(number / sum(legs)));

const sum = (numbers) => Object.values(numbers).reduce((total, number) => total + number, 0);

function largestFirst(numbers, format) {
  const sorted = Object.entries(numbers).sort(([, a], [, b]) => b - a);
  if (!sorted.length) return quiet("none");
  return html("div", {}, ...sorted.map(([name, number]) => html("div", {}, `${format(number)} ${name}`)));
}

export function pools({ overview, drains, drain_warnings }) {
  const severalModels = modelsOf(overview.workers).length > 1;
  return Object.entries(POOLS).flatMap(([role, [title, load, field]]) => {
    const workers = overview.workers.filter((worker) => (worker.any_role ? "any" : worker.role) === role);
    if (!workers.length) return [];
    const heaviest = Math.max(1, ...workers.map((worker) => worker[field]));
    const rows = workers.map((worker) => [
      named(worker.id, [severalModels && worker.model, worker.engine, address(worker.url)]),
      state(worker, drains[worker.id]),
      count(worker.requests),
      bar(count(worker[field]), worker[field] / heaviest),
      cache(worker),
      use(worker),
      action(worker, drain_warnings[worker.id]),
    ]);
    const serving = workers.filter((worker) => worker.state === "serving").length;
    return html("section", { id: `pool-${role}`, class: "card" },
      html("h2", {}, `${title} pool`, quiet(`${serving} of ${workers.length} serving`)),
      html("div", { class: "scroll" }, table(["Worker", "State", "Requests", load, "Cache", "Recent use", ""], rows)),
    );
  });
}

function state(worker, waitingFor = []) {
  if (worker.state === "serving" && worker.breaker !== "closed") return pill("avoided", "bad");
  const label = pill(worker.state, TONES[worker.state]);
  if (waitingFor.length) label.title = `Waiting for ${waitingFor.join("; ")}`;
  return label;
}

function cache({ feed, cached_tokens: cached, cache_capacity: capacity }) {
  if (feed === "down") return pill("feed down", "bad");
  if (cached === null) return quiet(feed === "none" ? "no feed" : "no events");
  return capacity ? bar(percent(cached / capacity), cached / capacity) : count(cached);
}

function action({ id, state }, warning = "") {
  const [route, label] = state === "serving" ? ["drain", "Drain"] : ["undrain", "Undrain"];
  const data = { "data-route": route, "data-worker": id, "data-warning": warning };
  return html("button", { ...data, "aria-label": `${label} ${id}` }, label);
}

export function proxies({ overview }) {
  const rows = overview.proxies.map((proxy) => [
    named(proxy.id, [proxy.url]),
    proxy.unready_reason ? pill("not ready", "bad") : pill("ready", "good"),
    count(proxy.requests),
    count(proxy.queued),
  ]);
  return [table(["Proxy", "State", "Requests", "Queued"], rows, "None is registered.")];
}

export function events(state) {
  const rows = state.events.toReversed().map((event) => [
    quiet(clock(event.time)),
    pill(event.kind, TONES[event.kind]),
    named(event.worker, [event.role, address(event.url), event.reason]),
  ]);
  return [table(["Time", "Event", "Worker"], rows, "Nothing has happened yet.")];
}

const address = (url) => url.replace("http://", "");

const named = (name, details) =>
  html("div", { class: "named" }, html("code", { title: name }, name), quiet(details.filter(Boolean).join(" · ")));

const bar = (label, fraction) =>
  html("div", { class: "bar" }, html("progress", { value: fraction, "aria-hidden": true }), label);
