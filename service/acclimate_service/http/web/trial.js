// "Try it": sends dropped images to a stream of their own, and shows both answers for each.

import { api } from "./api.js";
import { CORRUPTIONS, corrupt } from "./corrupt.js";
import { byId, count, cut, html, notify, percent, reporting, showTiles } from "./dom.js";
import { readDropped, readPicked } from "./files.js";
import { dropPictures, keepPicture, showPicture } from "./pictures.js";

const MOST_IMAGES = 1000;
const BATCH_SIZE = 16;
const NEIGHBOURS_SHOWN = 4;
const FEWEST_TO_ADAPT = 56;

let items = [], stream, running = new AbortController(), findClass;

// A tab keeps one name, so that even a crash leaves no trail of streams on the server.
function nameStream() {
  stream = sessionStorage.getItem("trial") ?? `try-${Math.random().toString(36).slice(2, 8)}`;
  sessionStorage.setItem("trial", stream);
  byId("trial-stream").href = `#streams/${stream}`;
}

function matchClasses({ labels, aliases }) {
  const fold = (name) => name.normalize().toLowerCase().replaceAll("_", " ").trim();
  const classes = new Map();
  // Later entries win: a name beats an alias, and an alias an index.
  labels.forEach((_, index) => classes.set(String(index), index));
  aliases.forEach((names, index) => names.forEach((name) => classes.set(fold(name), index)));
  labels.forEach((name, index) => classes.set(fold(name), index));
  return (folder) => classes.get(fold(folder ?? ""));
}

function showAnswer(kind, { label, class_index, confidence }, truth) {
  const isRight = class_index === truth;
  return html("p", { class: "answer" },
    html("span", { class: `key ${kind}`, role: "img", "aria-label": kind, title: kind }),
    html("span", { class: "label" }, label),
    truth != null && html("span", { class: isRight ? "right" : "wrong", role: "img",
      "aria-label": isRight ? "right" : "wrong" }, isRight ? "✓" : "✗"),
    html("span", { class: "quiet" }, percent(confidence)));
}

function showCard({ card, file, truth, prediction, problem }) {
  card.hidden = false;
  card.classList.toggle("changed", !problem && prediction.source.class_index !== prediction.adapted.class_index);
  if (problem) return card.replaceChildren(html("div", {}, cut(file.name), html("p", { class: "wrong" }, problem)));
  const neighbours = prediction.neighbours.slice(0, NEIGHBOURS_SHOWN)
    .map(({ id, weight }) => showPicture(id, `A neighbour, with ${percent(weight)} of the say`));
  card.replaceChildren(
    showPicture(prediction.id, file.name),
    html("div", {},
      showAnswer("source", prediction.source, truth),
      showAnswer("adapted", prediction.adapted, truth),
      neighbours.length ? html("p", { class: "neighbours" }, neighbours)
        : html("p", { class: "quiet" }, "No neighbour had a say.")));
}

function showTotals() {
  const answered = items.filter((item) => item.prediction);
  const labelled = answered.filter((item) => item.truth != null);
  const mean = (some, read) => (some.length ? percent(some.reduce((sum, item) => sum + read(item), 0) / some.length) : "–");
  const score = (kind, title) => labelled.length
    ? [html("span", { class: `key ${kind}` }, `${title} accuracy`),
      mean(labelled, (item) => item.prediction[kind].class_index === item.truth), `on ${count(labelled.length, "image")}`]
    : [html("span", { class: `key ${kind}` }, `${title} confidence`),
      mean(answered, (item) => item.prediction[kind].confidence), "on average"];
  showTiles(byId("trial-tiles"), [
    ["Answered", answered.length, `of ${count(items.length, "image")}`],
    ["Changed", mean(answered, (item) => item.card.classList.contains("changed")), "by adaptation"],
    score("source", "Source"),
    score("adapted", "Adapted"),
  ]);
  const done = items.filter((item) => item.prediction || item.problem).length;
  Object.assign(byId("progress"), { value: done, max: items.length, hidden: done === items.length });
  byId("trial-hint").textContent = items.length < FEWEST_TO_ADAPT
    ? `A stream may keep the model's own answers until it has seen ${FEWEST_TO_ADAPT} different images. Add more.`
    : "Each card has the source's answer, the adapted one, and the neighbours that decided it. "
      + "Earlier versions of an image count as neighbours, which makes recovery easier than with new images.";
}

