// Shows one client's current usage, with the buttons that reset or unban it.

import { callApi } from "./api.js";
import { createElement, findElement, setChildren, setText } from "./dom.js";
import { formatDuration, formatNumber } from "./format.js";

const results = findElement("#client .results");
const heading = findElement("#client h2");
let query = null;
let latestRequestId = 0;
// Whether the previous lookup found a client, or null if there is no previous result.
let hadClients = null;

function showMessage(text, colorClass = "") {
  const message = findElement("#client .message");
  message.className = `message ${colorClass ? `notice ${colorClass}` : "small muted"}`;
  setText(message, text);
}

function createButton(text, label, action, fields) {
  const button = createElement("button", "", text);
  button.ariaLabel = label;
  button.dataset.id = JSON.stringify([action, fields]);
  return button;
}

function describeUsage(usage) {
  if (usage.is_ban) return `Banned for another ${formatDuration(usage.reset_after)}`;
  const unit = usage.holds_slot ? "slots available" : "remaining";
  const remaining = `${formatNumber(usage.remaining)} of ${formatNumber(usage.capacity)} ${unit}`;
  if (usage.holds_slot || usage.retry_after === null) return remaining;
  return usage.retry_after
    ? `${remaining}, retry in ${formatDuration(usage.retry_after)}`
    : `${remaining}, fully reset in ${formatDuration(usage.reset_after)}`;
}

function createUsageRow(key, usage) {
  const { rule, limit } = usage;
  const colorClass = usage.retry_after === 0 ? "admitted" : usage.is_shadow ? "delayed" : "refused";
  const suffixes = [rule.includes(limit) ? "" : ` · ${limit}`, usage.is_shadow ? " · shadow only" : ""];
  const gaugeFill = createElement("i", "");
  gaugeFill.style.width = `${(100 * usage.remaining) / (usage.capacity || 1)}%`;
  const details = createElement("div", "",
    createElement("p", "", createElement("span", "name", rule), createElement("span", "small muted", ...suffixes)),
    usage.is_ban ? "" : createElement("div", `gauge ${colorClass}`, gaugeFill),
    createElement("p", `small number ${colorClass}`, describeUsage(usage)),
  );
  const button = usage.is_ban
    ? createButton("Unban", `Unban in ${rule}`, "unban", { key, rule })
    : createButton("Reset", `Reset ${rule}`, "reset", { key, rule });
  // Slots cannot be reset, because running requests hold them.
  return createElement("div", "usage row spread", details, usage.holds_slot ? "" : button);
}

function createClientRows({ key, label, usages }) {
  const resetAllButton = createButton("Reset all", `Reset all for ${label}`, "reset", { key });
  return [
    createElement("div", "row spread", createElement("h3", "name", label), resetAllButton),
    ...usages.map((usage) => createUsageRow(key, usage)),
  ];
}

/** Repeat the lookup. Without a `successMessage`, the message changes only if the result does. */
export async function refreshClient(successMessage) {
  if (!query) return;
  const requestId = ++latestRequestId;
  try {
    const { clients } = await callApi("lookup", query);
    if (requestId !== latestRequestId) return;
    const hasClients = clients.length > 0;
    const hadFocus = results.contains(document.activeElement);
    setChildren(results, clients.flatMap(createClientRows));
    results.hidden = !hasClients;
    if (hadFocus && !results.contains(document.activeElement)) heading.focus({ preventScroll: true });
    if (successMessage) showMessage(successMessage, "admitted");
    else if (hadClients !== hasClients) showMessage(hasClients ? "" : "This client has no current usage.");
    hadClients = hasClients;
  } catch (error) {
    if (requestId !== latestRequestId) return;
    hadClients = null;
    showMessage(error.message, "refused");
  }
}

function startLookup(fields) {
  query = fields;
  hadClients = null;
  results.hidden = true;
  showMessage("Looking up…");
  return refreshClient();
}

/** Look up the stored `key`, and put `label` in the search field. */
export async function showClient(key, label) {
  findElement("#client input").value = label;
  heading.focus({ preventScroll: true });
  await startLookup({ key });
  findElement("#client").scrollIntoView({ block: "nearest" });
}

findElement("#client form").addEventListener("submit", (event) => {
  event.preventDefault();
  startLookup({ client: findElement("#client input").value });
});

results.addEventListener("click", async ({ target }) => {
  if (!target.dataset.id) return;
  const [action, fields] = JSON.parse(target.dataset.id);
  try {
    const { cleared } = await callApi(action, fields);
    const rules = cleared.join(", ");
    const confirmation = action === "unban" ? `Unbanned in ${rules}. The counters are unchanged.` : `Reset ${rules}.`;
    const message = cleared.length ? confirmation : "There was nothing to clear.";
    showMessage(message, "admitted");
    await refreshClient(message);
  } catch (error) {
    showMessage(error.message, "refused");
  }
});
