// One stream's page. It is kept up to date by polling, and a late reply for another is dropped.

import { api } from "../api.js";
import { byId, confirmAction, notify, poll, reporting } from "../dom.js";
import { clearCharts, drawHistory, drawMap } from "./charts.js";
import { showGallery } from "./gallery.js";
import { labelImages, startLabeller } from "./labeller.js";
import { showLabels } from "./labels.js";
import { readEdits, showSettings, startSettings } from "./settings.js";
import { showSignals } from "./signals.js";

const POLL_MS = 2000, MAP_MS = 10_000, AUDITED = 30, TAUGHT = 10;

let open = null;

function show(stream, info) {
  stream.info = info;
  if (stream !== open) return;
  byId("stream-body").hidden = false;
  showSignals(info);
  showSettings(stream);
}

function showMissing(stream) {
  if (stream !== open) return;
  byId("stream-body").hidden = true;
  byId("badges").replaceChildren();
  byId("stream-facts").textContent = "There is no stream of this name. It may have been deleted.";
}

/** Runs `work` only if `value` is not what it last ran for. */
async function whenNew(stream, topic, value, work) {
  if (stream !== open || stream.seen[topic] === value) return;
  await work();
  stream.seen[topic] = value;
}

async function refresh(stream = open) {
  try {
    show(stream, await api.describe(stream.name));
    const { images, labels } = stream.info;
    await whenNew(stream, "history", images, async () => {
      const history = await api.history(stream.name);
      if (stream === open) drawHistory(history, stream.info);
    });
    await whenNew(stream, "gallery", images > 0, () => showGallery(stream));
    await whenNew(stream, "labels", labels, () => showLabels(stream));
    if (Date.now() - stream.mappedAt > MAP_MS) {
      await whenNew(stream, "map", images, async () => {
        const points = await api.map(stream.name);
        stream.mappedAt = Date.now();
        if (stream === open) drawMap(points);
      });
    }
  } catch (error) {
    if (![404, 422].includes(error.status)) throw error;
    showMissing(stream);
  }
}

export function openStream(name) {
  byId("labeller").close();
  const stream = name && {
    name, edits: {}, seen: {}, mappedAt: 0,
    isOpen: () => stream === open,
    async label(id, label) {
      show(stream, await api.feedback(name, id, label));
      delete stream.seen.labels;
    },
    async switchMode() {
      const shadow = !stream.info.shadow;
      show(stream, await api.configure(name, { shadow }));
      notify(shadow ? "It now returns your model's own answers." : "It is live, and returns adapted answers.");
    },
  };
  if (!(open = stream)) return;
  byId("stream-name").textContent = name;
  byId("stream-name").focus();
  byId("stream-body").hidden = true;
  for (const box of document.querySelectorAll("#badges, #stream-facts, #map, #labels, .gallery")) box.replaceChildren();
  clearCharts();
  reporting(refresh)(stream);
}

async function apply(stream) {
  const edits = readEdits(stream), { learner = stream.info.learner } = edits;
  const loses = learner !== stream.info.learner && stream.info.steps > 0;
  if (loses && !(await confirmAction("Change the learner?", "What the present one has learned is lost.", "Change"))) return;
  const info = await api.configure(stream.name, edits);
  stream.edits = {};
  byId("mode").focus();
  show(stream, info);
  notify("The settings are applied.");
}

async function forget({ name, info }) {
  const endsShadow = info.shadow && !(await api.settings()).shadow;
  const consequence = "Its bank, labels, settings and learned weights are deleted."
    + (endsShadow ? " That ends its shadow mode: its next images get adapted answers." : "");
  if (!(await confirmAction(`Forget ${name}?`, consequence, "Forget it"))) return;
  await api.forget(name);
  location.hash = "streams";
}

export function startStream() {
  // Bound to the stream at the click, so that a retry cannot reach another.
  const forOpen = (work) => (event) => {
    event.preventDefault();
    if (event.detail < 2 || event.detail == null) reporting(work)(open);
  };
  startSettings(() => open);
  startLabeller();
  byId("settings").onsubmit = forOpen(apply);
  byId("forget").onclick = forOpen(forget);
  byId("switch").onclick = forOpen((stream) => stream.switchMode());
  byId("look-again").onclick = forOpen(showGallery);
  byId("audit").onclick = forOpen((stream) => labelImages(stream, "audit", AUDITED));
  byId("teach").onclick = forOpen((stream) => labelImages(stream, "teach", TAUGHT));
  poll(byId("stream"), refresh, POLL_MS);
}
