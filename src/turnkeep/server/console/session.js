// The bearer token, and what the signed-in principal may do.

/**
 * "inspect" is reading internals: instructions, tracebacks, reviews and withheld responses.
 * @typedef {"read" | "inspect" | "decide" | "deliver" | "grant" | "revoke" | "send" | "administer"} Action
 */

/**
 * The response of `GET /me`.
 * @typedef {object} Principal
 * @property {string} name
 * @property {string} owner
 * @property {string[]} roles
 * @property {string} agent
 * @property {Record<Action, {owners: string[] | null, excluded_owners: string[]}>} permissions
 */

// The tabs of one console share the token. The path separates consoles that share an origin.
export const TOKEN_STORAGE_KEY = `turnkeep token ${location.pathname}`;

/** Dispatches "unauthenticated" when the service rejects the token, and "signedin" after a sign-in. */
export const sessionEvents = new EventTarget();

/** Returns whether `token` can be sent in an HTTP header. @param {string} token */
export const isValidToken = (token) => /^[\x20-\x7e]+$/.test(token);

export function getToken() {
  const token = localStorage.getItem(TOKEN_STORAGE_KEY) ?? "";
  return isValidToken(token) ? token : "";
}

/** @param {string} token */
export const storeToken = (token) => localStorage.setItem(TOKEN_STORAGE_KEY, token);

/** Deletes the token, and the unsent text that pages keep in `sessionStorage`. */
export function clearSession() {
  localStorage.removeItem(TOKEN_STORAGE_KEY);
  for (const key of Object.keys(sessionStorage)) {
    if (key.startsWith("turnkeep ")) sessionStorage.removeItem(key);
  }
}

/**
 * Returns whether the service lets `principal` perform `action` on the data of `owner`. A page
 * offers no control for an action that is not allowed.
 * @param {Principal} principal @param {Action} action @param {string} owner
 */
export function isAllowed(principal, action, owner) {
  const { owners, excluded_owners } = principal.permissions[action];
  return (owners?.includes(owner) ?? true) && !excluded_owners.includes(owner);
}
