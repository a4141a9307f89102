// The card on which a person decides an approval or an unknown outcome, or ends a deferred call's wait.

import { ApiError, callConversationApi, sleep } from "./api.js";
import { CardFrame } from "./card_frame.js";
import { DECISION_FORMS, restoreInput, serializeInput, setReadOnly } from "./decision_forms.js";
import { createButton, createSubmitButton, getErrorMessage, h, setChildren } from "./dom.js";
import { createContext, createDetails, createHeading, createOutcome, getQuestionKind, getStatusBadge } from "./question_details.js";
import { isAllowed } from "./session.js";

/** @import { ConversationReference } from "./api.js" */
/** @import { Arguments, Question, QuestionView } from "./question_types.js" */
/** @typedef {keyof typeof DECISION_FORMS} FormName */

/**
 * @typedef {object} CardOptions
 * @property {import("./session.js").Principal} principal
 * @property {AbortSignal} signal
 * @property {boolean} [hasLink] Whether the card links to its conversation.
 * @property {() => unknown} [onDecided] Called after the user's decision was recorded or refused.
 */

// After the user's own decision, its outcome is loaded sooner than the next poll would.
const OUTCOME_DELAYS_MS = [150, 300, 600];

/** @param {ConversationReference} conversation @param {Question} question @param {AbortSignal} signal @returns {Promise<QuestionView>} */
const loadView = (conversation, question, signal) => callConversationApi(conversation, "GET", "/question", { query: { question_id: question.id }, signal });

/** @param {unknown} error @returns {error is ApiError} */
const isPermanentError = (error) => error instanceof ApiError && !error.isTransient && error.status !== 401;

class DecisionCard {
  #conversation;
  #view;
  #options;
  #draftKey;
  #refreshCount = 0;
  #appliedRefreshId = 0;
  /** The forms that were opened, which keep their input. @type {Map<FormName, {node: HTMLFormElement, initialInput: string}>} */
  #forms = new Map();
  /** @type {FormName | undefined} */
  #openFormName;
  /** @type {"none" | "recorded" | "refused"} */
  #ownDecision = "none";
  #isUnavailable = false;

  /** @param {ConversationReference} conversation @param {QuestionView} view @param {CardOptions} options */
  constructor(conversation, view, options) {
    this.#conversation = conversation;
    this.#view = view;
    this.#options = options;
    this.#draftKey = `turnkeep decision ${JSON.stringify([options.principal.name, conversation.owner, conversation.id, view.question.id])}`;
    this.frame = new CardFrame(view.question.tool, view.asked_at, options.hasLink ? { ...conversation, title: view.title } : undefined);
    this.#restoreDraft();
    this.#renderDetails();
    this.#renderFooter();
  }

  get isOpen() {
    return this.#view.is_open && !this.#isUnavailable;
  }

  get isFinal() {
    return this.#isUnavailable || !["pending", "running", "asked_again"].includes(this.#view.progress?.status ?? "pending");
  }

  get hasNotice() {
    return this.#ownDecision === "refused" || Boolean(this.#findUnsentForm());
  }

