// The list of threads.
import { Act } from "./actions.js";
import { get, pages, useLive } from "./api.js";
import { BULK, bulk } from "./bulk.js";
import { Filters } from "./filters.js";
import { compact, instant, words } from "./format.js";
import { Age, Badge, Empty, Heading, html, link, Loaded, More, Tabs, ThreadLink } from "./parts.js";
import { usePlace } from "./place.js";

const MOST_COUNTED = 1000; // per status, under a filter: the server counts those by reading them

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

export function Threads({ status = "", graph = "", queue = "", error = "", where = "", order = "" }) {
  const [wanted, want] = usePlace("threads", 50);
  const filtered = !!(graph || queue || error || where);
  const counting = useLive(() => get("counts", filtered ? { graph, queue, error, where, most: MOST_COUNTED } : {}), [graph, queue, error, where]);
  const shown = (count) => (counting.outdated ? "–" : `${compact(count)}${filtered && count >= MOST_COUNTED ? "+" : ""}`);
  const filter = { status, graph, queue, error, where };
  const live = useLive(() => pages("threads", { ...filter, newest_first: order !== "oldest" }, "threads", wanted), [status, graph, queue, error, where, order, wanted]);
  const to = (changes) => link("threads", { ...filter, order, ...changes });
  const statuses = Object.entries(counting.data ?? {}).filter(([name, count]) => count || name === status);
  const asJson = () => ({ status: status || null, graph: graph || null, queue: queue || null, error: error || null, where: JSON.parse(where || "null") });
  const actions = (filtered || status) && !live.outdated && live.data?.items.length ? Object.values(BULK) : [];
  return html`<${Heading} title="Threads">
      <${Tabs} label="Order" chosen=${order} href=${(order) => to({ order })} options=${[["", "Newest"], ["oldest", "Oldest"]]} />
    <//>
    <${Filters} graph=${graph} queue=${queue} error=${error} where=${where} to=${to} />
    <div class="heading">
      <${Tabs} label="Status" chosen=${status} href=${(status) => to({ status })}
        options=${[["", "All"], ...statuses.map(([name, count]) => [name, html`${words(name)} <small>${shown(count)}</small>`])]} />
      <div class="tools">${actions.map((each) => html`<${Act} action=${() => bulk(each, asJson())}>${each.button}…<//>`)}</div>
    </div>
    <div class="panel"><${Loaded} from=${live}>${({ items, more }) => html`
      ${items.length ? html`<${Table} threads=${items} />` : html`<${Empty}>No thread matches.<//>`}
      ${more && html`<${More} onClick=${() => want(wanted + 100)} />`}`}<//></div>`;
}
