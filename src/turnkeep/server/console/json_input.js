// Parses JSON that a person has typed.

// A string with the colon that makes it a key, or a brace.
const TOKEN_PATTERN = /("(?:[^"\\]|\\.)*")(\s*:)?|[{}]/g;

/** Returns the first key that occurs twice in one object of the valid JSON `text`. @param {string} text */
function findDuplicateKey(text) {
  /** @type {Set<string>[]} */
  const keysByDepth = [];
  for (const [token, quotedKey, colon] of text.matchAll(TOKEN_PATTERN)) {
    if (token === "{") keysByDepth.push(new Set());
    else if (token === "}") keysByDepth.pop();
    else if (colon) {
      const key = JSON.parse(quotedKey);
      if (keysByDepth.at(-1)?.has(key)) return quotedKey;
      keysByDepth.at(-1)?.add(key);
    }
  }
  return undefined;
}

/**
 * Returns the value in `text`, with each number exactly as typed. Throws an error that names `label`
 * if `text` is not valid JSON, or has a duplicate key.
 * @param {string} text @param {string} label @returns {any}
 */
export function parseTypedJson(text, label) {
  let value;
  try {
    value = JSON.parse(text, (_key, item, /** @type {{source?: string}} */ { source = "" } = {}) =>
      typeof item === "number" && source && source !== String(item) ? JSON.rawJSON(source) : item,
    );
  } catch (error) {
    const line = String(error).match(/\(line (\d+)/)?.[1];
    throw new Error(`${label}: this is not valid JSON. Check the quotes, commas and brackets${line ? ` near line ${line}` : ""}.`, { cause: error });
  }
  const duplicateKey = findDuplicateKey(text);
  if (duplicateKey) throw new Error(`${label}: the key ${duplicateKey} occurs twice. Keep one.`);
  return value;
}

/** @param {unknown} value @returns {value is Record<string, any>} */
export const isJsonObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value) && !JSON.isRawJSON(value);
