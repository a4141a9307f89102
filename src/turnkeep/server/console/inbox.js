// The inbox page.

import { callApi, pollUntilAborted } from "./api.js";
import { suspendClicks } from "./card_frame.js";
import { CardList } from "./card_list.js";
import { buildQuestionEntry } from "./decision_card.js";
import { createButton, createEmptyState, createErrorLine, createHandler, getElement, getErrorMessage, h, setChildren, showBanner } from "./dom.js";
import { buildLink, getHistoryState, saveHistoryState, setQuery } from "./router.js";
import { buildStalledEntry } from "./stalled_card.js";

/** @import { Question } from "./question_types.js" */
/** @typedef {import("./stalled_card.js").Summary & {waiting?: Question[], unsettled?: Question[]}} Summary */
/** @typedef {{items: Summary[], stalled: Summary[], hasMore: boolean}} Listing */

const POLL_INTERVAL_MS = 2000;
const COUNT_POLL_INTERVAL_MS = 10_000;

/** @param {Summary} summary */
const listQuestions = ({ waiting = [], unsettled = [] }) => [...waiting, ...unsettled];

/** Fetches up to `pageCount` pages of the inbox. @param {URLSearchParams} query @param {AbortSignal} signal @returns {Promise<Listing>} */
async function loadListing(query, signal, pageCount = 1) {
  const parameters = {
    automatic: query.get("show") === "automatic" ? "true" : null,
    search: query.get("search"),
    sort: query.get("sort") === "newest" ? "recently_updated" : "least_recently_updated",
  };
  const pages = [];
  let before;
  do {
    const page = await callApi("GET", "inbox", { query: { ...parameters, before }, signal });
    pages.push(page);
    before = page.next;
  } while (before && pages.length < pageCount);
  return { items: pages.flatMap((page) => page.items), stalled: pages[0].stalled, hasMore: Boolean(before) };
}

/** @param {Listing} listing */
function showInboxCount({ items, stalled, hasMore }) {
  const count = items.flatMap(listQuestions).length + stalled.length;
  getElement("#inbox-count").textContent = count ? `${Math.min(count, 99)}${hasMore || count > 99 ? "+" : ""}` : "";
}

/** Keeps the count in the navigation bar current until `signal` aborts. @param {AbortSignal} signal */
export function watchInboxCount(signal) {
  const updateCount = () => loadListing(new URLSearchParams(), signal).then(showInboxCount);
  updateCount().catch(() => {}); // The page reports its own errors.
  pollUntilAborted(signal, COUNT_POLL_INTERVAL_MS, updateCount, () => {});
}

/** @param {URLSearchParams} query */
function createEmptyInbox(query) {
  const fields = query.has("show") ? "titles, ids and owners" : "tools, arguments, titles, ids and owners";
  if (query.has("search")) return createEmptyState("Nothing matches", `The search covers ${fields}, but not the text of later messages.`);
  if (query.has("show")) return createEmptyState("No call is waiting", "Calls that wait for a webhook or a time appear here. They need nobody.");
  return createEmptyState("The inbox is empty", "Approvals, questions, unknown outcomes and stalled turns appear here.");
}

/**
 * Loads the entries that `query` selects, and keeps them current until `signal` aborts.
 * @param {import("./router.js").PageContext} context
 */
async function createEntryList({ query, principal, signal }) {
  const list = new CardList({ isNewestFirst: query.get("sort") === "newest" });
  const options = { principal, signal, hasLink: true };
  const isUnfiltered = !query.has("search") && !query.has("show");
  const errorLine = createErrorLine();
  const emptyState = createEmptyInbox(query);
  let pageCount = getHistoryState().pageCount ?? 1;
  const showMoreButton = createButton("Show more", createHandler(errorLine, showMore));

  async function refreshList() {
    const listing = await loadListing(query, signal, pageCount);
    await list.updateCards([
      ...listing.stalled.map((summary) => buildStalledEntry(summary, options)),
      ...listing.items.flatMap((summary) => listQuestions(summary).map((question) => buildQuestionEntry(summary, question, options))),
    ]);
    if (isUnfiltered) showInboxCount(listing);
    emptyState.hidden = list.cards.length > 0 || listing.hasMore;
    showMoreButton.hidden = !listing.hasMore;
  }

  function showMore() {
    saveHistoryState({ pageCount: ++pageCount });
    return refreshList();
  }

  function removeDecided() {
    list.removeClosedCards();
    emptyState.hidden = list.cards.length > 0 || !showMoreButton.hidden;
  }

  await refreshList();
  if (!isUnfiltered) watchInboxCount(signal);
  pollUntilAborted(signal, POLL_INTERVAL_MS, refreshList, showBanner);
  return { node: h("div.stack", {}, list.node, emptyState, showMoreButton, errorLine), removeDecided };
}

/** @param {URLSearchParams} query */
function createTabs(query) {
  const isAutomatic = query.get("show") === "automatic";
  return h(
    "nav.tabs",
    { "aria-label": "Kinds of wait" },
    h("a", { href: buildLink("inbox"), "aria-current": !isAutomatic && "true" }, "Needs a person"),
    h("a", { href: buildLink("inbox", { show: "automatic" }), "aria-current": isAutomatic && "true" }, "Other waits"),
  );
}

/** @type {import("./router.js").PageRenderer} */
export async function renderInboxPage(page, { query, principal, signal }) {
  let listController = new AbortController();
  /** @type {AbortController | undefined} */
  let searchController;
  /** @param {AbortController} controller */
  const loadList = (controller) => createEntryList({ query: new URLSearchParams(query), principal, signal: AbortSignal.any([signal, controller.signal]) });
  let entryList = await loadList(listController);
  const errorLine = createErrorLine();
  const placeholder = query.has("show") ? "Title, id or owner" : "Argument, title, id or owner";
  const searchInput = h("input", { type: "search", "aria-label": "Search the inbox", placeholder, maxlength: 200, value: query.get("search") });
  const sortSelect = h(
    "select",
    { "aria-label": "Order" },
    h("option", { value: "" }, "Oldest first"),
    h("option", { value: "newest", selected: query.get("sort") === "newest" }, "Newest first"),
  );

  /** The previous list stays current until its replacement has loaded. @param {Event} [event] */
  async function applyFilters(event) {
    event?.preventDefault();
    for (const [name, value] of [["search", searchInput.value.trim()], ["sort", sortSelect.value]]) {
      if (value) query.set(name, value);
      else query.delete(name);
    }
    setQuery(query);
    saveHistoryState({ pageCount: 1 });
    searchController?.abort();
    const controller = (searchController = new AbortController());
    try {
      const newList = await loadList(controller);
      controller.signal.throwIfAborted();
      listController.abort();
      entryList.node.replaceWith(newList.node);
      [entryList, listController, searchController] = [newList, controller, undefined];
      errorLine.textContent = "";
    } catch (error) {
      if (controller.signal.aborted) return;
      errorLine.textContent = getErrorMessage(error);
      suspendClicks(document);
    }
  }
  // A change event would also fire when the search field loses the focus to a click on a card.
  searchInput.addEventListener("input", () => !searchInput.value && applyFilters());
  sortSelect.addEventListener("change", applyFilters);

  setChildren(
    page,
    h("div.heading", {}, h("h1", {}, "Inbox"), createButton("Clear decided", () => entryList.removeDecided(), "quiet")),
    h("div.inbox-toolbar", {}, createTabs(query), h("form", { role: "search", onsubmit: applyFilters }, searchInput, sortSelect)),
    errorLine,
    entryList.node,
  );
}
