// The content of one timeline row, and the formatting of its durations and usage.

import { createBadge, escapeInvisible, formatCount, h } from "./dom.js";

/**
 * @typedef {object} Usage
 * @property {number} [input_tokens]
 * @property {number} [output_tokens]
 * @property {number} [cached_tokens]
 * @property {number} [cache_write_tokens]
 * @property {number} [reasoning_tokens]
 * @property {number} [cost]
 * @property {boolean} [estimated]
 */

/**
 * `TimelineNode` in the OpenAPI document, which describes each property.
 * @typedef {object} TimelineNode
 * @property {number} id
 * @property {number} parent
 * @property {"conversation" | "turn" | "message" | "model" | "tool" | "step" | "agent" | "review" | "event"} kind
 * @property {string} name
 * @property {string} status
 * @property {number} at
 * @property {number} start
 * @property {number} position
 * @property {number} [end]
 * @property {number} [started_at]
 * @property {number} [waited]
 * @property {string} [agent]
 * @property {string} [text]
 * @property {string} [result]
 * @property {string[]} [tags]
 * @property {Usage} [usage]
 * @property {number} [child_count]
 * @property {number} [problem_count]
 */

const STATUSES_BY_VARIANT = {
  success: ["completed", "ran", "approved", "settled"],
  info: ["running", "queued", "pending", "waiting", "sleeping"],
  warning: ["paused", "needs approval", "needs answer", "held back", "repair", "sent back", "stopped", "interrupted"],
  danger: ["failed", "denied", "unknown", "rejected", "exhausted", "stalled", "damaged"],
};
const TIME_FORMAT = new Intl.DateTimeFormat([], { timeStyle: "medium", hourCycle: "h23" });
const DAY_FORMAT = new Intl.DateTimeFormat([], { dateStyle: "medium" });
const TOKEN_FORMAT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
/** @type {[string, number][]} */
const SECONDS_BY_UNIT = [["d", 86_400], ["h", 3600], ["min", 60], ["s", 1]];

/** @param {string} status */
const getVariant = (status) => Object.entries(STATUSES_BY_VARIANT).find(([, statuses]) => statuses.includes(status))?.[0] ?? "plain";

/** @param {string} status */
export const createStatusBadge = (status) => createBadge(status, getVariant(status));

/** @param {number} seconds */
export function formatDuration(seconds) {
  const [unit, unitSeconds] = SECONDS_BY_UNIT.find(([, length]) => seconds >= length) ?? [];
  if (!unit || !unitSeconds) return `${Math.round(seconds * 1000)} ms`;
  const count = seconds / unitSeconds;
  return `${count.toFixed(count < 10 ? 1 : 0)} ${unit}`;
}

/** Formats the sum of input and output tokens, after "≈" if it is an estimate. @param {Usage} usage */
export const formatTokens = ({ input_tokens = 0, output_tokens = 0, estimated }) =>
  `${estimated ? "≈" : ""}${TOKEN_FORMAT.format(input_tokens + output_tokens)}`;

/** @param {Usage} usage */
export const formatCost = ({ cost, estimated }) => (cost == null ? "" : `${estimated ? "≈" : ""}$${cost.toFixed(cost < 1 ? 4 : 2)}`);

/**
 * Returns the status to show for `node`. A record says that something started, and only
 * `conversationStatus` says whether a process is still working on it.
 * @param {TimelineNode} node @param {string} conversationStatus
 */
export function resolveStatus(node, conversationStatus) {
  if (conversationStatus === "stalled" && node.kind === "turn" && node.status === "running") return "stalled";
  if (node.status !== "running" || conversationStatus === "running") return node.status;
  if (conversationStatus === "damaged") return "unreadable";
  return conversationStatus === "paused" || conversationStatus === "queued" ? conversationStatus : "interrupted";
}

/** Returns whether the text of `node` is a message, which is shown in full below its row. @param {TimelineNode} node */
export const hasMessageText = (node) => ["turn", "model", "message"].includes(node.kind);

/** @param {TimelineNode} node */
function createDurationBar(node) {
  const bar = h("span.duration-bar", { "data-open": node.end == null });
  bar.style.setProperty("--start", String(node.start));
  if (node.end != null) bar.style.setProperty("--end", String(node.end));
  return bar;
}

/**
 * Returns the cells of the row of `node`.
 * @param {TimelineNode} node @param {string} status The result of `resolveStatus`.
 * @param {TimelineNode} [parent] The row names its agent only if that of `parent` differs.
 * @param {TimelineNode} [turn] The row shows its date only if that of `turn` differs.
 */
export function createRowCells(node, status, parent, turn) {
  const timeMs = (node.started_at ?? node.at) * 1000;
  const day = DAY_FORMAT.format(timeMs);
  const isDayShown = !turn || day !== DAY_FORMAT.format(turn.at * 1000);
  const hasDuration = !["event", "message"].includes(node.kind) && node.status !== "denied" && node.status !== "not run";
  const hasBar = hasDuration && (node.end != null || status === "running");
  const problemCount = node.problem_count ?? 0;
  const isStatusShown = status && status !== "ran" && status !== node.name;
  return [
    h(
      "span.row-label",
      {},
      h("span.row-name", { "data-variant": status === node.name && getVariant(status) }, escapeInvisible(node.name)),
      node.agent && node.agent !== parent?.agent && h("span.row-agent", {}, escapeInvisible(node.agent)),
      isStatusShown && createStatusBadge(status),
      problemCount > 0 && h("span.problem-count", {}, formatCount(problemCount, "problem")),
      node.tags?.map((tag) => createBadge(escapeInvisible(tag), tag === "untrusted" ? "warning" : "plain")),
      node.waited && node.kind !== "turn" && createBadge(`waited ${formatDuration(node.waited)}`, "plain"),
      isDayShown && h("span.row-day", {}, day),
      !hasMessageText(node) && node.text !== "{}" && node.text && h("span.row-text", {}, escapeInvisible(node.text)),
    ),
    h("span.row-tokens", {}, node.usage && formatTokens(node.usage)),
    h("span.row-cost", {}, node.usage && formatCost(node.usage)),
    h("span.row-duration", {}, hasDuration && node.end != null && formatDuration(node.end - node.start)),
    h("span.row-track", {}, node.kind === "turn" ? day : hasBar && createDurationBar(node)),
    h("time.row-time", { title: day }, TIME_FORMAT.format(timeMs)),
  ];
}
