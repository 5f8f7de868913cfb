// Ask a question: a form built on `RetryGate`.

import {
  NO_CACHE, createElement, formatCount, requireExpectedStatus, runWithErrorAlert, setLocked,
  setText, showResponse,
} from "./page.js";
import { RetryGate } from "./retry-gate.js";

const SUGGESTIONS = [
  "What does a 429 mean?",
  "How long should I wait?",
  "Does a refused request count?",
  "Do I need Redis?",
];
const WARNING_THRESHOLD = 1;
const MAX_MESSAGE_COUNT = 40;

function formatWarning(remaining) {
  if (remaining === null || remaining > WARNING_THRESHOLD) return "";
  if (remaining === 0) return "That was your last question for now.";
  return `Only ${formatCount(remaining, "question")} left for now.`;
}

export function setUpAsk(section) {
  const form = section.querySelector("form");
  const { ask: button, question, route, user } = form.elements;
  const messages = section.querySelector(".messages");
  const countdown = section.querySelector(".countdown");
  const gates = new Map();
  const scrollToEnd = () => messages.scrollTo(0, messages.scrollHeight);

  // Each user has a counter on each route, and so a gate, which keeps running while not selected.
  function getSelectedGate() {
    const key = `${user.value} ${route.value}`;
    if (!gates.has(key)) gates.set(key, new RetryGate(showGateState));
    return gates.get(key);
  }

  function showGateState(gate, announce) {
    if (gate !== getSelectedGate()) return;
    setLocked(button, gate.locked);
    setText(button, gate.secondsLeft ? `Wait ${gate.secondsLeft} s` : "Ask");
    setText(section.querySelector(".warning"), formatWarning(gate.remaining));
    setText(countdown, gate.message);
    countdown.className = `countdown notice ${gate.locked ? "refused" : "admitted"}`;
    if (announce || !gate.message) section.querySelector("[role=status]").textContent = gate.message;
  }

  async function submitQuestion() {
    const text = question.value;
    const userLabel = form.querySelector("[name=user]:checked").labels[0].textContent;
    const url = `${route.value}?${new URLSearchParams({ question: text })}`;
    const options = { ...NO_CACHE, headers: { "X-User": user.value } };
    const response = await getSelectedGate().fetch(url, options);
    if (!response) return;
    const { answer } = await showResponse(section, requireExpectedStatus(response));
    if (!response.ok) return;

    messages.append(
      createElement("p", "question", createElement("b", "", `${userLabel}: `), text),
      createElement("p", "answer", answer),
    );
    while (messages.children.length > MAX_MESSAGE_COUNT) messages.firstChild.remove();
    scrollToEnd();
    // Suggest the next question, unless the user edited the input during the request.
    if (question.value === text) {
      question.value = SUGGESTIONS[(SUGGESTIONS.indexOf(text) + 1) % SUGGESTIONS.length];
    }
  }

  form.addEventListener("change", ({ target }) => {
    if (target !== question) showGateState(getSelectedGate(), true);
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    runWithErrorAlert(section, submitQuestion);
  });
  // A notice shrinks the log, whose last message should stay visible.
  new ResizeObserver(scrollToEnd).observe(messages);
  question.value ||= SUGGESTIONS[0];
}
