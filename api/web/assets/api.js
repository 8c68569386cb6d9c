// Talking to the server, and keeping what is shown up to date.
import { useEffect, useRef, useState } from "./vendor/hooks.js";

export function query(parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

const signals = new EventTarget();
const signal = (name, detail) => signals.dispatchEvent(new CustomEvent(name, { detail }));

export function useSignal(name, listener) {
  useEffect(() => {
    const hear = (event) => listener(event.detail);
    signals.addEventListener(name, hear);
    return () => signals.removeEventListener(name, hear);
  }, []);
}

const OFFLINE = "The server or its database cannot be reached.";
const LOGGED_OUT = "You are no longer logged in.";
const SLOW_MS = 4000;

// "live", "lost" or "out" (of the login). The bar and every page go by this one value.
let connection = "live";
function setConnection(state) {
  if (state === connection) return;
  connection = state;
  signal("connection", state);
  if (state === "live") signal("change");
}

// An error has the HTTP `status`, if there was a reply, and the server's `error` and `fields`.
async function request(path, parameters, options) {
  const response = await fetch(`api/${path}${query(parameters)}`, options).catch(() => null);
  const body = await response?.json().catch(() => undefined);
  const status = response?.status;
  const offline = !response || status > 501 || (response.ok && body === undefined && !options);
  setConnection(offline ? "lost" : status === 401 ? "out" : "live");
  if (!offline && response.ok) return body;
  const message = offline ? OFFLINE : status === 401 ? LOGGED_OUT : (body?.message ?? `The server answered ${status}.`);
  throw Object.assign(new Error(message), { status, offline, error: body?.error, fields: body?.fields ?? [] });
}

export const get = (path, parameters) => request(path, parameters);

export const send = (method, path, parameters, body) =>
  request(path, parameters, { method, body, headers: { "Content-Type": "application/json" } }).finally(() => signal("change"));

// Follows `next` until there are enough items. A page of the inbox may be empty and still have one.
export async function pages(path, parameters, name, wanted) {
  const items = [];
  let next = null;
  for (let asked = 0; asked < 1 + wanted / 10 && items.length < wanted; asked++) {
    const page = await get(path, { ...parameters, after: next, limit: Math.min(wanted - items.length, 500) });
    items.push(...page[name]);
    next = page.next;
    if (!next) break;
  }
  return { items, more: next != null };
}

// The page polls the log's version, and holds no stream open: a browser allows six connections to
// a server for all of its tabs, and a busy log has more events than a page can take.
const polls = new Map();
function versionOf(threadId) {
  if (!polls.has(threadId)) {
    // While its database is down, the server keeps trying for a long time before it says so.
    const slow = setTimeout(() => setConnection("lost"), SLOW_MS);
    polls.set(threadId, get("version", { thread_id: threadId }).finally(() => {
      clearTimeout(slow);
      polls.delete(threadId);
    }));
  }
  return polls.get(threadId);
}

// Calls `load` now, when `inputs` change and when the log (or one thread) does; one call at a time.
// The last data stays meanwhile, and is `outdated` while it belongs to other inputs.
// `unfinished(data)` asks for another call in any case.
export function useLive(load, inputs, { threadId, unfinished } = {}) {
  const [state, setState] = useState({});
  const loop = useRef({}).current;
  const wanted = JSON.stringify(inputs);
  Object.assign(loop, { load, wanted });
  const refresh = () => {
    loop.stale = true;
    loop.wake?.();
  };
  useEffect(refresh, inputs);
  useSignal("change", refresh);
  useEffect(() => {
    let ended = false;
    (async () => {
      let seen, loadedAt;
      while (!ended) {
        const began = performance.now();
        try {
          if (loop.stale || !document.hidden) {
            const { version } = await versionOf(threadId);
            if (loop.stale || version !== seen || began - loadedAt > 30_000) {
              [loop.stale, seen, loadedAt] = [false, undefined, began];
              const [loadedFor, data] = [loop.wanted, await loop.load()];
              if (!ended) setState({ data, loadedFor });
              if (!unfinished?.(data)) seen = version;
            }
          }
        } catch (error) {
          [loop.stale, seen] = [false, undefined];
          const gone = error.status >= 400 && error.status < 500;
          if (!ended) setState((old) => (gone ? { error } : { ...old, error }));
        }
        // A slow answer is followed by a long pause, so that open pages put little load on the database.
        const backoff = connection === "live" ? Math.min(3 * (performance.now() - began), 10_000) : 0;
        if (!loop.stale) {
          await new Promise((wake) => {
            loop.wake = wake;
            setTimeout(wake, Math.max(1000 - (Date.now() % 1000), backoff));
          });
        }
      }
    })();
    return () => (ended = true);
  }, []);
  return { data: state.data, error: state.error, outdated: state.loadedFor !== wanted };
}
