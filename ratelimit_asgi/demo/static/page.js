// DOM and request utilities that the page's sections share.

export const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

export const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

/** Return a new element. Strings in `children` become text nodes, never markup. */
export function createElement(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

/** Return the icon for `outcome`. Each has its own shape, so colour is never the only signal. */
export const createMark = (outcome = "") => createElement("i", `mark ${outcome}`);

/** Set the text only if it differs, because a screen reader announces each write to a live region. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Unlike `disabled`, this keeps keyboard focus on `button`. Its handler must check the lock. */
export function setLocked(button, locked) {
  button.ariaDisabled = locked ? "true" : null;
}

// Without this option, a browser serializes requests for one URL in case the first is cacheable.
export const NO_CACHE = { cache: "no-store" };

/** Return `response` if its status is 2xx or 429, and throw otherwise. */
export function requireExpectedStatus(response) {
  if (response.ok || response.status === 429) return response;
  throw new Error(`status ${response.status}`);
}

export const sendRequest = async (url) => requireExpectedStatus(await fetch(url, NO_CACHE));

/** Request `url`. Return its `outcome` (admitted, delayed or refused) and `delay` in seconds. */
export async function fetchOutcome(url) {
  const response = await sendRequest(url);
  const { heldFor: delay = 0 } = await response.json();
  return { outcome: !response.ok ? "refused" : delay > 0 ? "delayed" : "admitted", delay };
}

/** Like `Promise.all`, but it rejects only after every promise has settled. */
export async function waitForAll(promises) {
  await Promise.allSettled(promises);
  return Promise.all(promises);
}

/** Run `action`, and show an alert in `section` if it throws. */
export async function runWithErrorAlert(section, action) {
  const alert = section.querySelector("[role=alert]");
  alert.hidden = true;
  try {
    await action();
  } catch (error) {
    alert.textContent = `No response from the demo server (${error.message}). Is it still running?`;
    alert.hidden = false;
  }
}

let isExperimentRunning = false;

/**
 * Run `action(runId)`, where `runId` is a random key whose counters on the server start at zero.
 *
 * One experiment runs at a time. A browser opens only six connections to a host, and delayed
 * requests occupy them, so a second experiment would queue in the browser, not in the limiter.
 */
export async function runExperiment(section, action) {
  if (isExperimentRunning) return;
  const setBusy = (busy) => {
    isExperimentRunning = busy;
    for (const button of document.querySelectorAll("[data-experiment]")) setLocked(button, busy);
    for (const input of section.querySelectorAll("input")) input.disabled = busy;
  };
  const focusedElement = document.activeElement;
  setBusy(true);
  await runWithErrorAlert(section, () => action(Math.random().toString(36).slice(2, 10)));
  setBusy(false);
  // An input loses focus while it is disabled.
  if (document.activeElement === document.body) focusedElement.focus({ preventScroll: true });
}

/** Show the status, limit headers and body of `response` in `section`. Return the parsed body. */
export async function showResponse(section, response) {
  const body = await response.json();
  const status = `${response.status} ${response.statusText}`;
  const headers = [...response.headers]
    .filter(([name]) => /ratelimit|retry-after/.test(name))
    .flatMap(([name, value]) => [createElement("span", "muted", `${name}: `), `${value}\n`]);
  section.querySelector(".response pre").replaceChildren(
    createElement("b", response.ok ? "admitted" : "refused", status),
    "\n",
    ...headers,
    `\n${JSON.stringify(body, null, 2)}`,
  );
  return body;
}
