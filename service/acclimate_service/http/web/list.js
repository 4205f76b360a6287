// The list of streams, with the worst trouble first.

import { api } from "./api.js";
import { byId, confirmAction, count, html, linkTo, percent, poll, reporting } from "./dom.js";
import { points, showBadges } from "./verdict.js";

const POLL_MS = 5000, MOST_LISTED = 100;
// Rows keep their places for this long after a touch, so that a click lands where it was aimed.
const HOLD_MS = 3000;

const rows = new Map();
let touchedAt = -Infinity;

function fillRow(row, info) {
  const { name, images, signals, measured_accuracy: measured } = info;
  const facts = [count(images, "image"), `${percent(signals?.changed_share ?? 0)} changed`];
  if (signals) facts.push(`drift ${(signals.drift.from_reference ?? signals.drift.distance).toFixed(2)}`);
  if (measured?.gain?.audit_labels) facts.push(`gain ${points(measured.gain.value)}`);
  row.firstChild.replaceChildren(
    html("strong", {}, name),
    html("span", { class: "buttons" }, showBadges(info)),
    html("span", { class: "quiet" }, facts.join(" · ")));
}

function showRows(streams, { mayMove }) {
  const list = byId("stream-list");
  for (const info of streams) {
    if (!rows.has(info.name)) rows.set(info.name, html("li", {}, html("a", { href: linkTo(info.name) })));
    fillRow(rows.get(info.name), info);
  }
  const wanted = streams.map(({ name }) => rows.get(name)), focused = document.activeElement;
  const isInOrder = wanted.length === list.children.length && wanted.every((row, at) => row === list.children[at]);
  if (isInOrder || !mayMove) return;
  list.replaceChildren(...wanted);
  focused.focus({ preventScroll: true });
  for (const [name, row] of rows) if (!row.isConnected) rows.delete(name);
}

function describeList(streams, search) {
  if (!streams.length) return search ? "No stream has that in its name." : "There are none yet. A stream starts with its first image.";
  const troubled = streams.filter(({ trouble }) => trouble).length, isCut = streams.length === MOST_LISTED;
  const needs = troubled ? `${troubled === MOST_LISTED ? "At least " : ""}${troubled} ${troubled === 1 ? "needs" : "need"} attention.`
    : "None needs attention.";
  return `${needs} ${isCut ? `These are the first ${MOST_LISTED}: search for others.` : `${count(streams.length, "stream")} in all.`}`;
}

async function refresh({ isAsked = false } = {}) {
  const search = byId("search").value;
  const [streams, settings] = await Promise.all([api.streams(search, MOST_LISTED), api.settings()]);
  if (search !== byId("search").value) return;
  if (!byId("confirm-dialog").open) byId("server-mode").value = settings.shadow;
  byId("list-note").textContent = describeList(streams, search);
  showRows(streams, { mayMove: isAsked || performance.now() - touchedAt > HOLD_MS });
}

async function switchServer() {
  const shadow = JSON.parse(byId("server-mode").value);
  const consequence = `Every stream with no mode of its own will return ${shadow ? "your model's own" : "adapted"} answers.`;
  if (await confirmAction(shadow ? "Go into shadow mode?" : "Go live?", consequence, "Switch")) await api.setShadow(shadow);
  await refresh();
}

export const showList = reporting(() => refresh({ isAsked: true }));

export function startList() {
  let typing;
  byId("search").oninput = () => {
    clearTimeout(typing);
    typing = setTimeout(showList, 200);
  };
  byId("server-mode").onchange = reporting(switchServer);
  for (const type of ["pointermove", "pointerdown"]) {
    byId("stream-list").addEventListener(type, () => (touchedAt = performance.now()));
  }
  poll(byId("streams"), refresh, POLL_MS);
}
