// DOM construction and formatting. Every element is created here, and strings become text nodes only.

/** @typedef {Node | string | 0 | false | null | undefined | Child[]} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined | ((event: any) => unknown)>} Attributes */

/**
 * Creates an element from `tag`, which has the form "name.class1.class2". An attribute whose value
 * is a function is added as an event listener. The name `h` is the hyperscript convention.
 * @template {keyof HTMLElementTagNameMap} Name
 * @param {Name | `${Name}.${string}`} tag @param {Attributes} [attributes] @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Name]}
 */
export function h(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = document.createElement(/** @type {Name} */ (name));
  if (classes.length) node.className = classes.join(" ");
  for (const [key, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(key.slice("on".length), value);
    else if (value !== false && value != null) node.setAttribute(key, value === true ? "" : String(value));
  }
  node.append(...flattenChildren(children));
  return node;
}

/** @param {Element} node @param {Child[]} children */
export function setChildren(node, ...children) {
  node.replaceChildren(...flattenChildren(children));
}

/**
 * Flattens nested arrays and drops falsy values, so that `condition && node` is a valid child.
 * @param {unknown[]} children
 */
const flattenChildren = (children) => /** @type {(Node | string)[]} */ (children.flat(Infinity).filter(Boolean));

/** Returns the element of index.html that matches `selector`. @param {string} selector */
export const getElement = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));

/**
 * Shows `message` in a bar that stays in view and moves no content. "" removes it.
 * @param {string} message
 */
export function showBanner(message) {
  const banner = getElement("#banner");
  if (banner.textContent !== message) banner.textContent = message;
}

/**
 * Replaces characters that hide or reorder text with \uXXXX escapes, so that one tool call cannot
 * be displayed as another.
 * @param {string} text
 */
export function escapeInvisible(text) {
  const invisiblePattern = /(?![\n\t])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}]/gu;
  const escapeCodeUnit = (/** @type {string} */ unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return text.replace(invisiblePattern, (match) => match.split("").map(escapeCodeUnit).join(""));
}

/** @param {unknown} value @param {number} [indent] */
export const formatJson = (value, indent) => escapeInvisible(JSON.stringify(value, null, indent));

/** @param {string} text @param {string} [variant] A status, or "success", "warning", "danger" or "info". */
export const createBadge = (text, variant = text) => h("span.badge", { "data-variant": variant }, text);

/** @param {string} label @param {Node} control */
export const createField = (label, control) => h("label.field", {}, h("span", {}, label), control);

/** @param {string} title @param {string} text */
export const createEmptyState = (title, text) => h("div.empty", {}, h("strong", {}, title), h("p.muted", {}, text));

/** @param {Record<string, unknown>} args */
export function createArgumentList(args) {
  const rows = Object.entries(args).map(([name, value]) => [h("dt", {}, escapeInvisible(name)), h("dd", {}, formatJson(value, 2))]);
  return rows.length ? h("dl.args", {}, rows) : h("p.muted", {}, "No arguments.");
}

/**
 * Returns a <time> element for the Unix time `seconds`, or "never" if Date cannot represent it.
 * @param {number} seconds @param {Intl.DateTimeFormatOptions} [formatOptions]
 */
export function createTimestamp(seconds, formatOptions = { dateStyle: "medium", timeStyle: "short" }) {
  const date = new Date(seconds * 1000);
  if (Number.isNaN(date.getTime())) return "never";
  return h("time", { datetime: date.toISOString() }, date.toLocaleString([], formatOptions));
}

/** @type {[Intl.RelativeTimeFormatUnit, number][]} */
const SECONDS_BY_UNIT = [["day", 86_400], ["hour", 3600], ["minute", 60]];
const RELATIVE_TIME_FORMAT = new Intl.RelativeTimeFormat("en");

/** Formats the Unix time `seconds` as "3 hours ago" or "in 2 days". @param {number} seconds */
export function formatRelativeTime(seconds) {
  const offset = seconds - Date.now() / 1000;
  const [unit, unitSeconds] = SECONDS_BY_UNIT.find(([, length]) => Math.abs(offset) >= length) ?? [];
  return unit && unitSeconds ? RELATIVE_TIME_FORMAT.format(Math.trunc(offset / unitSeconds), unit) : "just now";
}

/** @param {number} count @param {string} noun */
export const formatCount = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;

export const createErrorLine = () => h("p.error", { role: "alert" });

/** @param {unknown} error */
export const getErrorMessage = (error) => (error instanceof Error ? error.message : String(error));

/**
 * Wraps `action` in an event handler that ignores events while `action` is running, marks the
 * activated button as busy, and shows the message of any error in `errorLine`.
 * @param {HTMLElement} errorLine @param {(event: any) => unknown} action
 * @returns {(event?: Event) => Promise<void>}
 */
export function createHandler(errorLine, action) {
  let isRunning = false;
  return async (event) => {
    event?.preventDefault();
    if (isRunning) return;
    isRunning = true;
    const source = event instanceof SubmitEvent ? event.submitter : event?.currentTarget;
    const button = source instanceof HTMLButtonElement ? source : null;
    button?.setAttribute("aria-busy", "true");
    errorLine.textContent = "";
    try {
      await action(event);
    } catch (error) {
      errorLine.textContent = getErrorMessage(error);
    } finally {
      isRunning = false;
      button?.removeAttribute("aria-busy");
    }
  };
}

/** @typedef {"plain" | "primary" | "danger" | "quiet"} ButtonVariant */

/** @param {string} label @param {(event: MouseEvent) => unknown} onclick @param {ButtonVariant} [variant] */
export const createButton = (label, onclick, variant = "plain") => h(`button.${variant}`, { type: "button", onclick }, label);

/** @param {string} label @param {ButtonVariant} [variant] */
export const createSubmitButton = (label, variant = "primary") => h(`button.${variant}`, { type: "submit" }, label);
