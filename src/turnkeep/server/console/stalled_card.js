// The inbox card of a turn that should be running, but is not.

import { ApiError, callConversationApi } from "./api.js";
import { CardFrame } from "./card_frame.js";
import { createBadge, createButton, escapeInvisible, h, setChildren } from "./dom.js";
import { isAllowed } from "./session.js";

/** @typedef {import("./api.js").ConversationReference & {title: string, updated_at: number, records: number}} Summary */

const EXPLANATION = "It is waiting for a free runner, or it failed to start. After three failed starts it must be resumed or cancelled. The service's log has the cause.";

/** @param {Summary} summary @param {import("./decision_card.js").CardOptions} options @returns {import("./card_list.js").Card} */
function createStalledCard(summary, { principal, signal }) {
  const frame = new CardFrame("Stalled turn", summary.updated_at, summary);
  const card = { frame, isOpen: true, isFinal: false, refresh };

  async function refresh() {
    const { status, records } = await callConversationApi(summary, "GET", "", { signal }).then(
      (view) => view.summary,
      (error) => (error instanceof ApiError && !error.isTransient && error.status !== 401 ? { status: "unavailable" } : Promise.reject(error)),
    );
    if (records === summary.records) return;
    Object.assign(card, { isOpen: false, isFinal: status !== "running" });
    frame.lockHeight();
    frame.node.classList.add("closed");
    frame.node.dataset.variant = "neutral";
    setChildren(frame.heading, h("h2", {}, "Stalled turn"), createBadge(status));
    frame.setFooter(h("p", {}, h("strong", {}, `The turn's status is now: ${status}.`)));
  }

  /** The request acts on whichever turn is open, so it is sent only if the card is current. @param {string} suffix */
  async function postIfCurrent(suffix) {
    await refresh();
    if (card.isOpen) await callConversationApi(summary, "POST", suffix).then(refresh);
    else frame.footer.prepend(h("p.error", { role: "alert" }, "The conversation has continued, so your request was not sent."));
  }

  /** @param {string} suffix */
  const createPostHandler = (suffix) => frame.createActionHandler(() => postIfCurrent(suffix));
  frame.node.dataset.variant = "danger";
  setChildren(frame.heading, h("h2", {}, "No process is running this turn"), createBadge("stalled", "danger"));
  setChildren(frame.body, summary.title && h("p", {}, escapeInvisible(summary.title)), h("p.muted", {}, EXPLANATION));
  const controls = isAllowed(principal, "send", summary.owner)
    ? [createButton("Resume", createPostHandler("/resume"), "primary"), createButton("Cancel turn", createPostHandler("/cancel"), "danger")]
    : h("p.muted", {}, "An admin can resume or cancel it.");
  frame.setFooter(h("div.actions", {}, controls));
  return card;
}

/**
 * A turn that stalls again has more records, so it gets a new card.
 * @param {Summary} summary @param {import("./decision_card.js").CardOptions} options @returns {import("./card_list.js").Entry}
 */
export const buildStalledEntry = (summary, options) => ({
  key: JSON.stringify([summary.owner, summary.id, summary.records]),
  createCard: async () => createStalledCard(summary, options),
});
