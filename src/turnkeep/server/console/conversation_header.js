// The heading of a conversation's page: its status, usage and seal, with Resume and Cancel.

import { callConversationApi } from "./api.js";
import { createBadge, createButton, createHandler, escapeInvisible, h, setChildren } from "./dom.js";
import { createStatusBadge, formatCost, formatTokens } from "./timeline_row.js";

/**
 * `TimelineStatus` in the OpenAPI document.
 * @typedef {object} TimelineStatus
 * @property {string} status
 * @property {string} explanation
 * @property {boolean} can_resume
 * @property {boolean} can_cancel
 * @property {import("./timeline_row.js").Usage} usage
 * @property {number} problem_count
 * @property {{title: string, records: number, waiting?: any[], unsettled?: any[]} | null} summary
 */

// A verification reads the whole journal, so it starts after the timeline has loaded.
const VERIFICATION_DELAY_MS = 300;

/**
 * @param {import("./api.js").ConversationReference} conversation
 * @param {{canSend: boolean, errorLine: HTMLElement, signal: AbortSignal}} options
 */
export function createConversationHeader(conversation, { canSend, errorLine, signal }) {
  const title = h("h1", {}, "New conversation");
  const turnStatus = h("span", { role: "status" });
  const usageText = h("span");
  const sealStatus = h("span");
  const explanationText = h("span");
  const createPostButton = (/** @type {string} */ label, /** @type {string} */ suffix, /** @type {"primary" | "danger"} */ variant) =>
    createButton(label, createHandler(errorLine, () => callConversationApi(conversation, "POST", suffix)), variant);
  const cancelButton = createPostButton("Cancel turn", "/cancel", "danger");
  const resumeButton = createPostButton("Resume", "/resume", "primary");
  const notice = h("div.turn-notice", { hidden: true }, explanationText, resumeButton);
  let verifiedKey = "";
  let verificationTimer = 0;
  cancelButton.hidden = true;

  /** @param {string} key The `verifiedKey` for which the result is valid. */
  async function verifySeal(key) {
    const verification = await callConversationApi(conversation, "GET", "/verify", { signal }).catch(() => null);
    if (key !== verifiedKey) return;
    if (!verification) setChildren(sealStatus, createBadge("seal not checked", "plain"));
    else if (verification.ok) setChildren(sealStatus, createBadge("seal verified", "success"));
    else setChildren(sealStatus, createBadge("seal fails", "danger"), ` ${verification.fault}`);
  }

  /** @param {TimelineStatus} timelineStatus */
  function update({ status, explanation, can_resume, can_cancel, usage, summary }) {
    title.textContent = title.title = escapeInvisible(summary?.title || conversation.id);
    if (turnStatus.textContent !== status) setChildren(turnStatus, createStatusBadge(status));
    usageText.textContent = [`${formatTokens(usage)} tokens`, formatCost(usage)].filter(Boolean).join(" · ");
    explanationText.textContent = explanation;
    notice.hidden = !explanation;
    notice.dataset.status = status;
    resumeButton.hidden = !(canSend && can_resume);
    cancelButton.hidden = !(canSend && can_cancel);
    const key = `${status} ${summary?.records}`;
    if (key === verifiedKey) return;
    verifiedKey = key;
    clearTimeout(verificationTimer);
    setChildren(sealStatus, status === "damaged" && createBadge("seal fails", "danger"));
    if (!["running", "queued", "damaged"].includes(status)) verificationTimer = setTimeout(verifySeal, VERIFICATION_DELAY_MS, key);
  }

  const reference = h("span.conversation-reference", {}, escapeInvisible([conversation.owner, conversation.id].filter(Boolean).join(" · ")));
  const statusLine = h("p.status-line.muted", {}, turnStatus, usageText, sealStatus, reference);
  return { element: h("header.conversation-header", {}, title, cancelButton, statusLine, notice, errorLine), update };
}
