// Throughput, failures and waiting time.
import { get, useLive } from "./api.js";
import { compact, day, duration, instant, minute, number } from "./format.js";
import { Empty, Heading, html, link, Loaded, Panel, Tabs } from "./parts.js";

const PERIODS = [["900", "15 min"], ["3600", "1 hour"], ["86400", "24 hours"], ["604800", "7 days"]];
const sum = (counts) => counts.reduce((total, count) => total + count, 0);

// An even, round number, so that the middle line has a round one too.
function ceiling(most) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(most, 1)));
  return [2, 4, 6, 8, 10].map((times) => times * unit).find((top) => top >= most);
}

// `layers` are stacked, each a tone, a name and its counts.
function Plot({ title, note, layers, since, until }) {
  const [start, span] = [+new Date(since), new Date(until) - new Date(since)];
  const totals = layers[0][2].map((_, bin) => sum(layers.map(([, , counts]) => counts[bin])));
  const top = ceiling(Math.max(...totals));
  const tick = span > 2 * 86400e3 ? day : minute;
  const told = (bin) => [instant(start + (span * bin) / totals.length), ...layers.map(([, name, counts]) => `${number(counts[bin])} ${name}`)];
  return html`<${Panel} title=${title} aside=${html`<small>per ${duration(span / 1000 / totals.length)}${note && `; ${note}`}</small>`}>
    <div class="totals">${layers.map(([tone, name, counts]) => html`<p data-tone=${tone}><b>${number(sum(counts))}</b> <span>${name}</span></p>`)}</div>
    <div class="plot" role="img" aria-label=${`${title} over time, at most ${Math.max(...totals)} in one bar`}>
      <div class="scale">${[top, top / 2, 0].map((value) => html`<span>${compact(value)}</span>`)}</div>
      <div class="bars">${totals.map((_, bin) => html`<div title=${told(bin).join("\n")}>
        ${layers.map(([tone, , counts]) => counts[bin] > 0 && html`<i data-tone=${tone} style=${{ height: `${(100 * counts[bin]) / top}%` }} />`)}
      </div>`)}</div>
      <div class="ticks">${[0, 1, 2, 3, 4].map((part) => html`<span>${tick(start + (span * part) / 4)}</span>`)}</div>
    </div>
  <//>`;
}

const Meter = ({ tone, part, of, children }) => html`<td class="meter"><div>
  <span class=${part ? "" : "quiet"}>${part ? children : "–"}</span>
  <span class="track">${part > 0 && html`<i data-tone=${tone} style=${{ width: `${(100 * part) / of}%` }} />`}</span>
</div></td>`;

function Nodes({ nodes }) {
  const most = (measure) => nodes.reduce((top, node) => Math.max(top, measure(node) ?? 0), 0);
  const [completed, failed, waited] = [most((n) => n.completed), most((n) => Math.max(n.failed_attempts, n.in_doubt)), most((n) => n.waits?.p95)];
  return html`<div class="scroll"><table>
    <thead><tr><th>Node</th><th>Completed</th><th>Threads failed</th><th>Attempts failed</th><th>Threads in doubt</th><th>Median wait</th><th>95th percentile</th></tr></thead>
    <tbody>${nodes.toSorted((a, b) => b.completed - a.completed).slice(0, 500).map((node) => html`<tr>
      <td class="name"><b>${node.node}</b> <a class="quiet" href=${link("plots", { graph: node.graph })}>${node.graph}</a></td>
      <${Meter} tone="running" part=${node.completed} of=${completed}>${number(node.completed)}<//>
      <${Meter} tone="failed" part=${node.failed} of=${failed}>${number(node.failed)}<//>
      <${Meter} tone="failed" part=${node.failed_attempts} of=${failed}>${number(node.failed_attempts)}<//>
      <${Meter} tone="in_doubt" part=${node.in_doubt} of=${failed}>${number(node.in_doubt)}<//>
      ${["median", "p95"].map((rank) => html`<${Meter} tone="waiting" part=${node.waits?.[rank]} of=${waited}>${node.waits && duration(node.waits[rank])}<//>`)}
    </tr>`)}</tbody>
  </table></div>`;
}

export function Plots({ seconds = "86400", graph }) {
  const live = useLive(() => get("statistics", { seconds, graph }), [seconds, graph], { unfinished: (data) => !data.whole });
  const cut = live.data?.whole === false;
  const note = html`<span>${graph ? html`Graph ${graph} · <a href=${link("plots", { seconds })}>show all</a>` : "All graphs in this log."}</span>
    ${cut && html`<span>This log is busy: the plots cover its newest events, since ${instant(live.data.since)}.</span>`}`;
  return html`<${Heading} title="Activity" note=${note}>
      <${Tabs} label="Period" options=${PERIODS} chosen=${seconds} href=${(seconds) => link("plots", { seconds, graph })} />
    <//>
    <${Loaded} from=${live}>${({ series, nodes, since, until }) => html`<div class="columns even">
        <${Plot} title="Throughput" since=${since} until=${until} layers=${[["running", "runs completed", series.finished]]} />
        <${Plot} title="Failures" note="each thread once, even if it has recovered" since=${since} until=${until} layers=${[["failed", "threads failed", series.failed], ["in_doubt", "had a call in doubt", series.in_doubt]]} />
      </div>
      <${Panel} title="Per node" aside=${html`<small>A wait lasts from a question to its answer or deadline</small>`}>
        ${nodes.length ? html`<${Nodes} nodes=${nodes} />` : html`<${Empty}>No node ran in this period.<//>`}
      <//>`}<//>`;
}
