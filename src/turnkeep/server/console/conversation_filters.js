// The search form of the conversation list. Each control is named after its parameter in the URL.

import { createButton, createField, h } from "./dom.js";

const DEFAULT_SORT = "recently_updated";
const MAX_NAME_LENGTH = 512;
const SORT_LABELS = {
  recently_updated: "Recently updated",
  least_recently_updated: "Idle longest",
  newest: "Newest",
  oldest: "Oldest",
};
const STATUS_LABELS = {
  "": "Any status",
  running: "Running",
  paused: "Paused",
  completed: "Completed",
  failed: "Failed",
  stopped: "Stopped",
  rejected: "Rejected",
  cancelled: "Cancelled",
  handoff: "Handed off",
  moved: "Moved",
};
const WAIT_LABELS = {
  "": "Any",
  approval: "An approval",
  unknown_outcome: "An unknown outcome",
  question: "An answer",
  result: "A result",
  timer: "A timer",
};
const DETAIL_NAMES = ["owner", "agent", "tool", "key", "wait", "from", "to"];

/** Returns the time that `filters` sort by, which is also the one that their dates limit. @param {URLSearchParams} filters */
export const getTimeField = (filters) => ((filters.get("sort") ?? DEFAULT_SORT).endsWith("updated") ? "updated" : "created");

/** Returns whether `filters` exclude any conversation. @param {URLSearchParams} filters */
export const hasFilters = (filters) => [...filters.keys()].some((name) => name !== "sort");

/**
 * Returns the time at which a day begins in the user's time zone, or undefined if `date` is empty.
 * @param {string | undefined} date As "2027-01-31". @param {number} dayOffset
 */
function getLocalMidnight(date, dayOffset) {
  if (!date) return undefined;
  const midnight = new Date(`${date}T00:00`);
  midnight.setDate(midnight.getDate() + dayOffset);
  return midnight.toISOString();
}

/** Returns the parameters of `GET /conversations` for `filters`. @param {URLSearchParams} filters */
export function buildApiQuery(filters) {
  const { from, to, ...parameters } = Object.fromEntries(filters);
  const timeField = getTimeField(filters);
  return {
    sort: DEFAULT_SORT,
    ...parameters,
    [`${timeField}_since`]: getLocalMidnight(from, 0),
    [`${timeField}_before`]: getLocalMidnight(to, 1),
  };
}

/**
 * Creates the form, filled from `query`. A value that its control cannot hold is ignored.
 * @param {URLSearchParams} query @param {import("./session.js").Principal} principal
 * @param {(controlName: string, isTyping: boolean) => void} onChange
 */
export function createFilterForm(query, principal, onChange) {
  /** @param {string} name @param {import("./dom.js").Attributes} [attributes] */
  const createInput = (name, attributes) =>
    h("input", { name, value: query.get(name), maxlength: MAX_NAME_LENGTH, autocapitalize: "none", spellcheck: "false", ...attributes });
  /** @param {string} name */
  const createDateInput = (name) => createInput(name, { type: "date", max: "9998-12-31" });
  /** @param {string} name @param {Record<string, string>} labels @param {string} [accessibleName] */
  function createSelect(name, labels, accessibleName) {
    const options = Object.entries(labels).map(([value, label]) => h("option", { value, selected: value === query.get(name) }, label));
    return h("select", { name, "aria-label": accessibleName }, options);
  }

  const canReadSeveralOwners = principal.permissions.read.owners?.length !== 1;
  const hasRole = principal.permissions.inspect.owners?.length !== 0;
  const searchInput = createInput("search", { type: "search", placeholder: "Search by title, id, key or owner", "aria-label": "Search" });
  const fromField = createField("", createDateInput("from"));
  const detailSummary = h("summary");
  const clearButton = createButton("Clear filters", clearFilters, "quiet");
  const details = h(
    "details",
    { open: DETAIL_NAMES.some((name) => query.get(name)) },
    detailSummary,
    h(
      "div.filter-fields",
      {},
      canReadSeveralOwners && createField("Owner", createInput("owner")),
      createField("Agent", createInput("agent")),
      hasRole && createField("Tool", createInput("tool")),
      createField("Idempotency key", createInput("key")),
      fromField,
      createField("Through", createDateInput("to")),
      createField("Waits for", createSelect("wait", WAIT_LABELS)),
    ),
  );
  const form = h(
    "form.filters",
    { role: "search", autocomplete: "off", oninput: handleEdit, onsubmit: handleEdit },
    h("div.filter-bar", {}, searchInput, createSelect("status", STATUS_LABELS, "Status"), createSelect("sort", SORT_LABELS, "Sort")),
    details,
    clearButton,
    h("button", { type: "submit", hidden: true }), // Enter submits only a form that has one.
  );

  /** Returns the values that differ from the defaults. */
  function getFilters() {
    const filters = new URLSearchParams();
    for (const control of form.querySelectorAll(/** @type {"input"} */ ("[name]"))) {
      const value = control.value.trim();
      const isDefault = control.name === "sort" && value === DEFAULT_SORT;
      if (value && !isDefault && !control.validity.rangeOverflow) filters.set(control.name, value);
    }
    return filters;
  }

  function updateLabels() {
    const filters = getFilters();
    const detailCount = DETAIL_NAMES.filter((name) => filters.has(name)).length;
    detailSummary.textContent = detailCount ? `More filters (${detailCount})` : "More filters";
    fromField.children[0].textContent = getTimeField(filters) === "updated" ? "Updated from" : "Started from";
    clearButton.hidden = !hasFilters(filters);
  }

  /** @param {Event} event */
  function handleEdit(event) {
    event.preventDefault();
    updateLabels();
    const { name } = /** @type {HTMLInputElement} */ (event.target);
    onChange(name, event.target instanceof HTMLInputElement);
  }

  function clearFilters() {
    for (const control of form.querySelectorAll(/** @type {"input"} */ ("[name]:not([name=sort])"))) control.value = "";
    searchInput.focus();
    updateLabels();
    onChange("", false);
  }

  updateLabels();
  return { form, getFilters };
}
