// Destination view: the predicted destination and remaining route for a prefix of the trace.

import { sendPrimaryRequest } from "./api.js";
import { BLUE, DARK_GRAY, ORANGE, RED, SKY_BLUE } from "./colors.js";
import { createHeading, createHint, createRow, createSummaryCard, getElement } from "./dom.js";
import { formatKilometers, formatMinutes, formatPercent } from "./format.js";
import {
  createCircleMarker,
  createFlowLines,
  createLabeledMarker,
  createLine,
  isWithinMapBounds,
} from "./map.js";
import { notifyStateChange, state } from "./state.js";
import { buildTraceFields, trace } from "./trace.js";

const MAX_DESTINATION_COUNT = 5;
const MIN_LISTED_PROBABILITY = 0.005;
const FRAME_INTERVAL_MS = 250;
const MAX_FRAME_COUNT = 60;
const MIN_U_TURN_DEGREES = 160;
const MAX_STRAIGHT_DEGREES = 35;
const FUTURE_FIX_COLOR = "#8a95a1";
const REGION_STYLE = { color: ORANGE, weight: 0, fillOpacity: 0.22 };
const LEGEND = [
  [DARK_GRAY, "Seen so far"],
  [FUTURE_FIX_COLOR, "Not yet seen"],
  [BLUE, "Likeliest rest"],
  [SKY_BLUE, "Other ways on"],
  ["#f5dba3", "80% region"], // REGION_STYLE blended with the map's background
];

let isPlaying = false;
let frameTimer;

function setPlayback(isEnabled) {
  isPlaying = isEnabled;
  clearTimeout(frameTimer);
  getElement("playback-toggle").textContent = isEnabled ? "Pause" : "Play";
}

function setPrefixLength(fixCount) {
  state.seen = fixCount;
  getElement("prefix-length").value = fixCount;
  notifyStateChange();
}

function scheduleNextFrame() {
  clearTimeout(frameTimer);
  if (state.seen >= trace.points.length) setPlayback(false);
  if (!isPlaying) return;
  const fixesPerFrame = Math.ceil(trace.points.length / MAX_FRAME_COUNT);
  frameTimer = setTimeout(() => {
    setPrefixLength(Math.min(state.seen + fixesPerFrame, trace.points.length));
  }, FRAME_INTERVAL_MS);
}

/** `angle` is in degrees, and negative to the left. */
function describeTurn(angle) {
  if (Math.abs(angle) > MIN_U_TURN_DEGREES) return "Turn round";
  if (Math.abs(angle) < MAX_STRAIGHT_DEGREES) return "Straight on";
  return angle < 0 ? "Left" : "Right";
}

function buildPanel(response, destinations, prefix) {
  const [minMinutes, maxMinutes] = response.remaining_interval_s.map(formatMinutes);
  const summary = createSummaryCard(
    `${formatMinutes(response.remaining_s)} min to go`,
    `${minMinutes} to ${maxMinutes} min, after ${prefix.length} of ${trace.points.length} fixes`,
  );
  const lastPosition = prefix.findLast(isWithinMapBounds) ?? prefix.at(-1);
  const destinationRows = destinations.map((destination, index) => {
    const distance = L.latLng(destination).distanceTo(lastPosition);
    let label = `Place ${index + 1}, ${formatKilometers(distance)} away`;
    if (destination.off_map) label += ", beyond the map";
    const { probability } = destination;
    return createRow(label, formatPercent(probability), { fraction: probability, color: RED });
  });
  const turnRows = response.next_turns.map((turn) =>
    createRow(describeTurn(turn.angle), formatPercent(turn.probability)),
  );
  const panel = [summary];
  if (response.position_status === "off_map") {
    panel.push(createHint("The latest fix is off the map, so the vehicle's road is unknown."));
  }
  if (response.leaves_map_probability >= MIN_LISTED_PROBABILITY) {
    const percentage = formatPercent(response.leaves_map_probability);
    panel.push(createRow("Chance that it ends beyond the map", percentage));
  }
  panel.push(createHeading("Likeliest places"), ...destinationRows);
  if (turnRows.length > 0) panel.push(createHeading("Next turn"), ...turnRows);
  return panel;
}

function buildLayers(response, destinations, prefix) {
  const layers = [
    L.geoJSON(response.region, { style: REGION_STYLE, interactive: false }),
    ...createFlowLines(response.flow, SKY_BLUE),
  ];
  if (response.route) layers.push(createLine(response.route.geometry, BLUE, 4));
  for (const fix of trace.points.slice(state.seen)) {
    layers.push(createCircleMarker(fix, FUTURE_FIX_COLOR, 3));
  }
  for (const [index, fix] of prefix.entries()) {
    const isLatest = index === prefix.length - 1;
    layers.push(createCircleMarker(fix, DARK_GRAY, isLatest ? 8 : 4));
  }
  const markerOptions = { isHighlighted: true, keyboard: false, interactive: false };
  for (const [index, destination] of destinations.entries()) {
    layers.push(createLabeledMarker(destination, `${index + 1}`, markerOptions));
  }
  return layers;
}

export function getFocusPoints() {
  return trace.points;
}

export async function renderView() {
  const body = { ...buildTraceFields(state.seen), region: true, flow: true };
  const prefix = body.trace.points;
  if (prefix.length === 0) return { panel: [createHint("Mark a point on the map to begin.")] };
  // Playback also continues after an error, such as for a first fix that is off the map.
  const response = await sendPrimaryRequest("destination", body).finally(scheduleNextFrame);
  const destinations = response.destinations.slice(0, MAX_DESTINATION_COUNT);
  return {
    panel: buildPanel(response, destinations, prefix),
    layers: buildLayers(response, destinations, prefix),
    legend: LEGEND,
  };
}

export function deactivateView() {
  setPlayback(false);
}

getElement("prefix-length").oninput = ({ target }) => setPrefixLength(Number(target.value));
getElement("playback-toggle").onclick = () => {
  setPlayback(!isPlaying);
  if (!isPlaying) return;
  // Playback resumes, or restarts if it had reached the end.
  setPrefixLength(state.seen < trace.points.length ? state.seen : 1);
};
