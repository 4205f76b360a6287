// Shows what a stream says of itself.

import { byId, count, cut, html, percent, showTiles } from "../dom.js";
import { describeClass } from "../model.js";
import { judge, showBadges } from "../verdict.js";

const pair = (figures) => (figures ? `${percent(figures.source)} → ${percent(figures.adapted)}` : "–");

function showClasses({ signals, measured_accuracy: measured }) {
  const byIndex = (list = []) => new Map(list.map((each) => [each.class_index, each]));
  const [shares, recalls] = [byIndex(signals?.class_mix), byIndex(measured?.classes)];
  byId("classes").replaceChildren(...[...new Set([...recalls.keys(), ...shares.keys()])].map((index) => {
    const recall = recalls.get(index), cells = [pair(shares.get(index)), recall?.labels, pair(recall), recall?.fixed, recall?.broken];
    return html("tr", { class: recall?.broken > recall?.fixed && "wrong" },
      html("th", { scope: "row" }, describeClass(index)), cells.map((cell) => html("td", {}, cell ?? "–")));
  }));
  const changes = (signals?.commonest_changes ?? []).map(({ source, adapted, share }) =>
    html("li", {}, cut(`${source} → ${adapted}`), html("span", { class: "quiet" }, `${(100 * share).toFixed(1)}%`)));
  byId("changes").replaceChildren(...(changes.length ? changes : [html("li", { class: "quiet" }, "None.")]));
}

export function showSignals(info) {
  const { signals } = info, { kind, text } = judge(info);
  byId("badges").replaceChildren(...showBadges(info));
  byId("stream-facts").textContent = info.reason;
  Object.assign(byId("verdict"), { className: `verdict ${kind}`, textContent: text });
  byId("switch").textContent = info.shadow ? "Go live" : "Go into shadow mode";
  byId("audit").disabled = !info.changed;
  const estimate = (side, title, found = signals?.estimated_accuracy?.[side]) => [
    html("span", { class: `key ${side}` }, title),
    found ? `≈ ${percent(found.accuracy)}` : "–",
    found ? `estimated accuracy, ± ${Math.round(100 * found.error)} points` : signals?.no_estimate_reason ?? "There are too few images.",
  ];
  const share = (title, value) => [title, signals ? percent(value) : "–", `of the last ${count(signals?.window ?? 0, "image")}`];
  showTiles(byId("stream-tiles"), [
    ["Images", info.images.toLocaleString("en"), `${count(signals?.drift.changes ?? 0, "change")} noticed`],
    share("Changed answers", signals?.changed_share),
    share("Unfamiliar", signals?.unfamiliar_share),
    estimate("source", "Your model"),
    estimate("adapted", "Adapted"),
  ]);
  showClasses(info);
}
