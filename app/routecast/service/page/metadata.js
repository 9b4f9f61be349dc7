// The served model's metadata, and the parts of the page that depend on it.

import { sendRequest } from "./api.js";
import { getElement } from "./dom.js";
import { roadLayer, setMapBounds } from "./map.js";
import { setTimeZone } from "./upload.js";

let loadedVersion;

/** Fetch /v1/model, apply its version, bounds and time zone to the page, and return it. */
export async function loadMetadata() {
  const metadata = await sendRequest("model");
  loadedVersion = metadata.version;
  getElement("model-version").textContent = `model ${metadata.version}`;
  if (metadata.map.bounds) setMapBounds(metadata.map.bounds);
  setTimeZone(metadata.time_zone);
  return metadata;
}

/** Reload the metadata and the roads if `version`, a response's `model_version`, is a new one. */
export async function syncModelVersion(version) {
  if (version === loadedVersion) return;
  await loadMetadata();
  roadLayer.reloadTiles();
}
