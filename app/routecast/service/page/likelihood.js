// Likelihood view: the driven route beside the expected one, and the trace's detour score.

import { sendPrimaryRequest } from "./api.js";
import { BLUE, DARK_GRAY, GREEN, ORANGE, RED } from "./colors.js";
import { createHeading, createHint, createRow, createSummaryCard } from "./dom.js";
import { formatKilometers, formatMinutes, formatPercent } from "./format.js";
import { createCircleMarker, createLabeledMarker, createLine } from "./map.js";
import { buildTraceFields, trace } from "./trace.js";

const ANOMALY_SCORE_THRESHOLD = 0.8;
const DETOUR_SCORE_THRESHOLD = 0.95;
const HIGH_SURPRISAL_NATS = 3; // a probability of about 5%
// In descending order of `minSurprisal`, which is in nats.
const SURPRISAL_STYLES = [
  { minSurprisal: HIGH_SURPRISAL_NATS, color: RED, width: 7 },
  { minSurprisal: 1, color: ORANGE, width: 6 },
];
const EXPECTED_ROUTE_LEGEND_COLOR = "#88cfbd"; // translucent GREEN on the map's background
const BRIDGE_STYLE = { dashArray: "4 5", lineCap: "butt" };
const BRIDGE_LABELS = {
  wrong_way: "Against a one-way street",
  banned_turn: "A banned turn",
  no_route: "No legal route on the map",
};

function createVerdictCard({ detour, detour_score: score, detour_status: status }) {
  if (status === "round_trip") {
    return createSummaryCard("A round trip", "It ends near its start, so it has no detour score.");
  }
  if (score === null) {
    return createSummaryCard("No verdict", "The trip has a gap that no route bridges.");
  }
  if (detour.driven_m <= detour.expected_m) {
    return createSummaryCard("An ordinary route", "It is at most as long as the expected one.");
  }
  let verdict = "An ordinary route";
  if (score > ANOMALY_SCORE_THRESHOLD) verdict = "Somewhat odd";
  if (score > DETOUR_SCORE_THRESHOLD) verdict = "A likely detour";
  const percentile = formatPercent(Math.min(score, 0.99));
  return createSummaryCard(verdict, `Odder than ${percentile} of trips of its length`);
}

/** `seconds` is null for a trace without times. */
function formatRouteTotals(meters, seconds) {
  const length = formatKilometers(meters);
  return seconds === null ? length : `${length}, ${formatMinutes(seconds)} min`;
}

function buildDetourRows(detour, score) {
  const rows = [
    createRow("Driven", formatRouteTotals(detour.driven_m, detour.driven_s)),
    createRow("Expected", formatRouteTotals(detour.expected_m, detour.expected_s)),
  ];
  const isAnomalous = score > ANOMALY_SCORE_THRESHOLD;
  if (isAnomalous && detour.street) rows.push(createRow("Detour began at", detour.street));
  const color = isAnomalous ? RED : BLUE;
  rows.push(createRow("Detour score", score.toFixed(2), { fraction: score, color }));
  return rows;
}

function buildPanel(response) {
  const { bridges, detour, turns } = response;
  const panel = [createVerdictCard(response)];
  if (detour) panel.push(...buildDetourRows(detour, response.detour_score));
  const highSurprisalCount = turns.filter((turn) => turn.surprise >= HIGH_SURPRISAL_NATS).length;
  panel.push(createRow("Surprising turns", `${highSurprisalCount} of ${turns.length}`));
  panel.push(createRow("Log-probability", response.log_probability.toFixed(1)));
  if (bridges.length > 0) panel.push(createHeading("Where the trip and the map disagree"));
  for (const { reason, street, length_m: meters } of bridges) {
    panel.push(createRow(BRIDGE_LABELS[reason], `${Math.round(meters)} m`, { detail: street }));
  }
  return panel;
}

/** Create a line for each segment that is entered by an unusual turn, styled by its surprisal. */
function createSurprisalLines({ lines, segments, turns }) {
  // `turns` is in route order, but not every pair of consecutive segments has an entry.
  let turnIndex = 0;
  return lines.flatMap((geometry, index) => {
    const turn = turns[turnIndex];
    if (!turn || turn.from !== segments[index - 1] || turn.to !== segments[index]) return [];
    turnIndex += 1;
    const style = SURPRISAL_STYLES.find(({ minSurprisal }) => turn.surprise >= minSurprisal);
    return style ? [createLine(geometry, style.color, style.width)] : [];
  });
}

function buildLayers(response) {
  const { bridges, detour } = response;
  const layers = [];
  // The expected route is wider and underneath, so that it stays visible where both coincide.
  if (detour) layers.push(createLine(detour.expected_route.geometry, GREEN, 12, 0.45));
  for (const geometry of response.driven_lines) layers.push(createLine(geometry, BLUE, 4));
  layers.push(...createSurprisalLines(response));
  for (const { geometry } of bridges) {
    layers.push(createLine(geometry, DARK_GRAY, 4).setStyle(BRIDGE_STYLE));
  }
  for (const fix of trace.points) layers.push(createCircleMarker(fix, DARK_GRAY, 2));
  if (response.detour_score > ANOMALY_SCORE_THRESHOLD) {
    const options = { isHighlighted: true, title: "Where the detour began" };
    layers.push(createLabeledMarker(detour.start, "!", options));
  }
  return layers;
}

function buildLegend({ bridges, detour }) {
  const legend = [[BLUE, "Driven route"]];
  if (detour) legend.push([EXPECTED_ROUTE_LEGEND_COLOR, "Expected route"]);
  legend.push([ORANGE, "Less usual turn"], [RED, "Surprising turn"]);
  legend.push([DARK_GRAY, bridges.length > 0 ? "GPS fixes, gaps (dashed)" : "GPS fixes"]);
  return legend;
}

export function getFocusPoints() {
  return trace.points;
}

export async function renderView() {
  if (trace.points.length < 2) {
    const layers = trace.points.map((fix) => createCircleMarker(fix, DARK_GRAY, 4));
    return { panel: [createHint("A trip needs at least two points.")], layers };
  }
  const body = { ...buildTraceFields(), geometry: true };
  const response = await sendPrimaryRequest("likelihood", body);
  return {
    panel: buildPanel(response),
    layers: buildLayers(response),
    legend: buildLegend(response),
  };
}
