// The page that lists and searches conversations.

import { callApi } from "./api.js";
import { buildApiQuery, createFilterForm, getTimeField, hasFilters } from "./conversation_filters.js";
import {
  createBadge, createButton, createEmptyState, createErrorLine, createHandler, createTimestamp, escapeInvisible, formatCount,
  getErrorMessage, h, setChildren,
} from "./dom.js";
import { buildConversationLink, getHistoryState, saveHistoryState, setQuery } from "./router.js";
import { isAllowed } from "./session.js";

/**
 * The fields of a summary that the list shows. The service omits those that are empty.
 * @typedef {object} Summary
 * @property {string} id
 * @property {string} owner
 * @property {string} status
 * @property {string} agent
 * @property {string} title
 * @property {number} created_at
 * @property {number} updated_at
 * @property {boolean} [unclaimed]
 * @property {string[]} [tools]
 * @property {string} [idempotency_key]
 * @property {{type: string, tool: string}[]} [waiting]
 * @property {{type: string, tool: string}[]} [unsettled]
 */

const PAGE_SIZE = 50;
const MAX_PAGE_SIZE = 500;
const TYPING_DELAY_MS = 200;
// The keys that the service derives from the messages of a chat front end (`MessageKey`).
const MESSAGE_KEY_PATTERN = /^(chat:[0-9a-f]*:[0-9a-f]*|ag-ui) /;

/** @param {Summary} summary @param {"created" | "updated"} timeField @param {string} serviceAgent */
function createRow(summary, timeField, serviceAgent) {
  const { waiting = [], unsettled = [] } = summary;
  const hasUnknownOutcome = [...waiting, ...unsettled].some(({ type }) => type === "unknown");
  const facts = Object.entries({
    owner: summary.owner,
    id: summary.id,
    key: !MESSAGE_KEY_PATTERN.test(summary.idempotency_key ?? "") && summary.idempotency_key,
    agent: summary.agent !== serviceAgent && summary.agent,
    "waits on": [...new Set(waiting.map(({ tool }) => tool))].join(", "),
  });
  const link = h(
    "a",
    { href: buildConversationLink(summary) },
    h("span.row-title", {}, escapeInvisible(summary.title || summary.id)),
    h(
      "span.row-badges",
      {},
      hasUnknownOutcome && createBadge("unknown outcome", "danger"),
      summary.unclaimed ? createBadge("no runner", "warning") : createBadge(summary.status),
    ),
    h("span.row-facts", {}, facts.map(([label, value]) => value && h("span", {}, h("span.muted", {}, label), " ", escapeInvisible(value)))),
    h("span.row-time.muted", {}, timeField === "updated" ? "Updated " : "Started ", createTimestamp(summary[`${timeField}_at`])),
  );
  return h("li", {}, link);
}

/**
 * After Back, focuses the row that the user opened and returns it to its position in the viewport.
 * The saved scroll offset alone is wrong once new conversations have been listed above the row.
 * @param {HTMLElement} list
 */
function restoreOpenedRow(list) {
  const { openedRow } = getHistoryState();
  const link = [...list.querySelectorAll("a")].find(({ hash }) => hash === openedRow?.hash);
  saveHistoryState({ openedRow: null });
  // The callback runs after main.js has restored the scroll offset, and before the next paint.
  requestAnimationFrame(() => {
    link?.focus({ preventScroll: true });
    if (link) scrollBy(0, link.getBoundingClientRect().top - openedRow.top);
  });
}

/** @param {MouseEvent} event */
function saveOpenedRow(event) {
  const link = /** @type {Element} */ (event.target).closest("a");
  if (link) saveHistoryState({ openedRow: { hash: link.hash, top: link.getBoundingClientRect().top } });
}

