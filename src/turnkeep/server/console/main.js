// The console's entry point: it signs the user in, and renders the page that the URL names.

import { ApiError, callApi } from "./api.js";
import { renderConversationPage } from "./conversation.js";
import { renderConversationListPage } from "./conversation_list.js";
import { createButton, getElement, getErrorMessage, h, setChildren, showBanner } from "./dom.js";
import { renderGrantsPage } from "./grants.js";
import { renderInboxPage, watchInboxCount } from "./inbox.js";
import { activateRoute, buildLink, getHistoryState, saveHistoryState } from "./router.js";
import { clearSession, getToken, sessionEvents, TOKEN_STORAGE_KEY } from "./session.js";
import { createSignInForm, signIn } from "./sign_in.js";

/** @type {Record<string, import("./router.js").PageRenderer>} */
const PAGE_RENDERERS = {
  inbox: renderInboxPage,
  conversations: renderConversationListPage,
  conversation: renderConversationPage,
  grants: renderGrantsPage,
};
const main = getElement("main");
// Aborted on navigation, which stops the previous page's polling and streaming.
let pageController = new AbortController();
/** The principal that the current page was rendered for, as JSON. */
let renderedPrincipal = "";
/** @type {HTMLFormElement | undefined} */
let signInForm;
/** The sign-in of a "#token=" link, which resolves to an error's message or "". @type {Promise<string> | undefined} */
let linkSignIn;

/**
 * Hides the page behind the sign-in form. The page keeps its typed text for the same principal.
 * @param {string} errorMessage
 */
function showSignInForm(errorMessage) {
  signInForm?.remove();
  signInForm = createSignInForm(errorMessage, resumeSession);
  document.body.classList.add("signed-out");
  showBanner("");
  main.append(signInForm);
  signInForm.querySelector("input")?.focus();
}

function removeSignInForm() {
  signInForm?.remove();
  signInForm = undefined;
  document.body.classList.remove("signed-out");
}

/** Continues after the token has changed, with the same page if the principal is the same. */
async function resumeSession() {
  const principal = await callApi("GET", "me").catch(() => null);
  if (JSON.stringify(principal) !== renderedPrincipal) return renderCurrentPage();
  removeSignInForm();
  scrollTo(0, getHistoryState().scrollY ?? 0);
  sessionEvents.dispatchEvent(new Event("signedin"));
}

function signOut() {
  clearSession();
  location.reload();
}

async function renderCurrentPage() {
  pageController.abort();
  pageController = new AbortController();
  const { signal } = pageController;
  const page = h("div.page");
  renderedPrincipal = "";
  removeSignInForm();
  showBanner("");
  setChildren(main, page);
  main.focus({ preventScroll: true });
  // The token is passed in the fragment, which browsers never send to a server. It is removed from
  // the address bar immediately.
  if (location.hash.startsWith("#token=")) {
    const token = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("token") ?? "";
    history.replaceState(null, "", "#inbox");
    linkSignIn = signIn(token.trim()).then(() => "", getErrorMessage);
  }
  // A page that is opened meanwhile also waits, so that it is not rendered for the previous token.
  const signInError = await linkSignIn;
  if (signal.aborted) return;
  linkSignIn = undefined;
  if (signInError) return showSignInForm(signInError);
  const route = activateRoute();
  const pageName = Object.hasOwn(PAGE_RENDERERS, route.pageName) ? route.pageName : "inbox";
  const savedScrollY = getHistoryState().scrollY;
  page.dataset.page = pageName;
  for (const link of getElement("nav").querySelectorAll("a")) {
    link.ariaCurrent = link.hash.startsWith(`#${pageName}`) ? "page" : null;
  }
  try {
    const principal = await callApi("GET", "me", { signal });
    const accountName = h("span.muted", {}, `${principal.name} · ${principal.agent}`);
    setChildren(getElement("#account"), accountName, getToken() && createButton("Sign out", signOut, "quiet"));
    if (pageName !== "inbox") watchInboxCount(signal);
    await PAGE_RENDERERS[pageName](page, { query: route.query, principal, signal });
    if (signal.aborted) return;
    renderedPrincipal = JSON.stringify(principal);
    if (savedScrollY) scrollTo(0, savedScrollY);
  } catch (error) {
    if (signal.aborted || (error instanceof ApiError && error.status === 401)) return;
    const errorLine = h("p.error", { role: "alert" }, getErrorMessage(error));
    const missingId = error instanceof ApiError && error.code === "not_found" && route.query.get("id");
    const searchLink = missingId && h("a", { href: buildLink("conversations", { search: missingId }) }, "Search for this id");
    setChildren(page, h("div.empty", {}, errorLine, searchLink, createButton("Try again", renderCurrentPage)));
  }
}

function saveScrollPosition() {
  if (renderedPrincipal && !signInForm) saveHistoryState({ scrollY });
}

history.scrollRestoration = "manual";
addEventListener("scrollend", saveScrollPosition);
addEventListener("click", saveScrollPosition, { capture: true });
addEventListener("hashchange", renderCurrentPage);
// Another tab has signed out, or signed in with another token.
addEventListener("storage", ({ key, newValue }) => key === TOKEN_STORAGE_KEY && (newValue ? resumeSession() : signOut()));
sessionEvents.addEventListener("unauthenticated", () => {
  if (!signInForm) showSignInForm(getToken() && "Your token has expired or was revoked. Sign in again to continue.");
});
renderCurrentPage();
