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
      .catch((error) => {
        throw error.name === "AbortError" ? error : new Error("The server cannot be reached.");
      });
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
const locate = (stream) => `streams/${encodeURIComponent(stream)}`;

export const api = {
  model: () => read("model"),
  settings: () => read("settings"),
  setShadow: (shadow) => read("settings", { method: "PUT", json: { shadow } }),
  streams: async (search, limit) => (await read("streams", { query: { search, limit } })).streams,
  describe: (stream) => read(locate(stream)),
  configure: (stream, json) => read(locate(stream), { method: "PUT", json }),
  forget: (stream) => send(locate(stream), { method: "DELETE", keepalive: true }),
  history: async (stream) => (await read("history", { query: { stream } })).history,
  map: async (stream) => (await read("map", { query: { stream } })).points,
  suggest: async (stream, count) =>
    (await read("feedback/suggestions", { query: { stream, count } })).images,
  feedback: (stream, id, label) =>
    read("feedback", { method: "POST", query: { stream }, json: { labels: [{ id, label }] } }),
  thumbnail: async (stream, id) => (await send(`thumbnails/${id}`, { query: { stream } })).blob(),
  async predict(stream, blobs, signal) {
    const body = new FormData();
    for (const blob of blobs) body.append("images", blob);
    const query = { stream, top_k: 1, explain: true };
    return (await read("predict", { method: "POST", query, body, signal })).predictions;
  },
};
