// Application state, serialized to the URL fragment so that a link restores it.
// A trace opened from a file is personal data, so it is never part of the state.

const SAVE_DEBOUNCE_MS = 200;

/**
 * The keys appear in links that users have saved, so they must not be renamed.
 *
 * view                  name of the active view
 * map                   [center, zoom]
 * origin, destination   {lat, lon} of the routes view
 * stops, closed         its via points and closed roads
 * departure             its local departure time
 * seed, detour          parameters of the simulated trace
 * drawn                 points of a trace drawn on the map, which replaces the simulated one
 * seen                  length of the trace prefix in the destination view
 * vehicles              number of vehicles in the fleet view
 * paint                 name of the road color scheme in the model view
 */
export const state = { view: "routes", stops: [], closed: [], seed: 0, paint: "liking" };

try {
  Object.assign(state, JSON.parse(decodeURIComponent(location.hash.slice(1))));
} catch {
  // An empty or malformed fragment leaves the defaults.
}

const stateEvents = new EventTarget();
let saveTimer;

/** Write the state to the URL fragment, and return the full URL. */
export function saveStateToUrl() {
  history.replaceState(null, "", `#${encodeURIComponent(JSON.stringify(state))}`);
  return location.href;
}

/** Debounce `saveStateToUrl`, since browsers rate-limit `history.replaceState`. */
export function scheduleStateSave() {
  clearTimeout(saveTimer);
  saveTimer = setTimeout(saveStateToUrl, SAVE_DEBOUNCE_MS);
}

export function addStateListener(listener) {
  stateEvents.addEventListener("change", listener);
}

export function notifyStateChange() {
  stateEvents.dispatchEvent(new Event("change"));
}
