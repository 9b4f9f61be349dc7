// DOM components of the side panel. Strings are inserted as text nodes, never parsed as HTML.

import { BLUE } from "./colors.js";

let actionError;
let renderError;

export function getElement(id) {
  return document.getElementById(id);
}

export function createElement(tagName, className, ...children) {
  const element = document.createElement(tagName);
  element.className = className;
  element.append(...children);
  return element;
}

/** Create a label-value row, with an optional bar (`fraction`, 0 to 1) and `detail` line. */
export function createRow(label, value, { detail, fraction, color = BLUE } = {}) {
  const row = createElement("div", "row");
  row.append(createElement("span", "", label), createElement("b", "", value));
  if (fraction !== undefined) {
    const bar = createElement("div", "bar");
    bar.style.width = `${100 * Math.min(fraction, 1)}%`;
    bar.style.background = color;
    row.append(bar);
  }
  if (detail) row.append(createElement("small", "", detail));
  return row;
}

export function createHeading(text) {
  return createElement("h2", "", text);
}

export function createHint(text) {
  return createElement("p", "hint", text);
}

/** Create a card with a prominent `value` above its `caption`. */
export function createSummaryCard(value, caption) {
  return createElement("div", "figure", createElement("b", "", value), caption);
}

/** Replace the map's legend with `entries`, an array of [color, label]. */
export function showLegend(entries) {
  const items = entries.map(([color, label]) => {
    const swatch = createElement("i", "");
    swatch.style.background = color;
    return createElement("div", "", swatch, label);
  });
  getElement("legend").replaceChildren(...items);
}

function updateAlert() {
  const error = actionError ?? renderError;
  const alert = getElement("error");
  const message = getElement("error-message");
  const isNewMessage = Boolean(error) && message.textContent !== error.message;
  alert.hidden = !error;
  message.textContent = error?.message ?? "";
  getElement("retry").hidden = !renderError?.isTransient;
  if (isNewMessage) alert.scrollIntoView({ block: "nearest" });
}

/** Show the error of a user's action, or clear it if undefined. A render does not clear it. */
export function showError(error) {
  actionError = error;
  updateAlert();
}

/** Show the error of the latest render, or clear it if undefined. */
export function showRenderError(error) {
  renderError = error;
  updateAlert();
}
