// The panel with the full content of one timeline node, its records and the request that was sent.

import { callConversationApi } from "./api.js";
import {
  createArgumentList, createButton, createErrorLine, createHandler, createTimestamp, escapeInvisible, formatCount, formatJson,
  getErrorMessage, h, setChildren,
} from "./dom.js";
import { createStatusBadge, formatCost, formatDuration, resolveStatus } from "./timeline_row.js";

/** @typedef {import("./timeline_row.js").TimelineNode} TimelineNode */
/** @typedef {{node: TimelineNode, sections: {title: string, value: any}[], records: Record<string, any>, has_request: boolean}} NodeDetails */
/** @typedef {{role: string, parts: Record<string, any>[]}} Message */
/** @typedef {{model: string, instructions: string, tools: {name: string}[], tools_off: boolean, output_schema: unknown, messages: Message[]}} SentRequest */

const MESSAGE_PAGE_SIZE = 20;

/** @param {string} text */
const createTextBlock = (text) => h("pre.output", { tabindex: text.length > 400 && 0 }, escapeInvisible(text));

/** @param {string} title @param {any} value */
function createSection(title, value) {
  const isArguments = title.toLowerCase().endsWith("arguments") && typeof value === "object" && !Array.isArray(value);
  const content = isArguments ? createArgumentList(value) : createTextBlock(typeof value === "string" ? value : formatJson(value, 2));
  return h("section", { "data-title": title }, h("h3", {}, title), content);
}

/**
 * Returns a disclosure whose content is created when it is first opened.
 * @param {string} summary @param {() => import("./dom.js").Child | Promise<import("./dom.js").Child>} createContent
 */
function createDisclosure(summary, createContent) {
  const content = h("div.stack");
  const errorLine = createErrorLine();
  const ontoggle = createHandler(errorLine, async () => {
    if (disclosure.open && !content.hasChildNodes()) setChildren(content, await createContent());
  });
  const disclosure = h("details", { ontoggle }, h("summary", {}, summary), errorLine, content);
  return disclosure;
}

/** @param {TimelineNode} node */
function createFactList({ at, started_at, start, end, waited, agent, usage, kind }) {
  const createTime = (/** @type {number} */ seconds) => createTimestamp(seconds, { dateStyle: "medium", timeStyle: "medium" });
  const formatTokenCount = (/** @type {number | undefined} */ count) => count && `${count.toLocaleString()}${usage?.estimated ? " (estimated)" : ""}`;
  /** @type {[string, import("./dom.js").Child][]} */
  const facts = [
    [started_at ? "Requested" : "Time", createTime(at)],
    ["Started", started_at && createTime(started_at)],
    ["Agent", agent && escapeInvisible(agent)],
    ["Running time", end != null && kind !== "event" && kind !== "message" && formatDuration(end - start)],
    ["Waited", waited && formatDuration(waited)],
    ["Input tokens", formatTokenCount(usage?.input_tokens)],
    ["Read from cache", formatTokenCount(usage?.cached_tokens)],
    ["Written to cache", formatTokenCount(usage?.cache_write_tokens)],
    ["Output tokens", formatTokenCount(usage?.output_tokens)],
    ["Reasoning tokens", formatTokenCount(usage?.reasoning_tokens)],
    ["Cost", usage && (formatCost(usage) || "No price is known")],
  ];
  return h("dl.facts", {}, facts.map(([name, value]) => value && [h("dt", {}, name), h("dd", {}, value)]));
}

/** @param {Record<string, any>} part */
function formatPart(part) {
  switch (part.type) {
    case "text": return part.text;
    case "reasoning": return `[reasoning] ${part.text}`;
    case "media": return `[${part.media_type}] ${part.name ?? ""}`;
    case "call": return `${part.name} ${part.arguments ?? "{}"}`;
    case "result": return `${part.name} → ${part.content}`;
    default: return JSON.stringify(part);
  }
}

/** @param {SentRequest} request */
function createRequestView(request) {
  const messageList = h("div.stack");
  const remainingMessages = [...request.messages];
  const earlierButton = createButton("", showEarlierMessages, "quiet");
  function showEarlierMessages() {
    const messages = remainingMessages.splice(-MESSAGE_PAGE_SIZE);
    messageList.prepend(...messages.map(({ role, parts }) => createSection(role, parts.map(formatPart).join("\n"))));
    earlierButton.hidden = !remainingMessages.length;
    earlierButton.textContent = `Show earlier (${remainingMessages.length.toLocaleString()})`;
  }
  showEarlierMessages();
  const toolSummary = `${formatCount(request.tools.length, "tool")}${request.tools_off ? ", which the model may not call" : ""}`;
  return [
    request.instructions && createSection("Instructions", request.instructions),
    earlierButton,
    messageList,
    request.tools.length && createDisclosure(toolSummary, () => createTextBlock(formatJson(request.tools, 2))),
    createDisclosure("The whole request as JSON", () => createTextBlock(formatJson(request, 2))),
  ];
}

export class DetailsPanel {
  /** The id of the node that is shown, or 0. */
  nodeId = 0;
  element = h("section.node-details", { "aria-label": "Details", tabindex: -1 });
  #controller = new AbortController();
  #conversation;
  #onClose;

  /** @param {import("./api.js").ConversationReference} conversation @param {() => void} onClose */
  constructor(conversation, onClose) {
    this.#conversation = conversation;
    this.#onClose = onClose;
  }

  /** Shows the node `id`, or only a hint if that is 0. @param {number} id @param {string} conversationStatus */
  async showNode(id, conversationStatus) {
    this.#controller.abort();
    const { signal } = (this.#controller = new AbortController());
    this.element.toggleAttribute("data-open", id > 0);
    // The content of another node must not stay on the screen while this one loads.
    if (id !== this.nodeId || !id) setChildren(this.element, h("p.muted", {}, id ? "Loading…" : "Select a row to see its details."));
    this.nodeId = id;
    if (!id) return;
    const closeButton = createButton("Close", this.#onClose, "quiet");
    const fetchPart = (/** @type {string} */ name) => callConversationApi(this.#conversation, "GET", `/timeline/${name}`, { query: { node: id }, signal });
    try {
      const { node, sections, records, has_request } = /** @type {NodeDetails} */ (await fetchPart("details"));
      const status = resolveStatus(node, conversationStatus);
      const recordEntries = Object.entries(records);
      setChildren(
        this.element,
        h("header", {}, h("h2", {}, escapeInvisible(node.name)), status && createStatusBadge(status), closeButton),
        createFactList(node),
        sections.map(({ title, value }) => createSection(title, value)),
        has_request && createDisclosure("Request sent", async () => createRequestView(await fetchPart("request"))),
        recordEntries.length &&
          createDisclosure(formatCount(recordEntries.length, "journal record"), () =>
            recordEntries.map(([position, record]) => createSection(`Record ${position}`, record)),
          ),
      );
    } catch (error) {
      if (!signal.aborted) setChildren(this.element, h("header", {}, h("p.error", { role: "alert" }, getErrorMessage(error)), closeButton));
    }
  }
}
