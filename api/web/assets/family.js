// A thread's children, and the signals that it has not received yet.
import { get, useLive } from "./api.js";
import { number } from "./format.js";
import { Age, Badge, html, More, Panel, ThreadLink } from "./parts.js";
import { usePlace } from "./place.js";
import { Value } from "./values.js";

// The parent's log has only a child's end, so the statuses are read from the children themselves.
export function Children({ thread: { thread_id, children } }) {
  const [shown, show] = usePlace("children", 10);
  const { data: statuses = {} } = useLive(() => get("threads/-/children", { thread_id }), [children.length]);
  const stuckFirst = (child) => (["in_doubt", "failed"].includes(statuses[child.thread_id]) ? 0 : 1);
  return html`<${Panel} title="Children" aside=${html`<small>${number(children.filter((child) => child.end).length)} of ${number(children.length)} ended</small>`}>
    <div class="scroll"><table>
      <thead><tr><th>Thread</th><th>Status</th><th>Graph</th></tr></thead>
      <tbody>${children.toSorted((a, b) => stuckFirst(a) - stuckFirst(b)).slice(0, shown).map((child) => {
        const status = statuses[child.thread_id] ?? child.end;
        return html`<tr key=${child.thread_id}>
          <td><${ThreadLink} id=${child.thread_id} /></td>
          <td>${status && html`<${Badge} status=${status} />`}</td>
          <td>${child.graph} ${child.on_cancel === "keep" && html`<span class="tag">Outlives a cancel</span>`}</td>
        </tr>`;
      })}</tbody>
    </table></div>
    ${children.length > shown && html`<${More} onClick=${() => show(shown * 5)} />`}
  <//>`;
}

export function Signals({ thread: { signals, status } }) {
  const [shown, show] = usePlace("signals", 10);
  const ended = status === "done" || status === "cancelled";
  return html`<${Panel} title="Signals not received" aside=${html`<small>${ended ? "The run ended without them" : "Oldest first"}</small>`}>
    <ul class="effects">${signals.slice(0, shown).map(({ name, value, actor, at }) => html`<li>
      <div class="tools"><b>${name}</b><small>${actor && `from ${actor}, `}<${Age} time=${at} /> ago</small></div>
      ${value !== null && html`<div><${Value} value=${value} /></div>`}
    </li>`)}</ul>
    ${signals.length > shown && html`<${More} onClick=${() => show(shown * 5)} />`}
  <//>`;
}
