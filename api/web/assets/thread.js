// One thread: what it needs, its way through the graph, its state at each checkpoint, its effects and events.
import { Act, argumentsOf, cancel, resolve, retry } from "./actions.js";
import { get, query, useLive } from "./api.js";
import { Choices, Deadline } from "./cases.js";
import { Diagram } from "./diagram.js";
import { clock, instant, nodeName, number, words } from "./format.js";
import { Age, Badge, Empty, Heading, html, Icon, link, Loaded, Panel, Value } from "./parts.js";
import { PAGE, Timeline } from "./timeline.js";
import { useState } from "./vendor/hooks.js";

const Callout = ({ status, title, tools, children }) => html`<section class="callout" data-tone=${status}>
  <${Icon} name=${status} />
  <div class="what"><h2>${title}</h2>${children}</div>
  <div class="tools">${tools}</div>
</section>`;

const Needs = ({ thread }) => html`
  ${thread.effects.filter((effect) => effect.status === "in_doubt").map((effect) => html`<${Callout} key=${effect.key} status="in_doubt"
    title=${`${effect.name} may or may not have happened`} tools=${html`<${Act} kind="primary" action=${() => resolve(thread, effect)}>Resolve…<//>`}>
    <p class="text">${effect.reason}</p><//>`)}
  ${thread.status === "failed" && html`<${Callout} status="failed" title="This thread has failed"
    tools=${html`<${Act} kind="primary" action=${() => retry(thread)}>Retry…<//>`}><p class="text">${thread.error}</p><//>`}
  ${thread.interrupts.map((interrupt) => html`<${Callout} key=${interrupt.id} status="waiting"
    title=${`${interrupt.node} waits for ${interrupt.name ?? "an answer"}`} tools=${html`<${Choices} thread=${thread} interrupt=${interrupt} />`}>
    ${interrupt.value !== null && html`<${Value} value=${interrupt.value} />`}<small><${Deadline} interrupt=${interrupt} /></small><//>`)}`;

const Change = ({ change: { key, kind, before, after } }) => html`<li>
  <b>${key}</b>
  <div>
    ${(kind === "changed" || kind === "removed") && html`<del><${Value} value=${before} /></del>`}
    ${kind !== "removed" && html`<ins>${kind === "appended" && html`<small>appended</small>`}<${Value} value=${after} /></ins>`}
  </div>
</li>`;

function stepOf({ source, ran }) {
  if (source === "input" || ran[0] === "__start__") return source === "input" ? "A run begins" : "Input applied";
  return source === "loop" ? `After ${ran.map(nodeName).join(", ")}` : source === "fork" ? "Forked" : "State edited";
}

// `chosen` is null while the slider follows the thread.
function Slider({ checkpoint, chosen, choose }) {
  const [at, last] = [chosen ?? checkpoint.number, checkpoint.count - 1];
  const go = (to) => choose(to >= last ? null : Math.max(to, 0));
  return html`<div class="slider">
    <button class="square" aria-label="Previous checkpoint" aria-disabled=${at <= 0} onClick=${() => go(at - 1)}><${Icon} name="left" /></button>
    <input type="range" aria-label="Checkpoint" aria-valuetext=${`${at + 1} of ${last + 1}`} min="0" max=${last} value=${at}
      onInput=${(event) => go(event.target.valueAsNumber)} />
    <button class="square" aria-label="Next checkpoint" aria-disabled=${at >= last} onClick=${() => go(at + 1)}><${Icon} name="right" /></button>
    <small>${number(at + 1)} of ${number(last + 1)}</small>
  </div>`;
}

const COMPENSATION = { compensated: "compensating", due: "compensating", compensating: "compensating", failed: "failed", "in doubt": "in_doubt" };

const Effects = ({ effects }) => html`<${Panel} title="Effects" aside=${effects.length >= 200 && html`<small>The last 200</small>`}>
  <div class="scroll"><table class="effects">
    <thead><tr><th>Effect</th><th>Status</th><th class="right">Attempts</th><th>Arguments</th><th>Outcome</th><th>Compensation</th></tr></thead>
    <tbody>${effects.map((effect) => html`<tr>
      <td><div class="who"><b>${effect.name}</b><small class="id" title=${effect.key}>${effect.key}</small></div></td>
      <td><${Badge} status=${effect.status} /></td>
      <td class="right">${effect.attempts}</td>
      <td><${Value} value=${Object.keys(effect.kwargs).length ? argumentsOf(effect) : effect.args} open=${1} /></td>
      <td><${Value} value=${effect.error ?? effect.reason ?? effect.result} open=${1} /></td>
      <td>${effect.compensates
        ? html`<span class="quiet">Undoes ${effects.find((other) => other.key === effect.compensates)?.name ?? effect.compensates}</span>`
        : COMPENSATION[effect.compensation]
          ? html`<${Badge} status=${COMPENSATION[effect.compensation]}>${words(effect.compensation)}<//>`
          : html`<span class="quiet">${words(effect.compensation ?? "none")}</span>`}</td>
    </tr>`)}</tbody>
  </table></div>
<//>`;

function History({ id, effects }) {
  const [chosen, choose] = useState(null);
  const [offset, setOffset] = useState(null);
  const [about, watch] = [{ thread_id: id, brief: true }, { threadId: id }];
  const step = useLive(() => get("threads/-/checkpoint", { ...about, number: chosen }), [chosen], watch);
  const events = useLive(() => get("threads/-/events", { ...about, offset, limit: PAGE }), [offset], watch);
  const at = step.data;
  const whole = `api/threads/-/checkpoint${query({ thread_id: id, number: at?.number })}`;
  return html`<div class="columns">
    <div class="stack pinned">
      <${Panel} title="Path" aside=${chosen !== null && html`<button class="link" onClick=${() => choose(null)}>Back to now</button>`}>
        <${Loaded} from=${step}>${() => html`<${Slider} checkpoint=${at} chosen=${chosen} choose=${choose} /><${Diagram} graph=${at.graph} />`}<//>
      <//>
    </div>
    <div class="stack">
      ${at && html`<${Panel} title="Changes" aside=${html`<small title=${instant(at.at)}>${stepOf(at)} · ${clock(at.at)}</small>`}>
          ${at.changes.length
            ? html`<ul class="changes">${at.changes.map((change) => html`<${Change} key=${change.key} change=${change} />`)}</ul>`
            : html`<${Empty}>This step changed nothing.<//>`}
        <//>
        <${Panel} title="State" aside=${html`<small><a href=${whole} download="checkpoint.json">Download JSON</a></small>`}>
          <div class="body"><${Value} value=${at.values} /></div>
        <//>`}
    </div>
  </div>
  ${effects.length > 0 && html`<${Effects} effects=${effects} />`}
  <${Panel} title="Timeline">
    <${Loaded} from=${events}>${(page) => html`<${Timeline} page=${page} go=${(to) => setOffset(to + PAGE >= page.total ? null : to)} />`}<//>
  <//>`;
}

export function Thread({ id }) {
  const live = useLive(() => get("threads/-", { thread_id: id, brief: true }), [], { threadId: id });
  const thread = live.data;
  const undone = thread && ["cancelled", "compensating", "erased"].includes(thread.status);
  const note = thread && html`<${Badge} status=${thread.status} />
    <span>for <${Age} time=${thread.since} /></span>
    ${thread.graph && html`<span>Graph <a href=${link("threads", { graph: thread.graph })}>${thread.graph}</a></span>`}
    ${thread.request_id && html`<span>Request <a href=${link("request", { id: thread.request_id })}>${thread.request_id}</a></span>`}
    ${thread.status === "waiting" && !thread.interrupts.length && new Date(thread.wake_at) > Date.now() && html`<span>Wakes in <${Age} time=${thread.wake_at} /></span>`}
    ${thread.status === "ready" && html`<span>A worker will carry it on</span>`}
    ${undone && thread.error && html`<span class="text">${thread.error}</span>`}`;
  return html`<${Heading} title=${id} note=${note}>
      ${thread && !undone && html`<${Act} action=${() => cancel(thread)}>Cancel run…<//>`}
    <//>
    <${Loaded} from=${live}>${() => thread.status === "erased"
      ? html`<div class="panel"><${Empty}>This thread's data was erased.<//></div>`
      : html`<${Needs} thread=${thread} /><${History} id=${id} effects=${thread.effects} />`}<//>`;
}
