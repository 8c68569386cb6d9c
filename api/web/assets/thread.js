// One thread: what it needs, its path through the graph, its state at each checkpoint, its effects and events.
import { Act, cancel, correct, resolve, retry, signal } from "./actions.js";
import { get, query, useLive } from "./api.js";
import { Choices, Deadline } from "./cases.js";
import { Diagram } from "./diagram.js";
import { Failures } from "./errors.js";
import { Children, Signals } from "./family.js";
import { clock, counted, instant, nodeName, number } from "./format.js";
import { Age, Badge, Empty, Heading, html, Icon, link, Loaded, More, Panel, ThreadLink } from "./parts.js";
import { usePlace } from "./place.js";
import { Question } from "./questions.js";
import { PAGE, Timeline } from "./timeline.js";
import { argumentsOf, LoadMore, Value } from "./values.js";

const ROOM = 16_000; // bytes per value that the server sends at first

const Callout = ({ status, title, tools, children }) => html`<section class="callout" data-tone=${status}>
  <${Icon} name=${status} />
  <div class="what"><h2>${title}</h2>${children}</div>
  <div class="tools">${tools}</div>
</section>`;

const Awaited = ({ thread, awaited }) => html`<${Callout} status="waiting"
  title=${`${awaited.node} waits for the signal ${awaited.signals.join(" or ")}`} tools=${html`<${Act} action=${() => signal(thread, awaited)}>Send signal…<//>`}>
  <small><${Deadline} interrupt=${awaited} /></small><//>`;

