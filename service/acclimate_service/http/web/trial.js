// "Try it": sends dropped images to a stream of their own.

import { api } from "./api.js";
import { showCard, showSkipped, showTotals } from "./cards.js";
import { CORRUPTIONS, corrupt } from "./corrupt.js";
import { byId, confirmAction, count, linkTo, notify, reporting } from "./dom.js";
import { matchFolder, readDropped, readPicked } from "./files.js";
import { dropPictures, keepPicture, makeViewable } from "./pictures.js";

const MOST_IMAGES = 1000, BATCH_SIZE = 16;
// New at each load, since a copied tab would share anything that was stored.
const stream = `try-${Math.random().toString(36).slice(2, 8)}`;

let items = [], running = new AbortController(), lastRun = Promise.resolve(), shown = { kind: "Noise", severity: 0 };

/** It orders the images and seeds their noise, so that the same files give the same figures. */
function hash(text) {
  let value = 2166136261;
  for (const character of `${text}....`) value = Math.imul(value ^ (value >>> 15) ^ character.codePointAt(0), 2654435761);
  return value >>> 0;
}

function listSkipped() {
  const unscored = Map.groupBy(items.filter((item) => !item.problem && item.match.problem),
    ({ path, folder }) => `${path.split("/").slice(0, path.split("/").indexOf(folder ?? null) + 1 || -1).join("/")}/`);
  const hasFolders = items.some(({ folder }) => folder != null);
  return [
    ...items.filter(({ problem }) => problem).map(({ path, problem }) => [path, problem]),
    ...[...(hasFolders ? unscored : [])].map(([path, some]) => [path, `${count(some.length, "image")} not scored: ${some[0].match.problem}`]),
  ].sort(([first], [second]) => first.localeCompare(second));
}

function show(some = items) {
  for (const item of some) item.truth = byId("has-classes").checked ? item.match.truth : null;
  if (some === items) byId("cards").replaceChildren();
  byId("cards").append(...some.filter((item) => item.prediction).map((item) => showCard(item, items)));
  showTotals(items);
  showSkipped(listSkipped());
}

async function prepare(item, { kind, severity }) {
  try {
    item.viewable ??= await makeViewable(item.file);
    const corrupted = severity && await corrupt(item.viewable, kind, severity, item.seed)
      .catch(async () => corrupt(await api.preview(item.file), kind, severity, item.seed));
    return { item, sent: corrupted || item.file, picture: corrupted || item.viewable };
  } catch (error) {
    if (![413, 422].includes(error.status)) throw error;
    item.problem = error.message;
  }
}

async function answer(batch, corruption) {
  let waiting = (await Promise.all(batch.map((item) => prepare(item, corruption)))).filter(Boolean);
  while (waiting.length) {
    try {
      const predictions = await api.predict(stream, waiting.map(({ item, sent }) => [sent, item.path]));
      return waiting.forEach(({ item, picture }, at) => keepPicture((item.prediction = predictions[at]).id, picture));
    } catch (error) {
      if (!error.images) throw error;
      for (const { index, reason } of error.images) waiting[index].item.problem = reason;
      waiting = waiting.filter(({ item }) => !item.problem);
    }
  }
}

const unlessMissing = (error) => (error.status === 404 ? null : Promise.reject(error));

/** On a new stream, since earlier versions of an image would give its class away. */
async function run(signal) {
  await api.forget(stream).catch(unlessMissing);
  dropPictures();
  for (const item of items) item.prediction = null;
  show();
  const waiting = items.filter(({ problem }) => !problem);
  for (let start = 0; start < waiting.length && !signal.aborted; start += BATCH_SIZE) {
    const batch = waiting.slice(start, start + BATCH_SIZE);
    await answer(batch, shown);
    if (!signal.aborted) show(batch);
  }
}

const restart = reporting(() => {
  running.abort();
  const { signal } = (running = new AbortController());
  byId("progress").hidden = !items.length;
  // The request that is under way ends first, or it could reach the new stream.
  lastRun = lastRun.catch(() => {}).then(() => signal.aborted || run(signal));
  return lastRun.catch((error) => {
    byId("progress").hidden = true;
    throw error;
  });
});

async function mayRestart() {
  const labels = items.length && (await api.describe(stream).catch(unlessMissing))?.labels;
  return !labels || confirmAction("Start the trial again?", `Its stream's ${count(labels, "label")} will be deleted.`, "Start again");
}

async function add(found) {
  if (!found.length) return notify("There are no files in that.");
  if (!(await mayRestart())) return;
  const matches = new Map([...new Set(found.map(({ folder }) => folder))].map((folder) => [folder, matchFolder(folder)]));
  const bySeed = (first, second) => first.seed - second.seed, room = MOST_IMAGES - items.length;
  if (found.length > room) notify(`The page holds ${count(MOST_IMAGES, "file")}, so it takes ${room} of these, at random.`);
  const added = found.map((each) => ({ ...each, seed: hash(each.path), match: matches.get(each.folder) }));
  items = [...items, ...added.sort(bySeed).slice(0, room)].sort(bySeed);
  // Folders named only 1, 2 and 3 may as well be cameras, so that takes the user's word.
  byId("has-classes").checked ||= items.some(({ match }) => match.isNamed);
  byId("trial").hidden = false;
  restart();
}

function showControls() {
  byId("corruption").value = shown.kind;
  byId("severity").value = byId("severity-shown").value = shown.severity;
}

async function changeCorruption() {
  const wanted = { kind: byId("corruption").value, severity: byId("severity").valueAsNumber };
  const isSame = !wanted.severity && !shown.severity;
  if (!isSame && !(await mayRestart())) return showControls();
  shown = { kind: byId("corruption").value, severity: byId("severity").valueAsNumber };
  if (!isSame) restart();
}

function startOver() {
  [items, shown] = [[], { ...shown, severity: 0 }];
  byId("trial").hidden = true;
  byId("has-classes").checked = byId("only-changed").checked = false;
  byId("pick-files").focus();
  showControls();
  restart();
}

export function startTrial() {
  byId("trial-stream").href = linkTo(stream);
  byId("corruption").append(...Object.keys(CORRUPTIONS).map((name) => new Option(name)));
  for (const id of ["files", "folder"]) {
    byId(`pick-${id}`).onclick = () => byId(id).click();
    byId(id).onchange = ({ target }) => {
      reporting(add)(readPicked(target));
      target.value = "";
    };
  }
  // On the whole window, or a near miss would make the browser leave the page.
  for (const type of ["dragover", "dragleave", "drop"]) {
    addEventListener(type, (event) => {
      event.preventDefault();
      byId("drop").classList.toggle("over", type === "dragover");
    });
  }
  addEventListener("drop", ({ dataTransfer }) => {
    if (!dataTransfer.files.length) return;
    location.hash = "try";
    reporting(async (found) => add(await found))(readDropped(dataTransfer));
  });
  byId("severity").oninput = ({ target }) => (byId("severity-shown").value = target.value);
  byId("severity").onchange = byId("corruption").onchange = reporting(changeCorruption);
  byId("has-classes").onchange = () => show();
  byId("start-over").onclick = startOver;
  addEventListener("pagehide", () => items.length && api.forget(stream).catch(() => {}));
}
