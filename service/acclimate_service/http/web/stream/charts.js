// A stream's curves over time, drawn by uPlot, and the map of its images.

import { byId, html, percent, svg } from "../dom.js";
import { describeClass } from "../model.js";

const HEIGHT = 170;
const COLOURS = ["#2f7ed8", "#e8871e", "#2aa57a", "#d9485f", "#8d66c9", "#c9a400", "#25aebe", "#d66fb3", "#8a6b4f", "#7fa832"];
const CHARTS = {
  "drift-chart": { curves: [["Drift", "drift", "adapted"]], format: (value) => value.toFixed(2), top: (most) => Math.max(0.3, 1.1 * most) },
  "changed-chart": { curves: [["Changed", "changed_share", "adapted"]] },
  "accuracy-chart": { curves: [["Your model", "source_accuracy", "source"], ["Adapted", "adapted_accuracy", "adapted"]] },
};

const plots = new Map();
let moments = [], changes = [];

/** A canvas cannot read the style sheet's variables. */
const paint = (name) => () => {
  const probe = document.body.appendChild(html("span", { style: { color: `var(--${name})` } }));
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
};

function markChanges(plot) {
  const { ctx, bbox } = plot;
  ctx.save();
  ctx.strokeStyle = paint("warm")();
  ctx.setLineDash([5, 4]);
  ctx.beginPath();
  for (const { time } of moments.filter(({ images }) => changes.includes(images))) {
    const x = plot.valToPos(time, "x", true);
    ctx.moveTo(x, bbox.top);
    ctx.lineTo(x, bbox.top + bbox.height);
  }
  ctx.stroke();
  ctx.restore();
}

function createPlot(box, { curves, format = percent, top = () => 1 }) {
  const axis = { stroke: paint("quiet"), grid: { stroke: paint("line"), width: 1 }, ticks: { show: false } };
  // With no pointer on it, the legend shows the latest values.
  const latest = (read) => (plot, _, series, at) => read(at ?? moments.length - 1, plot.data[series]);
  box.replaceChildren();
  const plot = new uPlot({
    width: box.clientWidth,
    height: HEIGHT,
    scales: { y: { range: (_, least, most) => [0, top(most ?? 0)] } },
    axes: [{ ...axis, space: 70 }, { ...axis, size: 50, values: (_, ticks) => ticks.map(format) }],
    series: [
      { label: "At", value: latest((at) => moments[at]
        && `${new Date(1000 * moments[at].time).toLocaleTimeString()}, image ${moments[at].images.toLocaleString("en")}`) },
      ...curves.map(([label, , colour]) => ({
        label, stroke: paint(colour), width: 2, value: latest((at, values) => (values?.[at] == null ? "–" : format(values[at]))),
      })),
    ],
    hooks: { draw: [markChanges] },
  }, [], box);
  plot.observer = new ResizeObserver(() => box.clientWidth && plot.setSize({ width: box.clientWidth, height: HEIGHT }));
  plot.observer.observe(box);
  return plot;
}

export function clearCharts() {
  for (const plot of plots.values()) {
    plot.observer.disconnect();
    plot.destroy();
  }
  plots.clear();
  for (const id of Object.keys(CHARTS)) byId(id).replaceChildren(html("p", { class: "quiet" }, "Nothing to show yet."));
}

export function drawHistory(history, { signals }) {
  [moments, changes] = [history, signals?.drift.change_points ?? []];
  for (const [id, chart] of Object.entries(CHARTS)) {
    const columns = chart.curves.map(([, field]) => history.map((moment) => moment[field]));
    if (!plots.has(id) && columns[0].some((value) => value != null)) plots.set(id, createPlot(byId(id), chart));
    plots.get(id)?.setData([history.map(({ time }) => time), ...columns]);
  }
}

export function drawMap(points) {
  if (!points.length) return byId("map").replaceChildren();
  const groups = [...Map.groupBy(points, (point) => point.adapted)];
  const coloured = groups.sort(([, a], [, b]) => b.length - a.length).slice(0, COLOURS.length)
    .map(([index]) => index).sort((a, b) => a - b);
  const colour = (index) => COLOURS[coloured.indexOf(index)] ?? "var(--source)";
  const key = (index, text) => html("li", { class: "key cut", style: { "--colour": colour(index) } }, text);
  byId("map").replaceChildren(
    svg("svg", { viewBox: "-8 -12 416 304", role: "img", "aria-label": `${points.length} images` },
      points.map(({ x, y, source, adapted }) => svg("circle",
        { cx: 400 * x, cy: 280 * y, r: 2.6, stroke: colour(adapted), "stroke-width": 1.3,
          fill: source === adapted ? colour(adapted) : "transparent" },
        svg("title", {}, [...new Set([source, adapted])].map(describeClass).join(" → "))))),
    html("ul", { class: "legend" }, coloured.map((index) => key(index, describeClass(index))),
      groups.length > coloured.length && key(null, "others")));
}
