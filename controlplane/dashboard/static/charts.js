// The whole cluster over the last few minutes.

import { clock, count, duration, html, percent, svg } from "./dom.js";

const MIN_SPAN_SECONDS = 60; // A young monitor's few points are not stretched over the width.

const CHARTS = [
  {
    id: "traffic",
    title: "Requests per second",
    format: count,
    lines: [
      { field: "requests_per_second", label: "all", tone: "first" },
      { field: "errors_per_second", label: "failed", tone: "failure" },
    ],
  },
  {
    id: "good",
    title: "Goodput per second",
    format: count,
    lines: [
      { field: "good_per_second", label: "good", tone: "first" },
      { field: "refused_per_second", label: "refused", tone: "failure" },
    ],
  },
  {
    id: "attainment",
    title: "Answers within target",
    format: percent,
    top: 1,
    lines: [
      { field: "ttft_attainment", label: "TTFT", tone: "first" },
      { field: "itl_attainment", label: "ITL", tone: "second" },
    ],
  },
  {
    id: "ttft",
    title: "Time to first token",
    format: duration,
    lines: [
      { field: "ttft_p50", label: "median", tone: "first" },
      { field: "ttft_p99", label: "p99", tone: "second" },
    ],
  },
  {
    id: "hits",
    title: "Cache hit rate",
    format: percent,
    top: 1,
    lines: [
      { field: "predicted_hit_rate", label: "predicted", tone: "first" },
      { field: "reported_hit_rate", label: "reported", tone: "second" },
    ],
  },
];

export const charts = (points) => CHARTS.map((chart) => card(chart, points));

function card({ id, title, format, top, lines }, points) {
  const latest = points.at(-1);
  const end = latest?.time ?? Date.now() / 1000;
  const start = Math.min(points[0]?.time ?? end, end - MIN_SPAN_SECONDS);
  top ??= roundUp(Math.max(...points.flatMap((point) => lines.map(({ field }) => point[field]))));
  const x = (time) => (100 * (time - start)) / (end - start);
  const y = (value) => 100 - 100 * Math.min(1, value / top);

  const figures = lines.map(({ field, label, tone }) =>
    html("span", { class: `figure ${tone}` }, html("b", {}, format(latest?.[field] ?? null)), label),
  );
  const curves = lines.flatMap(({ field, tone }, index) => {
    const place = (point) => [x(point.time), y(point[field])];
    return runs(points, field).flatMap((run) => curve(run.map(place), tone, index === 0));
  });
  const frame = { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": title };
  return html("section", { id, class: "card" },
    html("h2", {}, title),
    html("div", { class: "figures" }, ...figures),
    html("div", { class: "plot" },
      axis("y", [top, top / 2, 0].map(format)),
      svg("svg", frame, svg("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" }), ...curves),
      axis("x", [start, end].map(clock)),
    ),
  );
}

const axis = (name, labels) =>
  html("div", { class: `axis ${name}` }, ...labels.map((label) => html("span", {}, label)));

/** The stretches in which there was something to measure. */
function runs(points, field) {
  const found = [[]];
  for (const point of points) {
    if (point[field] === null) found.push([]);
    else found.at(-1).push(point);
  }
  return found.filter((run) => run.length);
}

function curve(places, tone, shaded) {
  const d = `M${places.map((place) => place.map((n) => n.toFixed(2))).join("L")}h0`; // h0: a dot.
  const line = svg("path", { class: `line ${tone}`, d });
  if (!shaded) return [line];
  return [svg("path", { class: `shade ${tone}`, d: `${d}V100H${places[0][0]}Z` }), line];
}

/** A round number, with a round half, that is at least `value`. */
function roundUp(value) {
  if (!(value > 0)) return 1;
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((multiple) => multiple * unit >= value);
}
