// Routes view: the most probable distinct routes between two markers, drawn over the expected flow.

import { sendPrimaryRequest, sendRequest } from "./api.js";
import { BLUE, GREEN, ORANGE, RED } from "./colors.js";
import { createElement, createHeading, createHint, createRow, getElement } from "./dom.js";
import { formatKilometers, formatMinutes, formatPercent } from "./format.js";
import {
  convertToPoint,
  createFlowLines,
  createLabeledMarker,
  createLine,
  findNearestPointOnLine,
  map,
  registerPointPicker,
  stopPointPicker,
} from "./map.js";
import { notifyStateChange, state } from "./state.js";

// Indexed by the route's rank.
const ROUTE_STYLES = [
  { color: BLUE, label: "Likeliest" },
  { color: ORANGE, label: "Second" },
  { color: GREEN, label: "Third" },
];
const MAX_OVERLAP = 0.8; // the fraction of their length that two listed routes may share
const MIN_PROBABILITY = 0.005; // of a listed alternative
const MAX_STOP_COUNT = 8; // the service's limit
const TAP_TOLERANCE_PIXELS = 24; // about a fingertip's radius
const FLOW_COLOR = "#b3a5d6";
const CLOSURE_STYLE = { dashArray: "5 4", lineCap: "butt" };
const ARROW_KEY_OFFSETS_PIXELS = {
  ArrowLeft: [-20, 0],
  ArrowRight: [20, 0],
  ArrowUp: [0, -20],
  ArrowDown: [0, 20],
};

// Waypoints and closures. They persist across renders, which would otherwise interrupt a drag.
const inputLayer = L.layerGroup();
let isDragging = false;
let displayedRoutes = [];

/** Add a marker that updates `waypoint` in place when moved by mouse or arrow keys. */
function addWaypointMarker(waypoint, label, title) {
  const options = { draggable: true, title, zIndexOffset: 500 };
  const marker = createLabeledMarker(waypoint, label, options).addTo(inputLayer);

  function updateWaypoint({ isFinal }) {
    isDragging = !isFinal;
    Object.assign(waypoint, convertToPoint(marker.getLatLng()));
    notifyStateChange();
  }

  marker.on("drag", () => updateWaypoint({ isFinal: false }));
  marker.on("dragend", () => updateWaypoint({ isFinal: true }));
  marker.on("keydown", ({ originalEvent }) => {
    const offset = ARROW_KEY_OFFSETS_PIXELS[originalEvent.key];
    if (!offset) return;
    L.DomEvent.stop(originalEvent);
    const pixelPosition = map.project(marker.getLatLng()).add(offset);
    marker.setLatLng(map.unproject(pixelPosition));
    updateWaypoint({ isFinal: true });
  });
}

/** Create a list item whose button removes `item` from the array `items`. */
function createRemovableChip(label, items, item) {
  const button = createElement("button", "", `${label} ×`);
  button.title = "Remove";
  button.onclick = () => {
    items.splice(items.indexOf(item), 1);
    handleInputChange();
  };
  return createElement("li", "", button);
}

function handleInputChange() {
  stopPointPicker();
  activateView();
  notifyStateChange();
}

export function activateView() {
  inputLayer.clearLayers().addTo(map);
  addWaypointMarker(state.origin, "A", "Origin");
  addWaypointMarker(state.destination, "B", "Destination");
  const chips = [];
  for (const [index, stop] of state.stops.entries()) {
    const title = `Stop ${index + 1}`;
    addWaypointMarker(stop, `${index + 1}`, title);
    chips.push(createRemovableChip(title, state.stops, stop));
  }
  for (const road of state.closed) {
    const line = createLine(road.geometry, RED, 7).setStyle(CLOSURE_STYLE).addTo(inputLayer);
    // A short road is only a few pixels long, so it also gets a marker.
    const options = { isHighlighted: true, interactive: false, keyboard: false };
    createLabeledMarker(line.getCenter(), "×", options).addTo(inputLayer);
    chips.push(createRemovableChip(`Closed: ${road.name ?? "unnamed road"}`, state.closed, road));
  }
  getElement("departure").value = state.departure ?? "";
  getElement("changes").replaceChildren(...chips);
}

export function deactivateView() {
  inputLayer.remove();
}

export function getFocusPoints() {
  const vertices = displayedRoutes.flatMap((route) => route.geometry.coordinates);
  const routePoints = vertices.map(([lon, lat]) => ({ lat, lon }));
  return [state.origin, ...state.stops, state.destination, ...routePoints];
}

function buildRequestBody() {
  const body = { origin: state.origin, destination: state.destination };
  if (state.stops.length > 0) body.via = state.stops;
  if (state.closed.length > 0) body.avoid = state.closed.flatMap((road) => road.segments);
  if (state.departure) body.context = { departure: state.departure };
  return body;
}

