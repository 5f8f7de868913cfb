// The client of the dashboard's JSON API.

const TIMEOUT_MS = 15_000;

/**
 * Return the decoded response of `path`. If `fields` is defined, send it in a POST.
 * An error has a `message` for the operator and, if the server responded, `retryAfter` in seconds.
 */
export async function callApi(path, fields) {
  const postOptions = fields && {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify(fields),
  };
  // A relative URL would inherit any user:password in the page's URL, which `fetch` rejects.
  const url = `${location.origin}${location.pathname}api/${path}`;
  const response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS), ...postOptions }).catch(() => {
    throw new Error("The server is not responding.");
  });
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  const message = response.status === 429
    ? "The dashboard is being rate limited. Add its path to the middleware’s exempt list."
    : body?.detail ?? `The server sent an unexpected response with status ${response.status}. Reload the page.`;
  throw Object.assign(new Error(message), { retryAfter: +response.headers.get("retry-after") || 0 });
}
