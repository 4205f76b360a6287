// Everything is built from nodes, never from markup, so names and labels stay text.

export const byId = (id) => document.getElementById(id);
export const percent = (share) => `${Math.round(100 * share)}%`;
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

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

/** For event handlers: a failure is shown, unless the page itself called the work off. */
export const reporting = (work) => async (...given) => {
  try {
    await work(...given);
  } catch (error) {
    if (error.name !== "AbortError") notify(error.message);
  }
};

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
