// A stream's latest images beside the reference's. They stay put until they are refreshed.

import { api } from "../api.js";
import { byId, cut, html } from "../dom.js";
import { describeClass, model } from "../model.js";
import { hasPicture, showPicture } from "../pictures.js";

const SHOWN = 12;

export const explainMissingPictures = () => (model.thumbnails
  ? "The server has no pictures from before its last start. New images get them."
  : "The server keeps no pictures. To see them here, start it with --thumbnails.");

export async function showGallery(stream) {
  const [latest, unfamiliar, reference] = await Promise.all(
    [api.images(stream.name, SHOWN, false), api.images(stream.name, SHOWN, true), api.reference()]);
  if (!stream.isOpen()) return;
  const fill = (id, images, otherwise) => {
    const items = images.filter((image) => image.name || hasPicture(image)).map((image) =>
      html("li", {}, showPicture(image, stream.name), cut(image.title ?? describeClass(image.adapted))));
    byId(id).replaceChildren(...(items.length ? items : [html("li", { class: "quiet" }, otherwise)]));
  };
  byId("pictures-note").textContent = latest.every(hasPicture) ? "Each has its adapted answer under it." : explainMissingPictures();
  fill("latest", latest, "There is nothing to show.");
  fill("unfamiliar", unfamiliar, unfamiliar.length ? "There are some, with no picture or name." : "None.");
  fill("reference", reference.map(({ id, label }) => ({ id, title: label, has_thumbnail: true })),
    model.reference ? "Its pictures need --thumbnails." : "There is none. Start the server with --reference to compare.");
}
