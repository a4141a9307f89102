// The sign-in form.

import { ApiError, callApi } from "./api.js";
import { createErrorLine, createField, createHandler, createSubmitButton, h } from "./dom.js";
import { isValidToken, storeToken } from "./session.js";

const INVALID_TOKEN_MESSAGE = "The service does not accept this token. Check that you copied all of it, and nothing else.";

/**
 * Stores `token` if the service accepts it, and otherwise throws an error to show.
 * @param {string} token
 */
export async function signIn(token) {
  if (!isValidToken(token)) throw new Error(INVALID_TOKEN_MESSAGE);
  try {
    await callApi("GET", "me", { token });
  } catch (error) {
    throw error instanceof ApiError && error.status === 401 ? new Error(INVALID_TOKEN_MESSAGE) : error;
  }
  storeToken(token);
}

/** @param {string} errorMessage The reason that the form is shown, if any. @param {() => unknown} onSignedIn */
export function createSignInForm(errorMessage, onSignedIn) {
  const tokenInput = h("input", { type: "password", required: true, autocomplete: "current-password" });
  const errorLine = createErrorLine();
  errorLine.textContent = errorMessage;
  const onsubmit = createHandler(errorLine, () => signIn(tokenInput.value.trim()).then(onSignedIn));
  const hint = "Use the token that you were given, or the service's TURNKEEP_TOKEN. Without one, the service prints a link at each start.";
  return h(
    "form.card.sign-in",
    { onsubmit },
    h("h1", {}, "Sign in"),
    h("p.muted", {}, hint),
    createField("Token", tokenInput),
    createSubmitButton("Sign in"),
    errorLine,
  );
}
