// The frame around the pages: login, navigation, search, keys and theme.
import { render } from "preact";
import { get, send, useSignal } from "./api.js";
import { Attention, Inbox } from "./cases.js";
import { Dialog } from "./dialog.js";
import { Fleet } from "./fleet.js";
import { html, Icon, link, Session } from "./parts.js";
import { enterPlace, restoreScroll } from "./place.js";
import { Plots } from "./plots.js";
import { Search } from "./search.js";
import { Thread } from "./thread.js";
import { Threads } from "./threads.js";
import { useEffect, useLayoutEffect, useState } from "./vendor/hooks.js";

const PAGES = new Map(Object.entries({ inbox: Inbox, threads: Threads, thread: Thread, request: Search, plots: Plots, fleet: Fleet }));
const MENU = [["", "attention", "Attention"], ["inbox", "inbox", "Inbox"], ["threads", "threads", "Threads"], ["plots", "plots", "Activity"], ["fleet", "fleet", "Fleet"]];
const root = document.documentElement;
const container = document.getElementById("app");

function route() {
  enterPlace();
  const [, page = "", search] = location.hash.match(/^#\/([\w-]*)(.*)/s) ?? [];
  const { key, ref, ...parameters } = Object.fromEntries(new URLSearchParams(search)); // those two would be Preact's own
  return { page, parameters: { id: "", ...parameters } };
}

function switchTheme() {
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("foldline.theme", (root.dataset.theme = dark ? "light" : "dark"));
}

function onKey(event) {
  // A held key must not press one button after another.
  if (event.repeat && event.key === "Enter" && !event.target.closest("textarea")) return event.preventDefault();
  const typing = event.target.closest("dialog, textarea, select, input:not([type=range])");
  if (typing || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "/") {
    document.getElementById("search")?.select();
  } else if (/^[1-5]$/.test(event.key)) {
    location.hash = link(MENU[event.key - 1][0]);
  } else if (event.key === "j" || event.key === "k") {
    const rows = [...document.querySelectorAll("[data-row]")];
    const at = rows.indexOf(event.target.closest("li, tr, article")?.querySelector("[data-row]"));
    rows[Math.max(at + (event.key === "j" ? 1 : -1), 0)]?.focus();
  } else return;
  event.preventDefault();
}

function search(event) {
  event.preventDefault();
  const id = new FormData(event.target).get("id");
  if (id.trim()) location.hash = link("request", { id });
}

const Brand = () => html`<a class="brand" href="#/"><img src="assets/icon.svg" alt="" width="24" height="24" />Foldline</a>`;

// The form keeps the fragment, so that a link leads to its page after the login.
const TokenLogin = () => html`<main class="login"><form class="panel" action=${`./${location.hash}`}>
  <${Brand} />
  <h1>Log in</h1>
  <p>Open the link that <code>foldline serve</code> printed, or enter its token.</p>
  <label><span>Token</span><input name="token" type="password" required autofocus autocomplete="off" /></label>
  ${location.search === "?login=failed" && html`<p class="problem" role="alert">That token is not the right one. It may have changed when the server restarted.</p>`}
  <button class="primary">Log in</button>
</form></main>`;

const ApplicationLogin = () => html`<main class="login"><div class="panel">
  <${Brand} />
  <h1>Log in</h1>
  <p>Log in to the application in another tab, then continue here.</p>
  <button class="primary" onClick=${() => location.reload()}>Continue</button>
</div></main>`;

const CONNECTION_PROBLEMS = {
  lost: "The server or its database cannot be reached. What you see may be out of date; the page keeps trying.",
  out: html`You are no longer logged in. <a href="./" target="_blank">Log in again</a> in a new tab, and this page goes on.`,
};

function Bar({ page, session, connection }) {
  const logOut = () => send("DELETE", "session").then(
    () => location.reload(),
    (error) => alert(`The server could not record the logout, so a copy of this login may still work. ${error.message}`),
  );
  return html`<header class="bar"><div>
    <${Brand} />
    <nav aria-label="Pages">${MENU.map(([name, icon, title], index) => html`<a href=${link(name)} aria-keyshortcuts=${index + 1}
      aria-current=${(name === page || name === `${page}s`) && "page"}><${Icon} name=${icon} />${title}</a>`)}</nav>
    <form role="search" onSubmit=${search}>
      <${Icon} name="search" />
      <input id="search" name="id" aria-label="Request or thread id" placeholder="Request or thread id" autocomplete="off" spellcheck=${false} /><kbd>/</kbd>
    </form>
    <div class="tools">
      <span class="live" role="status" data-tone=${connection === "live" ? "done" : "failed"}>${{ live: "Live", lost: "Offline", out: "Logged out" }[connection]}</span>
      ${session.role === "reader" && html`<span class="tag">Read-only</span>`}
      ${session.name && html`<span class="user">${session.name}</span>`}
      <button class="square plain" aria-label="Switch between light and dark" title="Light or dark" onClick=${switchTheme}><${Icon} name="theme" /></button>
      ${session.by === "cookie" && html`<button class="square plain" aria-label="Log out" title="Log out" onClick=${logOut}><${Icon} name="exit" /></button>`}
    </div>
  </div>${connection !== "live" && html`<p class="problem" role="alert">${CONNECTION_PROBLEMS[connection]}</p>`}</header>`;
}

function App({ session }) {
  const [{ page, parameters }, setRoute] = useState(route);
  const [action, act] = useState(null);
  const [notice, setNotice] = useState("");
  const [connection, setConnection] = useState("live");
  useSignal("connection", setConnection);
  useLayoutEffect(() => {
    addEventListener("hashchange", () => setRoute(route()));
    addEventListener("keydown", onKey);
  }, []);
  useEffect(() => {
    const timer = setTimeout(() => setNotice(""), 4000);
    return () => clearTimeout(timer);
  }, [notice]);
  const subject = `${page} ${parameters.id}`;
  useLayoutEffect(() => {
    document.querySelector("main").focus({ preventScroll: true });
    scrollTo(0, 0);
  }, [subject]);
  useLayoutEffect(restoreScroll, [parameters]);
  const closed = (done) => {
    act((open) => (open === action ? null : open)); // the next dialog may have opened before this event
    setNotice(done);
  };
  return html`<${Session.Provider} value=${{ session, act }}>
    <${Bar} page=${page} session=${session} connection=${connection} />
    <main key=${subject} tabindex="-1"><${PAGES.get(page) ?? Attention} ...${parameters} /></main>
    ${action && html`<${Dialog} key=${action} action=${action} onClose=${closed} />`}
    <div class="toast" role="status">${notice && html`<p><${Icon} name="check" />${notice}</p>`}</div>
  <//>`;
}

root.dataset.theme = localStorage.getItem("foldline.theme") ?? "";
// The diagram measures its labels, and so needs the font first.
const font = document.fonts.load("500 13px Inter").catch(() => {});
const view = await get("session").then(
  (session) => html`<${App} session=${session} />`,
  (error) => error.status === 401
    ? html`<${container.dataset.login === "token" ? TokenLogin : ApplicationLogin} />`
    : html`<main><p class="problem" role="alert">${error.message}</p></main>`,
);
await font;
render(view, container);
