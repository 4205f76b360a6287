// The images most worth labelling. They never move by themselves, so a click cannot miss.

import { api } from "./api.js";
import { byId, html, notify, reporting } from "./dom.js";
import { hasPicture, showPicture } from "./pictures.js";

const SUGGESTIONS = 5;

export async function showSuggestions(stream, { labels, thumbnails, isOpen, onLabel }) {
  const images = await api.suggest(stream, SUGGESTIONS);
  if (!isOpen()) return;
  byId("suggest-note").textContent = thumbnails || images.every(({ id }) => hasPicture(id))
    ? "Click an image's true class. It corrects similar images from the next request on."
    : "This server keeps no pictures. Find each by its id in your own records, or serve with --thumbnails.";
  byId("suggestions").replaceChildren(...images.map(({ id, source, adapted }) => {
    const actions = html("div");
    const send = reporting(async (label, name) => {
      onLabel(await api.feedback(stream, id, label));
      actions.replaceChildren(...(label === null ? offer() : [
        html("p", { class: "right cut" }, `✓ ${name}`), html("button", { click: () => send(null) }, "Undo"),
      ]));
      actions.querySelector("button").focus();
      notify(label === null ? "The label is withdrawn." : `Labelled as ${name}.`);
    });
    const offer = () => [
      ...[...new Set([adapted, source])].map((index) =>
        html("button", { class: "cut", title: labels[index], click: () => send(index, labels[index]) }, labels[index])),
      html("form", {
        submit(event) {
          event.preventDefault();
          send(event.target.elements[0].value, event.target.elements[0].value);
        },
      }, html("input", { list: "class-names", placeholder: "Another…", "aria-label": "Another class", required: "" })),
    ];
    actions.append(...offer());
    return html("li", { class: "card" }, showPicture(id, "An image to label", thumbnails && stream), actions);
  }));
}
