// The list of threads.
import { get, pages, useLive } from "./api.js";
import { compact, instant, words } from "./format.js";
import { Age, Badge, Empty, Heading, html, link, Loaded, More, Tabs, ThreadLink } from "./parts.js";
import { usePlace } from "./place.js";

const MOST_COUNTED = 1000; // per status, for one graph: the server counts those by reading them

export const Table = ({ threads }) => html`<div class="scroll"><table>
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
  const [wanted, want] = usePlace("threads", 50);
  const counting = useLive(() => get("counts", graph ? { graph, most: MOST_COUNTED } : {}), [graph]);
  const counts = counting.data ?? {};
  const shown = (count) => (counting.outdated ? "–" : `${compact(count)}${graph && count >= MOST_COUNTED ? "+" : ""}`);
  const filter = { status, graph, newest_first: order !== "oldest" };
  const live = useLive(() => pages("threads", filter, "threads", wanted), [status, graph, order, wanted]);
  const to = (changes) => link("threads", { status, graph, order, ...changes });
  const statuses = Object.entries(counts).filter(([name, count]) => count || name === status);
  return html`<${Heading} title="Threads">
      <input type="search" key=${graph} aria-label="Graph" placeholder="Filter by graph" defaultValue=${graph}
        onChange=${(event) => (location.hash = to({ graph: event.target.value.trim() }))} />
      <${Tabs} label="Order" chosen=${order} href=${(order) => to({ order })} options=${[["", "Newest"], ["oldest", "Oldest"]]} />
    <//>
    <${Tabs} label="Status" chosen=${status} href=${(status) => to({ status })}
      options=${[["", "All"], ...statuses.map(([name, count]) => [name, html`${words(name)} <small>${shown(count)}</small>`])]} />
    <div class="panel"><${Loaded} from=${live}>${({ items, more }) => html`
      ${items.length ? html`<${Table} threads=${items} />` : html`<${Empty}>No thread matches.<//>`}
      ${more && html`<${More} onClick=${() => want(wanted + 100)} />`}`}<//></div>`;
}
