// Shows what a stream says of itself.

import { drawClassMix, drawCurves } from "./charts.js";
import { byId, count, cut, html, percent, showTiles } from "./dom.js";

export function showSignals(info) {
  const { signals, measured_accuracy: measured } = info, estimated = signals?.estimated_accuracy;
  const facts = [info.shadow ? "Shadow: the model's own answers are returned" : "Live: adapted answers are returned",
    info.method, `${info.bank_size.toLocaleString("en")} in the bank`];
  if (info.learner !== "none") facts.push(`${count(info.steps, "step")}, ${info.rollbacks} undone`);
  if (signals?.repeated_share > 0.5) facts.push(`${percent(signals.repeated_share)} of the latest images are repeats`);
  if (info.reason) facts.push(info.reason);
  byId("stream-facts").textContent = facts.join(" · ");
  const estimate = (kind, title, found = estimated?.[kind]) => [
    html("span", { class: `key ${kind}` }, title),
    found ? `≈ ${percent(found.accuracy)}` : "–",
    found ? `estimate, ± ${Math.round(100 * found.error)} points`
      : signals?.no_estimate_reason ?? "too few images",
  ];
  showTiles(byId("stream-tiles"), [
    ["Images", info.images.toLocaleString("en"), `${count(signals?.drift.changes ?? 0, "change point")}`],
    ["Changed", signals ? percent(signals.changed_share) : "–", `of the last ${signals?.window ?? 0}`],
    estimate("source", "Source accuracy"),
    estimate("adapted", "Adapted accuracy"),
    ["On your labels", measured ? `${percent(measured.source)} → ${percent(measured.adapted)}` : "–",
      measured ? `measured on ${count(measured.labels, "label")}; suggested ones are hard` : "only labels can show harm"],
  ]);
  drawClassMix(byId("mix"), signals?.class_mix ?? []);
  const changes = (signals?.commonest_changes ?? []).map(({ source, adapted, share }) =>
    html("li", {}, cut(`${source} → ${adapted}`), html("span", { class: "quiet" }, `${(100 * share).toFixed(1)}%`)));
  byId("changes").replaceChildren(...(changes.length ? changes : [html("li", { class: "quiet" }, "None.")]));
}

export function showHistory(history, { signals }) {
  const top = Math.ceil(Math.max(0.3, ...history.map(({ drift }) => drift)) * 5) / 5;
  drawCurves(byId("drift-chart"), history, [{ kind: "adapted", read: (moment) => moment.drift }],
    { top, format: (value) => value.toFixed(1), marks: signals?.drift.change_points });
  drawCurves(byId("changed-chart"), history, [{ kind: "adapted", read: (moment) => moment.changed_share }]);
  drawCurves(byId("accuracy-chart"), history, ["source", "adapted"].map((kind) => (
    { kind, read: (moment) => moment[`${kind}_accuracy`], error: signals?.estimated_accuracy?.[kind]?.error })));
}