  async refresh() {
    const refreshId = ++this.#refreshCount;
    let view;
    try {
      view = await loadView(this.#conversation, this.#view.question, this.#options.signal);
    } catch (error) {
      if (!isPermanentError(error)) throw error;
      this.#isUnavailable = true;
      this.frame.lockHeight();
      this.frame.setFooter(h("p.error", {}, error.message), this.#showUnsentForm());
      return;
    }
    const previousView = this.#view;
    if (refreshId < this.#appliedRefreshId) return;
    this.#appliedRefreshId = refreshId;
    if (JSON.stringify(view) === JSON.stringify(previousView)) return;
    this.#view = view;
    this.frame.lockHeight();
    this.#renderDetails();
    // A colleague's vote leaves the buttons, and the form that is being filled in, untouched.
    if (!view.is_open || String(view.actions) !== String(previousView.actions)) this.#renderFooter();
  }

  #renderDetails() {
    const { node, heading, body, context } = this.frame;
    node.dataset.variant = getStatusBadge(this.#view)[1];
    node.classList.toggle("closed", !this.#view.is_open);
    setChildren(heading, createHeading(this.#view));
    setChildren(body, createDetails(this.#view));
    setChildren(context, createContext(this.#view));
  }

  #renderFooter() {
    const { progress, actions, restriction } = this.#view;
    const form = this.#openFormName && this.#forms.get(this.#openFormName)?.node;
    if (progress) this.#renderOutcome(progress);
    else if (form && actions.length) {
      setReadOnly(form, false);
      this.frame.setFooter(form);
    } else this.frame.setFooter(h("div.actions", {}, this.#createButtons(), restriction && h("p.muted", {}, restriction)), !actions.length && this.#showUnsentForm());
  }

  /** @param {import("./question_types.js").CallProgress} progress */
  #renderOutcome(progress) {
    const { footer, errorLine } = this.frame;
    const unsentForm = this.#showUnsentForm();
    const notice = this.#ownDecision === "refused" ? "Your decision was not recorded." : unsentForm ? "Your input below was not sent." : "";
    const outcome = createOutcome(this.#view, progress, notice);
    errorLine.textContent = "";
    if (unsentForm?.isConnected) {
      // The form is not moved, so that it keeps the focus and the selection.
      footer.querySelector(".outcome")?.remove();
      footer.prepend(outcome);
    } else this.frame.setFooter(outcome, unsentForm);
  }

  /** Returns a form with input that was not sent, preferably the open one. */
  #findUnsentForm() {
    if (this.#ownDecision === "recorded") return undefined;
    const forms = [this.#openFormName && this.#forms.get(this.#openFormName), ...this.#forms.values()];
    return forms.find((form) => form && serializeInput(form.node) !== form.initialInput)?.node;
  }

  #showUnsentForm() {
    const form = this.#findUnsentForm();
    if (form) setReadOnly(form, true);
    return form;
  }

  #createButtons() {
    const { question, actions, is_blocking } = this.#view;
    /** @param {string} label @param {object} decision @param {import("./dom.js").ButtonVariant} [variant] */
    const createDecisionButton = (label, decision, variant) => createButton(label, this.frame.createActionHandler(() => this.#submitDecision(decision)), variant);
    /** @param {string} label @param {FormName} name @param {import("./dom.js").ButtonVariant} [variant] */
    const createFormButton = (label, name, variant) => {
      const button = createButton(label, () => this.#openForm(name), variant);
      button.dataset.form = name;
      return button;
    };
    const kind = getQuestionKind(question);
    const isVouchable = Boolean(question.taint?.length) && (question.approval_count ?? 1) === 1;
    // A grant only restores capabilities that taint revoked, so it answers no other cause.
    const isGrantable = isVouchable && String(question.causes) === "capability" && isAllowed(this.#options.principal, "grant", this.#conversation.owner);
    return [
      actions.includes("approve") && createDecisionButton("Approve", { type: "approve" }, "primary"),
      actions.includes("edit") && createFormButton("Edit", this.#view.parameters?.properties ? "edit" : "editJson"),
      actions.includes("deny") && createFormButton("Deny", "deny", "danger"),
      actions.includes("approve") && isGrantable && createFormButton("Remember this", "grant"),
      actions.includes("approve") && isVouchable && createFormButton("Vouch for a source", "vouch"),
      actions.includes("settle") && createFormButton("Say what happened", "settle", "primary"),
      actions.includes("retry") && createDecisionButton(is_blocking ? "Run it again" : "Allow it to run again", { type: "retry" }, "danger"),
      actions.includes("resolve") && [
        kind === "prompt" && createFormButton("Answer", "resolve", "primary"),
        kind === "prompt" && createDecisionButton("Decline", { type: "fail", message: "The user declined to answer." }),
        kind === "result" && createFormButton("Supply the result", "resolve"),
        kind === "result" && createFormButton("Report a failure", "fail", "danger"),
        kind === "timer" && createDecisionButton("End the wait", { type: "resolve", result: "A person ended the wait early." }),
      ],
    ];
  }

  /** @param {FormName} name @param {Arguments} args */
  #createForm(name, args) {
    /** @type {import("./decision_forms.js").DecisionForm} */
    const { fields, submitLabel, variant, buildDecision, getArguments } = DECISION_FORMS[name]({ view: this.#view, owner: this.#conversation.owner, args });
    const node = h(
      "form.stack",
      {
        onsubmit: this.frame.createActionHandler(async () => this.isOpen && this.#submitDecision(await buildDecision())),
        oninput: () => this.#saveDraft(),
        onkeydown: (event) => event.key === "Escape" && !event.isComposing && this.isOpen && this.#closeForm(),
      },
      fields,
      h(
        "div.actions",
        {},
        createSubmitButton(submitLabel, variant),
        createButton("Back", () => this.#closeForm()),
        getArguments && createButton("Edit as JSON", this.frame.createActionHandler(() => this.#openForm("editJson", getArguments())), "quiet"),
      ),
    );
    this.#forms.set(name, { node, initialInput: serializeInput(node) });
    return node;
  }

  /** Opens the form `name`. It starts from `args`, unless it already has input. @param {FormName} name */
  #openForm(name, args = this.#view.question.args) {
    const existing = this.#forms.get(name);
    const form = existing && serializeInput(existing.node) !== existing.initialInput ? existing.node : this.#createForm(name, args);
    this.#setOpenForm(name);
    /** @type {HTMLElement | null} */ (form.querySelector("input, select, textarea, button"))?.focus();
  }

  #closeForm() {
    const name = this.#openFormName;
    this.#setOpenForm(undefined);
    const selector = `[data-form="${name}"], [data-form="${name === "editJson" ? "edit" : name}"]`;
    /** @type {HTMLElement | null} */ (this.frame.footer.querySelector(selector))?.focus();
  }

  /** @param {FormName | undefined} name */
  #setOpenForm(name) {
    this.#openFormName = name;
    this.frame.errorLine.textContent = "";
    this.frame.releaseHeight();
    this.#renderFooter();
    this.#saveDraft();
  }

  /** Stores the forms' input, so that it survives a visit to the conversation and a reload. */
  #saveDraft() {
    const inputs = [...this.#forms].map(([name, { node }]) => [name, serializeInput(node)]);
    sessionStorage.setItem(this.#draftKey, JSON.stringify({ openFormName: this.#openFormName, inputs }));
  }

  #restoreDraft() {
    const { openFormName, inputs = [] } = JSON.parse(sessionStorage.getItem(this.#draftKey) ?? "{}");
    for (const [name, input] of inputs) restoreInput(this.#createForm(name, this.#view.question.args), input);
    this.#openFormName = openFormName;
  }

  /** @param {object} decision */
  async #submitDecision(decision) {
    try {
      await callConversationApi(this.#conversation, "POST", "/decisions", { body: { id: this.#view.question.id, ...decision } });
    } catch (error) {
      return this.#reportFailure(error);
    }
    this.#ownDecision = "recorded";
    sessionStorage.removeItem(this.#draftKey);
    await this.refresh().catch(() => {
      this.frame.lockHeight();
      this.frame.setFooter(h("p", {}, "Your decision was recorded."));
    });
    if (this.isOpen) this.#resetAfterVote();
    else this.#renderFooter();
    this.#options.onDecided?.();
    this.#followOutcome();
  }

  #resetAfterVote() {
    this.#ownDecision = "none";
    this.#forms.clear();
    this.#openFormName = undefined;
  }

  /** Shows the decision that won if the question has closed, and otherwise throws an error to show. @param {unknown} error */
  async #reportFailure(error) {
    const isRefused = isPermanentError(error);
    await this.refresh().catch(() => {});
    if (this.isOpen) {
      const mayBeRecorded = error instanceof ApiError && error.isTransient;
      throw new Error(`${getErrorMessage(error)}${mayBeRecorded ? " Your decision may have been recorded. Sending it again is safe." : ""}`);
    }
    if (this.#isUnavailable) return;
    const isOwn = this.#view.decisions.at(-1)?.by === this.#options.principal.name;
    this.#ownDecision = isRefused || !isOwn ? "refused" : "recorded";
    this.#renderFooter();
    this.#options.onDecided?.();
    this.#followOutcome();
  }

  async #followOutcome() {
    for (const delay of OUTCOME_DELAYS_MS) {
      await sleep(delay);
      // The list's next poll repeats a request that fails.
      if (!this.isOpen && !this.isFinal) await this.refresh().catch(() => {});
    }
  }
}

/**
 * Returns the list entry for `question`. Its card only reports the error if it cannot be loaded.
 * @param {ConversationReference & {updated_at?: number}} summary @param {Question} question @param {CardOptions} options
 * @returns {import("./card_list.js").Entry}
 */
export function buildQuestionEntry({ id, owner, updated_at = Date.now() / 1000 }, question, options) {
  const conversation = { id, owner };
  async function createCard() {
    try {
      return new DecisionCard(conversation, await loadView(conversation, question, options.signal), options);
    } catch (error) {
      if (!isPermanentError(error)) throw error;
      const frame = new CardFrame(question.tool, updated_at, { ...conversation, title: "" });
      setChildren(frame.heading, h("h2.tool", {}, question.tool));
      setChildren(frame.body, h("p.error", {}, error.message));
      return { frame, isOpen: true, isFinal: true, refresh: async () => {} };
    }
  }
  return { key: JSON.stringify([owner, id, question.id]), version: question.approved_by?.length, createCard };
}
