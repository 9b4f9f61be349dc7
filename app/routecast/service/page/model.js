// Model view: the learned feature weights, and the statistics of a selected road.

import { sendPrimaryRequest, sendRequest } from "./api.js";
import { BLUE, DARK_GRAY, RED } from "./colors.js";
import { createHeading, createHint, createRow, createSummaryCard, showError } from "./dom.js";
import { capitalizeText, formatCount } from "./format.js";
import { createLine, map } from "./map.js";
import { COLOR_SCHEMES } from "./roads.js";
import { notifyStateChange, state } from "./state.js";

// A weight is listed only if its feature was observed often enough and its effect is large enough.
const MIN_OBSERVED_COUNT = 20;
const MIN_WEIGHT_SECONDS = 1;
const FULL_BAR_SECONDS = 120;

let selectedRoad = null;

function createWeightRow({ meaning, seconds }) {
  const magnitude = Math.round(Math.abs(seconds));
  const isReward = seconds < 0;
  return createRow(capitalizeText(meaning), `${isReward ? "saves" : "costs"} ${magnitude} s`, {
    fraction: magnitude / FULL_BAR_SECONDS,
    color: isReward ? BLUE : RED,
  });
}

function createRoadCard({ name, trips: tripCount, liking_s: preferenceSeconds }) {
  let caption = tripCount ? `${tripCount} or more trips` : "Thin data";
  if (preferenceSeconds) {
    const preference = preferenceSeconds > 0 ? "liked" : "avoided";
    caption += `, ${preference} by ${Math.abs(preferenceSeconds)} s`;
  }
  return createSummaryCard(name ?? "Unnamed road", caption);
}

/** A weight of the kind "road" is a road's whole cost. The others add to it. */
function buildWeightSections({ weights, reference_road: referenceRoad }) {
  const listedWeights = weights
    .filter((weight) => weight.observed >= MIN_OBSERVED_COUNT)
    .filter((weight) => Math.abs(weight.seconds) >= MIN_WEIGHT_SECONDS);
  const roadRows = listedWeights
    .filter((weight) => weight.kind === "road")
    .map(({ meaning, seconds }) => createRow(capitalizeText(meaning), `${Math.round(seconds)} s`));
  const extraRows = listedWeights
    .filter((weight) => weight.kind !== "road")
    .sort((left, right) => right.seconds - left.seconds)
    .map(createWeightRow);
  // A format 1 model has no reference road, and no weights of the kind "road".
  const hint = referenceRoad
    ? `In seconds of driving on ${referenceRoad} at its speed limit.`
    : "In seconds of ordinary driving. The lines that apply add up.";
  const sections = [createHeading("What drivers trade off"), createHint(hint), ...roadRows];
  if (roadRows.length > 0) sections.push(createHeading("In addition to the road"));
  return [...sections, ...extraRows];
}

function buildPanel(metadata) {
  const panel = [];
  if (selectedRoad) {
    panel.push(createRoadCard(selectedRoad));
  } else {
    panel.push(createHint("Select a road to see what is known of it."));
  }
  panel.push(createRow("Trips learned from", metadata.data.trips.used.toLocaleString("en")));
  if (metadata.held_out.trips) {
    const tripCount = formatCount(metadata.held_out.trips, "trip", "trips");
    const detail = `Length shared by the predicted and the driven route, on ${tripCount} held out`;
    panel.push(createRow("Route accuracy", `${metadata.held_out.match}%`, { detail }));
  }
  if (metadata.privacy?.filter === "personal") {
    panel.push(createHint("A personal model: it shows where its drivers go."));
  }
  return [...panel, ...buildWeightSections(metadata)];
}

export async function renderView() {
  const metadata = await sendPrimaryRequest("model");
  const schemeName = state.paint === "trips" ? "trips" : "liking";
  document.querySelector(`[name="color-scheme"][value="${schemeName}"]`).checked = true;
  const colorScheme = COLOR_SCHEMES[schemeName];
  return {
    panel: buildPanel(metadata),
    layers: selectedRoad ? [createLine(selectedRoad.geometry, DARK_GRAY, 7)] : [],
    legend: colorScheme.legend,
    colorScheme,
  };
}

map.on("inspect", async ({ point }) => {
  if (state.view !== "model") return;
  try {
    selectedRoad = await sendRequest("nearest", point);
    notifyStateChange();
  } catch (error) {
    showError(error);
  }
});

for (const radioButton of document.getElementsByName("color-scheme")) {
  radioButton.onchange = () => {
    state.paint = radioButton.value;
    notifyStateChange();
  };
}
