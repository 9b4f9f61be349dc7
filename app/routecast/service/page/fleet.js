// Fleet view: simulated vehicles tracked through /v1/track, and the forecast for a selected one.
//
// Only `renderView` sends requests, and renders never overlap, so at most one is in flight. Timers
// and controls set a flag and request a render.

import { DARK_GRAY } from "./colors.js";
import { createHint, createRow, getElement } from "./dom.js";
import {
  buildForecastLayers,
  buildForecastPanel,
  FORECAST_LEGEND,
  getForecastPoints,
} from "./forecast.js";
import { fitMapToPoints, map } from "./map.js";
import { syncModelVersion } from "./metadata.js";
import { FleetSimulation } from "./simulation.js";
import { notifyStateChange, state } from "./state.js";
import { findNearestVehicleId, moveMarkers, setSelectedMarker, vehicleLayer } from "./vehicles.js";

const DEFAULT_VEHICLE_COUNT = 300;
const STEP_INTERVAL_MS = 1500; // a step is one fix, and simulated fixes are 15 s apart
const MIN_STEP_DELAY_MS = 300; // after a step that took longer than the interval
const MIN_RETRY_DELAY_MS = 1000; // the service's `Retry-After`
const MAX_RETRY_DELAY_MS = 16_000;
const MAX_PICK_DISTANCE_PIXELS = 24;
const FOCUS_FRACTION = 0.9; // of the fleet; the outermost vehicles would shrink the rest

const simulation = new FleetSimulation();
const sizeSelect = getElement("fleet-size");
let isPaused = false;
let isStepDue = true;
let stepTimer;
let retryDelayMs = MIN_RETRY_DELAY_MS;
let selectedId;
let isFitPending = false;
// A link to this view has its own center and zoom, which the first activation must keep.
let hasLinkedMapView = state.view === "fleet" && Boolean(state.map);

function isViewVisible() {
  return state.view === "fleet" && !document.hidden;
}

function getSelectedVehicle() {
  return simulation.vehicles.get(selectedId);
}

function scheduleStep(delayMs) {
  clearTimeout(stepTimer);
  stepTimer = setTimeout(() => {
    isStepDue = true;
    if (isViewVisible()) notifyStateChange();
  }, delayMs);
}

/** Advance every vehicle by one fix, and schedule the next step. */
async function runStep() {
  const startTime = performance.now();
  await simulation.replenishVehicles(Number(sizeSelect.value));
  if (!isViewVisible()) return;
  await simulation.advanceVehicles();
  isStepDue = false;
  const elapsedMs = performance.now() - startTime;
  const delayMs = Math.max(STEP_INTERVAL_MS - elapsedMs, MIN_STEP_DELAY_MS);
  scheduleStep(delayMs);
  moveMarkers(simulation.getTrackedVehicles(), elapsedMs + delayMs);
  if (isViewVisible()) await syncModelVersion(simulation.modelVersion);
}

/** Send the requests that are due. Return the error that stopped them, if any. */
async function updateSimulation() {
  try {
    if (isViewVisible() && isStepDue && !isPaused) await runStep();
    const vehicle = getSelectedVehicle();
    if (isViewVisible() && vehicle?.state && !vehicle.report.horizon) {
      await simulation.fetchHorizon(vehicle);
    }
    retryDelayMs = MIN_RETRY_DELAY_MS;
    return undefined;
  } catch (error) {
    // Exponential backoff. Other errors, such as a wrong API key, wait for the user.
    clearTimeout(stepTimer);
    isStepDue = true;
    if (error.isTransient) {
      scheduleStep(retryDelayMs);
      retryDelayMs = Math.min(2 * retryDelayMs, MAX_RETRY_DELAY_MS);
    }
    return error;
  }
}

