// The reader's place on a page: how much of a list is shown, the chosen checkpoint, the scroll position.
// It is kept per history entry, so that Back and a reload return to it.
import { useState } from "./vendor/hooks.js";

const RESTORE_MS = 5000;
let key, place, restoring;

// In sessionStorage and not in `history.state`, whose updates browsers limit to a few per second.
function save(changes) {
  sessionStorage.setItem(key, JSON.stringify(Object.assign(place, changes)));
}

export function enterPlace() {
  if (!history.state?.entry) history.replaceState({ entry: `${Date.now()} ${Math.random()}` }, "");
  key = `foldline.place ${history.state.entry}`;
  place = JSON.parse(sessionStorage.getItem(key)) ?? {};
}

// Like `useState`, for a value that belongs to the place.
export function usePlace(name, initial) {
  const [, render] = useState();
  return [place[name] ?? initial, (value) => {
    save({ [name]: value });
    render({});
  }];
}

// A page grows as its data comes, so this follows its height until the reader takes over.
export function restoreScroll() {
  const top = place.scroll;
  if (!top) return;
  const observer = (restoring = new ResizeObserver(() => scrollTo(0, top)));
  observer.observe(document.body);
  const listeners = new AbortController();
  const stop = () => {
    observer.disconnect();
    listeners.abort();
    if (restoring === observer) restoring = null;
  };
  for (const type of ["wheel", "pointerdown", "keydown"]) addEventListener(type, stop, { signal: listeners.signal });
  setTimeout(stop, RESTORE_MS);
  return stop;
}

history.scrollRestoration = "manual";
addEventListener("scroll", () => place && !restoring && save({ scroll: scrollY }), { passive: true });
