// The page that lists grants and passkeys, and the form that creates a grant.

import { callApi } from "./api.js";
import {
  createBadge, createButton, createEmptyState, createErrorLine, createField, createHandler, createSubmitButton,
  createTimestamp, escapeInvisible, formatCount, formatJson, h, setChildren,
} from "./dom.js";
import { createGrant, enrolPasskey } from "./passkeys.js";
import { isAllowed } from "./session.js";

/** @typedef {Record<string, any>} Pattern */
/** @typedef {{grant: Record<string, any>, state: string, fault?: string}} GrantView */

/** @param {Pattern} pattern */
function describePattern(pattern) {
  const { low, high } = pattern;
  switch (pattern.type) {
    case "one_of": return `exactly ${pattern.values.map((/** @type {unknown} */ value) => formatJson(value)).join(" or ")}`;
    case "glob": return `text like ${formatJson(pattern.pattern)}`;
    case "host": return `any URL on ${escapeInvisible(pattern.host)}`;
    case "email_domain": return `any address at ${escapeInvisible(pattern.domain)}`;
    case "between": return `a number from ${formatJson(low ?? "any")} to ${formatJson(high ?? "any")}`;
    case "anything": return "anything";
    default: return formatJson(pattern);
  }
}

/** Returns the patterns that match the argument `value`, narrowest first. @param {unknown} value @returns {Pattern[]} */
function suggestPatterns(value) {
  const text = typeof value === "string" ? value : "";
  const domain = text.match(/^[\w.+'-]+@([a-z\d.-]+)$/i)?.[1];
  const host = text.match(/^https?:\/\/([a-z\d.-]+)(:\d+)?([/?#]|$)/i)?.[1];
  return [
    { type: "one_of", values: Array.isArray(value) ? value : [value] },
    domain && { type: "email_domain", domain },
    host && { type: "host", host },
    typeof value === "number" && value > 0 && { type: "between", low: 0, high: value },
    { type: "anything" },
  ].filter((pattern) => typeof pattern === "object");
}

/**
 * Returns the form fields for a grant that covers `question`, and a function that submits them.
 * @param {string} owner @param {import("./question_types.js").Question} question
 */
export function createGrantFields(owner, question) {
  const patternInputs = Object.entries(question.args).map(([name, value]) => {
    const patterns = suggestPatterns(value);
    const select = h("select", {}, patterns.map((pattern) => h("option", {}, describePattern(pattern))));
    return { name, select, getPattern: () => patterns[select.selectedIndex] };
  });
  const daysInput = h("input", { type: "number", min: 1, max: 365, value: 30, required: true });
  const maxUsesInput = h("input", { type: "number", min: 1, placeholder: "No limit" });
  const fields = [
    h("p", {}, `From now on ${question.tool} runs${owner && ` for ${owner}`} without asking, even after untrusted content, when:`),
    patternInputs.map(({ name, select }) => createField(`${escapeInvisible(name)} is`, select)),
    h("div.pair", {}, createField("Days until expiry", daysInput), createField("Maximum uses", maxUsesInput)),
    h("p.muted", {}, "It covers later calls only. Other calls that already wait still need a decision each."),
  ];
  const submitGrant = () =>
    createGrant({
      tool: question.tool,
      owner,
      capabilities: question.missing,
      where: Object.fromEntries(patternInputs.map(({ name, getPattern }) => [name, getPattern()])),
      days: daysInput.valueAsNumber,
      max_uses: maxUsesInput.value ? maxUsesInput.valueAsNumber : null,
    });
  return { fields, submitGrant };
}

/** @param {GrantView} view @param {import("./session.js").Principal} principal @returns {HTMLElement} */
function createGrantCard({ grant, state, fault }, principal) {
  const errorLine = createErrorLine();
  const revokeGrant = createHandler(errorLine, async () => {
    const revokedView = await callApi("DELETE", `grants/${encodeURIComponent(grant.id)}`);
    // The card keeps its height, so that a second click cannot reach the next card's button.
    card.style.minHeight = `${card.offsetHeight}px`;
    card.tabIndex = -1;
    card.focus({ preventScroll: true });
    card.replaceChildren(...createGrantCard(revokedView, principal).childNodes);
  });
  const patternRows = Object.entries(grant.where).map(([name, pattern]) => [
    h("dt", {}, escapeInvisible(name)),
    h("dd", {}, describePattern(pattern)),
  ]);
  const card = h(
    "article.card.grant",
    { "aria-label": `Grant for ${grant.tool}` },
    h("header", {}, h("h2.tool", {}, grant.tool), createBadge(state), h("span.muted.reference", {}, grant.id)),
    patternRows.length && h("dl.args", {}, patternRows),
    h(
      "p.muted",
      {},
      `Restores ${grant.capabilities.join(" and ")}${grant.owner ? ` for ${grant.owner}` : ""}. `,
      `Used ${formatCount(grant.uses ?? 0, "time")}${grant.max_uses ? ` of ${grant.max_uses}` : ""}. `,
      grant.created_by && `Created by ${grant.created_by}. `,
      "Expires ", createTimestamp(grant.expires_at), ".",
    ),
    fault && h("p.error", {}, fault),
    !grant.revoked && isAllowed(principal, "revoke", grant.owner ?? "") && h("div.actions", {}, createButton("Revoke", revokeGrant, "danger")),
    errorLine,
  );
  return card;
}

/** @type {import("./router.js").PageRenderer} */
export async function renderGrantsPage(page, context) {
  const grantList = h("div.stack");
  const errorLine = createErrorLine();
  const showMoreButton = createButton("Show more", createHandler(errorLine, loadNextPage));
  const labelInput = h("input", { maxlength: 80, placeholder: "Work laptop" });
  /** @type {number | undefined} */
  let cursor;

  async function loadNextPage() {
    const { items, next } = await callApi("GET", "grants", { query: { before: cursor } });
    grantList.append(...items.map((/** @type {GrantView} */ view) => createGrantCard(view, context.principal)));
    cursor = next;
    showMoreButton.hidden = !cursor;
  }

  const [passkeys] = await Promise.all([callApi("GET", "passkeys"), loadNextPage()]);
  const onsubmit = createHandler(errorLine, async () => {
    await enrolPasskey(labelInput.value || "Passkey");
    await renderGrantsPage(page, context);
  });
  const canSignGrants = context.principal.permissions.grant.owners?.length !== 0;
  setChildren(
    page,
    h("h1", {}, "Grants"),
    h("p.muted", {}, "A grant lets matching calls run after untrusted content. It does not cover calls that were already waiting."),
    grantList.children.length ? grantList : createEmptyState("No grants", "Choose “Remember this” on an approval to create one."),
    showMoreButton,
    canSignGrants && h("h2.section", {}, "Your passkeys"),
    canSignGrants && h(
      "form.card",
      { onsubmit },
      passkeys.map((/** @type {{label: string, created_at: number}} */ passkey) => h("p", {}, h("strong", {}, passkey.label), h("span.muted", {}, " enrolled ", createTimestamp(passkey.created_at)))),
      h("p.muted", {}, passkeys.length ? "Adding another passkey requires one of these." : "A grant must be signed with a passkey. You have none yet."),
      h("div.inline", {}, createField("Name of the new passkey", labelInput), createSubmitButton("Enrol a passkey", passkeys.length ? "plain" : "primary")),
      errorLine,
    ),
  );
}
