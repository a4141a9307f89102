// The form that sends a message. Unsent text survives navigation and a reload.

import { callConversationApi } from "./api.js";
import { createErrorLine, createHandler, createSubmitButton, h } from "./dom.js";

export const generateId = () => [...crypto.getRandomValues(new Uint32Array(2))].map((part) => part.toString(36)).join("");

/**
 * @param {import("./api.js").ConversationReference} conversation
 * @param {{principal: import("./session.js").Principal, isNew: boolean, onSent: () => unknown}} options
 */
export function createMessageForm(conversation, { principal, isNew, onSent }) {
  const buildDraftKey = (/** @type {string} */ id) => `turnkeep draft ${JSON.stringify([location.pathname, principal.name, conversation.owner, id])}`;
  // A new conversation gets another id at each visit.
  let draftKey = buildDraftKey(isNew ? "" : conversation.id);
  // The key changes only with the text, so a retry after a lost response starts no second turn.
  let idempotencyKey = generateId();
  const errorLine = createErrorLine();
  const unattendedCheckbox = h("input", { type: "checkbox" });

  function saveDraft() {
    idempotencyKey = generateId();
    sessionStorage.setItem(draftKey, messageInput.value);
  }

  const sendMessage = createHandler(errorLine, async () => {
    const body = { text: messageInput.value, unattended: unattendedCheckbox.checked };
    if (!body.text.trim()) return;
    await callConversationApi(conversation, "POST", "/messages", { body, headers: { "Idempotency-Key": idempotencyKey } });
    // Keep any text that was typed while the request was in flight.
    if (messageInput.value.startsWith(body.text)) messageInput.value = messageInput.value.slice(body.text.length);
    sessionStorage.removeItem(draftKey);
    draftKey = buildDraftKey(conversation.id);
    saveDraft();
    await onSent();
  });
  const messageInput = h("textarea", {
    rows: 1,
    "aria-label": "Message",
    placeholder: "Message",
    oninput: saveDraft,
    onkeydown: (event) => event.key === "Enter" && !event.shiftKey && !event.isComposing && sendMessage(event),
  });
  messageInput.value = sessionStorage.getItem(draftKey) ?? "";
  const checkboxLabel = h("label.checkbox", { title: "Deny each call that would ask a person" }, unattendedCheckbox, "Unattended");
  const element = h("form.message-form", { onsubmit: sendMessage }, errorLine, messageInput, checkboxLabel, createSubmitButton("Send"));
  return { element, focusInput: () => messageInput.focus() };
}
