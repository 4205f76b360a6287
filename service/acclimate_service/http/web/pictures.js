// Pictures by prediction id: the browser's own copies, or else the server's thumbnails.

import { api } from "./api.js";
import { html } from "./dom.js";

const own = new Map();

export function keepPicture(id, blob) {
  if (!own.has(id)) own.set(id, URL.createObjectURL(blob));
}

export function dropPictures() {
  own.forEach((url) => URL.revokeObjectURL(url));
  own.clear();
}

export const hasPicture = (id) => own.has(id);

/** Give `stream` only if the server keeps thumbnails. */
export function showPicture(id, description, stream) {
  const missing = html("span", { class: "picture", title: id }, "No picture", html("code", {}, id.slice(0, 10)));
  const image = html("img", { class: "picture", alt: description, title: description, loading: "lazy" });
  image.onerror = () => image.replaceWith(missing);
  if (own.has(id)) return Object.assign(image, { src: own.get(id) });
  if (!stream) return missing;
  image.onload = () => URL.revokeObjectURL(image.src);
  api.thumbnail(stream, id).then((blob) => (image.src = URL.createObjectURL(blob)), image.onerror);
  return image;
}
