// Client for the service's HTTP API.

import { getElement } from "./dom.js";
import { capitalizeText } from "./format.js";

const API_KEY_STORAGE_KEY = "routecast-key";
// A longer body goes in a here-document: systems limit the length of an argument and of a line.
const MAX_INLINE_BODY_LENGTH = 1000;
const MESSAGES_BY_STATUS = {
  401: "This service needs its API key. Enter it below.",
  413: "The request is too large for the service, or for a proxy in front of it.",
  429: "The service is busy. Try again in a moment.",
  502: "The service is not answering. It may be restarting, so try again in a moment.",
  503: "The service is not available. Try again in a moment.",
  504: "The service took too long to answer. Try again in a moment.",
};
const MESSAGES_BY_CODE = {
  Unauthorized: MESSAGES_BY_STATUS[401],
  Busy: MESSAGES_BY_STATUS[429],
  NoMatch: "No point of this trip is near a road of the map.",
};

/** A failed request. `code` and `serviceMessage` are set only if routecast itself answered. */
class RequestError extends Error {
  constructor(message, { code, serviceMessage, isTransient = false }) {
    super(message);
    this.code = code;
    this.serviceMessage = serviceMessage;
    this.isTransient = isTransient;
  }
}

/** `payload` is undefined if the body is not JSON, as in a proxy's error page. */
function createResponseError(status, payload) {
  const isTransient = status >= 500 || status === 429;
  const { code, message } = payload ?? {};
  if (typeof code !== "string" || typeof message !== "string") {
    const fallback = `The service gave an answer that this page can't read (HTTP ${status}).`;
    return new RequestError(MESSAGES_BY_STATUS[status] ?? fallback, { isTransient });
  }
  if (code in MESSAGES_BY_CODE) {
    return new RequestError(MESSAGES_BY_CODE[code], { code, isTransient });
  }
  const details = { code, serviceMessage: message, isTransient };
  return new RequestError(`${capitalizeText(message)}.`, details);
}

let pendingRequestCount = 0;
let primaryRequest = { path: "model" };

export function getApiKey() {
  return sessionStorage.getItem(API_KEY_STORAGE_KEY) ?? "";
}

export function setApiKey(apiKey) {
  sessionStorage.setItem(API_KEY_STORAGE_KEY, apiKey);
}

/** Return the curl command for the last request passed to `sendPrimaryRequest`. */
export function getCurlCommand() {
  return buildCurlCommand(primaryRequest.path, primaryRequest.body);
}

function updatePendingRequestCount(change) {
  pendingRequestCount += change;
  getElement("loading-indicator").hidden = pendingRequestCount === 0;
}

/**
 * POST `body` to `v1/<path>`, or GET it if there is no body, and return the parsed response.
 * On failure, throw a RequestError whose message can be shown to the user.
 */
export async function sendRequest(path, body) {
  const options = { headers: { "Content-Type": "application/json" } };
  if (getApiKey()) options.headers["X-API-Key"] = getApiKey();
  if (body) {
    options.method = "POST";
    options.body = JSON.stringify(body);
  }
  updatePendingRequestCount(1);
  try {
    const response = await fetch(`v1/${path}`, options).catch(() => {
      throw new RequestError("The service can't be reached.", { isTransient: true });
    });
    const payload = await response.json().catch(() => undefined);
    if (!response.ok || !payload) throw createResponseError(response.status, payload);
    return payload;
  } finally {
    updatePendingRequestCount(-1);
  }
}

/** Like `sendRequest`, and also record the request for the "Copy as curl" button. */
export function sendPrimaryRequest(path, body) {
  primaryRequest = { path, body };
  return sendRequest(path, body);
}

/** The command refers to the API key by environment variable, so it never contains the key. */
function buildCurlCommand(path, body) {
  const url = new URL(`v1/${path}`, location);
  const parts = ["curl", quoteShellArgument(url.href)];
  if (getApiKey()) parts.push('-H "X-API-Key: $ROUTECAST_API_KEY"');
  if (!body) return parts.join(" ");
  parts.push("-H 'Content-Type: application/json'");
  const json = JSON.stringify(body);
  if (json.length <= MAX_INLINE_BODY_LENGTH) {
    parts.push("-d", quoteShellArgument(json));
  } else {
    parts.push(`-d @- <<'JSON'\n${JSON.stringify(body, null, 1)}\nJSON\n`);
  }
  return parts.join(" ");
}

function quoteShellArgument(text) {
  return `'${text.replaceAll("'", "'\\''")}'`;
}
