// The labels that a stream has been given, newest image first, to change or withdraw.

import { api } from "../api.js";
import { byId, count, cut, html, notify, reporting } from "../dom.js";
import { describeClass, readClass } from "../model.js";
import { showPicture } from "../pictures.js";
import { askForClasses } from "./labeller.js";

const A_PAGE = 12;

function showLabel(stream, { id, name, label }) {
  const index = readClass(label), title = index == null ? "None of the classes" : describeClass(index);
  const withdraw = reporting(async () => {
    await stream.label(id, null);
    notify("The label is withdrawn.");
    await showLabels(stream);
    byId("teach").focus();
  });
  return html("li", {},
    showPicture({ id, name: name ?? id.slice(0, 10) }, stream.name),
    html("div", {}, html("strong", {}, title), html("p", { class: "quiet cut" }, cut(name ?? id))),
    html("p", { class: "buttons" },
      html("button", { click: () => askForClasses(stream, [{ id, name, source: index }], "teach") }, "Change"),
      html("button", { click: ({ detail }) => detail < 2 && withdraw() }, "Withdraw")));
}

export async function showLabels(stream) {
  const labels = (await api.labels(stream.name)).toReversed();
  if (!stream.isOpen()) return;
  const list = byId("labels"), showUpTo = (end) => {
    list.append(...labels.slice(list.children.length, end).map((each) => showLabel(stream, each)));
    byId("more-labels").hidden = end >= labels.length;
  };
  const shown = Math.max(A_PAGE, list.children.length);
  list.replaceChildren();
  showUpTo(shown);
  byId("more-labels").onclick = () => showUpTo(list.children.length + A_PAGE);
  byId("labels-note").textContent = labels.length ? `${count(labels.length, "label")}.` : "None yet. A label corrects similar images.";
}
