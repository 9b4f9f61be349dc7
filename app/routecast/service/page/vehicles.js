// The fleet view's vehicle markers, animated by linear interpolation between reported positions.

import { DARK_GRAY } from "./colors.js";
import { map } from "./map.js";

const FRAME_INTERVAL_MS = 50; // each frame repaints the whole canvas
const DIMMED_OPACITY = 0.35;

// Above the result layers (400), and below the labeled markers (600).
const pane = map.createPane("vehicles");
pane.style.zIndex = 450;
const renderer = L.canvas({ pane: "vehicles" });
const markerStyle = { renderer, fillColor: DARK_GRAY, fillOpacity: 1, color: "white", weight: 1 };
const reducedMotionQuery = matchMedia("(prefers-reduced-motion: reduce)");

export const vehicleLayer = L.layerGroup();
/** {marker, start, end} by vehicle id. The marker moves from `start` to `end`. */
const animations = new Map();
let frameTimer;

function getMarkerRadius() {
  return Math.min(Math.max(map.getZoom() - 9, 2.5), 6);
}

function drawFrame(startTime, durationMs) {
  const isAnimated = map.hasLayer(vehicleLayer) && !reducedMotionQuery.matches;
  const fraction = isAnimated ? Math.min((performance.now() - startTime) / durationMs, 1) : 1;
  for (const { marker, start, end } of animations.values()) {
    const lat = start.lat + fraction * (end.lat - start.lat);
    const lng = start.lng + fraction * L.Util.wrapNum(end.lng - start.lng, [-180, 180]);
    marker.setLatLng([lat, lng]);
  }
  if (fraction < 1) frameTimer = setTimeout(drawFrame, FRAME_INTERVAL_MS, startTime, durationMs);
}

/** Show exactly `vehicles`, and move each to its reported position within `durationMs`. */
export function moveMarkers(vehicles, durationMs) {
  const ids = new Set(vehicles.map((vehicle) => vehicle.id));
  for (const [id, { marker }] of animations) {
    if (ids.has(id)) continue;
    vehicleLayer.removeLayer(marker);
    animations.delete(id);
  }
  for (const { id, report } of vehicles) {
    const end = L.latLng(report.position);
    const marker =
      animations.get(id)?.marker ??
      L.circleMarker(end, { ...markerStyle, radius: getMarkerRadius() }).addTo(vehicleLayer);
    animations.set(id, { marker, start: marker.getLatLng(), end });
  }
  clearTimeout(frameTimer);
  drawFrame(performance.now(), durationMs);
}

/** Hide the marker of `selectedId`, which the view draws itself, and dim the others. */
export function setSelectedMarker(selectedId) {
  pane.style.opacity = animations.has(selectedId) ? DIMMED_OPACITY : 1;
  for (const [id, { marker }] of animations) {
    if (id === selectedId) {
      vehicleLayer.removeLayer(marker);
    } else {
      vehicleLayer.addLayer(marker);
    }
  }
}

/** Return the id of the vehicle drawn closest to `point`, if it is within `maxDistancePixels`. */
export function findNearestVehicleId(point, maxDistancePixels) {
  const target = map.project(L.latLng(point));
  let nearestId;
  let minDistance = maxDistancePixels;
  for (const [id, { marker }] of animations) {
    const distance = map.project(marker.getLatLng()).distanceTo(target);
    if (distance > minDistance) continue;
    nearestId = id;
    minDistance = distance;
  }
  return nearestId;
}

// An empty canvas would intercept the mouse events of other views.
vehicleLayer.on("remove", () => renderer.remove());
map.on("zoomend", () => {
  for (const { marker } of animations.values()) marker.setRadius(getMarkerRadius());
});