function buildFleetPanel(vehicleCount) {
  const panel = [];
  if (selectedId !== undefined) {
    panel.push(createHint(`Vehicle ${selectedId} has ended its trip. Choose another.`));
  }
  panel.push(
    createRow("Vehicles tracked", `${vehicleCount}`),
    createRow("Trips completed", simulation.arrivalCount.toLocaleString("en")),
  );
  if (simulation.errorCount > 0) {
    const detail = "A vehicle with an error is restarted or replaced";
    panel.push(createRow("Vehicle errors", simulation.errorCount.toLocaleString("en"), { detail }));
  }
  panel.push(createHint("The trips are sampled from the model. None is a real trip."));
  return panel;
}

/** Return the points of the selected forecast, or else the positions nearest the centroid. */
export function getFocusPoints() {
  const report = getSelectedVehicle()?.report;
  if (report) return getForecastPoints(report);
  const positions = simulation.getTrackedVehicles().map((vehicle) => vehicle.report.position);
  const centroid = L.latLng(0, 0);
  for (const { lat, lon } of positions) {
    centroid.lat += lat / positions.length;
    centroid.lng += lon / positions.length;
  }
  positions.sort((left, right) => centroid.distanceTo(left) - centroid.distanceTo(right));
  return positions.slice(0, Math.ceil(FOCUS_FRACTION * positions.length));
}

export async function renderView() {
  const renderedId = selectedId;
  const error = await updateSimulation();
  if (state.view !== "fleet") return {};
  const vehicleCount = simulation.getTrackedVehicles().length;
  // If the selection changed during the requests, the next render has its horizon.
  if (isFitPending && vehicleCount > 0 && renderedId === selectedId) {
    isFitPending = false;
    fitMapToPoints(getFocusPoints());
  }
  getElement("loading-indicator").classList.toggle("suppressed", vehicleCount > 0);
  // A screen reader would otherwise announce every step.
  getElement("result").ariaLive = isPaused ? "polite" : "off";
  setSelectedMarker(selectedId);
  const report = getSelectedVehicle()?.report;
  if (!report) {
    const legend = [[DARK_GRAY, "Simulated vehicle"]];
    return { panel: buildFleetPanel(vehicleCount), legend, error };
  }
  return {
    panel: buildForecastPanel(report),
    layers: buildForecastLayers(report),
    legend: FORECAST_LEGEND,
    error,
  };
}

export function activateView() {
  vehicleLayer.addTo(map);
  isFitPending = !hasLinkedMapView;
  hasLinkedMapView = false;
}

export function deactivateView() {
  vehicleLayer.remove();
  getElement("loading-indicator").classList.remove("suppressed");
  getElement("result").ariaLive = "polite";
}

/** Select the vehicle `id` and bring its forecast into view. Undefined clears the selection. */
function selectVehicle(id) {
  selectedId = id;
  isFitPending = id !== undefined;
  notifyStateChange();
}

function getTrackedIds() {
  return simulation.getTrackedVehicles().map((vehicle) => vehicle.id);
}

sizeSelect.value = state.vehicles;
if (!sizeSelect.value) sizeSelect.value = DEFAULT_VEHICLE_COUNT;
sizeSelect.onchange = () => {
  state.vehicles = Number(sizeSelect.value);
  notifyStateChange();
};
getElement("fleet-toggle").onclick = ({ target }) => {
  isPaused = !isPaused;
  target.textContent = isPaused ? "Resume" : "Pause";
  notifyStateChange();
};
getElement("next-vehicle").onclick = () => {
  const ids = getTrackedIds();
  selectVehicle(ids.find((id) => id > selectedId) ?? ids.at(0));
};
getElement("previous-vehicle").onclick = () => {
  const ids = getTrackedIds();
  selectVehicle(ids.findLast((id) => id < selectedId) ?? ids.at(-1));
};
map.on("inspect", ({ point }) => {
  if (state.view === "fleet") selectVehicle(findNearestVehicleId(point, MAX_PICK_DISTANCE_PIXELS));
});
addEventListener("keydown", ({ key }) => {
  if (key === "Escape" && state.view === "fleet") selectVehicle(undefined);
});
document.addEventListener("visibilitychange", () => {
  if (isViewVisible()) notifyStateChange();
});
