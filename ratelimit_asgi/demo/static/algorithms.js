// Algorithms side by side: sends one traffic pattern to all five, and plots each response.

import {
  createElement, createMark, fetchOutcome, runExperiment, sendRequest, sleep, waitForAll,
} from "./page.js";

const WINDOW_SECONDS = 2;
const ROW_COUNT = 5;
const OUTCOMES = ["admitted", "delayed", "refused"];

const createBurst = (sendTime) => Array(ROW_COUNT).fill(sendTime);

// `sendTimes`, `duration` and `edgeTime` are in seconds from the start of a run.
const PATTERNS = {
  burst: {
    sendTimes: [...createBurst(0), ...createBurst(0.12)],
    duration: 2,
    caption: "Ten at once. All five admit five, but only the leaky bucket spaces them out.",
  },
  steady: {
    sendTimes: Array.from({ length: 18 }, (_, index) => index * 0.27),
    duration: 7,
    caption: "A bit too fast. The fixed window and the log refuse in blocks; the others refuse evenly.",
  },
  edge: {
    sendTimes: [0, ...createBurst(1.7), ...createBurst(2.3)],
    duration: 4,
    edgeTime: WINDOW_SECONDS,
    caption: "Bursts around a window’s edge: at 5 per 2 s, the fixed window admits nine within a second.",
  },
};

/** Set CSS variables on `element`, and return it. The style sheet converts them to positions. */
function setCssVariables(element, variables) {
  for (const [name, value] of Object.entries(variables)) element.style.setProperty(`--${name}`, value);
  return element;
}

/** Order a burst by delay, then pending, then refused, so that the delay lines do not overlap. */
const getSortKey = ({ outcome, delay }) => (outcome === "refused" ? 1e4 : (delay ?? 1e3));

/** One algorithm's row of the timeline. */
class Lane {
  #root;
  #requests = [];
  #track = createElement("div", "track");
  #counts = createElement("ul", "counts");

  constructor(root) {
    this.#root = root;
    this.#track.ariaHidden = "true";
    root.append(this.#track, this.#counts);
  }

  get summary() {
    const counts = [...this.#counts.children].map((item) => item.textContent);
    return `${this.#root.querySelector("h3").firstChild.data.trim()}: ${counts.join(", ")}.`;
  }

  showPattern({ sendTimes, edgeTime }) {
    this.#requests = sendTimes.map((sendTime, index) => {
      const element = createElement("span", "request", createMark());
      return { sendTime, index, element: setCssVariables(element, { time: sendTime }) };
    });
    this.#track.replaceChildren(...this.#requests.map(({ element }) => element));
    if (edgeTime) this.#track.append(setCssVariables(createElement("span", "edge"), { time: edgeTime }));
    this.#updateLayout();
  }

  /** Send the pattern's request at `index`, and plot its outcome at `time` seconds. */
  async sendRequest(index, runId, time) {
    const request = this.#requests[index];
    const url = `api/algorithms/${this.#root.dataset.algorithm}?run=${runId}`;
    const { outcome, delay } = await fetchOutcome(url);
    Object.assign(request, { outcome, delay });
    setCssVariables(request.element, { time, delay }).replaceChildren(createMark(outcome));
    this.#updateLayout();
  }

  /** Return a new playhead, which crosses the track in `duration` seconds. */
  startPlayhead(duration) {
    const playhead = this.#track.appendChild(createElement("span", "playhead"));
    playhead.animate({ left: ["0%", "100%"] }, duration * 1000);
    return playhead;
  }

  #updateLayout() {
    for (const burst of Map.groupBy(this.#requests, ({ sendTime }) => sendTime).values()) {
      burst.sort((a, b) => getSortKey(a) - getSortKey(b));
      burst.forEach(({ element, index, delay }, rank) => {
        const singleRequestRow = delay ? index % ROW_COUNT : (ROW_COUNT - 1) / 2;
        setCssVariables(element, { row: burst.length > 1 ? rank : singleRequestRow });
      });
    }
    const items = OUTCOMES.map((outcome) => {
      const count = this.#track.querySelectorAll(`.${outcome}`).length;
      const children = [createMark(outcome), createElement("b", "", count), ` ${outcome}`];
      return createElement("li", count ? "" : "none", ...children);
    });
    this.#counts.replaceChildren(...items);
  }
}

/** The sliding window is aligned to the server's clock, so a run must start on a window's edge. */
async function waitForNextWindow() {
  const { now } = await (await sendRequest("api/time")).json();
  await sleep(WINDOW_SECONDS - (now % WINDOW_SECONDS));
}

export function setUpAlgorithms(section) {
  const form = section.querySelector("form");
  const summary = section.querySelector("[aria-live]");
  const lanes = [...section.querySelectorAll(".lane")].map((root) => new Lane(root));

  /** Reset the timeline to the selected pattern, and return that pattern. */
  function showSelectedPattern() {
    const pattern = PATTERNS[form.elements.pattern.value];
    const ticks = Array.from({ length: pattern.duration + 1 }, (_, time) => {
      const label = time === pattern.edgeTime ? "window’s edge" : `${time} s`;
      return setCssVariables(createElement("span", "", label), { time });
    });
    setCssVariables(section, { duration: pattern.duration });
    section.querySelector(".axis").replaceChildren(...ticks);
    section.querySelector(".caption").textContent = pattern.caption;
    summary.textContent = "";
    for (const lane of lanes) lane.showPattern(pattern);
    return pattern;
  }

  async function sendPattern(runId) {
    const { sendTimes, duration, edgeTime } = showSelectedPattern();
    if (edgeTime) await waitForNextWindow();
    const startedAt = performance.now();
    const playheads = lanes.map((lane) => lane.startPlayhead(duration));
    const indexesBySendTime = Map.groupBy(sendTimes.keys(), (index) => sendTimes[index]);
    const bursts = [...indexesBySendTime].map(async ([sendTime, indexes]) => {
      await sleep(sendTime);
      // Plot the actual send time, which is later than planned in a busy or hidden tab.
      const elapsed = Math.min((performance.now() - startedAt) / 1000, duration);
      await waitForAll(
        indexes.flatMap((index) => lanes.map((lane) => lane.sendRequest(index, runId, elapsed))),
      );
    });
    await waitForAll(bursts).finally(() => playheads.forEach((playhead) => playhead.remove()));
    summary.textContent = lanes.map((lane) => lane.summary).join(" ");
  }

  form.addEventListener("change", showSelectedPattern);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    runExperiment(section, sendPattern);
  });
  showSelectedPattern();
}