/** Create the row of the route at `rank`. Hover or focus brings `lines[rank]` to the front. */
function createRouteRow(route, rank, lines) {
  const [minMinutes, maxMinutes] = route.duration_interval_s.map(formatMinutes);
  const label = `${formatMinutes(route.duration_s)} min, ${formatKilometers(route.length_m)}`;
  const row = createRow(label, formatPercent(route.corridor_probability), {
    fraction: route.corridor_probability,
    color: ROUTE_STYLES[rank].color,
    detail: `Most trips take ${minMinutes} to ${maxMinutes} min`,
  });
  const raiseLine = () => lines[rank].bringToFront();
  const restoreLineOrder = () => lines.toReversed().forEach((line) => line.bringToFront());
  row.tabIndex = 0;
  row.onpointerenter = raiseLine;
  row.onfocus = raiseLine;
  row.onpointerleave = restoreLineOrder;
  row.onblur = restoreLineOrder;
  return row;
}

function buildPanel(routes, lines) {
  const listedProbability = routes.reduce((sum, route) => sum + route.corridor_probability, 0);
  const remainingProbability = Math.max(1 - listedProbability, 0);
  return [
    createHeading("Likeliest routes"),
    ...routes.map((route, rank) => createRouteRow(route, rank, lines)),
    createRow("All other routes", formatPercent(remainingProbability), {
      fraction: remainingProbability,
      color: FLOW_COLOR,
    }),
    createHint("A percentage is the share of drivers who take that route or one much like it."),
  ];
}

function buildLegend(routeCount) {
  const legend = ROUTE_STYLES.slice(0, routeCount).map(({ color, label }) => [color, label]);
  legend.push([FLOW_COLOR, "Flow: wider is likelier"]);
  if (state.closed.length > 0) legend.push([RED, "Closed"]);
  return legend;
}

/** Return the label of the pin that a service's message starts with, or undefined. */
function findPinName(message) {
  const [, field, stopIndex] = message.match(/^(origin|destination|via\.(\d+)): /) ?? [];
  if (stopIndex) return `Stop ${Number(stopIndex) + 1}`;
  return { origin: "Pin A", destination: "Pin B" }[field];
}

/** Return `error` in terms of pins and closed roads, if it concerns them. */
function rewordRoutingError(error) {
  if (error.code === "NoRoute" && state.closed.length > 0) {
    return new Error("No route is left with these roads closed. Reopen one, or move a pin.");
  }
  if (error.code !== "NoRoute" && error.code !== "NoSegment") return error;
  const pinName = findPinName(error.serviceMessage);
  if (error.code === "NoRoute") {
    return new Error(`No legal route connects the pins. Move ${pinName ?? "one"} to another road.`);
  }
  return pinName ? new Error(`${pinName} is too far from any road. Move it closer.`) : error;
}

function checkStopCount(stopCount) {
  if (stopCount > MAX_STOP_COUNT) {
    throw new Error(`A route can have at most ${MAX_STOP_COUNT} stops. Remove one first.`);
  }
}

/** Return the body for /v1/nearest. Near a displayed route, it selects only that route's roads. */
function buildNearestRoadRequest(point) {
  const [nearest] = displayedRoutes
    .map((route) => ({ route, ...findNearestPointOnLine(route.geometry, point) }))
    .filter(({ distancePixels }) => distancePixels <= TAP_TOLERANCE_PIXELS)
    .sort((left, right) => left.distancePixels - right.distancePixels);
  return nearest ? { ...nearest.point, among: nearest.route.segments } : point;
}

async function closeRoad(point) {
  const { segments, name, geometry } = await sendRequest("nearest", buildNearestRoadRequest(point));
  const isClosed = state.closed.some((road) => road.segments.includes(segments[0]));
  if (!isClosed) state.closed.push({ segments, name, geometry });
  handleInputChange();
}

export async function renderView() {
  checkStopCount(state.stops.length);
  const body = buildRequestBody();
  const routesBody = { ...body, k: ROUTE_STYLES.length, max_overlap: MAX_OVERLAP };
  const routesRequest = sendPrimaryRequest("routes", routesBody);
  // The flow needs a solve over the whole network, so it is skipped during a drag.
  const flowRequest = isDragging ? { features: [] } : sendRequest("flow", body);
  const [response, flow] = await Promise.all([routesRequest, flowRequest]).catch((error) => {
    displayedRoutes = [];
    throw rewordRoutingError(error);
  });
  const routes = response.routes
    .toSorted((left, right) => right.corridor_probability - left.corridor_probability)
    .filter((route, rank) => rank === 0 || route.corridor_probability >= MIN_PROBABILITY);
  displayedRoutes = routes;
  // Less probable routes are wider and drawn first, so that overlapping routes all stay visible.
  const lines = routes.map((route, rank) =>
    createLine(route.geometry, ROUTE_STYLES[rank].color, 4 + 2.5 * rank),
  );
  return {
    panel: buildPanel(routes, lines),
    layers: [...createFlowLines(flow, FLOW_COLOR), ...lines.toReversed()],
    legend: buildLegend(routes.length),
  };
}

registerPointPicker(getElement("add-stop"), {
  promptText: "Choose where to stop",
  onStart: () => checkStopCount(state.stops.length + 1),
  onPick(point) {
    state.stops.push(point);
    handleInputChange();
  },
});
registerPointPicker(getElement("close-road"), {
  promptText: "Choose the road to close",
  onPick: closeRoad,
});
getElement("departure").onchange = ({ target }) => {
  state.departure = target.value;
  notifyStateChange();
};
