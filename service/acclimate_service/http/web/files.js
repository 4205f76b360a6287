// The images that a user drops or picks, each with the name of its folder.

const IMAGE = /\.(jpe?g|jfif|png|webp|avif|hei[cf]|gif|bmp|tiff?)$/i;
const HIDDEN = /(^|\/)(\.|__MACOSX\/)/;

const describe = (file, path) => ({ file, path, folder: path.split("/").at(-2) });
const keepImages = (found) =>
  found.filter(({ file, path }) => !HIDDEN.test(path) && (IMAGE.test(path) || file.type.startsWith("image/")));

async function walk(entry) {
  if (entry.isFile) return [describe(await new Promise((...ends) => entry.file(...ends)), entry.fullPath)];
  const reader = entry.createReader(), found = [];
  // A reader gives at most a hundred entries a call.
  for (let some; (some = await new Promise((...ends) => reader.readEntries(...ends))).length; ) {
    found.push(...(await Promise.all(some.map(walk))));
  }
  return found.flat();
}

export const readPicked = (input) =>
  keepImages([...input.files].map((file) => describe(file, file.webkitRelativePath || file.name)));

export async function readDropped({ items }) {
  const walks = [...items].filter(({ kind }) => kind === "file").map((item) => {
    const entry = item.webkitGetAsEntry(), file = item.getAsFile();
    return entry ? walk(entry) : [describe(file, file.name)];
  });
  return keepImages((await Promise.all(walks)).flat());
}
