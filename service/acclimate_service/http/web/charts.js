// The three kinds of picture of a stream: curves over its images, paired bars, and a map.

import { cut, html, percent, svg } from "./dom.js";

const MARGIN = { left: 38, right: 8, top: 8, bottom: 20 };
const COLOURS = ["#2f7ed8", "#e8871e", "#2aa57a", "#d9485f", "#8d66c9", "#c9a400", "#25aebe", "#d66fb3", "#8a6b4f", "#7fa832"];

/** Each curve is {kind, read, error}: `read` takes a moment's value, and `error` is a band's half. */
export function drawCurves(box, history, wanted, { top = 1, format = percent, marks = [] } = {}) {
  const { clientWidth: width, clientHeight: height } = box;
  const curves = wanted.filter(({ read }) => history.length && read(history.at(-1)) != null);
  if (!curves.length) return box.replaceChildren(html("p", { class: "quiet" }, "Nothing to show yet."));
  const [first, last] = [history[0].images, history.at(-1).images];
  const x = (images) => MARGIN.left + (width - MARGIN.left - MARGIN.right) * (images - first) / (last - first || 1);
  const y = (value) => MARGIN.top + (height - MARGIN.top - MARGIN.bottom) * (1 - Math.min(1, Math.max(0, value / top)));
  const trace = (read, shift = 0) => history.filter((moment) => read(moment) != null)
    .map((moment) => `${x(moment.images)},${y(read(moment) + shift)}`);
  const latest = curves.map(({ read }) => format(read(history.at(-1)))).join(" and ");
  box.replaceChildren(svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `Now ${latest}` },
    [0, top / 2, top].flatMap((value) => [
      svg("line", { class: "rule", x1: MARGIN.left, x2: width, y1: y(value), y2: y(value) }),
      svg("text", { x: MARGIN.left - 6, y: y(value) + 4, "text-anchor": "end" }, format(value)),
    ]),
    svg("text", { x: MARGIN.left, y: height - 3 }, first.toLocaleString("en")),
    svg("text", { x: width, y: height - 3, "text-anchor": "end" }, `${last.toLocaleString("en")} images`),
    marks.filter((images) => images >= first).map((images) =>
      svg("line", { class: "mark", x1: x(images), x2: x(images), y1: y(0), y2: y(top) })),
    curves.map(({ kind, read, error }) => svg("g", { class: kind },
      error && svg("polygon", { class: "band", points: [...trace(read, error), ...trace(read, -error).reverse()].join(" ") }),
      svg("polyline", { class: "curve", points: trace(read).join(" ") }),
      svg("circle", { class: "end", cx: x(last), cy: y(read(history.at(-1))), r: 3 })))));
}

export function drawClassMix(list, mix) {
  const most = Math.max(...mix.flatMap(({ source, adapted }) => [source, adapted]));
  const bar = (kind, share) => html("span", { class: `bar ${kind}`, style: { width: `${100 * share / most}%` } });
  list.replaceChildren(...mix.map(({ label, source, adapted }) => html("li", {},
    cut(label),
    html("span", {}, bar("source", source), bar("adapted", adapted)),
    html("span", { class: "quiet" }, `${percent(source)} → ${percent(adapted)}`))));
}

export function drawMap(box, points, labels) {
  if (!points.length) return box.replaceChildren();
  const groups = [...Map.groupBy(points, (point) => point.adapted)];
  const coloured = groups.sort(([, a], [, b]) => b.length - a.length).slice(0, COLOURS.length)
    .map(([index]) => index).sort((a, b) => a - b);
  const colour = (index) => COLOURS[coloured.indexOf(index)] ?? "var(--source)";
  const key = (index, text) => html("li", { class: "key cut", style: { "--colour": colour(index) } }, text);
  box.replaceChildren(
    svg("svg", { viewBox: "-8 -12 416 304", role: "img", "aria-label": `${points.length} images` },
      points.map(({ x, y, source, adapted }) => svg("circle",
        { cx: 400 * x, cy: 280 * y, r: 2.6, stroke: colour(adapted), "stroke-width": 1.3,
          fill: source === adapted ? colour(adapted) : "transparent" },
        svg("title", {}, source === adapted ? labels[adapted] : `${labels[source]} → ${labels[adapted]}`)))),
    html("ul", { class: "legend" }, coloured.map((index) => key(index, labels[index])),
      groups.length > coloured.length && key(null, "others")));
}
