// Form fields that are built from a JSON Schema. A value that fits no field is edited as JSON.

import { createField, escapeInvisible, formatJson, h } from "./dom.js";
import { isJsonObject, parseTypedJson } from "./json_input.js";

/** @typedef {Record<string, any>} Schema */

/**
 * `getValue` returns undefined for a value that is left out, and throws an error to show if the
 * input is invalid.
 * @typedef {{node: HTMLElement, getValue: () => any}} Editor
 */

/**
 * @typedef {object} Field
 * @property {string} label
 * @property {unknown} schema
 * @property {unknown} value The initial value, or undefined if there is none.
 * @property {boolean} isRequired
 */

const NUMBER_PATTERN = /^-?(0|[1-9]\d*)(\.\d+)?(e[+-]?\d+)?$/i;
const MAX_DEPTH = 4;

/**
 * Returns `schema` with its reference resolved and without its null alternative.
 * @param {unknown} schema @param {Schema} root @returns {Schema & {isNullable: boolean}}
 */
function resolveSchema(schema, root) {
  if (!isJsonObject(schema)) return { isNullable: false };
  const union = schema.anyOf ?? schema.oneOf ?? [schema.type].flat().map((type) => ({ type }));
  const alternatives = union.filter((/** @type {Schema} */ item) => item.type !== "null");
  const merged = { ...schema, type: undefined, ...(alternatives.length === 1 && alternatives[0]) };
  const definition = root.$defs?.[String(merged.$ref).replace("#/$defs/", "")];
  return { ...definition, ...merged, type: merged.type ?? definition?.type, isNullable: alternatives.length < union.length };
}

/**
 * Returns a control for `value` and the function that parses its text.
 * @param {Schema} schema @param {Field} field
 * @returns {[HTMLInputElement | HTMLSelectElement | HTMLTextAreaElement, (text: string) => unknown]}
 */
function createControl(schema, { label, value }) {
  const isEmpty = value === undefined || value === null;
  const choices = schema.type === "boolean" ? [true, false] : schema.enum;
  if (Array.isArray(choices) && (isEmpty || choices.includes(value))) {
    const options = choices.map((choice, index) =>
      h("option", { value: index, selected: choice === value }, typeof choice === "string" ? escapeInvisible(choice) : formatJson(choice)),
    );
    return [h("select", {}, isEmpty && h("option", { value: "" }), options), (text) => choices[Number(text)]];
  }
  // This is the schema of a Decimal. Its value stays text, so that it keeps every digit.
  const isDecimal = String(schema.anyOf?.map((/** @type {Schema} */ item) => item.type)).replace(",null", "") === "number,string";
  if (isDecimal && typeof value === "string" && NUMBER_PATTERN.test(value)) {
    const parseDecimal = (/** @type {string} */ typed) => {
      if (NUMBER_PATTERN.test(typed.trim())) return typed.trim();
      throw new Error(`${label}: enter a number such as 12.50, without separators or a unit.`);
    };
    return [h("input", { value, autocomplete: "off" }), parseDecimal];
  }
  const text = isEmpty ? "" : formatJson(value, 2);
  if (["integer", "number"].includes(schema.type) && (isEmpty || NUMBER_PATTERN.test(text))) {
    // A number input would round large integers, and change its value on a scroll.
    const parseNumber = (/** @type {string} */ typed) => {
      if (NUMBER_PATTERN.test(typed.trim())) return parseTypedJson(typed, label);
      throw new Error(`${label}: enter a number such as ${schema.type === "integer" ? "1250" : "12.5"}, without separators or a unit.`);
    };
    return [h("input", { value: text, inputmode: schema.type === "integer" && schema.minimum >= 0 && "numeric", autocomplete: "off" }), parseNumber];
  }
  // A text control would hide invisible characters and change line endings, which JSON spells out.
  if (schema.type === "string" && (isEmpty || (typeof value === "string" && value === escapeInvisible(value)))) {
    const string = isEmpty ? "" : String(value);
    const isLong = string.length > 60 || string.includes("\n");
    return [isLong ? h("textarea", {}, string) : h("input", { value: string, autocomplete: "off" }), (typed) => typed];
  }
  return [h("textarea.code", { spellcheck: "false", placeholder: "JSON" }, text), (typed) => parseTypedJson(typed, label)];
}

/** @param {Schema} schema @param {Field} field @returns {Editor} */
function createScalarEditor(schema, field) {
  const { label, value, isRequired } = field;
  const [control, parseText] = createControl(schema, field);
  const initialText = control.value;
  const nullCheckbox = h("input", { type: "checkbox", checked: value === null });
  control.addEventListener("input", () => (nullCheckbox.checked = false));
  const node = h(
    "div.schema-field",
    {},
    createField(label, control),
    typeof schema.description === "string" && h("p.muted", {}, escapeInvisible(schema.description)),
    (schema.isNullable || value === null) && h("label.checkbox", {}, nullCheckbox, `No ${label} (null)`),
  );
  function getValue() {
    if (nullCheckbox.checked) return null;
    if (control.value === initialText && value != null) return value;
    if (control.value.trim() || (value !== undefined && control.localName !== "select" && schema.type === "string")) return parseText(control.value);
    if (isRequired) throw new Error(`${label}: enter a value.`);
    return undefined;
  }
  return { node, getValue };
}

/**
 * @param {Schema} schema @param {Record<string, unknown>} value @param {Schema} root @param {number} depth
 * @returns {Editor}
 */
function createObjectEditor(schema, value, root, depth) {
  const values = new Map(Object.entries(value));
  const schemas = new Map(Object.entries(schema.properties));
  const editors = [...new Set([...values.keys(), ...schemas.keys()])].map((name) => {
    const field = { label: escapeInvisible(name), schema: schemas.get(name), value: values.get(name), isRequired: schema.required?.includes(name) };
    return { name, ...createValueEditor(field, root, depth + 1) };
  });
  const getValue = () => Object.fromEntries(editors.map((editor) => [editor.name, editor.getValue()]).filter(([, item]) => item !== undefined));
  return { node: h("div.stack", {}, editors.map((editor) => editor.node)), getValue };
}

/**
 * Returns the fields that edit `field.value`. A value that is not edited is returned unchanged.
 * @param {Field} field @param {Schema} [root] The schema that holds the definitions. @returns {Editor}
 */
export function createValueEditor(field, root = isJsonObject(field.schema) ? field.schema : {}, depth = 0) {
  const schema = resolveSchema(field.schema, root);
  const value = field.value === undefined && field.isRequired ? {} : field.value;
  if (!(isJsonObject(schema.properties) && isJsonObject(value) && depth < MAX_DEPTH)) return createScalarEditor(schema, field);
  const editor = createObjectEditor(schema, value, root, depth);
  return depth ? { ...editor, node: h("fieldset", {}, h("legend", {}, field.label), editor.node) } : editor;
}