const Needs = ({ thread }) => html`
  ${thread.effects.filter((effect) => effect.status === "in_doubt").map((effect) => html`<${Callout} key=${effect.key} status="in_doubt"
    title=${`${effect.name} may or may not have happened`} tools=${html`<${Act} kind="primary" action=${() => resolve(thread, effect)}>Resolve…<//>`}>
    <p class="text">${effect.reason}</p><//>`)}
  ${thread.status === "failed" && html`<${Callout} status="failed" title="This thread has failed"
    tools=${html`<${Act} kind="primary" action=${() => retry(thread)}>Retry…<//>`}><${Failures} failures=${thread.failures} /><//>`}
  ${thread.awaits.filter((awaited) => !awaited.child).slice(0, 20).map((awaited) => html`<${Awaited} thread=${thread} awaited=${awaited} />`)}
  ${thread.interrupts.map((interrupt) => html`<${Callout} key=${interrupt.id} status="waiting"
    title=${`${interrupt.node} waits for ${interrupt.name ?? "an answer"}`} tools=${html`<${Choices} thread=${thread} interrupt=${interrupt} />`}>
    <${Question} thread=${thread} interrupt=${interrupt} /><small><${Deadline} interrupt=${interrupt} /></small><//>`)}`;

const Change = ({ change: { key, kind, before, after, by }, credited }) => html`<li>
  <div><b>${key}</b>${credited && html`<small>by ${by.join(", ")}</small>`}</div>
  <div>
    ${(kind === "changed" || kind === "removed") && html`<del><${Value} value=${before} /></del>`}
    ${kind !== "removed" && html`<ins>${kind === "appended" && html`<small>appended</small>`}<${Value} value=${after} /></ins>`}
  </div>
</li>`;

const ChangeList = ({ changes, credited }) => html`<ul class="changes">
  ${changes.map((change) => html`<${Change} key=${change.key} change=${change} credited=${credited && change.by.length > 0} />`)}
</ul>`;

const Changes = ({ at }) => html`
  ${at.pending.length > 0 && html`<${Panel} title="Written so far" aside=${html`<small>The step has not ended</small>`}>
    <${ChangeList} changes=${at.pending} credited /><//>`}
  <${Panel} title="Changes" aside=${html`<small title=${instant(at.at)}>${stepOf(at)} · ${clock(at.at)}</small>`}>
    ${at.changes.length
      ? html`<${ChangeList} changes=${at.changes} credited=${at.ran.length > 1} />`
      : html`<${Empty}>This step changed nothing.<//>`}
  <//>`;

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

function Effect({ thread, effect }) {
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
      ${effect.correctable && html`<${Act} action=${() => correct(thread, effect)}>Correct…<//>`}
    </div>
    <${Value} value=${Object.fromEntries(Object.entries(facts).filter(([, fact]) => fact != null))} />
  </li>`;
}

function Effects({ thread, more }) {
  const { effects } = thread;
  const [shown, show] = usePlace("effects", 5);
  const showMore = () => (shown >= effects.length ? more() : show(shown * 4));
  return html`<${Panel} title="Effects" aside=${html`<small>Newest first</small>`}>
    <ul class="effects">${effects.toReversed().slice(0, shown).map((effect) => html`<${Effect} thread=${thread} effect=${effect} />`)}</ul>
    ${(effects.length > shown || more) && html`<${More} onClick=${showMore} />`}
  <//>`;
}

// The events of a thread; the last page follows it.
export function Events({ id }) {
  const [offset, setOffset] = usePlace("events", null);
  const live = useLive(() => get("threads/-/events", { thread_id: id, brief: true, offset, limit: PAGE }), [offset], { threadId: id });
  return html`<${Panel} title="Timeline">
    <${Loaded} from=${live}>${(page) => html`<${Timeline} page=${page} go=${(to) => setOffset(to + PAGE >= page.total ? null : to)} />`}<//>
  <//>`;
}

function History({ id, children }) {
  const [chosen, choose] = usePlace("checkpoint", null);
  const [room, setRoom] = usePlace("room", ROOM);
  const step = useLive(() => get("threads/-/checkpoint", { thread_id: id, brief: true, number: chosen, room }), [chosen, room], { threadId: id });
  const download = (at) => html`<small><a href=${`api/threads/-/checkpoint${query({ thread_id: id, number: at.number })}`} download="checkpoint.json">Download JSON</a></small>`;
  return html`<div class="columns thread">
    <div class="stack pinned">
      <${Panel} title="Path" aside=${chosen !== null && html`<button class="link" onClick=${() => choose(null)}>Back to now</button>`}>
        ${step.data && html`<${Slider} checkpoint=${step.data} chosen=${chosen} choose=${choose} />`}
        <${Loaded} from=${step}>${(at) => html`<${Diagram} graph=${at.graph} />`}<//>
      <//>
    </div>
    <div class="stack">
      ${step.data && html`<${Loaded} from=${step}>${(at) => html`<${Changes} at=${at} />
        <${Panel} title="State" aside=${download(at)}>
          <div class="body"><${LoadMore.Provider} value=${() => setRoom(room * 4)}><${Value} value=${at.values} /><//></div>
        <//>`}<//>`}
      ${children}
      <${Events} id=${id} />
    </div>
  </div>`;
}

export function Thread({ id }) {
  const [most, setMost] = usePlace("items", 200);
  const [room, setRoom] = usePlace("question room", ROOM);
  const live = useLive(() => get("threads/-", { thread_id: id, brief: true, most, room }), [most, room], { threadId: id });
  const moreOf = (...lists) => lists.some((list) => list.length >= most) && (() => setMost(most * 4));
  const thread = live.data;
  const undone = thread && ["cancelled", "compensating", "erased"].includes(thread.status);
  const givingUp = thread?.effects.some(({ compensation }) => compensation in COMPENSATION);
  const note = thread && html`<${Badge} status=${thread.status} />
    <span>for <${Age} time=${thread.since} /></span>
    ${thread.graph && html`<span>Graph <a href=${link("threads", { graph: thread.graph })}>${thread.graph}</a></span>`}
    ${thread.request_id && html`<span>Request <a href=${link("request", { id: thread.request_id })}>${thread.request_id}</a></span>`}
    ${thread.parent && html`<span>Child of <${ThreadLink} id=${thread.parent} /></span>`}
    ${thread.awaits.some((awaited) => awaited.child) && html`<span>Waits for a child</span>`}
    ${["waiting", "ready"].includes(thread.status) && !thread.awaits.length && !thread.interrupts.length && new Date(thread.wake_at) > Date.now() && html`<span>Wakes in <${Age} time=${thread.wake_at} /></span>`}
    ${thread.version > 0 && html`<span>Version ${thread.version}</span>`}
    ${thread.queue && html`<span>Queue <a href=${link("fleet")}>${thread.queue.name}</a>${thread.queue.key && `, key ${thread.queue.key}`}${!!thread.queue.priority && `, priority ${thread.queue.priority}`}</span>`}
    ${thread.status === "ready" && html`<span>${thread.queue?.queued_since ? "Waits for its turn" : "A worker will carry it on"}</span>`}
    ${undone && thread.error && html`<span class="text">${thread.error}</span>`}`;
  return html`<${Heading} title=${id} note=${note}>
      ${givingUp ? html`<${Act} action=${() => cancel(thread, true)}>Stop undoing…<//>` : thread?.graph && !undone && html`<${Act} action=${() => cancel(thread)}>Cancel run…<//>`}
    <//>
    <${Loaded} from=${{ ...live, outdated: false }}>${() => thread.status === "erased"
      ? html`<div class="panel"><${Empty}>This thread's data was erased.<//></div>`
      : !thread.graph ? html`<div class="panel"><${Empty}>This thread has not been started.<//></div><${Signals} thread=${thread} />`
      : html`<${LoadMore.Provider} value=${() => setRoom(room * 4)}><${Needs} thread=${thread} /><//>
        ${moreOf(thread.interrupts, thread.failures, thread.signals) && html`<div class="panel"><${More} onClick=${() => setMost(most * 4)} /></div>`}
        <${History} id=${id}>
          ${thread.children.length > 0 && html`<${Children} thread=${thread} />`}
          ${thread.signals.length > 0 && html`<${Signals} thread=${thread} />`}
          ${thread.effects.length > 0 && html`<${Effects} thread=${thread} more=${moreOf(thread.effects)} />`}<//>`}<//>`;
}
