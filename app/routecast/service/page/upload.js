// Opening a file of trips. The service reads it (/v1/traces), and the user chooses a trip.

import { sendRequest } from "./api.js";
import { getElement, showError } from "./dom.js";
import { formatCount } from "./format.js";
import { isWithinMapBounds } from "./map.js";
import { showTrace } from "./trace.js";

const MAX_FILE_BYTES = 16 * 2 ** 20; // the service's limit after decompression
// Base64 takes 4 bytes for 3, and a request has at most 4 MiB.
const MAX_UPLOAD_BYTES = 3 * 2 ** 20 - 2 ** 12;
const MIN_COMPRESSED_BYTES = 2 ** 18;
const COMPRESSED_FILE_NAME = /\.(gz|bz2|xz|zst|zip|kmz)$/i;
// The readers' advice names a keyword. These are the page's equivalents.
const ADVICE_BY_KEYWORD = {
  date_order: "Choose the date order under “File options”.",
  encoding: "Choose the encoding under “File options”.",
  crs: "If the coordinates are not degrees, enter their system under “File options”.",
  columns: "Name the columns lat, lon, time and trip_id.",
};

const optionsForm = getElement("file-options-form");
const tripSelect = getElement("trip-choice");
let selectedFile;
let uploadCount = 0;
let timeZone;

/** Set the IANA time zone in which departures are listed. */
export function setTimeZone(name) {
  timeZone = name;
}

function encodeBase64(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",").at(-1));
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

/** Return the file's bytes in Base64, after gzip compression if the file is large. */
async function encodeFile(file) {
  const sizeError = new Error(`${file.name} is too large for this page. Open a part of it.`);
  if (file.size > MAX_FILE_BYTES) throw sizeError;
  let blob = file;
  if (file.size >= MIN_COMPRESSED_BYTES && !COMPRESSED_FILE_NAME.test(file.name)) {
    blob = await new Response(file.stream().pipeThrough(new CompressionStream("gzip"))).blob();
  }
  if (blob.size > MAX_UPLOAD_BYTES) throw sizeError;
  return encodeBase64(blob);
}

/** Replace the clauses of a reader's message that name a keyword with the page's advice. */
function rewordReaderError(error) {
  if (!error.serviceMessage) return error;
  const keywords = Object.keys(ADVICE_BY_KEYWORD).filter((keyword) =>
    error.serviceMessage.includes(`\`${keyword}=`),
  );
  if (keywords.length === 0) return new Error(`${error.serviceMessage}.`);
  const [cause, ...remedies] = error.serviceMessage.split("; ");
  const clauses = [cause, ...remedies.filter((clause) => !clause.includes("`"))];
  const advice = keywords.map((keyword) => ADVICE_BY_KEYWORD[keyword]);
  getElement("file-options").open = keywords.some((keyword) => keyword in optionsForm.elements);
  return new Error(`${clauses.join("; ")}. ${advice.join(" ")}`);
}

function createTripOption(trip, index) {
  const parts = [trip.id, formatCount(trip.points.length, "fix", "fixes")];
  if (trip.departure !== null) {
    const format = { dateStyle: "medium", timeStyle: "short", timeZone };
    parts.unshift(new Date(1000 * trip.departure).toLocaleString("en-GB", format));
  }
  const isOnMap = trip.points.some(isWithinMapBounds);
  if (!isOnMap) parts.push("outside the map");
  const option = new Option(parts.join(" · "), index);
  option.disabled = !isOnMap;
  return option;
}

function describeFileTrip(fileName, { trips, truncated, dropped }, trip) {
  const tripCount = formatCount(trips.length, "trip", "trips");
  const sentences = [`${fileName}: ${tripCount}${truncated ? ", and more that are not listed" : ""}.`];
  for (const { unit, count, reason, examples } of dropped) {
    const records = formatCount(count, unit.slice(0, -1), unit);
    sentences.push(`Skipped ${records} (${examples[0]}): ${reason}.`);
  }
  const outsideCount = trip.points.filter((point) => !isWithinMapBounds(point)).length;
  if (outsideCount > 0) {
    sentences.push(`${formatCount(outsideCount, "fix is", "fixes are")} outside the map.`);
  }
  return sentences.join(" ");
}

/** List the trips of `response`, and show the first that is on the map. */
function showFileTrips(fileName, response) {
  const options = response.trips.map(createTripOption);
  const firstOption = options.find((option) => !option.disabled);
  if (!firstOption) {
    throw new Error(
      `${fileName} lies outside this model's map. ` +
        "If it should not, check that latitude and longitude are not swapped.",
    );
  }
  tripSelect.replaceChildren(...options);
  tripSelect.value = firstOption.value;
  tripSelect.onchange = () => {
    const trip = response.trips[tripSelect.value];
    const description = describeFileTrip(fileName, response, trip);
    showTrace({ points: trip.points, departure: trip.departure, description, isFromFile: true });
  };
  tripSelect.onchange();
}

/** Upload `selectedFile` with the form's options. A later upload supersedes this one. */
async function uploadSelectedFile() {
  uploadCount += 1;
  const uploadNumber = uploadCount;
  const file = selectedFile;
  const options = [...new FormData(optionsForm)].filter(([, value]) => value);
  try {
    const content = await encodeFile(file);
    const body = { file_name: file.name, content, ...Object.fromEntries(options) };
    const response = await sendRequest("traces", body);
    if (uploadNumber === uploadCount) showFileTrips(file.name, response);
  } catch (error) {
    if (uploadNumber === uploadCount) showError(rewordReaderError(error));
  }
}

function openFile(file) {
  if (!file) return;
  selectedFile = file;
  optionsForm.reset();
  getElement("file-options").hidden = false;
  getElement("file-options").open = false;
  uploadSelectedFile();
}

getElement("open-file").onclick = () => getElement("file").click();
getElement("file").onchange = ({ target }) => {
  openFile(target.files[0]);
  target.value = ""; // or choosing the same file again would fire no change event
};
optionsForm.onchange = uploadSelectedFile;
optionsForm.onsubmit = (event) => event.preventDefault();
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  event.preventDefault();
  const [file] = event.dataTransfer.files;
  if (file && getElement("trace-controls").hidden) {
    document.querySelector('[data-view="destination"]').click();
  }
  openFile(file);
});
