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

async function request(path, parameters, options) {
  const response = await fetch(`api/${path}${query(parameters)}`, options).catch(() => null);
  signal("connection", !response || response.status > 501 ? "lost" : response.status === 401 ? "out" : "live");
  if (!response) throw new Error("The server cannot be reached.");
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({ message: `The server answered ${response.status}.` }));
  throw Object.assign(new Error(problem.message), { status: response.status });
}

export const get = async (path, parameters) => (await request(path, parameters)).json();

export async function send(method, path, parameters, body) {
  await request(path, parameters, { method, body, headers: { "Content-Type": "application/json" } });
  signal("change");
}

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

// The page polls a mark of the log, and holds no stream open: a browser allows six connections to
// a server for all of its tabs, and a busy log has more events than a page can take.
const marks = new Map();
function markOf(threadId) {
  if (!marks.has(threadId)) {
    const asking = get("version", { thread_id: threadId }).finally(() => marks.delete(threadId));
    marks.set(threadId, asking);
  }
  return marks.get(threadId);
}

// Calls `load` now, when `inputs` change and when the log (or one thread) does; one call at a time.
// The last data stays on show meanwhile. `unfinished(data)` asks for another call in any case.
export function useLive(load, inputs, { threadId, unfinished } = {}) {
  const [state, setState] = useState({});
  const loop = useRef({}).current;
  loop.load = load;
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
            const { version } = await markOf(threadId);
            if (loop.stale || version !== seen || began - loadedAt > 30_000) {
              [loop.stale, seen, loadedAt] = [false, undefined, began];
              const data = await loop.load();
              if (!ended) setState({ data });
              if (!unfinished?.(data)) seen = version;
            }
          }
        } catch (error) {
          loop.stale = false;
          const gone = error.status >= 400 && error.status < 500;
          if (!ended) setState((old) => ({ data: gone ? undefined : old.data, error }));
        }
        // A slow answer earns a long rest, so that open pages put little load on the database.
        const rest = Math.min(Math.max(1000 - (Date.now() % 1000), 3 * (performance.now() - began)), 10_000);
        if (!loop.stale) {
          await new Promise((wake) => {
            loop.wake = wake;
            setTimeout(wake, rest);
          });
        }
      }
    })();
    return () => (ended = true);
  }, []);
  return state;
}
