// The server's HTTP API, with the key asked for when it is first needed.

import { byId, openDialog } from "./dom.js";

const RETRIES = 10;
let key = sessionStorage.getItem("key") ?? "";
let asking;

async function askForKey() {
  byId("key-note").textContent = key ? "That key was refused." : "It is kept until this tab closes.";
  byId("key").value = "";
  await openDialog(byId("key-dialog"));
  key = byId("key").value.trim();
  sessionStorage.setItem("key", key);
  asking = null;
}

async function send(path, { query = {}, json, ...options } = {}) {
  for (let retries = 0; ; ) {
    const sentKey = key;
    // A header holds bytes, and the server compares them with its key in UTF-8.
    const headers = { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` };
    if (json) [headers["Content-Type"], options.body] = ["application/json", JSON.stringify(json)];
    const response = await fetch(`${path}?${new URLSearchParams(query)}`, { ...options, headers })
      .catch(() => Promise.reject(new Error("The server cannot be reached.")));
    if (response.ok) return response;
    if (response.status === 401) {
      if (sentKey === key) await (asking ??= askForKey());
    } else if (response.headers.has("Retry-After") && options.method === "POST" && retries++ < RETRIES) {
      await new Promise((resolve) => setTimeout(resolve, 1000 * response.headers.get("Retry-After")));
    } else {
      const problem = await response.json().catch(() => ({ detail: `HTTP ${response.status}` }));
      throw Object.assign(new Error(problem.detail), { status: response.status, images: problem.images });
    }
  }
}

const read = async (path, options) => (await send(path, options)).json();
const list = async (field, path, query) => (await read(path, { query }))[field];

export const api = {
  model: () => read("model"),
  settings: () => read("settings"),
  setShadow: (shadow) => read("settings", { method: "PUT", json: { shadow } }),
  streams: (search, limit) => list("streams", "streams", { search, limit, order: "trouble" }),
  describe: (stream) => read("stream", { query: { stream } }),
  configure: (stream, json) => read("stream", { method: "PUT", query: { stream }, json }),
  forget: (stream) => send("stream", { method: "DELETE", query: { stream }, keepalive: true }),
  history: (stream) => list("history", "history", { stream }),
  map: (stream) => list("points", "map", { stream }),
  images: (stream, count, unfamiliar) => list("images", "images", { stream, count, unfamiliar }),
  reference: () => list("images", "reference"),
  labels: (stream) => list("labels", "feedback", { stream }),
  suggest: (stream, count, purpose) => list("images", "feedback/suggestions", { stream, count, purpose }),
  feedback: (stream, id, label) =>
    read("feedback", { method: "POST", query: { stream }, json: { labels: [{ id, label }] } }),
  thumbnail: async (stream, id) => (await send(`thumbnails/${id}`, { query: { stream } })).blob(),
  preview: async (body) => (await send("preview", { method: "POST", body })).blob(),
  /** Each image is a blob and its name. */
  async predict(stream, images) {
    const body = new FormData();
    for (const [blob, name] of images) body.append("images", blob, name);
    const query = { stream, top_k: 1, explain: true };
    return (await read("predict", { method: "POST", query, body })).predictions;
  },
};
