// Routes. The URL fragment "#page?name=value" holds all state that a link or Back must restore.

/** @typedef {URLSearchParams | Record<string, string | number | null | undefined>} Query */

/**
 * What a page's render function receives.
 * @typedef {object} PageContext
 * @property {URLSearchParams} query The parameters in the URL fragment.
 * @property {import("./session.js").Principal} principal
 * @property {AbortSignal} signal Aborted when the user leaves the page.
 */

/**
 * Fills `page`. The saved scroll position is restored once the promise resolves, so a renderer
 * must start polling or streaming without awaiting it.
 * @typedef {(page: HTMLElement, context: PageContext) => void | Promise<void>} PageRenderer
 */

/** Encodes `query`, without its null and undefined values. @param {Query} query */
export function encodeQuery(query) {
  const entries = query instanceof URLSearchParams ? [...query] : Object.entries(query);
  return new URLSearchParams(entries.flatMap(([name, value]) => (value == null ? [] : [[name, String(value)]]))).toString();
}

function getRoute() {
  const [pageName, ...queryParts] = location.hash.slice(1).split("?");
  return { pageName, query: new URLSearchParams(queryParts.join("?")) };
}

/** The URL fragment of the page that is shown. Back changes the URL some time before its event. */
let activeHash = "";

/** Returns the route in the URL, whose history entry the rendered page may then change. */
export function activateRoute() {
  activeHash = location.hash;
  return getRoute();
}

/** @param {string} pageName @param {Query} [query] */
export const buildLink = (pageName, query = {}) => `#${[pageName, encodeQuery(query)].filter(Boolean).join("?")}`;

/** @param {import("./api.js").ConversationReference} conversation */
export const buildConversationLink = ({ id, owner }) => buildLink("conversation", { id, owner });

/**
 * Writes `query` to the URL without rendering the page again. With `push`, Back returns to the
 * previous query, and renders it.
 * @param {Query} query
 */
export function setQuery(query, { push = false } = {}) {
  if (location.hash !== activeHash) return;
  const link = buildLink(getRoute().pageName, query);
  if (push) history.pushState(null, "", link);
  else history.replaceState(history.state, "", link);
  activeHash = location.hash;
}

/** Returns what `saveHistoryState` stored in the current history entry. @returns {Record<string, any>} */
export const getHistoryState = () => history.state ?? {};

/**
 * Stores values that Back and reload restore but a link does not, such as a count of loaded rows.
 * @param {Record<string, unknown>} values
 */
export function saveHistoryState(values) {
  if (location.hash === activeHash) history.replaceState({ ...getHistoryState(), ...values }, "");
}
