// The frame of an inbox card. It ensures that a click acts on the card that the person aimed at:
// updates keep a card's height, and buttons ignore clicks for a moment after they appear or move.

import { createErrorLine, createHandler, escapeInvisible, formatRelativeTime, h, setChildren } from "./dom.js";
import { buildConversationLink } from "./router.js";

// Longer than the interval of a double click.
const MOVE_DELAY_MS = 500;
// The time that a person needs to notice a card that has appeared under the pointer.
const NEW_CARD_DELAY_MS = 1000;

/** @type {WeakMap<Element, number>} */
const resumeTimersByButton = new WeakMap();

/** Makes the card buttons in `root` ignore pointer clicks. @param {ParentNode} root */
export function suspendClicks(root, milliseconds = MOVE_DELAY_MS) {
  for (const button of root.querySelectorAll(".entry button")) {
    button.ariaDisabled = "true";
    clearTimeout(resumeTimersByButton.get(button));
    resumeTimersByButton.set(button, setTimeout(() => (button.ariaDisabled = null), milliseconds));
  }
}

/** @param {MouseEvent} event */
function discardSuspendedClick(event) {
  const isFromPointer = event.detail > 0;
  if (isFromPointer && event.target instanceof HTMLButtonElement && event.target.ariaDisabled) {
    event.preventDefault();
    event.stopPropagation();
  }
}

/** A held key would otherwise open a form and submit it. @param {KeyboardEvent} event */
function discardRepeatedEnter(event) {
  if (event.repeat && event.key === "Enter" && !(event.target instanceof HTMLTextAreaElement)) event.preventDefault();
}

export class CardFrame {
  heading = h("div.entry-heading");
  body = h("div.entry-body");
  /** What led to the entry. Unlike `body`, it may be covered by the footer, and it shrinks first. */
  context = h("div.entry-context");
  /** Holds the buttons, a form or the outcome. It receives the focus when a focused control is removed. */
  footer = h("div.entry-footer", { tabindex: -1 });
  errorLine = createErrorLine();
  #age = h("time.muted");
  #isBusy = false;

  /**
   * @param {string} label The card's accessible name.
   * @param {number} since The Unix time from which the entry has waited.
   * @param {import("./api.js").ConversationReference & {title: string}} [conversation] The conversation to link to.
   */
  constructor(label, since, conversation) {
    const date = new Date(since * 1000);
    this.since = since;
    Object.assign(this.#age, { dateTime: date.toISOString(), title: date.toLocaleString(), textContent: formatRelativeTime(since) });
    const reference = conversation && h(
      "p.reference.muted",
      {},
      conversation.owner && `For ${escapeInvisible(conversation.owner)} · `,
      h("a", { href: buildConversationLink(conversation), title: escapeInvisible(conversation.title) }, escapeInvisible(conversation.id)),
    );
    const header = h("header", {}, this.heading, this.#age, reference);
    const lowerPart = h("div.entry-lower", {}, this.context, this.footer);
    this.node = h("article.card.entry", { "aria-label": label, onkeydown: discardRepeatedEnter }, header, this.body, lowerPart, this.errorLine);
    this.node.addEventListener("click", discardSuspendedClick, { capture: true });
    this.#observeSize();
  }

  /** Suspends clicks when the card appears, and when its height changes, since that moves buttons. */
  #observeSize() {
    /** @type {DOMRectReadOnly | undefined} */
    let previousSize;
    let isHidden = true;
    new ResizeObserver(([{ contentRect: size }]) => {
      const wasHidden = isHidden;
      isHidden = !size.width;
      if (isHidden) return;
      if (previousSize && size.width !== previousSize.width) requestAnimationFrame(() => this.releaseHeight());
      if (previousSize && size.height !== previousSize.height) suspendClicks(document);
      if (wasHidden) suspendClicks(this.node, NEW_CARD_DELAY_MS);
      previousSize = size;
    }).observe(this.node);
  }

  /** Fixes the card's height, so that an update moves no other card. Its content shrinks instead. */
  lockHeight() {
    const { height } = this.node.getBoundingClientRect();
    if (height) this.node.style.height = `${height}px`;
  }

  releaseHeight() {
    this.node.style.height = "";
  }

  updateAge() {
    const text = formatRelativeTime(this.since);
    if (text !== this.#age.textContent) this.#age.textContent = text;
  }

  /** Replaces the footer's content. If the focus was in it, it stays there. @param {import("./dom.js").Child[]} children */
  setFooter(...children) {
    const hadFocus = this.footer.contains(document.activeElement);
    setChildren(this.footer, children);
    if (hadFocus) this.footer.focus({ preventScroll: true });
    suspendClicks(this.footer);
  }

  /**
   * Like `createHandler`, but only one of the card's actions runs at a time.
   * @param {() => unknown} action
   */
  createActionHandler(action) {
    const handleEvent = createHandler(this.errorLine, action);
    return async (/** @type {Event} */ event) => {
      event.preventDefault();
      if (this.#isBusy) return;
      this.#isBusy = true;
      await handleEvent(event);
      this.#isBusy = false;
      if (!this.errorLine.textContent) return;
      this.releaseHeight();
      this.errorLine.scrollIntoView({ block: "nearest" });
      suspendClicks(document);
    };
  }
}
