// Pictures by prediction id: the browser's own copies, or else the server's thumbnails.

import { api } from "./api.js";
import { html } from "./dom.js";
import { model } from "./model.js";

const own = new Map();

export function keepPicture(id, blob) {
  if (!own.has(id)) own.set(id, URL.createObjectURL(blob));
}

export function dropPictures() {
  own.forEach((url) => URL.revokeObjectURL(url));
  own.clear();
}

export const hasPicture = ({ id, has_thumbnail }) => has_thumbnail || own.has(id);

export function showPicture({ id, name, has_thumbnail = model.thumbnails }, stream) {
  const missing = html("span", { class: "picture" }, name ?? "No picture");
  const image = html("img", { class: "picture", alt: name ?? "An image of the stream", title: name });
  image.onerror = () => image.replaceWith(missing);
  if (own.has(id)) return Object.assign(image, { loading: "lazy", src: own.get(id) });
  if (!has_thumbnail) return missing;
  image.onload = () => URL.revokeObjectURL(image.src);
  api.thumbnail(stream, id).then((blob) => (image.src = URL.createObjectURL(blob)), image.onerror);
  return image;
}

/** Browsers cannot read HEIC or TIFF, and show 12-bit images as black. The server reads them all. */
export async function makeViewable(file) {
  const [first, second] = new Uint8Array(await file.slice(0, 2).arrayBuffer());
  return first === 0xff && second === 0xd8 ? file : api.preview(file);
}
