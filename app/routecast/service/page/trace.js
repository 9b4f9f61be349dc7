// The trace shared by the destination and likelihood views: simulated, drawn, or read from a file.

import { sendRequest } from "./api.js";
import { getElement, showError } from "./dom.js";
import { fitMapToPoints, registerPointPicker, stopPointPicker } from "./map.js";
import { notifyStateChange, state } from "./state.js";

/** {points, description, departure, isFromFile}. `departure` is in Unix seconds, if known. */
export let trace = { points: [], description: "" };

// The trace and the state keys to restore if a drawing is cancelled.
let snapshotBeforeDrawing;

function setTrace(newTrace, prefixLength = Math.ceil(newTrace.points.length / 2)) {
  trace = newTrace;
  state.seen = Math.min(prefixLength, trace.points.length);
  getElement("trace-description").textContent = trace.description;
  getElement("trip-choice").hidden = !trace.isFromFile || getElement("trip-choice").length < 2;
  getElement("file-options").hidden = !trace.isFromFile;
  const slider = getElement("prefix-length");
  slider.max = trace.points.length;
  slider.value = state.seen;
}

/** Replace the trace with one that is not drawn, and move the map to it. */
export function showTrace(newTrace) {
  stopPointPicker();
  state.drawn = undefined;
  setTrace(newTrace);
  fitMapToPoints(trace.points);
  notifyStateChange();
}

/** Return the request fields for the trace's first `fixCount` fixes. */
export function buildTraceFields(fixCount = trace.points.length) {
  const fields = { trace: { points: trace.points.slice(0, fixCount) } };
  if (trace.departure) fields.context = { departure: trace.departure };
  return fields;
}

function loadDrawnTrace() {
  setTrace({ points: state.drawn, description: "Your drawing." }, state.drawn.length);
}

async function fetchSimulatedTrace(seed, hasDetour) {
  const { points } = await sendRequest("example", { seed, detour: hasDetour });
  return { points, description: "A simulated trip, drawn from the model." };
}

/** Load the drawn trace if the state has one, and otherwise the simulated trace of its seed. */
export async function loadTraceFromState() {
  if (state.drawn?.length > 0) {
    loadDrawnTrace();
    return;
  }
  state.drawn = undefined;
  setTrace(await fetchSimulatedTrace(state.seed, Boolean(state.detour)), state.seen || undefined);
}

async function simulateTrace({ hasDetour }) {
  const seed = state.seed + 1;
  const simulatedTrace = await fetchSimulatedTrace(seed, hasDetour);
  state.seed = seed;
  state.detour = hasDetour;
  showTrace(simulatedTrace);
}

function setDrawnPoints(points) {
  state.drawn = points;
  loadDrawnTrace();
  notifyStateChange();
}

function startDrawing() {
  snapshotBeforeDrawing = { trace, drawn: state.drawn, seen: state.seen };
  setDrawnPoints([]);
}

function stopDrawing({ isCancelled }) {
  if (!isCancelled && state.drawn.length > 0) return;
  state.drawn = snapshotBeforeDrawing.drawn;
  setTrace(snapshotBeforeDrawing.trace, snapshotBeforeDrawing.seen);
  notifyStateChange();
}

getElement("simulate-trace").onclick = () => simulateTrace({ hasDetour: false }).catch(showError);
getElement("simulate-detour").onclick = () => simulateTrace({ hasDetour: true }).catch(showError);
registerPointPicker(getElement("draw-trace"), {
  promptText: "Mark points along the way",
  onStart: startDrawing,
  onPick: (point) => setDrawnPoints([...state.drawn, point]),
  onUndo: () => setDrawnPoints(state.drawn.slice(0, -1)),
  onStop: stopDrawing,
});