/** @type {import("./router.js").PageRenderer} */
export async function renderConversationListPage(page, { query, principal, signal }) {
  const { form, getFilters } = createFilterForm(query, principal, handleFilterChange);
  const list = h("ul.rows", { onclick: saveOpenedRow, "aria-label": "Conversations" });
  const results = h("div.stack");
  const countLine = h("p.muted", { role: "status" });
  const errorLine = createErrorLine();
  const showMoreButton = createButton("Show more", createHandler(errorLine, showMoreRows));
  const canStart = isAllowed(principal, "send", principal.owner);
  let searchController = new AbortController();
  let filters = getFilters();
  let lastControlName = "";
  let typingTimer = 0;
  /** @type {Map<string, HTMLElement>} */
  let rowsByLink = new Map();
  /** @type {number | string | null} */
  let nextCursor = null;

  /**
   * Loads pages from `cursor` into `rows` until it has `rowCount` rows, and then shows them.
   * @param {Map<string, HTMLElement>} rows @param {number | string | null} cursor @param {number} rowCount
   */
  async function loadRows(rows, cursor, rowCount) {
    const requestSignal = AbortSignal.any([signal, searchController.signal]);
    do {
      const limit = Math.min(Math.max(rowCount - rows.size, PAGE_SIZE), MAX_PAGE_SIZE);
      const parameters = { ...buildApiQuery(filters), limit, before: cursor };
      /** @type {{items: Summary[], next: number | string | null}} */
      const { items, next } = await callApi("GET", "conversations", { query: parameters, signal: requestSignal });
      requestSignal.throwIfAborted();
      for (const summary of items) {
        // A conversation that was updated between two pages can be in both.
        const link = buildConversationLink(summary);
        if (!rows.has(link)) rows.set(link, createRow(summary, getTimeField(filters), principal.agent));
      }
      cursor = next;
    } while (cursor && rows.size < rowCount);
    if (rows !== rowsByLink) list.replaceChildren();
    list.append(...rows.values().drop(list.childElementCount));
    rowsByLink = rows;
    nextCursor = cursor;
    saveHistoryState({ rowCount: rows.size });
    showMoreButton.hidden = !cursor;
    countLine.textContent = rows.size ? `${cursor ? "The first " : ""}${formatCount(rows.size, "conversation")}` : "";
    if (!rows.size) setChildren(results, createEmptyList());
    else if (!list.isConnected) setChildren(results, list);
  }

  function createEmptyList() {
    if (hasFilters(filters)) return createEmptyState("No conversation matches", "The search covers titles, ids, keys and owners. The other filters are exact.");
    return createEmptyState("No conversations yet", canStart ? "Start one to talk to the agent." : "");
  }

  async function showMoreRows() {
    const { signal: searchSignal } = searchController;
    const firstNewIndex = rowsByLink.size;
    try {
      await loadRows(rowsByLink, nextCursor, firstNewIndex + 1);
      list.children[firstNewIndex]?.querySelector("a")?.focus({ preventScroll: true });
    } catch (error) {
      if (!searchSignal.aborted) throw error;
    }
  }

  /** Replaces the rows with the first `rowCount` that match `filters`. @param {number} rowCount */
  async function runSearch(rowCount) {
    const { signal: searchSignal } = searchController;
    errorLine.textContent = "";
    try {
      await loadRows(new Map(), null, rowCount);
    } catch (error) {
      if (signal.aborted || searchSignal.aborted) return;
      errorLine.textContent = getErrorMessage(error);
      countLine.textContent = "";
      setChildren(results, createButton("Try again", () => runSearch(rowCount)));
    }
    results.ariaBusy = null;
  }

  /** @param {string} controlName @param {boolean} isTyping */
  function handleFilterChange(controlName, isTyping) {
    const newFilters = getFilters();
    // Back undoes all the consecutive keystrokes in one control together.
    if (`${newFilters}` !== `${filters}`) setQuery(newFilters, { push: !isTyping || controlName !== lastControlName });
    else if (isTyping) return;
    filters = newFilters;
    lastControlName = controlName;
    searchController.abort();
    searchController = new AbortController();
    results.ariaBusy = "true";
    showMoreButton.hidden = true;
    clearTimeout(typingTimer);
    typingTimer = setTimeout(runSearch, isTyping ? TYPING_DELAY_MS : 0, PAGE_SIZE);
  }

  const newLink = canStart && h("a.primary", { href: "#conversation" }, "New conversation");
  const footer = h("div.list-footer", {}, countLine, showMoreButton);
  showMoreButton.hidden = true;
  setChildren(page, h("div.heading", {}, h("h1", {}, "Conversations"), newLink), form, errorLine, results, footer);
  await runSearch(getHistoryState().rowCount ?? PAGE_SIZE);
  if (!signal.aborted) restoreOpenedRow(list);
}
