// The WebAuthn ceremonies that enrol a passkey and sign a grant.

import { callApi } from "./api.js";

// WebAuthn does not accept an IP address as the relying party.
function checkPasskeySupport() {
  if (!window.PublicKeyCredential?.parseRequestOptionsFromJSON || /^[\d.]+$|:/.test(location.hostname)) {
    throw new Error("Passkeys require a current browser, and the console must be opened at localhost or at an HTTPS host name.");
  }
}

/** Returns the JSON of the credential that `ceremony` yields. @param {Promise<Credential | null>} ceremony */
async function completeCeremony(ceremony) {
  try {
    return /** @type {PublicKeyCredential} */ (await ceremony).toJSON();
  } catch (error) {
    const isDuplicate = error instanceof DOMException && error.name === "InvalidStateError";
    const message = isDuplicate ? "This passkey is already enrolled." : "No passkey was used. Try again, or enrol one on the Grants page.";
    throw new Error(message, { cause: error });
  }
}

/** @param {PublicKeyCredentialRequestOptionsJSON} options */
const getAssertion = (options) => completeCeremony(navigator.credentials.get({ publicKey: PublicKeyCredential.parseRequestOptionsFromJSON(options) }));

/** Creates and enrols a passkey. If the user already has passkeys, one of them must sign its consent. @param {string} label */
export async function enrolPasskey(label) {
  checkPasskeySupport();
  const { options, expires_at } = await callApi("POST", "passkeys/options");
  const publicKey = PublicKeyCredential.parseCreationOptionsFromJSON(options);
  const credential = await completeCeremony(navigator.credentials.create({ publicKey }));
  /** @type {Record<string, unknown>} */
  const body = { label, credential, expires_at };
  if (options.excludeCredentials.length) {
    body.assertion = await getAssertion((await callApi("POST", "passkeys/consent", { body })).options);
  }
  await callApi("POST", "passkeys", { body });
}

/** Requests a draft for `grantRequest`, signs its terms with a passkey, and stores the grant. @param {object} grantRequest */
export async function createGrant(grantRequest) {
  checkPasskeySupport();
  const { terms, options } = await callApi("POST", "grants/drafts", { body: grantRequest });
  await callApi("POST", "grants", { body: { terms, assertion: await getAssertion(options) } });
}
