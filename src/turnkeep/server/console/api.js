// The client of the service's HTTP API. URLs are relative, so the console works under any prefix.

import { encodeQuery } from "./router.js";
import { getToken, sessionEvents } from "./session.js";

/** @typedef {{id: string, owner: string}} ConversationReference */

/**
 * @typedef {object} RequestOptions
 * @property {import("./router.js").Query} [query]
 * @property {unknown} [body] A value to send as JSON.
 * @property {Record<string, string>} [headers]
 * @property {AbortSignal} [signal]
 * @property {string} [token] A token to try instead of the stored one.
 */

const RECONNECT_DELAY_MS = 1000;
const REQUEST_TIMEOUT_MS = 30_000;

/** A failed request, with a `message` to show. `status` is 0 if no valid response arrived. */
export class ApiError extends Error {
  /** @param {string} message @param {number} status @param {string} code */
  constructor(message, status, code) {
    super(message);
    this.status = status;
    this.code = code;
  }

  /** Whether the same request may succeed later, and may have had its effect despite the error. */
  get isTransient() {
    return this.status === 0 || this.status === 429 || this.status >= 500;
  }
}

const createConnectionError = () => new ApiError("The service did not respond. Check your connection.", 0, "connection");

/** @param {number} milliseconds @returns {Promise<void>} */
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** @param {EventTarget} target @param {string} type @param {AbortSignal} signal */
const waitForEvent = (target, type, signal) =>
  new Promise((resolve) => target.addEventListener(type, resolve, { once: true, signal }));

/**
 * Parses `text`, keeping every digit of an integer that is too large for a double. The approver
 * must see the exact value, and the server must receive it again.
 * @param {string} text @returns {any}
 */
export const parseJson = (text) =>
  JSON.parse(text, (_key, value, /** @type {{source?: string}} */ context = {}) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) && context.source ? JSON.rawJSON(context.source) : value,
  );

/**
 * Returns the response if it is successful, and otherwise throws `ApiError`.
 * @param {string} method @param {string} path @param {RequestOptions} options
 */
async function sendRequest(method, path, { query = {}, body, headers = {}, signal, token = getToken() }) {
  const response = await fetch(`api/${path}?${encodeQuery(query)}`, {
    method,
    signal,
    body: body === undefined ? undefined : JSON.stringify(body),
    headers: {
      ...(token && { Authorization: `Bearer ${token}` }),
      ...(body !== undefined && { "Content-Type": "application/json" }),
      ...headers,
    },
  });
  if (response.ok) return response;
  if (response.status === 401 && token === getToken()) sessionEvents.dispatchEvent(new Event("unauthenticated"));
  const problem = await response.json().catch(() => null);
  throw new ApiError(problem?.message ?? `The service returned HTTP ${response.status}.`, response.status, problem?.code ?? "");
}

/**
 * Returns the parsed response body. Throws `ApiError`, or the reason of an aborted `signal`.
 * @param {string} method @param {string} path The path below /api/. @param {RequestOptions} [options]
 * @returns {Promise<any>}
 */
export async function callApi(method, path, options = {}) {
  const signal = AbortSignal.any([AbortSignal.timeout(REQUEST_TIMEOUT_MS), options.signal ?? []].flat());
  try {
    return parseJson(await (await sendRequest(method, path, { ...options, signal })).text());
  } catch (error) {
    options.signal?.throwIfAborted();
    throw error instanceof ApiError ? error : createConnectionError();
  }
}

/** @param {ConversationReference} conversation @param {string} suffix */
const buildConversationPath = (conversation, suffix) => `conversations/${encodeURIComponent(conversation.id)}${suffix}`;

/**
 * Calls `callApi` for the path `suffix` below `conversation`.
 * @param {ConversationReference} conversation @param {string} method @param {string} suffix
 * @param {RequestOptions} [options]
 */
export const callConversationApi = (conversation, method, suffix, options = {}) =>
  callApi(method, buildConversationPath(conversation, suffix), { ...options, query: { ...options.query, owner: conversation.owner } });

/**
 * Calls `action` every `intervalMs` while the tab is visible and signed in, until `signal` aborts.
 * @param {AbortSignal} signal @param {number} intervalMs @param {() => Promise<unknown>} action
 * @param {(message: string) => void} onConnectionChange Receives an error's message, or "" after a success.
 */
export async function pollUntilAborted(signal, intervalMs, action, onConnectionChange) {
  for (await sleep(intervalMs); !signal.aborted; await sleep(intervalMs)) {
    while (document.hidden) await waitForEvent(document, "visibilitychange", signal);
    try {
      await action();
      if (!signal.aborted) onConnectionChange("");
    } catch (error) {
      if (signal.aborted) return;
      if (!(error instanceof ApiError)) throw error;
      if (error.status === 401) await waitForEvent(sessionEvents, "signedin", signal);
      else onConnectionChange(`${error.message} This page may be out of date.`);
    }
  }
}

/**
 * Passes each server-sent event of `conversation` to `onEvent`, and reconnects until `signal` aborts.
 * This uses fetch because EventSource cannot send an Authorization header.
 * @param {ConversationReference} conversation @param {AbortSignal} signal
 * @param {(event: any) => void} onEvent
 * @param {(message: string, code?: string) => void} onConnectionChange Receives "" after a
 *   connection, and an error's message and code after a failure.
 * @param {{suffix?: string, after?: number}} [stream] The stream's path below `conversation`, and the
 *   journal position to start after.
 */
export async function streamEvents(conversation, signal, onEvent, onConnectionChange, { suffix = "/events", after = 0 } = {}) {
  while (!signal.aborted) {
    // A browser opens at most six connections to a host, so a hidden tab closes its stream.
    while (document.hidden) await waitForEvent(document, "visibilitychange", signal);
    const connectionController = new AbortController();
    waitForEvent(document, "visibilitychange", connectionController.signal).then(() => connectionController.abort());
    try {
      const response = await sendRequest("GET", buildConversationPath(conversation, suffix), {
        query: { owner: conversation.owner, after },
        signal: AbortSignal.any([signal, connectionController.signal]),
      });
      const reader = /** @type {ReadableStream} */ (response.body).pipeThrough(new TextDecoderStream()).getReader();
      onConnectionChange("");
      for (let partialLine = "", chunk; !(chunk = await reader.read()).done; ) {
        const lines = `${partialLine}${chunk.value}`.split("\n");
        partialLine = lines.pop() ?? "";
        for (const dataLine of lines.filter((line) => line.startsWith("data: "))) {
          const event = parseJson(dataLine.slice("data: ".length));
          after = event.position ?? after;
          onEvent(event);
        }
      }
    } catch (error) {
      if (signal.aborted || connectionController.signal.aborted) continue;
      if (!(error instanceof ApiError)) onConnectionChange("The connection was lost. Reconnecting…");
      else if (error.status === 401) await waitForEvent(sessionEvents, "signedin", signal);
      else if (error.isTransient) onConnectionChange(`${error.message} Reconnecting…`);
      else return onConnectionChange(error.message, error.code);
    } finally {
      connectionController.abort();
    }
    await sleep(RECONNECT_DELAY_MS);
  }
}
