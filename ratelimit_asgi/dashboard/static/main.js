// Polls the statistics, and renders them.

import { callApi } from "./api.js";
import { drawChart } from "./chart.js";
import { createElement, findElement, setChildren, setText } from "./dom.js";
import { formatNumber, formatPercent } from "./format.js";
import { refreshClient, showClient } from "./usage.js";

const POLL_SECONDS = 2;
const MAX_RETRY_SECONDS = 60;
const MAX_RULES_PER_OFFENDER = 3;
const CAUSE_LABELS = { rate: "Rate", quota: "Quota", concurrency: "Concurrency", ban: "Ban", outage: "Outage" };

const createRow = (...cells) => createElement("tr", "", ...cells);
const createTitleCell = (...children) => createElement("td", "", createElement("div", "row", ...children));
const createCountCell = (count, colorClass = "") =>
  createElement("td", `number ${count ? colorClass : "muted"}`, formatNumber(count));
const createCauseBadges = (causes) => Object.entries(causes)
  .map(([cause, count]) => createElement("span", "badge refused", `${CAUSE_LABELS[cause]} ${formatNumber(count)}`));

function createOffenderRow({ key, label, count, rules }) {
  const button = createElement("button", "name", label);
  button.dataset.id = key;
  const reasons = rules.slice(0, MAX_RULES_PER_OFFENDER)
    .map(({ name, cause }) => (cause === "shadow" ? name : `${name} (${cause})`));
  const suffix = rules.length > reasons.length ? ` and ${rules.length - reasons.length} more` : "";
  const description = createElement("span", "small muted", reasons.join(", ") + suffix);
  return createRow(createTitleCell(button, description), createCountCell(count));
}

function createRuleRow({ name, admitted, refused, shadow, causes }) {
  const badges = [...createCauseBadges(causes), shadow ? createElement("span", "badge delayed", "Shadow") : ""];
  const title = createTitleCell(createElement("span", "name", name), ...badges);
  return createRow(title, createCountCell(admitted), createCountCell(refused, "refused"));
}

function createShadowRow({ name, admitted, shadow }) {
  const share = `${formatPercent(shadow, admitted)} of ${formatNumber(admitted)} requests`;
  const title = createTitleCell(createElement("span", "name", name), createElement("span", "small muted", share));
  return createRow(title, createCountCell(shadow));
}

function showSection(selector, isEmpty) {
  const [, content, emptyMessage] = findElement(selector).children;
  content.hidden = isEmpty;
  emptyMessage.hidden = !isEmpty;
}

function showNotice(selector, text) {
  setText(findElement(selector), text);
  findElement(selector).hidden = !text;
}

function showStatus(text, colorClass) {
  setText(findElement("#status"), text);
  findElement("#status").className = `badge ${colorClass}`;
}

function showStore(store) {
  const { name, error, latency } = store;
  const latencyText = latency < 0.001 ? `${Math.round(latency * 1e6)} µs` : `${(latency * 1000).toFixed(1)} ms`;
  setText(findElement("#store-name"), name);
  setText(findElement("#store-latency"), latency === null ? "–" : latencyText);
  setText(findElement("#store-workers"), formatNumber(store.worker_count));
  setText(findElement("#store-degraded"), formatNumber(store.degraded_count));
  showStatus(store.in_outage ? "Store down" : error ? "Store failing" : "Store healthy", error ? "refused" : "admitted");
  showNotice("#outage", error ? `The statistics are incomplete until ${name} recovers. ${error}` : "");
}

function showStatistics(statistics, minuteCount) {
  const { admitted, refused, causes, rules, offenders } = statistics;
  const total = admitted + refused;
  for (const outcome of ["admitted", "refused"]) {
    setText(findElement(`#${outcome}`), formatNumber(statistics[outcome]));
    setText(findElement(`#${outcome}-share`), total ? `${formatPercent(statistics[outcome], total)} of requests` : "");
  }
  setChildren(findElement("#causes"), refused ? createCauseBadges(causes) : [createElement("span", "badge", "None")]);
  drawChart(statistics.minutes, minuteCount);
  setChildren(findElement("#offenders tbody"), offenders.map(createOffenderRow));
  setChildren(findElement("#rules tbody"), rules.map(createRuleRow));
  setChildren(findElement("#shadow-rules tbody"), rules.filter((rule) => rule.shadow).map(createShadowRow));
  setChildren(findElement("#shadow-offenders tbody"), statistics.shadow_offenders.map(createOffenderRow));
  showSection("#offenders", !offenders.length);
  showSection("#rules", !rules.length);
  showSection("#shadow", !statistics.shadow);
  showStore(statistics.store);
}

let pollTimer;
let latestRequestId = 0;

/** Update the page, and schedule the next poll. A later call supersedes one in progress. */
async function pollStatistics() {
  clearTimeout(pollTimer);
  const requestId = ++latestRequestId;
  if (document.hidden) return;
  const minuteCount = +findElement("#time-range :checked").value;
  let delaySeconds = POLL_SECONDS;
  try {
    const statistics = await callApi(`statistics?minutes=${minuteCount}`);
    if (requestId !== latestRequestId) return;
    showStatistics(statistics, minuteCount);
    showNotice("#poll-error", "");
    await refreshClient();
  } catch (error) {
    if (requestId !== latestRequestId) return;
    showStatus("Not updating", "delayed");
    showNotice("#poll-error", error.message);
    delaySeconds = Math.min(Math.max(delaySeconds, error.retryAfter ?? 0), MAX_RETRY_SECONDS);
  }
  if (requestId === latestRequestId) pollTimer = setTimeout(pollStatistics, delaySeconds * 1000);
}

for (const table of [findElement("#offenders table"), findElement("#shadow-offenders")]) {
  table.addEventListener("click", ({ target }) => {
    if (target.dataset.id) showClient(target.dataset.id, target.textContent);
  });
}
findElement("#time-range").addEventListener("change", pollStatistics);
document.addEventListener("visibilitychange", pollStatistics);
pollStatistics();
