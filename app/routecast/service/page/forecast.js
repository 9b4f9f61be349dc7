// The fleet view's panel, layers and legend for one vehicle's item of a /v1/track response.

import { BLUE, ORANGE, SKY_BLUE } from "./colors.js";
import { createElement, createHeading, createHint, createRow, createSummaryCard } from "./dom.js";
import { formatKilometers, formatMinutes, formatPercent } from "./format.js";
import { createLabeledMarker, createLine } from "./map.js";

// In descending order. A horizon segment is drawn in the first bin that its probability reaches.
const PROBABILITY_BINS = [
  { minProbability: 0.8, color: "#003a63", width: 8, label: "Over 80%" },
  { minProbability: 0.5, color: BLUE, width: 6, label: "50–80%" },
  { minProbability: 0.2, color: SKY_BLUE, width: 4.5, label: "20–50%" },
  { minProbability: 0, color: "#8fcdf0", width: 2.5, label: "Under 20%" },
];
const LISTED_DISTANCES_M = [200, 500, 1000];
const CIRCLE_STYLE = { color: ORANGE, weight: 2, fillOpacity: 0.05, interactive: false };
const MARKER_OPTIONS = { keyboard: false, interactive: false };

export const FORECAST_LEGEND = [
  ...PROBABILITY_BINS.map(({ color, label }) => [color, label]),
  [ORANGE, "Destination's 80% circle"],
];

/** Return a row for the most probable segment beyond each of `LISTED_DISTANCES_M`. */
function buildHorizonRows(horizon) {
  const byProbability = horizon.toSorted((left, right) => right.probability - left.probability);
  const items = LISTED_DISTANCES_M.map((distance) =>
    byProbability.find((item) => item.distance_m >= distance),
  );
  return [...new Set(items.filter(Boolean))].map(({ distance_m: distance, probability }) =>
    createRow(`The next ${formatKilometers(distance)}`, formatPercent(probability), {
      fraction: probability,
    }),
  );
}

export function buildForecastPanel(report) {
  const [minMinutes, maxMinutes] = report.remaining_interval_s.map(formatMinutes);
  const distance = L.latLng(report.estimate).distanceTo(report.position);
  const panel = [
    createSummaryCard(
      `${formatMinutes(report.remaining_s)} min to go`,
      `Vehicle ${report.id}: ${minMinutes} to ${maxMinutes} min`,
    ),
    createRow("Predicted destination (D)", `${formatKilometers(distance)} away`, {
      detail: `80% likely to end within ${formatKilometers(report.radius_m)} of it`,
    }),
  ];
  if (report.position_status === "off_map") {
    panel.push(createHint("The vehicle is off the map, so its roads ahead are unknown."));
  }
  const horizonRows = buildHorizonRows(report.horizon ?? []);
  if (horizonRows.length > 0) panel.push(createHeading("Likeliest path ahead"), ...horizonRows);
  return panel;
}

function createVehicleMarker(position) {
  const symbol = createElement("div", "", position.heading === null ? "?" : "↑");
  symbol.style.rotate = `${position.heading ?? 0}deg`;
  return createLabeledMarker(position, symbol, { ...MARKER_OPTIONS, zIndexOffset: 1000 });
}

export function buildForecastLayers({ position, estimate, radius_m: radius, horizon = [] }) {
  // More probable segments come last, on top.
  const lines = horizon
    .toSorted((left, right) => left.probability - right.probability)
    .map(({ geometry, probability }) => {
      const { color, width } = PROBABILITY_BINS.find((bin) => probability >= bin.minProbability);
      return createLine(geometry, color, width);
    });
  return [
    L.circle(estimate, { ...CIRCLE_STYLE, radius }),
    ...lines,
    createLabeledMarker(estimate, "D", { ...MARKER_OPTIONS, isHighlighted: true }),
    createVehicleMarker(position),
  ];
}

/** Return the vehicle's position, its destination and the vertices of its horizon. */
export function getForecastPoints({ position, estimate, horizon = [] }) {
  const vertices = horizon.flatMap(({ geometry }) =>
    L.GeoJSON.coordsToLatLngs(geometry.coordinates),
  );
  return [position, estimate, ...vertices];
}
