// The page of one conversation. It connects the timeline and its details to the service's updates.

import { callConversationApi, streamEvents } from "./api.js";
import { createConversationHeader } from "./conversation_header.js";
import { createEmptyState, createErrorLine, getErrorMessage, h, setChildren, showBanner } from "./dom.js";
import { createMessageForm, generateId } from "./message_form.js";
import { createQuestionArea } from "./question_area.js";
import { setQuery } from "./router.js";
import { isAllowed } from "./session.js";
import { Timeline } from "./timeline.js";
import { DetailsPanel } from "./timeline_details.js";
import { TimelineScroller } from "./timeline_scroller.js";

/** @typedef {import("./conversation_header.js").TimelineStatus} TimelineStatus */

/**
 * `TimelineUpdate` in the OpenAPI document, or the error that ended the stream.
 * @typedef {object} TimelineUpdate
 * @property {"TimelineUpdate" | "Error"} type
 * @property {import("./timeline_row.js").TimelineNode[]} [nodes]
 * @property {import("./timeline.js").LiveText[]} [live_texts]
 * @property {TimelineStatus} [status]
 * @property {boolean} [is_reset]
 * @property {string} [message]
 */

const SEARCH_DELAY_MS = 200;

class ConversationPage {
  #status = "";
  #isStored;
  #conversation;
  #signal;
  #errorLine = createErrorLine();
  #streamController = new AbortController();
  #searchTimer = 0;
  /** @type {Timeline | undefined} */
  #timeline;
  /** The search results, while they are shown instead of `#timeline`. @type {Timeline | undefined} */
  #results;
  #searchInput = h("input", { type: "search", maxlength: 200, placeholder: "Find", "aria-label": "Find in the timeline" });
  #problemsCheckbox = h("input", { type: "checkbox" });
  #problemsText = h("span", {}, "Problems only");

