// A stream's settings. Only what is edited here is sent: someone else may have set the rest.

import { byId, count, html } from "../dom.js";
import { describeClass, model, readClass, writeClass } from "../model.js";

const MOST_CLASSES_LISTED = 30;
const COLUMNS = { classes: "Can occur", priors: "Prior", costs: "Cost" };

function describeLearner({ learner, steps, rollbacks, learner_in_use: isInUse }) {
  if (learner === "none") return "A learner trains a copy of your model on this stream. It is slow, and seldom needed.";
  const record = `${count(steps, "step")}, ${rollbacks} undone.`;
  if (isInUse) return `The learner is in use: ${record}`;
  return steps ? `The learner is held back by the guard, since it is no better than the stream's answers: ${record}`
    : "The learner is not in use, since it has taken no step yet.";
}

function showClassRow(index, info) {
  const name = writeClass(index), title = describeClass(index);
  const input = (setting, attributes) => html("td", {},
    html("input", { name: setting, "aria-label": `${COLUMNS[setting]}: ${title}`, "data-index": index, ...attributes }));
  const number = (setting) => input(setting, { type: "number", min: 0, step: "any", value: new Map(Object.entries(info[setting] ?? {})).get(name) });
  return html("tr", {}, html("th", { scope: "row" }, title),
    input("classes", { type: "checkbox", checked: info.classes?.includes(name) && "" }), number("priors"), number("costs"));
}

function showClassRows(stream) {
  const { info } = stream, given = JSON.stringify(Object.keys(COLUMNS).map((setting) => info[setting]));
  if (stream.shownClasses === given || Object.keys(COLUMNS).some((setting) => setting in stream.edits)) return;
  stream.shownClasses = given;
  const named = [...info.classes ?? [], ...Object.keys({ ...info.priors, ...info.costs })].map(readClass);
  const listed = model.labels.length > MOST_CLASSES_LISTED ? new Set(named) : model.labels.keys();
  byId("class-rows").replaceChildren(...[...listed].map((index) => showClassRow(index, info)));
}

export function showSettings(stream) {
  const { info, edits } = stream;
  byId("mode").value = JSON.stringify(edits.shadow ?? info.own_shadow ?? "default");
  byId("learner").value = edits.learner ?? info.learner;
  byId("frozen").checked = edits.frozen ?? info.frozen;
  byId("learner-note").textContent = describeLearner(info);
  byId("apply").disabled = !Object.keys(edits).length;
  showClassRows(stream);
}

function readColumn(setting) {
  const inputs = [...byId("class-rows").querySelectorAll(`[name=${setting}]`)];
  const filled = inputs.filter((input) => (setting === "classes" ? input.checked : input.value));
  if (!filled.length) return "default";
  return setting === "classes" ? filled.map(({ dataset }) => Number(dataset.index))
    : Object.fromEntries(filled.map(({ dataset, valueAsNumber }) => [writeClass(dataset.index), valueAsNumber]));
}

export const readEdits = ({ edits }) =>
  Object.fromEntries(Object.entries(edits).map(([name, value]) => [name, name in COLUMNS ? readColumn(name) : value]));

export function startSettings(findOpen) {
  const edit = (setting) => {
    Object.assign(findOpen().edits, setting);
    byId("apply").disabled = false;
  };
  byId("learner").append(...model.learners.map((name) => new Option(name)));
  byId("mode").onchange = ({ target }) => edit({ shadow: JSON.parse(target.value) });
  byId("learner").onchange = ({ target }) => edit({ learner: target.value });
  byId("frozen").onchange = ({ target }) => edit({ frozen: target.checked });
  byId("class-rows").oninput = ({ target }) => edit({ [target.name]: true });
  const adder = byId("add-class");
  adder.parentElement.hidden = model.labels.length <= MOST_CLASSES_LISTED;
  const options = model.labels.map((_, index) => new Option(describeClass(index), index));
  adder.append(new Option("", ""), ...options.sort((first, second) => first.text.localeCompare(second.text)));
  adder.onchange = () => {
    const isListed = !adder.value || byId("class-rows").querySelector(`[data-index="${adder.value}"]`);
    if (!isListed) byId("class-rows").append(showClassRow(Number(adder.value), findOpen().info));
  };
}
