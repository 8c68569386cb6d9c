// The list of threads, and the search for a request.
import { get, pages, query, useLive } from "./api.js";
import { compact, counted, instant, words } from "./format.js";
import { Age, Badge, Empty, Heading, html, link, Loaded, More, Panel, Tabs, ThreadLink } from "./parts.js";
import { Timeline } from "./timeline.js";
import { useState } from "./vendor/hooks.js";

const Table = ({ threads }) => html`<div class="scroll"><table>
  <thead><tr><th>Thread</th><th>Status</th><th>Graph</th><th class="wide">Since</th><th class="right">For</th></tr></thead>
  <tbody>${threads.map((thread) => html`<tr key=${thread.thread_id}>
    <td><${ThreadLink} id=${thread.thread_id} /></td>
    <td><${Badge} status=${thread.status} /></td>
    <td>${thread.graph}</td>
    <td class="wide quiet">${instant(thread.since)}</td>
    <td class="right"><${Age} time=${thread.since} /></td>
  </tr>`)}</tbody>
</table></div>`;

export function Threads({ status = "", graph = "", order = "" }) {
  const [wanted, want] = useState(50);
  const { data: counts = {} } = useLive(() => get("counts"), []);
  const filter = { status, graph, newest_first: order !== "oldest" };
  const live = useLive(() => pages("threads", filter, "threads", wanted), [status, graph, order, wanted]);
  const to = (changes) => link("threads", { status, graph, order, ...changes });
  const statuses = Object.entries(counts).filter(([name, count]) => count || name === status);
  return html`<${Heading} title="Threads">
      <input type="search" aria-label="Graph" placeholder="Filter by graph" defaultValue=${graph}
        onChange=${(event) => (location.hash = to({ graph: event.target.value }))} />
      <${Tabs} label="Order" chosen=${order} href=${(order) => to({ order })} options=${[["", "Newest"], ["oldest", "Oldest"]]} />
    <//>
    <${Tabs} label="Status" chosen=${status} href=${(status) => to({ status })}
      options=${[["", "All"], ...statuses.map(([name, count]) => [name, html`${words(name)} <small>${compact(count)}</small>`])]} />
    <div class="panel"><${Loaded} from=${live}>${({ items, more }) => html`
      ${items.length ? html`<${Table} threads=${items} />` : html`<${Empty}>No thread matches.<//>`}
      ${more && html`<${More} onClick=${() => want(wanted + 100)} />`}`}<//></div>`;
}

export function Request({ id }) {
  const [offset, setOffset] = useState(0);
  const live = useLive(async () => {
    try {
      const audit = await get("audit/-", { request_id: id, offset, limit: 100, brief: true });
      const each = (thread_id) => get("threads/-", { thread_id, brief: true });
      return { ...audit, found: await Promise.all(audit.threads.slice(0, 20).map(each)) };
    } catch (error) {
      if (error.status === 404) return {};
      throw error;
    }
  }, [offset]);
  const { threads, total } = live.data ?? {};
  const csv = html`<small><a href=${`api/audit/-/csv${query({ request_id: id })}`} download>Download CSV</a></small>`;
  return html`<${Heading} title=${`Request ${id}`} note=${threads && `${counted(total, "event")} in ${counted(threads.length, "thread")}`} />
    <${Loaded} from=${live}>${(audit) => audit.found
      ? html`<div class="panel"><${Table} threads=${audit.found} /></div>
          ${audit.total > 0 && html`<${Panel} title="Audit trail" aside=${csv}><${Timeline} page=${audit} go=${setOffset} named=${threads.length > 1} /><//>`}`
      : html`<div class="panel"><${Empty} icon="search">No request or thread has this id. Ids must match exactly.<//></div>`}<//>`;
}
