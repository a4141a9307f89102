// The list of decision cards on a conversation's page.

import { pollUntilAborted } from "./api.js";
import { CardList } from "./card_list.js";
import { buildQuestionEntry } from "./decision_card.js";
import { createButton } from "./dom.js";

/** @import { Question } from "./question_types.js" */
/** @typedef {{waiting?: Question[], unsettled?: Question[]}} Questions */

const POLL_INTERVAL_MS = 2000;

/**
 * Creates the cards for the questions of `conversation`. Call `update` with its summary, including
 * `unsettled`, whenever that may have changed. A decided card stays until the user dismisses it, or
 * until the next question replaces it.
 * @param {import("./api.js").ConversationReference} conversation
 * @param {import("./decision_card.js").CardOptions} options
 * @returns {{node: HTMLElement, dismissButton: HTMLElement, update: (summary: Questions) => void}}
 */
export function createDecisionList(conversation, options) {
  const list = new CardList();
  const dismissButton = createButton("Dismiss", () => list.removeClosedCards(), "quiet");
  /** @type {import("./card_list.js").Entry[]} */
  let entries = [];

  /** @param {Questions} summary */
  function update({ waiting = [], unsettled = [] }) {
    entries = [...waiting, ...unsettled].map((question) => buildQuestionEntry(conversation, question, options));
    if (entries.some((entry) => !list.hasEntry(entry)) && !list.cards.some((card) => card.isOpen)) {
      list.removeClosedCards((card) => !card.hasNotice);
    }
    list.updateCards(entries).catch(() => {}); // The poll repeats it, and the page reports a lost connection.
  }

  pollUntilAborted(options.signal, POLL_INTERVAL_MS, () => list.updateCards(entries), () => {});
  return { node: list.node, dismissButton, update };
}
