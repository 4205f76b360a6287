// The files that a user drops or picks, and the classes that their folders name.

import { findClasses, readIndex } from "./model.js";

const HIDDEN = /(^|\/)(\.|__MACOSX\/)/;

/** As in `acclimate replay`, a class is the first folder under the one that was given. */
function describe(found) {
  const visible = found.filter(({ path }) => !HIDDEN.test(path));
  const isOneFolder = new Set(visible.map(({ path }) => path.split("/")[0])).size === 1;
  return visible.map(({ file, path }) => ({ file, path, folder: path.split("/").slice(isOneFolder ? 1 : 0, -1)[0] }));
}

async function walk(entry) {
  if (entry.isFile) return [{ file: await new Promise((...ends) => entry.file(...ends)), path: entry.fullPath.slice(1) }];
  const reader = entry.createReader(), found = [];
  // A reader gives at most a hundred entries a call.
  for (let some; (some = await new Promise((...ends) => reader.readEntries(...ends))).length; ) {
    found.push(...(await Promise.all(some.map(walk))));
  }
  return found.flat();
}

export const readPicked = (input) =>
  describe([...input.files].map((file) => ({ file, path: file.webkitRelativePath || file.name })));

export async function readDropped({ items }) {
  const walks = [...items].filter(({ kind }) => kind === "file").map((item) => {
    const entry = item.webkitGetAsEntry(), file = item.getAsFile();
    return entry ? walk(entry) : [{ file, path: file.name }];
  });
  return describe((await Promise.all(walks)).flat());
}

/** Either `truth`, a class's index, or else the `problem` that keeps the folder from being scored. */
export function matchFolder(folder) {
  if (folder == null) return { problem: "they are in no class's folder" };
  const named = findClasses(folder), truth = named.length ? named[0] : readIndex(folder);
  if (named.length > 1) return { problem: `it names the classes ${named.join(" and ")}, so give it one of those numbers` };
  return truth == null ? { problem: "it matches none of your model's classes" } : { truth, isNamed: named.length > 0 };
}
