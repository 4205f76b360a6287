import { api } from "./api.js";
import { byId, reporting } from "./dom.js";
import { startStreams } from "./streams.js";
import { startTrial } from "./trial.js";

reporting(async () => {
  const [model, settings] = await Promise.all([api.model(), api.settings()]);
  byId("model").textContent = `${model.model} · ${model.labels.length} classes · ${model.device}`;
  startTrial(model);
  const showStreams = startStreams(model, settings);

  function route() {
    const [page, stream] = location.hash.slice(1).split("/");
    const shown = page === "streams" ? page : "try";
    for (const main of document.querySelectorAll("main")) main.hidden = main.id !== shown;
    for (const link of document.querySelectorAll("nav a")) {
      link.ariaCurrent = link.hash === `#${shown}` ? "page" : null;
    }
    if (shown === "streams") showStreams(stream ? decodeURIComponent(stream) : null);
  }
  addEventListener("hashchange", route);
  route();
})();
