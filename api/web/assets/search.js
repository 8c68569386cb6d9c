// Search: a request with its audit trail, a thread, and the threads whose ids begin with the text.
import { get, query, useLive } from "./api.js";
import { counted, cut, number } from "./format.js";
import { Empty, Heading, html, Loaded, More, Panel } from "./parts.js";
import { usePlace } from "./place.js";
import { Events } from "./thread.js";
import { Table } from "./threads.js";
import { PAGE, Timeline } from "./timeline.js";

const URGENT = ["in_doubt", "failed", "waiting"];
const urgency = ({ status }) => (URGENT.includes(status) ? URGENT.indexOf(status) : URGENT.length);

function Request({ id }) {
  const [offset, setOffset] = usePlace("audit", 0);
  const [shown, show] = usePlace("runs", 20);
  const live = useLive(() => get("audit/-", { request_id: id, offset, limit: PAGE, brief: true }), [offset]);
  const csv = html`<small><a href=${`api/audit/-/csv${query({ request_id: id })}`} download>Download CSV</a></small>`;
  return html`<${Loaded} from=${live}>${(audit) => html`
    <${Panel} title="This request" aside=${html`<small>${counted(audit.total, "event")} in ${counted(audit.runs.length, "thread")}</small>`}>
      <${Table} threads=${audit.runs.toSorted((a, b) => urgency(a) - urgency(b)).slice(0, shown)} />
      ${audit.runs.length > shown && html`<${More} onClick=${() => show(shown * 5)}>Show more (${number(audit.runs.length - shown)} left)<//>`}
    <//>
    <${Panel} title="Audit trail" aside=${csv}><${Timeline} page=${audit} go=${setOffset} named=${audit.runs.length > 1} /><//>`}<//>`;
}

// The server reads for a limited time per page, so a page may be empty and still have a `next`.
async function find(text, pages) {
  const found = await get("search", { text, limit: 50 });
  for (let read = 1; read < pages && found.next; read++) {
    const { threads, next } = await get("search", { text, limit: 50, after: found.next });
    Object.assign(found, { threads: [...found.threads, ...threads], next });
  }
  return found;
}

export function Search({ id }) {
  const [pages, setPages] = usePlace("search pages", 1);
  // Reading the list of all threads is too much to repeat at every change of the log.
  const live = useLive(() => find(id, pages), [pages], { threadId: id.trim().replace(/\p{Cc}/gu, "").slice(0, 255) });
  const { text = id, request, thread } = live.data ?? {};
  return html`<${Heading} title=${request ? `Request ${text}` : thread ? `Thread ${text}` : `Search for ${text}`} />
    <${Loaded} from=${live}>${({ threads, next }) => html`
      ${request ? html`<${Request} id=${text} />` : thread && html`<div class="panel"><${Table} threads=${[thread]} /></div><${Events} id=${text} />`}
      ${(threads.length > 0 || next) && html`<${Panel} title=${`Threads that begin with ${cut(text, 16)}`}>
        ${threads.length ? html`<${Table} threads=${threads} />` : html`<${Empty} icon="search">None among the newest threads.<//>`}
        ${next && html`<${More} onClick=${() => setPages(pages * 4)}>Search older threads<//>`}<//>`}
      ${!request && !thread && !threads.length && !next && html`<div class="panel"><${Empty} icon="search">No request has this id, and no thread's id begins with it.<//></div>`}`}<//>`;
}
