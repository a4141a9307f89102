// The part of a conversation's page that keeps its open questions in view.

import { createDecisionList } from "./decision_list.js";
import { createButton, h } from "./dom.js";

/**
 * @param {import("./api.js").ConversationReference} conversation
 * @param {{principal: import("./session.js").Principal, signal: AbortSignal}} options
 */
export function createQuestionArea(conversation, options) {
  const decisionList = createDecisionList(conversation, options);
  const viewport = h("div.question-viewport", {}, decisionList.node, decisionList.dismissButton);
  const newQuestionButton = createButton("Show the new question", () => revealCard(decisionList.node.lastElementChild), "quiet");
  const disclosure = h("details", { open: true }, h("summary", {}, "Questions"), viewport);
  const element = h("section.question-area", { hidden: true }, disclosure, newQuestionButton);
  newQuestionButton.hidden = true;

  /** @param {Element | null} card */
  function revealCard(card) {
    newQuestionButton.hidden = true;
    if (card) viewport.scrollTop += card.getBoundingClientRect().top - viewport.getBoundingClientRect().top;
  }

  // A card that appears while another is open or in use stays where it is, since scrolling to it
  // would put its buttons under the pointer. A finger gives no hover.
  const observer = new MutationObserver((mutations) => {
    element.hidden = !decisionList.node.childElementCount;
    const card = mutations.flatMap(({ addedNodes }) => [...addedNodes]).find((node) => node instanceof Element);
    if (!card?.isConnected) return;
    disclosure.open = true;
    if (card.getBoundingClientRect().bottom <= viewport.getBoundingClientRect().bottom) return;
    const isAnotherOpen = viewport.querySelector(".entry:not(.closed)") !== card;
    if (isAnotherOpen || (card.previousElementSibling && viewport.matches(":hover, :focus-within"))) newQuestionButton.hidden = false;
    else revealCard(card);
  });
  observer.observe(decisionList.node, { childList: true });
  return { element, update: decisionList.update };
}
