// What "Try it" shows: a card for each image, the totals, and what was left out.

import { byId, count, cut, html, openDialog, percent, showTiles } from "./dom.js";
import { describeClass } from "./model.js";
import { showPicture } from "./pictures.js";

const FEWEST_TO_ADAPT = 56;
const TITLES = { source: "Your model", adapted: "Adapted" };

const isChanged = ({ prediction }) => prediction.source.class_index !== prediction.adapted.class_index;

function showAnswer(kind, { prediction, truth }) {
  const { class_index: index, confidence } = prediction[kind], isRight = index === truth;
  return html("p", { class: "answer" },
    html("span", { class: `key ${kind}`, role: "img", "aria-label": TITLES[kind], title: TITLES[kind] }),
    html("span", { class: "label" }, describeClass(index)),
    truth != null && html("span", { class: isRight ? "right" : "wrong", role: "img",
      "aria-label": isRight ? "right" : "wrong" }, isRight ? "✓" : "✗"),
    html("span", { class: "quiet" }, percent(confidence)));
}

const showItem = (item, extra) => [
  showPicture({ id: item.prediction.id, name: item.path }),
  html("div", {},
    cut(item.path),
    html("p", { class: "quiet" }, item.truth == null ? "No class given" : `Its folder says: ${describeClass(item.truth)}`),
    showAnswer("source", item), showAnswer("adapted", item), extra),
];

function openNeighbours(item, items) {
  const answered = new Map(items.map((each) => [each.prediction?.id, each]));
  const card = (each, note) => html("li", { class: "card" }, showItem(each, html("strong", {}, note)));
  byId("neighbours-title").textContent = `The images that decided ${item.path}`;
  byId("neighbours").replaceChildren(card(item, "This image"), ...item.prediction.neighbours
    .filter(({ id }) => answered.has(id)).map(({ id, weight }) => card(answered.get(id), `${percent(weight)} of the weight`)));
  openDialog(byId("neighbours-dialog"));
}

export function showCard(item, items) {
  const { length } = item.prediction.neighbours;
  const more = length > 0 && html("button", { click: () => openNeighbours(item, items) }, `See ${count(length, "neighbour")}`);
  return html("li", { class: isChanged(item) ? "card changed" : "card" }, showItem(item, more));
}

export function showTotals(items) {
  const readable = items.filter((item) => !item.problem), answered = readable.filter((item) => item.prediction);
  const labelled = answered.filter((item) => item.truth != null);
  const mean = (some, read) => (some.length ? percent(some.reduce((sum, item) => sum + read(item), 0) / some.length) : "–");
  const score = (kind) => [html("span", { class: `key ${kind}` }, TITLES[kind]), ...(labelled.length
    ? [mean(labelled, (item) => item.prediction[kind].class_index === item.truth), `accuracy on ${count(labelled.length, "image")}`]
    : [mean(answered, (item) => item.prediction[kind].confidence), "mean confidence, which is no accuracy"])];
  showTiles(byId("trial-tiles"), [
    ["Answered", answered.length, `of ${count(readable.length, "image")}`],
    ["Changed", mean(answered, isChanged), "by adaptation"],
    score("source"),
    score("adapted"),
  ]);
  Object.assign(byId("progress"), { value: answered.length, max: readable.length, hidden: answered.length === readable.length });
  byId("trial-hint").textContent = readable.length < FEWEST_TO_ADAPT
    ? `A stream may keep your model's own answers until it has seen ${FEWEST_TO_ADAPT} different images. Add more.`
    : "Each change starts a new stream and sends every image again, in the same order.";
}

/** Each is a path, and why it was left out. */
export function showSkipped(skipped) {
  const box = byId("skipped");
  box.hidden = !skipped.length;
  box.firstChild.textContent = `Left out or not scored (${skipped.length})`;
  box.lastChild.replaceChildren(...skipped.map(([path, why]) => html("li", {}, html("code", {}, path), html("span", {}, why))));
}
