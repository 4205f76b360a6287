// Asks for the class of one image after another, by keyboard or touch.

import { api } from "../api.js";
import { byId, count, html } from "../dom.js";
import { describeClass, fold, model } from "../model.js";
import { hasPicture, showPicture } from "../pictures.js";
import { judge } from "../verdict.js";
import { explainMissingPictures } from "./gallery.js";

const KEYS = "1234567890";
// More are asked for than are shown, since some may have neither a picture nor a name.
const SPARE = 4;

/** The stream, the images, the place among them, and the classes on offer. */
let session;

/** In the order of the classes, which gives no hint of the answer under audit. */
function listChoices({ source, adapted }) {
  const typed = fold(byId("find-class").value), all = [...model.labels.keys()];
  if (typed) {
    const exact = all.filter((index) => fold(model.labels[index]) === typed);
    const has = (index) => [model.labels[index], ...(model.aliases[index] ?? [])].some((name) => fold(name).includes(typed));
    return (exact.length ? exact : all.filter(has)).slice(0, KEYS.length);
  }
  return all.length <= KEYS.length ? all : all.filter((index) => index === source || index === adapted);
}

function showChoices() {
  session.choices = listChoices(session.images[session.at]);
  const buttons = session.choices.map((index, at) =>
    html("button", { click: once(() => give(index)) }, html("kbd", {}, KEYS[at]), describeClass(index)));
  byId("choices").replaceChildren(...buttons);
}

function showEnding() {
  const { stream, purpose, given, images } = session, note = byId("labeller-note");
  const verdict = purpose === "audit" ? judge(stream.info) : { kind: "", text: "They teach from the next request on." };
  const skipped = images.length - given.size;
  byId("labeller-title").textContent = `${count(given.size, "label")} given${skipped ? `, ${skipped} skipped` : ""}`;
  note.className = `verdict ${verdict.kind}`;
  note.textContent = purpose === "audit" ? `Is adaptation helping? ${verdict.text}` : verdict.text;
  const switchMode = () => attempt(async () => {
    await stream.switchMode();
    byId("labeller").close();
  });
  byId("ending").replaceChildren(
    ...(purpose === "audit" ? [html("button", { class: verdict.kind === "right" && stream.info.shadow && "primary", click: once(switchMode) },
      stream.info.shadow ? "Go live" : "Go into shadow mode")] : []),
    html("button", { click: () => move(-1) }, "Back to the last image"));
}

function show() {
  const { images, at, given, stream, purpose } = session, image = images[at];
  byId("question-box").hidden = !image;
  byId("ending").replaceChildren();
  byId("labeller-title").focus();
  if (!image) return showEnding();
  byId("labeller-title").textContent = `Image ${at + 1} of ${images.length}: what is its class?`;
  Object.assign(byId("labeller-note"), { className: "quiet", textContent: given.has(image.id)
    ? `You said: ${given.get(image.id)}. Choose again to change that.`
    : purpose === "audit" ? "These are a random sample of the changed answers. Each one that you skip widens the interval." : "" });
  byId("to-label").replaceChildren(showPicture(image, stream.name), html("figcaption", { class: "quiet" }, image.name));
  byId("back").disabled = !at;
  byId("find-class").value = "";
  showChoices();
}

function move(step) {
  session.at = Math.max(0, Math.min(session.images.length, session.at + step));
  show();
}

/** One at a time. A failure is shown here, since the page behind a dialog cannot be reached. */
async function attempt(work) {
  const mine = session;
  if (mine.isBusy) return;
  mine.isBusy = true;
  try {
    await work();
  } catch (error) {
    Object.assign(byId("labeller-note"), { className: "wrong", textContent: `${error.message} Try again.` });
  } finally {
    mine.isBusy = false;
  }
}

const give = (label) => attempt(async () => {
  const mine = session, { id } = mine.images[mine.at];
  await mine.stream.label(id, label);
  mine.given.set(id, label === "unknown" ? "none of the classes" : describeClass(label));
  if (mine === session) move(mine.at < mine.images.length && mine.images[mine.at].id === id ? 1 : 0);
});

// The second click of a double click would label the next image.
const once = (work) => (event) => event.detail < 2 && work();

function onKey(event) {
  if (byId("question-box").hidden || event.target.matches("input") || event.ctrlKey || event.metaKey || event.altKey) return;
  const chosen = session.choices[KEYS.indexOf(event.key)];
  const work = chosen != null ? () => give(chosen) : {
    u: () => byId("no-class").hidden || give("unknown"), arrowleft: () => move(-1), arrowright: () => move(1), "/": () => byId("find-class").focus(),
  }[event.key.toLowerCase()];
  if (!work) return;
  event.preventDefault();
  if (!event.repeat) work();
}

export function askForClasses(stream, images, purpose) {
  session = { stream, images, purpose, at: 0, given: new Map() };
  byId("labeller").showModal();
  show();
}

export async function labelImages(stream, purpose, wanted) {
  const suggested = await api.suggest(stream.name, purpose === "audit" ? wanted : SPARE * wanted, purpose);
  if (!stream.isOpen()) return;
  const images = [...suggested.filter(hasPicture), ...suggested.filter((image) => image.name && !hasPicture(image))];
  // An audit counts only as far as it is labelled in order.
  askForClasses(stream, purpose === "audit" ? suggested.filter((each) => images.includes(each)) : images.slice(0, wanted), purpose);
  if (images.length) return;
  byId("labeller-title").textContent = "There is nothing to label";
  byId("ending").replaceChildren();
  Object.assign(byId("labeller-note"), { className: "", textContent: suggested.length
    ? `${explainMissingPictures()} Or send a name with each image, and look it up in your own records.`
    : `Every recent ${purpose === "audit" ? "changed answer" : "image"} has a label.` });
}

export function startLabeller() {
  byId("labeller").onkeydown = onKey;
  byId("close-labeller").onclick = () => byId("labeller").close();
  // The server would take that label for the class of the same name.
  byId("no-class").hidden = model.labels.some((name) => fold(name) === "unknown");
  byId("no-class").onclick = once(() => give("unknown"));
  byId("back").onclick = () => move(-1);
  byId("skip").onclick = () => move(1);
  byId("find-class").oninput = showChoices;
  byId("find-form").onsubmit = (event) => {
    event.preventDefault();
    if (session.choices.length === 1) give(session.choices[0]);
    else byId("choices").firstChild?.focus();
  };
}