  /** @param {HTMLElement} page @param {import("./router.js").PageContext} context */
  constructor(page, { query, principal, signal }) {
    const conversation = { id: query.get("id") ?? `chat_${generateId()}`, owner: query.get("owner") ?? principal.owner };
    const canSend = isAllowed(principal, "send", conversation.owner);
    this.#conversation = conversation;
    this.#signal = signal;
    this.#isStored = query.has("id");
    this.#searchInput.value = query.get("search") ?? "";
    this.#problemsCheckbox.checked = query.has("problems");
    this.header = createConversationHeader(conversation, { canSend, errorLine: this.#errorLine, signal });
    this.scroller = new TimelineScroller(signal);
    this.details = new DetailsPanel(conversation, () => this.selectNode(0));
    this.questionArea = createQuestionArea(conversation, { principal, signal });
    this.messageForm = createMessageForm(conversation, { principal, isNew: !this.#isStored, onSent: () => this.#followNewTurn() });
    const oninput = () => {
      clearTimeout(this.#searchTimer);
      this.#searchTimer = setTimeout(() => this.#reportErrors(this.showSearchResults()), SEARCH_DELAY_MS);
    };
    const toolbar = h("div.timeline-toolbar", { oninput }, this.#searchInput, h("label.checkbox", {}, this.#problemsCheckbox, this.#problemsText));
    const columnNames = ["Tokens", "Cost", "Duration", "", "Time"].map((name) => h("span", {}, name));
    setChildren(this.scroller.content, createEmptyState("No messages yet", "Each turn appears here, with its model calls and tools."));
    setChildren(
      page,
      this.header.element,
      h("section.timeline-panel", {}, h("div.timeline-heading", {}, toolbar, h("div.column-names", { "aria-hidden": "true" }, columnNames)), this.scroller.element),
      h("div.side-panel", {}, this.questionArea.element, this.details.element),
      canSend && this.messageForm.element,
    );
    page.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !this.questionArea.element.contains(document.activeElement)) this.selectNode(0);
    });
  }

  /** Loads the end of the timeline, and then follows its updates. */
  async loadTimeline() {
    this.#streamController.abort();
    this.#streamController = new AbortController();
    const signal = AbortSignal.any([this.#signal, this.#streamController.signal]);
    /** @type {number | undefined} */
    let firstPosition;
    const timeline = this.#createTimeline("Timeline", false, async (query) => {
      const page = await callConversationApi(this.#conversation, "GET", "/timeline", { query, signal: this.#signal });
      if (firstPosition === undefined) {
        firstPosition = page.position;
        this.#applyStatus(page.status);
      }
      return page;
    });
    await timeline.loadEnd();
    timeline.setConversationStatus(this.#status);
    this.#timeline = timeline;
    if (!this.#results) setChildren(this.scroller.content, timeline.element);
    if (this.#status === "damaged") return;
    const stream = { suffix: "/timeline/updates", after: firstPosition };
    streamEvents(this.#conversation, signal, (update) => signal.aborted || this.#applyUpdate(update), showBanner, stream);
  }

  /** Shows the nodes that match the search controls, or the whole timeline if those are empty. */
  async showSearchResults() {
    const filter = { search: this.#searchInput.value.trim(), problems: String(this.#problemsCheckbox.checked) };
    if (!this.#timeline || this.#signal.aborted) return;
    this.#saveQuery();
    const fetchPage = (/** @type {{}} */ query) => callConversationApi(this.#conversation, "GET", "/timeline", { query: { ...query, ...filter } });
    const results = filter.search || this.#problemsCheckbox.checked ? this.#createTimeline("Matching rows", true, fetchPage) : undefined;
    this.#results = results;
    await results?.loadEnd();
    if (results !== this.#results) return;
    const { element } = results ?? this.#timeline;
    setChildren(this.scroller.content, results?.isEmpty ? createEmptyState("No row matches", "The search covers the text that rows show.") : element);
    this.scroller.setFollowing(true);
  }

  /** Shows the details of the node `id`, or closes them if that is 0. @param {number} id */
  selectNode(id) {
    const { element, nodeId } = this.details;
    if (!id && element.contains(document.activeElement)) (this.#results ?? this.#timeline)?.selectNode(nodeId)?.focus();
    this.#timeline?.selectNode(id);
    this.#results?.selectNode(id);
    this.details.showNode(id, this.#status);
    // On a phone, the details cover the timeline.
    if (id && getComputedStyle(element).position === "fixed") element.focus();
    this.#saveQuery();
  }

  /** @param {string} label @param {boolean} isFlat @param {import("./timeline.js").TimelineOptions["fetchPage"]} fetchPage */
  #createTimeline(label, isFlat, fetchPage) {
    const timeline = new Timeline({
      label,
      isFlat,
      fetchPage,
      errorLine: this.#errorLine,
      onSelect: (id) => this.selectNode(id),
      changeLayout: (change, anchor) => this.scroller.changeLayout(change, anchor),
    });
    timeline.setConversationStatus(this.#status);
    timeline.selectNode(this.details.nodeId);
    return timeline;
  }

  /** @param {TimelineUpdate} update */
  #applyUpdate({ type, nodes = [], live_texts = [], status, is_reset, message = "" }) {
    if (type === "Error") return showBanner(message);
    if (is_reset) return this.#reportErrors(this.loadTimeline());
    const previousStatus = this.#status;
    if (status) this.#applyStatus(status);
    this.#timeline?.applyNodes(nodes, this.scroller.isFollowing && !this.#results);
    for (const liveText of live_texts) this.#timeline?.applyLiveText(liveText);
    if (this.#status === "damaged") this.#streamController.abort();
    // Details that the user has opened further are not replaced while they are being read.
    const { element, nodeId } = this.details;
    const isNodeChanged = this.#status !== previousStatus || nodes.some(({ id }) => id === nodeId);
    if (nodeId && isNodeChanged && !element.querySelector("details[open]")) this.details.showNode(nodeId, this.#status);
  }

  /** @param {TimelineStatus} timelineStatus */
  #applyStatus(timelineStatus) {
    const { status, summary, problem_count } = timelineStatus;
    this.#status = status;
    this.header.update(timelineStatus);
    this.#timeline?.setConversationStatus(status);
    this.#results?.setConversationStatus(status);
    this.questionArea.update((status !== "damaged" && summary) || {});
    this.#problemsText.textContent = `Problems only (${problem_count.toLocaleString()})`;
  }

  async #followNewTurn() {
    this.#isStored = true;
    this.#saveQuery();
    this.scroller.setFollowing(true);
    if (!this.#timeline) await this.loadTimeline();
  }

  #saveQuery() {
    if (!this.#isStored || this.#signal.aborted) return;
    const filter = { search: this.#searchInput.value.trim() || null, problems: this.#problemsCheckbox.checked ? "true" : null };
    setQuery({ ...this.#conversation, ...filter, node: this.details.nodeId || null });
  }

  /** @param {Promise<void>} promise */
  #reportErrors(promise) {
    promise.catch((error) => (this.#errorLine.textContent = getErrorMessage(error)));
  }
}

/** @type {import("./router.js").PageRenderer} */
export async function renderConversationPage(page, context) {
  const { query } = context;
  const conversationPage = new ConversationPage(page, context);
  if (query.has("id")) await conversationPage.loadTimeline();
  else conversationPage.messageForm.focusInput();
  conversationPage.selectNode(Number(query.get("node")) || 0);
  if (query.has("search") || query.has("problems")) await conversationPage.showSearchResults();
}