async function answer(batch, signal) {
  const [kind, severity] = [byId("corruption").value, byId("severity").valueAsNumber];
  const blobs = await Promise.all(batch.map((item) => corrupt(item.file, kind, severity, item.seed)));
  const problems = blobs.map((blob) => (blob ? null : "This browser cannot read it, to corrupt it."));
  let predictions = [], sent;
  while ((sent = [...batch.keys()].filter((at) => !problems[at])).length && !predictions.length) {
    try {
      predictions = await api.predict(stream, sent.map((at) => blobs[at]), signal);
    } catch (error) {
      if (!error.images) throw error;
      for (const { index, reason } of error.images) problems[sent[index]] = reason;
    }
  }
  signal.throwIfAborted();
  sent.forEach((at, index) => keepPicture((batch[at].prediction = predictions[index]).id, blobs[at]));
  batch.forEach((item, at) => showCard(Object.assign(item, { problem: problems[at] })));
}

async function answerWaiting() {
  running.abort();
  const { signal } = (running = new AbortController());
  const waiting = items.filter((item) => !item.prediction && !item.problem);
  showTotals();
  for (let start = 0; start < waiting.length; start += BATCH_SIZE) {
    await answer(waiting.slice(start, start + BATCH_SIZE), signal);
    showTotals();
  }
}

function answerAgain() {
  for (const item of items) item.prediction = item.problem = null;
  for (const item of items) item.card.hidden = true;
  return answerWaiting();
}

const forgetStream = () => api.forget(stream).catch((error) => error.status === 404 || Promise.reject(error));

async function add(found) {
  if (!found.length) return notify("There are no images in that.");
  // After a reload, the stream would hold images that the page can no longer show.
  if (!items.length) await forgetStream();
  notify("");
  const room = MOST_IMAGES - items.length;
  if (found.length > room) notify(`The page holds ${count(MOST_IMAGES, "image")}, so it takes ${room} of these, at random.`);
  // Shuffled, since class after class is not how images arrive.
  const added = found.map(({ file, folder }) => ({
    file, truth: findClass(folder), seed: Math.random() * 2 ** 32 >>> 0, card: html("li", { class: "card", hidden: "" }),
  })).sort((first, second) => first.seed - second.seed).slice(0, room);
  items.push(...added);
  byId("cards").append(...added.map((item) => item.card));
  byId("trial").hidden = false;
  return answerWaiting();
}

async function startOver() {
  running.abort();
  items = [];
  byId("cards").replaceChildren();
  byId("trial").hidden = true;
  byId("severity").value = byId("severity-shown").value = 0;
  byId("pick-files").focus();
  dropPictures();
  await forgetStream();
}

export function startTrial(model) {
  findClass = matchClasses(model);
  nameStream();
  byId("corruption").append(...Object.keys(CORRUPTIONS).map((name) => new Option(name)));
  for (const id of ["files", "folder"]) {
    byId(`pick-${id}`).onclick = () => byId(id).click();
    byId(id).onchange = reporting(({ target }) => {
      const found = readPicked(target);
      target.value = "";
      return add(found);
    });
  }
  // On the whole window, or a near miss would make the browser leave the page.
  for (const type of ["dragover", "dragleave", "drop"]) {
    addEventListener(type, (event) => {
      event.preventDefault();
      byId("drop").classList.toggle("over", type === "dragover");
    });
  }
  addEventListener("drop", reporting(async ({ dataTransfer }) => {
    location.hash = "try";
    await add(await readDropped(dataTransfer));
  }));
  byId("severity").oninput = ({ target }) => (byId("severity-shown").value = target.value);
  byId("severity").onchange = reporting(answerAgain);
  byId("corruption").onchange = reporting(() => byId("severity").valueAsNumber && answerAgain());
  byId("only-changed").onchange = ({ target }) => byId("cards").classList.toggle("only-changed", target.checked);
  byId("start-over").onclick = reporting(startOver);
  addEventListener("pagehide", reporting(() => items.length && startOver()));
}
