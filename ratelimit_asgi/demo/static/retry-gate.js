// Handles a 429 in a page: reads the headers, counts down, and sends nothing until the wait is over.
// It has no dependencies, so you can copy it into your own project. MIT licence.

const FALLBACK_SECONDS = 5;
const HOUR = 3600;
const DAY = 24 * HOUR;
const HTTP_DATE = /^(?:[a-z]+,? +)?(?:\d\d?[ -][a-z]{3}[ -]\d+|[a-z]{3} +\d\d?) \d\d:\d\d:\d\d\b/i;
const relativeTime = new Intl.RelativeTimeFormat("en");

/**
 * Return the delay that a `Retry-After` value requests, from 0 to `cap` seconds, or null if
 * `value` is missing or malformed. A date is compared with `now`, in Unix milliseconds.
 */
export function parseRetryAfter(value, now = Date.now(), cap = HOUR) {
  const text = String(value).trim();
  let seconds = NaN;
  if (/^\d+(\.\d+)?$/.test(text)) {
    seconds = Number(text);
  } else if (HTTP_DATE.test(text)) {
    // The asctime format has no time zone, so Date.parse would read it as local time.
    const dateWithZone = /([a-z]|[+-]\d{4})$/i.test(text) ? text : `${text} GMT`;
    seconds = (Date.parse(dateWithZone) - now) / 1000;
  }
  return Number.isNaN(seconds) ? null : Math.min(Math.max(seconds, 0), cap);
}

/** Return the most restrictive item of a `RateLimit` value as `{ remaining, seconds }`, or null. */
export function parseRateLimit(value) {
  const items = (value ?? "").replaceAll(/"(\\.|[^"\\])*"/g, "").split(",");
  const capacities = items
    .map((item) => ({
      remaining: Number(/;\s*[ar]=(\d+)/.exec(item)?.[1]),
      seconds: Number(/;\s*[wt]=(\d+)/.exec(item)?.[1] ?? FALLBACK_SECONDS),
    }))
    .filter(({ remaining }) => remaining >= 0);
  return capacities.sort((a, b) => a.remaining - b.remaining)[0] ?? null;
}

/**
 * A `fetch` that locks after a 429. Create one for each rate limit.
 *
 * `onChange(gate, announce)` is called whenever the state to display may have changed.
 * `announce` is true only when a wait starts or ends, which a screen reader should announce.
 */
export class RetryGate {
  #onChange;
  #timer;
  // Deadlines in Unix milliseconds: a background tab's timers fire late, but its clock is correct.
  #unlockAt = 0;
  #capacity = { remaining: null, expiresAt: 0 };
  /** @type {"idle" | "retry-after" | "fallback" | "quota" | "elapsed"} */
  #state = "idle";

  constructor(onChange = () => {}) {
    this.#onChange = onChange;
    document.addEventListener("visibilitychange", () => this.#updateState());
  }

  get locked() {
    return Date.now() < this.#unlockAt;
  }

  /** The countdown in seconds, rounded up. It is null while unlocked, and for a quota. */
  get secondsLeft() {
    return this.locked && this.#state !== "quota" ? Math.ceil(this.#secondsUntilUnlock) : null;
  }

  /** The remaining requests that the server reported, or null if unknown or expired. */
  get remaining() {
    return Date.now() < this.#capacity.expiresAt ? this.#capacity.remaining : null;
  }

  /** The message for the user. It is empty unless the last request was refused. */
  get message() {
    if (this.#state === "idle") return "";
    if (!this.locked) return "You can try again now.";
    if (this.#state === "fallback") return "Too many requests. Please try again in a little while.";
    if (this.#state === "quota") {
      const days = Math.round(this.#secondsUntilUnlock / DAY);
      const when = days > 1 ? relativeTime.format(days, "day") : "tomorrow";
      return `Your allowance is used up. Please come back ${when}.`;
    }
    const seconds = this.secondsLeft;
    const [count, unit] = seconds > 90 ? [Math.ceil(seconds / 60), "minute"] : [seconds, "second"];
    return `Too many requests. Please try again ${relativeTime.format(count, unit)}.`;
  }

  /** Call the global `fetch`. While locked, send nothing and return null. */
  async fetch(resource, options) {
    if (this.locked) return null;
    const response = await fetch(resource, options);
    if (response.status === 429) await this.#handleRefusal(response);
    else this.#handleAdmission(response);
    return response;
  }

  get #secondsUntilUnlock() {
    return (this.#unlockAt - Date.now()) / 1000;
  }

  #handleAdmission({ headers }) {
    // A response to an earlier request may arrive after a refusal, and must not unlock the gate.
    if (this.locked) return;
    const { remaining = null, seconds = 0 } = parseRateLimit(headers.get("RateLimit")) ?? {};
    this.#capacity = { remaining, expiresAt: Date.now() + seconds * 1000 };
    this.#state = "idle";
    this.#updateState();
  }

  async #handleRefusal(response) {
    const body = await response.clone().json().catch(() => null);
    const isQuota = body?.error?.type === "quota_exceeded";
    // Compare a date with the server's clock, because the user's clock may be wrong.
    const now = Date.parse(response.headers.get("Date")) || Date.now();
    const cap = isQuota ? 31 * DAY : HOUR;
    const delay = parseRetryAfter(response.headers.get("Retry-After"), now, cap);
    const unlockAt = Date.now() + (delay ?? (isQuota ? HOUR : FALLBACK_SECONDS)) * 1000;
    const waitStarted = !this.locked;
    if (waitStarted || unlockAt > this.#unlockAt) {
      this.#unlockAt = unlockAt;
      this.#state = isQuota ? "quota" : delay === null ? "fallback" : "retry-after";
    }
    this.#capacity.expiresAt = 0;
    this.#updateState(waitStarted);
  }

  #updateState(waitStarted = false) {
    const now = Date.now();
    const waitEnded = now >= this.#unlockAt && this.#state !== "idle" && this.#state !== "elapsed";
    if (waitEnded) this.#state = "elapsed";

    clearTimeout(this.#timer);
    const remainingMs = Math.max(this.#unlockAt, this.#capacity.expiresAt) - now;
    // A hidden tab uses a single timer, because browsers throttle chained timers the most.
    const isCountingDown = this.secondsLeft !== null && !document.hidden;
    const timeoutMs = isCountingDown ? remainingMs % 1000 || 1000 : Math.min(remainingMs, DAY * 1000);
    if (remainingMs > 0) this.#timer = setTimeout(() => this.#updateState(), timeoutMs);
    this.#onChange(this, waitStarted || waitEnded);
  }
}
