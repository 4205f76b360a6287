// Everything is built from nodes, never from markup, so names and labels stay text.

export const byId = (id) => document.getElementById(id);
export const percent = (share) => `${Math.round(100 * share)}%`;
export const count = (number, noun, plural = `${noun}s`) => `${number.toLocaleString("en")} ${number === 1 ? noun : plural}`;
export const linkTo = (stream) => `#streams/${encodeURIComponent(stream)}`;

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (name === "style") for (const pair of Object.entries(value)) node.style.setProperty(...pair);
    else if (value != null && value !== false) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** One line that may be cut short, and says it all on hover. */
export const cut = (text) => html("span", { class: "cut", title: text }, text);

export function showTiles(list, tiles) {
  list.replaceChildren(...tiles.map(([title, figure, note]) =>
    html("div", {}, html("dt", {}, title), html("dd", { class: "figure" }, figure),
      html("dd", { class: "quiet" }, note))));
}

let noticeTimer;
export function notify(message) {
  byId("notice").textContent = message;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => byId("notice").replaceChildren(), 6000);
}

let failed = null;

function showFailure(work, error, retry) {
  failed = work;
  byId("failure").hidden = false;
  byId("failure-text").textContent = error.message;
  byId("retry").onclick = () => {
    byId("failure").hidden = true;
    retry();
  };
  byId("dismiss").onclick = () => (byId("failure").hidden = true);
}

/** A failure stays on the page, with a way to try again, until the same work succeeds. */
export const reporting = (work) => async function attempt(...given) {
  try {
    await work(...given);
    if (failed === work) byId("failure").hidden = true;
  } catch (error) {
    showFailure(work, error, () => attempt(...given));
  }
};

/** Repeats `work` while the page that it serves can be seen. */
export function poll(page, work, milliseconds) {
  setTimeout(async () => {
    if (!page.hidden && !document.hidden) await reporting(work)();
    poll(page, work, milliseconds);
  }, milliseconds);
}

export function openDialog(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) =>
    dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true }));
}

export async function confirmAction(question, consequence, action) {
  byId("question").textContent = question;
  byId("consequence").textContent = consequence;
  byId("agree").textContent = action;
  return (await openDialog(byId("confirm-dialog"))) === "yes";
}
