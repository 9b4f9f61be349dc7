// The Leaflet map, constructors for its overlays, and point selection.

import { createElement, getElement, showError } from "./dom.js";
import { RoadLayer } from "./roads.js";
import { scheduleStateSave, state } from "./state.js";

const MIN_VISIBLE_FLOW = 0.01; // expected traversals per trip
const MAX_FIT_PADDING_PIXELS = 60;

export const map = L.map("map", {
  preferCanvas: true,
  minZoom: 5,
  maxZoom: 19,
  fadeAnimation: false,
});
export const roadLayer = new RoadLayer();
/** Holds the layers returned by the active view's `renderView`. */
export const resultLayer = L.layerGroup().addTo(map);

const mapElement = getElement("map");
const promptElement = getElement("picker-prompt");
let activePicker = null;
let mapBounds = L.latLngBounds([-90, -180], [90, 180]);

/** Convert a Leaflet LatLng to the API's {lat, lon}, rounded to six decimals (about 0.1 m). */
export function convertToPoint({ lat, lng }) {
  const longitude = L.Util.wrapNum(lng, [-180, 180]);
  return { lat: Number(lat.toFixed(6)), lon: Number(longitude.toFixed(6)) };
}

/** Set the extent of the model's road network, in degrees. */
export function setMapBounds([west, south, east, north]) {
  mapBounds = L.latLngBounds([south, west], [north, east]).pad(0.02);
}

export function isWithinMapBounds(point) {
  return mapBounds.contains(L.latLng(point));
}

/** Show those of `points` that are within the road network's extent, or else the whole extent. */
export function fitMapToPoints(points) {
  const positions = points.filter(isWithinMapBounds).map((point) => L.latLng(point));
  const { x: width, y: height } = map.getSize();
  const padding = Math.min(MAX_FIT_PADDING_PIXELS, width / 7, height / 7);
  const options = { padding: [padding, padding], maxZoom: 16, animate: false };
  map.fitBounds(positions.length > 0 ? positions : mapBounds, options);
}

/** Return the point of the GeoJSON LineString nearest to `point`, and its distance in pixels. */
export function findNearestPointOnLine(geometry, point) {
  const target = map.project(L.latLng(point));
  const vertices = L.GeoJSON.coordsToLatLngs(geometry.coordinates).map((vertex) =>
    map.project(vertex),
  );
  let nearest = vertices[0];
  for (let index = 1; index < vertices.length; index++) {
    const pixel = L.LineUtil.closestPointOnSegment(target, vertices[index - 1], vertices[index]);
    if (pixel.distanceTo(target) < nearest.distanceTo(target)) nearest = pixel;
  }
  return {
    point: convertToPoint(map.unproject(nearest)),
    distancePixels: nearest.distanceTo(target),
  };
}

/** Create a polyline from a GeoJSON LineString `geometry`, `weight` pixels wide. */
export function createLine(geometry, color, weight, opacity = 1) {
  const vertices = L.GeoJSON.coordsToLatLngs(geometry.coordinates);
  return L.polyline(vertices, { color, weight, opacity, interactive: false });
}

export function createCircleMarker(point, fillColor, radius) {
  const style = { radius, fillColor, fillOpacity: 1, color: "white", weight: 1 };
  return L.circleMarker(point, { ...style, interactive: false });
}

/** Create a round marker that shows `label`. Other options are passed to `L.marker`. */
export function createLabeledMarker(point, label, { isHighlighted = false, ...options } = {}) {
  const icon = L.divIcon({
    className: isHighlighted ? "marker highlighted" : "marker",
    html: createElement("span", "", label),
    iconSize: [26, 26],
  });
  return L.marker(point, { icon, ...options });
}

/** Create a line per segment of `flow`. Its width grows with the square root of the flow. */
export function createFlowLines(flow, color) {
  return flow.features
    .filter(({ properties }) => properties.expected_use > MIN_VISIBLE_FLOW)
    .map(({ geometry, properties }) => {
      const width = 2 + 13 * Math.sqrt(Math.min(properties.expected_use, 1));
      return createLine(geometry, color, width, 0.55).setStyle({ lineCap: "butt" });
    });
}

/**
 * Make `button` toggle point selection. While it is pressed, a click on the map calls `onPick`
 * with that point, and Enter calls it with the map's center.
 *
 * The other callbacks are optional. `onStart` may throw to prevent the selection. A picker with
 * `onUndo` takes many points, and has Undo and Done buttons. `onStop` receives {isCancelled}.
 */
export function registerPointPicker(button, { promptText, ...callbacks }) {
  button.addEventListener("click", () => {
    const wasActive = activePicker?.button === button;
    stopPointPicker();
    if (wasActive) return;
    try {
      callbacks.onStart?.();
    } catch (error) {
      showError(error);
      return;
    }
    activePicker = { button, ...callbacks };
    button.ariaPressed = "true";
    getElement("picker-text").textContent = promptText;
    getElement("picker-undo").hidden = !callbacks.onUndo;
    getElement("picker-done").hidden = !callbacks.onUndo;
    promptElement.hidden = false;
    mapElement.classList.add("picker-active");
    mapElement.focus();
    map.doubleClickZoom.disable();
  });
}

export function stopPointPicker({ isCancelled = false } = {}) {
  if (!activePicker) return;
  const { button, onStop } = activePicker;
  activePicker = null;
  button.ariaPressed = "false";
  promptElement.hidden = true;
  mapElement.classList.remove("picker-active");
  map.doubleClickZoom.enable();
  onStop?.({ isCancelled });
}

/** Pass the location to the active picker, or else fire the map's "inspect" event. */
function selectLocation(latLng) {
  const point = convertToPoint(latLng);
  if (activePicker) {
    Promise.resolve(activePicker.onPick(point)).catch(showError);
  } else {
    map.fire("inspect", { point });
  }
}

map.attributionControl.setPrefix("Leaflet");
map.on("moveend", () => {
  state.map = [convertToPoint(map.getCenter()), map.getZoom()];
  scheduleStateSave();
});
map.on("click", ({ latlng }) => selectLocation(latlng));
mapElement.addEventListener("keydown", ({ key, target }) => {
  if (key === "Enter" && target === mapElement) selectLocation(map.getCenter());
});
addEventListener("keydown", (event) => {
  if (event.key === "Escape") stopPointPicker({ isCancelled: true });
  const isUndoKey = event.key === "z" && (event.ctrlKey || event.metaKey);
  if (isUndoKey && !event.target.matches("input")) activePicker?.onUndo?.();
});
getElement("picker-undo").onclick = () => activePicker.onUndo();
getElement("picker-done").onclick = () => stopPointPicker();
getElement("picker-cancel").onclick = () => stopPointPicker({ isCancelled: true });
