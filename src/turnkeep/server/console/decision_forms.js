// The forms of a decision card. Each one builds the body of a request to /decisions.

import { createField, escapeInvisible, formatJson, h } from "./dom.js";
import { createGrantFields } from "./grants.js";
import { isJsonObject, parseTypedJson } from "./json_input.js";
import { createValueEditor } from "./value_editor.js";

/** @import { Arguments, QuestionView } from "./question_types.js" */

/**
 * @typedef {object} DecisionForm
 * @property {import("./dom.js").Child} fields
 * @property {string} submitLabel
 * @property {import("./dom.js").ButtonVariant} [variant]
 * @property {() => object | Promise<object>} buildDecision Throws an error to show if the input is invalid.
 * @property {() => Arguments} [getArguments] The arguments to continue editing as JSON.
 */

/** @typedef {{view: QuestionView, owner: string, args: Arguments}} FormContext */

/** @param {unknown} args @param {QuestionView} view */
function buildEditedApproval(args, view) {
  if (!isJsonObject(args)) throw new Error("The arguments must be a JSON object.");
  if (formatJson(args) === formatJson(view.question.args)) throw new Error("Nothing is changed. To approve the call as it is, go back.");
  return { type: "approve", args };
}

/** Returns a text field, and a function that rejects blank text. @param {string} label */
function createRequiredText(label) {
  const input = h("input", { autocomplete: "off" });
  function getText() {
    if (!input.value.trim()) throw new Error("Enter some text.");
    return input.value;
  }
  return { fields: createField(label, input), getText };
}

/** @satisfies {Record<string, (context: FormContext) => DecisionForm>} */
export const DECISION_FORMS = {
  edit({ view, args }) {
    const { node, getValue } = createValueEditor({ label: "Arguments", schema: view.parameters, value: args, isRequired: true });
    const fields = [node, view.question.approved_by?.length && h("p.muted", {}, "An edit voids the approvals so far.")];
    return { fields, submitLabel: "Approve with these arguments", buildDecision: () => buildEditedApproval(getValue(), view), getArguments: getValue };
  },

  editJson({ view, args }) {
    const input = h("textarea.code", { spellcheck: "false" }, formatJson(args, 2));
    const buildDecision = () => buildEditedApproval(parseTypedJson(input.value, "Arguments"), view);
    return { fields: createField("Arguments, as JSON", input), submitLabel: "Approve with these arguments", buildDecision };
  },

  deny() {
    const input = h("input", { autocomplete: "off" });
    const fields = createField("Reason, which the model and the user can read (optional)", input);
    return { fields, submitLabel: "Deny the call", variant: "danger", buildDecision: () => ({ type: "deny", reason: input.value.trim() }) };
  },

  grant({ view, owner }) {
    const { fields, submitGrant } = createGrantFields(owner, view.question);
    // If only the approval fails, a retry must not create a second grant.
    let isGrantCreated = false;
    async function buildDecision() {
      if (!isGrantCreated) await submitGrant();
      isGrantCreated = true;
      return { type: "approve" };
    }
    return { fields, submitLabel: "Sign with passkey and approve", buildDecision };
  },

  vouch({ view }) {
    const sources = view.question.taint ?? [];
    const checkboxes = sources.map(() => h("input", { type: "checkbox" }));
    const fields = [
      h("p", {}, "Read a source in the conversation first. Once you vouch for it, its content causes no more questions there."),
      sources.map((source, index) => h("label.checkbox", {}, checkboxes[index], escapeInvisible(source))),
    ];
    function buildDecision() {
      const vouch_for = sources.filter((_, index) => checkboxes[index].checked);
      if (!vouch_for.length) throw new Error("Select a source.");
      return { type: "approve", vouch_for };
    }
    return { fields, submitLabel: "Vouch and approve", buildDecision };
  },

  settle() {
    const { fields, getText } = createRequiredText("What happened, which the model reads");
    return { fields, submitLabel: "Settle", buildDecision: () => ({ type: "settle", result: getText() }) };
  },

  resolve({ view }) {
    const { prompt, schema } = view.question;
    const label = prompt ? "Your answer" : "Result, which the model reads";
    const { node, getValue } = createValueEditor({ label, schema: schema ?? { type: "string" }, value: undefined, isRequired: true });
    const fields = [node, node.querySelector(".code") && h("p.muted", {}, `It must match the JSON Schema ${formatJson(schema)}`)];
    return { fields, submitLabel: prompt ? "Send the answer" : "Send the result", buildDecision: () => ({ type: "resolve", result: getValue() }) };
  },

  fail() {
    const { fields, getText } = createRequiredText("Error, which the model reads");
    return { fields, submitLabel: "It failed and had no effect", variant: "danger", buildDecision: () => ({ type: "fail", message: getText() }) };
  },
};

/** @param {HTMLFormElement} form */
const listControls = (form) => /** @type {HTMLInputElement[]} */ ([...form.querySelectorAll("input, select, textarea")]);

/** Returns the input in `form` as JSON. @param {HTMLFormElement} form */
export const serializeInput = (form) => JSON.stringify(listControls(form).map(({ value, checked }) => ({ value, checked })));

/** @param {HTMLFormElement} form @param {string} input The result of `serializeInput`. */
export function restoreInput(form, input) {
  const states = JSON.parse(input);
  for (const [index, control] of listControls(form).entries()) Object.assign(control, states[index]);
}

/** Prevents changes to `form`, and keeps its text selectable. @param {HTMLFormElement} form @param {boolean} isReadOnly */
export function setReadOnly(form, isReadOnly) {
  for (const control of listControls(form)) {
    control[control.matches("select, [type=checkbox]") ? "disabled" : "readOnly"] = isReadOnly;
  }
  form.classList.toggle("read-only", isReadOnly);
}
