// Entry point: initialization, view switching and the render loop.
//
// A view is a module that exports `renderView`, and optionally `activateView`, `deactivateView`
// and `getFocusPoints`, which returns the points that the Recentre button brings into view.
// `renderView` resolves to {panel, layers, legend, colorScheme, error}, each optional: the side
// panel's elements, Leaflet layers, [color, label] entries, one of the roads' `COLOR_SCHEMES`, and
// an error to show with them.

import { getApiKey, getCurlCommand, setApiKey } from "./api.js";
import * as destinationView from "./destination.js";
import { getElement, showError, showLegend, showRenderError } from "./dom.js";
import * as fleetView from "./fleet.js";
import * as likelihoodView from "./likelihood.js";
import { fitMapToPoints, map, resultLayer, roadLayer, stopPointPicker } from "./map.js";
import { loadMetadata } from "./metadata.js";
import * as modelView from "./model.js";
import { COLOR_SCHEMES } from "./roads.js";
import * as routesView from "./routes.js";
import {
  addStateListener,
  notifyStateChange,
  saveStateToUrl,
  scheduleStateSave,
  state,
} from "./state.js";
import { loadTraceFromState, trace } from "./trace.js";

const VIEWS = new Map([
  ["routes", routesView],
  ["destination", destinationView],
  ["likelihood", likelihoodView],
  ["fleet", fleetView],
  ["model", modelView],
]);
const RETRY_DELAY_MS = 3000;
const COPY_CONFIRMATION_MS = 1200;

const viewTabs = document.querySelectorAll("[data-view]");
let isInitialized = false;
let isRendering = false;
let isRenderPending = false;
let retryTimer;

/** Render the active view. State changes during a render are coalesced into one more render. */
async function renderActiveView() {
  showError(undefined);
  scheduleStateSave();
  isRenderPending = true;
  if (isRendering || !isInitialized) return;
  isRendering = true;
  while (isRenderPending) {
    isRenderPending = false;
    const viewName = state.view;
    let result;
    try {
      result = await VIEWS.get(viewName).renderView();
    } catch (error) {
      result = { error };
    }
    if (viewName === state.view) showViewResult(result);
  }
  isRendering = false;
}

function showViewResult({ panel = [], layers = [], legend = [], colorScheme, error }) {
  showRenderError(error);
  showLegend(legend);
  getElement("result").replaceChildren(...panel);
  resultLayer.clearLayers();
  for (const layer of layers) resultLayer.addLayer(layer);
  roadLayer.setColorScheme(colorScheme ?? COLOR_SCHEMES.default);
}

function switchView(viewName) {
  stopPointPicker();
  VIEWS.get(state.view)?.deactivateView?.();
  state.view = VIEWS.has(viewName) ? viewName : "routes";
  for (const tab of viewTabs) {
    tab.ariaCurrent = tab.dataset.view === state.view;
  }
  for (const section of document.querySelectorAll("[data-visible-in]")) {
    section.hidden = !section.dataset.visibleIn.includes(state.view);
  }
  getElement("result").replaceChildren();
  if (isInitialized) VIEWS.get(state.view).activateView?.();
  notifyStateChange();
}

function enableBaseMapToggle(urlTemplate) {
  const layer = L.tileLayer(urlTemplate, { zIndex: 1, maxZoom: 19, opacity: 0.7 });
  const toggle = getElement("base-map-toggle");
  toggle.hidden = false;
  toggle.onchange = ({ target }) => {
    if (target.checked) {
      layer.addTo(map);
    } else {
      layer.remove();
    }
  };
}

function copyCoordinates(fix) {
  return fix && { lat: fix.lat, lon: fix.lon };
}

async function initializePage() {
  const metadata = await loadMetadata();
  if (metadata.base_map) enableBaseMapToggle(metadata.base_map);
  await loadTraceFromState();
  state.origin ??= copyCoordinates(trace.points.at(0));
  state.destination ??= copyCoordinates(trace.points.at(-1));
  if (state.map) {
    map.setView(...state.map);
  } else {
    fitMapToPoints(trace.points);
  }
  roadLayer.addTo(map);
  isInitialized = true;
  switchView(state.view);
}

/** Initialization fails while the service has no model, or until its API key is entered. */
function initializeWithRetry() {
  clearTimeout(retryTimer);
  initializePage().catch((error) => {
    showRenderError(error);
    retryTimer = setTimeout(initializeWithRetry, RETRY_DELAY_MS);
  });
}

function registerCopyButton(button, getText) {
  const label = button.textContent;
  button.onclick = async () => {
    // The Clipboard API exists only in secure contexts: HTTPS or localhost.
    if (!navigator.clipboard) {
      prompt(label, getText());
      return;
    }
    try {
      await navigator.clipboard.writeText(getText());
      button.textContent = "Copied";
    } catch (error) {
      showError(error);
    }
    setTimeout(() => {
      button.textContent = label;
    }, COPY_CONFIRMATION_MS);
  };
}

function repeatRequests() {
  if (isInitialized) {
    roadLayer.redraw();
    notifyStateChange();
  } else {
    initializeWithRetry();
  }
}

function submitApiKey(event) {
  event.preventDefault();
  setApiKey(getElement("api-key").value.trim());
  repeatRequests();
}

function recenterMap() {
  if (isInitialized) fitMapToPoints(VIEWS.get(state.view).getFocusPoints?.() ?? []);
}

addStateListener(renderActiveView);
addEventListener("hashchange", () => location.reload());
for (const tab of viewTabs) {
  tab.onclick = () => switchView(tab.dataset.view);
}
registerCopyButton(getElement("copy-link"), saveStateToUrl);
registerCopyButton(getElement("copy-curl"), getCurlCommand);
getElement("recenter").onclick = recenterMap;
getElement("retry").onclick = repeatRequests;
getElement("api-key").value = getApiKey();
getElement("api-key-form").onsubmit = submitApiKey;
switchView(state.view);
initializeWithRetry();
