// All that a page shows is chosen by its address, so that any view can be shared.

export const query = () => Object.fromEntries(new URLSearchParams(location.search));

export function address(path, values = {}) {
  const search = new URLSearchParams(Object.entries(values).filter(([, value]) => value != null && value !== ""));
  return path + (search.size ? `?${search}`.replaceAll("%2F", "/") : "");
}

export const changed = (values) => address(location.pathname, { ...query(), ...values });
export const taskPath = (id, tab = "") => `/task/${encodeURIComponent(id)}${tab && `/${tab}`}`;
export const jobPath = (id) => `/job/${encodeURIComponent(id)}`;

/** Gives the address of an agent's observer, which is taken to listen on the same port as this page's. */
export function observerOf(hostname, port) {
  return /^[\w.:-]+$/.test(hostname ?? "") ? `${location.protocol}//${hostname.includes(":") ? `[${hostname}]` : hostname}:${port}` : null;
}

export function go(to, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", to);
  dispatchEvent(new Event("navigated"));
}

/** The server's answer to a request that it cannot meet. */
export class Refusal extends Error {
  constructor(status, { problem, remedy }) {
    super(problem);
    Object.assign(this, { status, remedy });
  }
}

/** The host's time, in seconds, as of its last answer. */
export let now = Date.now() / 1000;

export async function ask(path, values) {
  const response = await fetch(address(`/api${path}`, values), { signal: AbortSignal.timeout(20000) });
  if (response.status === 401) location.reload();
  const answer = await response.json();
  if (!response.ok) throw new Refusal(response.status, answer);
  now = answer.now;
  return answer;
}
