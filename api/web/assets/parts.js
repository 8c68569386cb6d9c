// The small parts that pages are made of. Text from the log only ever becomes text nodes.
import { createContext, h } from "preact";
import { query } from "./api.js";
import { age, instant, words } from "./format.js";
import { useEffect, useState } from "./vendor/hooks.js";
import htm from "./vendor/htm.js";

export const html = htm.bind(h);

// Holds `session`, and `act(action)`, which opens the dialog of a change.
export const Session = createContext();

export const link = (page, parameters) => `#/${page}${query(parameters)}`;

const ICONS = {
  attention: "M3 12h4l3-8 4 16 3-8h4",
  inbox: "M3 13l3-8h12l3 8v6H3zM3 13h5l1.5 3h5l1.5-3h5",
  threads: "M9 6h12M9 12h12M9 18h12M4 6h.01M4 12h.01M4 18h.01",
  plots: "M5 20V11M12 20V4M19 20v-6",
  fleet: "M4 5h16v6H4zM4 13h16v6H4zM8 8h.01M8 16h.01",
  search: "M11 4a7 7 0 1 0 0 14 7 7 0 0 0 0-14M21 21l-5-5",
  check: "M5 12.5l4.5 4.5L19 7.5",
  left: "M14 6l-6 6 6 6",
  right: "M10 6l6 6-6 6",
  theme: "M12 3a9 9 0 1 0 9 9 7 7 0 0 1-9-9",
  exit: "M10 4H5v16h5M15 8l4 4-4 4M9 12h10",
  in_doubt: "M8.5 9a3.5 3.5 0 1 1 5 3.2c-1 .5-1.5 1.2-1.5 2.3M12 19h.01",
  failed: "M6 6l12 12M18 6L6 18",
  cancelled: "M6 6h12v12H6z",
  waiting: "M9 6v12M15 6v12",
  running: "M8 5l11 7-11 7z",
  next: "M5 12h14M13 6l6 6-6 6",
  handled: "M12 5v9M12 19h.01",
  skipped: "M5 12h14",
};
export const iconPath = (name) => ICONS[name];
export const Icon = ({ name }) =>
  html`<svg class="icon" viewBox="0 0 24 24" aria-hidden="true"><path d=${ICONS[name]} /></svg>`;

export const Badge = ({ status, children }) =>
  html`<span class="badge" data-tone=${status}>${children ?? words(status)}</span>`;

export const ThreadLink = ({ id }) => html`<a class="id" data-row href=${link("thread", { id })}>${id}</a>`;

export function Age({ time }) {
  const [, tick] = useState();
  useEffect(() => {
    const timer = setTimeout(() => tick({}), Math.abs(Date.now() - new Date(time)) < 60_000 ? 1000 : 20_000);
    return () => clearTimeout(timer);
  });
  return html`<time datetime=${time} title=${instant(time)}>${age(time)}</time>`;
}

export function Heading({ title, note, children }) {
  useEffect(() => void (document.title = `${title} · Foldline`), [title]);
  return html`<header class="heading">
    <div><h1>${title}</h1>${note && html`<div class="note">${note}</div>`}</div>
    <div class="tools">${children}</div>
  </header>`;
}

export const Panel = ({ title, aside, children }) => html`<section class="panel" aria-label=${title}>
  <header><h2>${title}</h2><div class="tools">${aside}</div></header>
  ${children}
</section>`;

export const Empty = ({ icon, children }) => html`<p class="empty">${icon && html`<${Icon} name=${icon} />`}${children}</p>`;

// A lost connection or login is reported once, above the page.
const Problem = ({ error }) => error && !error.offline && error.status !== 401 && html`<p class="problem" role="alert">${error.message}</p>`;

// Shows `children(data)` once there is data. Data of another filter or checkpoint stays only until
// the right data comes or fails to, and is dimmed meanwhile.
export function Loaded({ from: { data, error, outdated }, children }) {
  return html`<${Problem} error=${error} />
    ${data && !(outdated && error)
      ? html`<div class="loaded" aria-busy=${outdated}>${children(data)}</div>`
      : error ? error.offline && html`<p class="empty">Not loaded yet.</p>` : html`<p class="empty loading">Loading…</p>`}`;
}

export const Tabs = ({ label, options, chosen, href }) => html`<nav class="tabs" aria-label=${label}>
  ${options.map(([value, text]) => html`<a href=${href(value)} aria-current=${value === chosen && "true"}>${text}</a>`)}
</nav>`;

// A plain <button> in a form would submit it.
export const Button = (props) => html`<button type="button" ...${props} />`;

export const More = ({ onClick, children }) => html`<${Button} class="more" onClick=${onClick}>${children ?? "Show more"}<//>`;
