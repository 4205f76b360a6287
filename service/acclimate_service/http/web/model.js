// What the server says of its model, and the ways in which people name its classes.

/** Filled in at the start. */
export const model = {};

export const fold = (name) => name.normalize().toLowerCase().replaceAll("_", " ").trim();

const findAll = (read) => model.labels.keys().filter(read).toArray();

/** As the server matches a label: by name, then by alias. An index is left to the caller. */
export function findClasses(name) {
  const key = fold(name);
  return [
    findAll((index) => model.labels[index] === name),
    findAll((index) => fold(model.labels[index]) === key),
    findAll((index) => model.aliases[index]?.some((alias) => fold(alias) === key)),
  ].find((found) => found.length) ?? [];
}

export const readIndex = (text) => (/^\d+$/.test(text) && text < model.labels.length ? Number(text) : null);

const isShared = (index) => model.labels.indexOf(model.labels[index]) !== model.labels.lastIndexOf(model.labels[index]);

/** For people: two classes of one name can be told apart. */
export function describeClass(index) {
  const name = model.labels[index], other = model.aliases[index]?.at(-1);
  return isShared(index) ? `${name} (${[`class ${index}`, other !== name && other].filter(Boolean).join(", ")})` : name;
}

/** For the server's settings, and back. */
export const writeClass = (index) => (isShared(index) ? String(index) : model.labels[index]);
export const readClass = (text) => (typeof text === "number" ? text : findClasses(text)[0] ?? readIndex(text));
