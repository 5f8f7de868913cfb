// Polite against impatient: two groups of four users retry until each user is admitted.

import {
  createElement, createMark, formatCount, runExperiment, sendRequest, sleep, waitForAll,
} from "./page.js";
import { parseRetryAfter } from "./retry-gate.js";

const USER_NAMES = ["A", "B", "C", "D"];

// Each strategy returns the seconds to wait after a refusal.
const RETRY_STRATEGIES = {
  polite: (refusal) => parseRetryAfter(refusal.headers.get("Retry-After")) ?? 1,
  impatient: () => 0.1,
};

/** The users who share one retry strategy and one counter. */
class UserGroup {
  #strategy;
  #users = createElement("ul", "users");
  #total = createElement("strong", "");

  constructor(root) {
    this.#strategy = root.dataset.strategy;
    const caption = createElement("span", "", "requests reached the server");
    root.append(this.#users, createElement("p", "stat", this.#total, caption));
    this.#resetRows();
  }

  /** Send requests until every user is admitted, and return the number sent. */
  async sendRequests(runId) {
    this.#resetRows();
    await waitForAll([...this.#users.children].map((row) => this.#retryUntilAdmitted(row, runId)));
    return this.#requestCount;
  }

  get #requestCount() {
    return this.#users.querySelectorAll(".mark").length;
  }

  #resetRows() {
    const rows = USER_NAMES.map((name) => {
      const cells = [createElement("span", "attempts"), createElement("span", "state", "Ready")];
      return createElement("li", "", `User ${name}`, ...cells);
    });
    this.#users.replaceChildren(...rows);
    this.#total.textContent = 0;
  }

  async #retryUntilAdmitted(row, runId) {
    const [attempts, state] = row.children;
    for (;;) {
      const response = await sendRequest(`api/shared?run=${runId}-${this.#strategy}`);
      attempts.append(createMark(response.ok ? "admitted" : "refused"));
      this.#total.textContent = this.#requestCount;
      if (response.ok) break;
      const delay = RETRY_STRATEGIES[this.#strategy](response);
      state.textContent = `Waits ${delay} s`;
      await sleep(delay);
    }
    state.textContent = "Admitted";
  }
}

export function setUpCallers(section) {
  const groups = [...section.querySelectorAll("[data-strategy]")].map((root) => new UserGroup(root));
  const result = section.querySelector(".result");

  async function compareGroups(runId) {
    result.textContent = "";
    const counts = await waitForAll(groups.map((group) => group.sendRequests(runId)));
    const [politeCount, impatientCount] = counts;
    result.textContent =
      `Every user was admitted. The polite users sent ${formatCount(politeCount, "request")}, ` +
      `and the impatient ones ${impatientCount}: retrying more often does not reset the limit sooner.`;
  }

  section.querySelector("button").addEventListener("click", () => runExperiment(section, compareGroups));
}
