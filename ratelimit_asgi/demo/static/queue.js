// Queue or refuse: sends eight requests to a leaky bucket, and shows the state of each.

import { createElement, createMark, fetchOutcome, runExperiment, sleep, waitForAll } from "./page.js";

const REQUEST_COUNT = 8;
// A request with no response after this many seconds counts as queued. The next is sent only
// then, so that the requests reach the server in order.
const QUEUED_AFTER_SECONDS = 0.08;

function createTile(requestNumber, outcome, label) {
  const heading = createElement("b", "", createMark(outcome), `#${requestNumber}`);
  return createElement("li", outcome, heading, createElement("span", "", label));
}

export function setUpQueue(section) {
  const form = section.querySelector("form");
  const { queueSize } = form.elements;
  const result = section.querySelector(".result");
  const getList = (state) => section.querySelector(`[data-state=${state}]`);
  const queuedNumbers = new Set();

  function showQueue() {
    const numbers = [...queuedNumbers];
    const tiles = Array.from({ length: queueSize.valueAsNumber }, (_, index) =>
      index < numbers.length
        ? createTile(numbers[index], "delayed", "queued")
        : createElement("li", "free", "free"),
    );
    getList("waiting").replaceChildren(...tiles);
  }

  function resetSection() {
    section.querySelector(".setting").textContent = `LeakyBucket("1/second", queue=${queueSize.value})`;
    getList("admitted").replaceChildren();
    getList("refused").replaceChildren();
    result.textContent = "";
    showQueue();
  }

  /** Send one request, show its state, and return its outcome. */
  async function trackRequest(requestNumber, runId) {
    const timer = setTimeout(() => {
      queuedNumbers.add(requestNumber);
      showQueue();
    }, QUEUED_AFTER_SECONDS * 1000);
    try {
      const { outcome, delay } = await fetchOutcome(`api/queue?room=${queueSize.value}&run=${runId}`);
      const label = { admitted: "at once", delayed: `${delay.toFixed(1)} s`, refused: "429" }[outcome];
      const list = getList(outcome === "refused" ? "refused" : "admitted");
      list.append(createTile(requestNumber, outcome, label));
      return outcome;
    } finally {
      clearTimeout(timer);
      queuedNumbers.delete(requestNumber);
      showQueue();
    }
  }

  async function sendRequests(runId) {
    resetSection();
    const requests = [];
    for (let requestNumber = 1; requestNumber <= REQUEST_COUNT; requestNumber++) {
      requests.push(trackRequest(requestNumber, runId));
      await Promise.race([requests.at(-1), sleep(QUEUED_AFTER_SECONDS)]);
    }
    const outcomes = await waitForAll(requests);
    const countOutcome = (name) => outcomes.filter((outcome) => outcome === name).length;
    result.textContent =
      `${countOutcome("admitted")} admitted at once, ${countOutcome("delayed")} after a delay, ` +
      `${countOutcome("refused")} refused.`;
  }

  queueSize.addEventListener("input", resetSection);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    runExperiment(section, sendRequests);
  });
  resetSection();
}
