import { api } from "./api.js";
import { byId, count, reporting } from "./dom.js";
import { showList, startList } from "./list.js";
import { model } from "./model.js";
import { openStream, startStream } from "./stream/index.js";
import { startTrial } from "./trial.js";

/** A name that was typed into the address may hold a bare `%`. */
function decodeName(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

function route() {
  const [, section, name] = location.hash.match(/^#(streams)(?:\/(.+))?/) ?? [];
  const shown = name ? "stream" : section ?? "try";
  for (const main of document.querySelectorAll("main")) main.hidden = main.id !== shown;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${section ?? "try"}` ? "page" : null;
  }
  openStream(name && decodeName(name));
  if (shown === "streams") showList();
}

reporting(async () => {
  const [info, settings] = await Promise.all([api.model(), api.settings()]);
  Object.assign(model, info, { thumbnails: settings.thumbnails, learners: settings.learners });
  byId("model").textContent = `${model.model} · ${count(model.labels.length, "class", "classes")} · ${model.device}`;
  startTrial();
  startList();
  startStream();
  addEventListener("hashchange", route);
  route();
})();
