// The first section: sends one request, and shows the raw response.

import { createElement, createMark, runWithErrorAlert, sendRequest, showResponse } from "./page.js";

const MAX_HISTORY_LENGTH = 6;

export function setUpPing(section) {
  const history = section.querySelector(".history");

  async function sendPing() {
    const response = await sendRequest("api/ping");
    const { error } = await showResponse(section, response);
    const outcome = response.ok ? "admitted" : "refused";
    history.append(createElement("span", `badge ${outcome}`, createMark(outcome), response.status));
    if (history.children.length > MAX_HISTORY_LENGTH) history.firstChild.remove();
    section.querySelector("[aria-live]").textContent =
      error?.message ?? `Admitted, ${response.headers.get("X-RateLimit-Remaining")} remaining.`;
  }

  section.querySelector("button").addEventListener("click", () => runWithErrorAlert(section, sendPing));
}
