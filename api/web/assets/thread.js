// One thread: what it needs, its way through the graph, its state at each checkpoint, its effects and events.
import { Act, argumentsOf, cancel, resolve, retry } from "./actions.js";
import { get, query, useLive } from "./api.js";
import { Choices, Deadline } from "./cases.js";
import { Diagram } from "./diagram.js";
import { clock, counted, instant, nodeName, number } from "./format.js";
import { Age, Badge, Empty, Heading, html, Icon, link, Loaded, More, Panel, Value } from "./parts.js";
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

const COMPENSATION = { due: "compensating", compensating: "compensating", failed: "failed", "in doubt": "in_doubt" };

function Effect({ effect }) {
  const { name, key, status, attempts, compensates, compensation } = effect;
  const facts = {
    key,
    undoes: compensates,
    arguments: argumentsOf(effect),
    result: effect.result,
    error: effect.error ?? effect.reason,
  };
  return html`<li>
    <div class="tools">
      <b>${name}</b><${Badge} status=${status} />
      ${!compensates && compensation && compensation !== status && html`<${Badge} status=${COMPENSATION[compensation] ?? "ready"}>Compensation: ${compensation}<//>`}
      <small>${effect.node} · ${counted(attempts, "attempt")}</small>
    </div>
    <${Value} value=${Object.fromEntries(Object.entries(facts).filter(([, fact]) => fact != null))} />
  </li>`;
}

function Effects({ effects }) {
  const [shown, show] = useState(5);
  return html`<${Panel} title="Effects" aside=${html`<small>${effects.length >= 200 ? "The last 200; the timeline has all" : "Newest first"}</small>`}>
    <ul class="effects">${effects.toReversed().slice(0, shown).map((effect) => html`<${Effect} effect=${effect} />`)}</ul>
    ${effects.length > shown && html`<${More} onClick=${() => show(shown * 4)} />`}
  <//>`;
}

function History({ id, effects }) {
  const [chosen, choose] = useState(null);
  const [offset, setOffset] = useState(null);
  const [about, watch] = [{ thread_id: id, brief: true }, { threadId: id }];
  const step = useLive(() => get("threads/-/checkpoint", { ...about, number: chosen }), [chosen], watch);
  const events = useLive(() => get("threads/-/events", { ...about, offset, limit: PAGE }), [offset], watch);
  const at = step.data;
  const whole = `api/threads/-/checkpoint${query({ thread_id: id, number: at?.number })}`;
  return html`<div class="columns thread">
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
      ${effects.length > 0 && html`<${Effects} effects=${effects} />`}
      <${Panel} title="Timeline">
        <${Loaded} from=${events}>${(page) => html`<${Timeline} page=${page} go=${(to) => setOffset(to + PAGE >= page.total ? null : to)} />`}<//>
      <//>
    </div>
  </div>`;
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
