// "Streams": the list, the open stream, and its controls, kept up to date by polling.

import { api } from "./api.js";
import { drawMap } from "./charts.js";
import { byId, confirmAction, count, cut, html, notify, percent, reporting } from "./dom.js";
import { showSuggestions } from "./labelling.js";
import { showHistory, showSignals } from "./signals.js";

const POLL_MS = 2000, MAP_MS = 10_000;
const MOST_LISTED = 100;

let model, settings;
/** The open stream, and what has been fetched of it. A late reply for another is dropped. */
let open = null;

function showList(streams) {
  const list = byId("stream-list"), focused = list.contains(document.activeElement) && document.activeElement.hash;
  list.replaceChildren(...streams.map(({ name, images, shadow, signals }) => html("li", {},
    html("a", { href: `#streams/${encodeURIComponent(name)}`, "aria-current": name === open?.name && "true" },
      html("span", {}, html("strong", {}, name), shadow && html("span", { class: "badge" }, "shadow")),
      html("span", { class: "quiet" }, `${count(images, "image")} · ${percent(signals?.changed_share ?? 0)} changed`)))));
  [...list.querySelectorAll("a")].find((link) => link.hash === focused)?.focus({ preventScroll: true });
  byId("list-note").textContent = streams.length === MOST_LISTED ? `The first ${MOST_LISTED}. Search for others.`
    : streams.length ? "" : "No streams.";
}

function showInfo(info) {
  open.info = info;
  showSignals(info);
  byId("mode").value = JSON.stringify(open.edits.shadow ?? info.own_shadow ?? "default");
  byId("learner").value = open.edits.learner ?? info.learner;
}

function edit(setting) {
  Object.assign(open.edits, setting);
  byId("apply").disabled = false;
}

function suggest(stream = open) {
  const isOpen = () => stream === open;
  const onLabel = (info) => isOpen() && showInfo(info);
  return showSuggestions(stream.name, { labels: model.labels, thumbnails: settings.thumbnails, isOpen, onLabel });
}

async function refreshStream(stream) {
  const info = await api.describe(stream.name).catch((error) => (error.status === 404 ? null : Promise.reject(error)));
  if (stream !== open) return;
  if (!info) {
    notify(`There is no stream named ${stream.name}.`);
    return openStream(null);
  }
  byId("stream").hidden = !(byId("no-stream").hidden = true);
  showInfo(info);
  if (stream.historyOf !== info.images) {
    [stream.history, stream.historyOf] = [await api.history(stream.name), info.images];
    if (stream !== open) return;
  }
  showHistory(stream.history, info);
  if (!byId("suggestions").children.length && stream.mapOf !== info.images) await suggest(stream);
  if (stream.mapOf !== info.images && !(Date.now() - stream.mappedAt < MAP_MS)) {
    const points = await api.map(stream.name);
    Object.assign(stream, { mapOf: info.images, mappedAt: points.length ? Date.now() : 0 });
    if (stream === open) drawMap(byId("map"), points, model.labels);
  }
}

function openStream(name) {
  open = name == null ? null : { name, edits: {} };
  byId("stream").hidden = true;
  byId("no-stream").hidden = Boolean(open);
  byId("stream-name").textContent = name;
  byId("apply").disabled = true;
  for (const box of document.querySelectorAll("#map, #suggestions, .chart")) box.replaceChildren();
  history.replaceState(null, "", open ? `#streams/${encodeURIComponent(name)}` : "#streams");
}

const refresh = reporting(async () => {
  if (byId("streams").hidden || document.hidden) return;
  const search = byId("search").value;
  const [streams, current] = await Promise.all([api.streams(search, MOST_LISTED), api.settings()]);
  if (byId("streams").hidden || search !== byId("search").value) return;
  if (!byId("confirm-dialog").open) byId("server-mode").value = (settings = current).shadow;
  if (!open && streams.length) openStream(streams[0].name);
  showList(streams);
  if (open) await refreshStream(open);
});

async function apply() {
  const stream = open, { learner = stream.info.learner } = stream.edits;
  const loses = learner !== stream.info.learner && stream.info.steps > 0;
  if (loses && !(await confirmAction("Change the learner?", "What the present one has learned is lost.", "Change"))) return;
  // Only what was edited here: the rest may follow the server, or have been set by someone else.
  const info = await api.configure(stream.name, stream.edits);
  if (stream !== open) return;
  stream.edits = {};
  byId("mode").focus();
  byId("apply").disabled = true;
  showInfo(info);
  notify("The settings are applied. The bank is kept.");
}

async function forget() {
  const { name, info } = open;
  const consequence = "Its bank, labels, settings and learned weights are deleted."
    + (info.shadow && !settings.shadow ? " That ends its shadow mode: its next images get adapted answers." : "");
  if (!(await confirmAction(`Forget ${name}?`, consequence, "Forget it"))) return;
  await api.forget(name);
  openStream(null);
  await refresh();
}

async function switchServer({ target }) {
  const shadow = JSON.parse(target.value);
  const consequence = `Every stream with no mode of its own will return ${shadow ? "the model's own" : "adapted"} answers.`;
  if (await confirmAction(shadow ? "Go into shadow mode?" : "Go live?", consequence, "Switch")) await api.setShadow(shadow);
  await refresh();
}

/** Returns the function that shows the page, with a stream's name or null. */
export function startStreams(givenModel, givenSettings) {
  [model, settings] = [givenModel, givenSettings];
  byId("learner").append(...settings.learners.map((name) => new Option(name)));
  byId("class-names").append(...model.labels.map((name) => new Option(name)));
  byId("search").oninput = refresh;
  byId("mode").onchange = ({ target }) => edit({ shadow: JSON.parse(target.value) });
  byId("learner").onchange = ({ target }) => edit({ learner: target.value });
  byId("server-mode").onchange = reporting(switchServer);
  byId("apply").onclick = reporting(apply);
  byId("forget").onclick = reporting(forget);
  byId("suggest").onclick = reporting(() => suggest());
  const poll = () => refresh().then(() => setTimeout(poll, POLL_MS));
  poll();
  return (name) => {
    openStream(name ?? open?.name);
    refresh();
  };
}
