// A stream's state in words, for the list and for its own page.

import { count, html } from "./dom.js";

const TROUBLES = {
  harm: "Labels show harm",
  repeating: "Repeating images",
  unfamiliar: "Unfamiliar images",
  changed: "Images have changed",
};

export const points = (share) => `${share < 0 ? "−" : "+"}${Math.abs(100 * share).toFixed(1)}`;

function showTime(seconds) {
  const date = new Date(1000 * seconds);
  return html("time", { datetime: date.toISOString() }, date.toLocaleString([], { dateStyle: "medium", timeStyle: "short" }));
}

export const showBadges = ({ trouble, trouble_since: since, status, shadow }) => [
  trouble
    ? html("span", { class: "badge trouble" }, TROUBLES[trouble], since && [" since ", showTime(since)])
    : html("span", { class: "badge" }, (status ?? "no status yet").replaceAll("_", " ")),
  html("span", { class: `badge ${shadow ? "warm" : ""}` }, shadow ? "shadow" : "live"),
];

/** Its `kind` is right, wrong or quiet. */
export function judge({ status, reason, measured_accuracy: measured, changed }) {
  if (status === "harm") return { kind: "wrong", text: reason };
  if (!changed) return { kind: "quiet", text: "It has changed no answer, so there is no gain to measure." };
  const gain = measured?.gain;
  if (!gain) return { kind: "quiet", text: "Not known yet. Label a random sample of the changed answers to find out." };
  const figures = `${points(gain.value)} points of accuracy, with a 95% interval from ${points(gain.low)} to ${points(gain.high)}.`;
  const age = gain.images_since_audit ? ` ${count(gain.images_since_audit, "image")} came after the audit.` : "";
  if (gain.low > 0) return { kind: "right", text: `Yes: ${figures}${age}` };
  if (gain.high < 0) return { kind: "wrong", text: `No, it does harm: ${figures}${age}` };
  return { kind: "quiet", text: `Not settled: ${figures} Audit more images to narrow it.` };
}
