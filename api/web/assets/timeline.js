// Events in order, a hundred at a time.
import { clock, date, instant, number } from "./format.js";
import { ErrorReport } from "./errors.js";
import { Button, html, ThreadLink } from "./parts.js";
import { Writes } from "./patches.js";
import { Differences } from "./questions.js";
import { argumentsOf, Value } from "./values.js";

export const PAGE = 100;

const effect = (verb) => ({ data }) => html`<b>${data.effect}</b> ${verb}${data.attempt > 1 && html` <span class="tag">attempt ${data.attempt}</span>`}`;
const node = (verb) => ({ node, path, data }) => html`<b>${[...path, node ?? "Input", ...(data.tasks ?? [])].join(" / ")}</b> ${verb}`;
const THEN = { retry: "failed, and is retried", handle: "failed, and its handler takes over" };
const ASKED = {
  sleep: "sleeps", key: "waits for a key that another run holds", breakpoint: "stops at a breakpoint",
  signal: "waits for a signal", child: "waits for a child", backoff: "waits to try again", limit: "waits for its turn under a limit",
};

const isEmpty = (value) => value == null || (typeof value === "object" && !Object.keys(value).length);
const value = (name) => (data) => !isEmpty(data[name]) && html`<${Value} value=${data[name]} open=${1} />`;
const writes = (name) => (data) => !isEmpty(data[name]) && html`<${Writes} writes=${data[name]} />`;
const error = (data) => html`<${ErrorReport} error=${data.error} />`;
const asks = ({ name, changes }) => `asks ${name ?? "a question"}${changes ? " again" : ""}`;
const question = (data) => (Array.isArray(data.changes)
  ? html`${data.note && html`<p class="text">${data.note}</p>`}<${Differences} changes=${data.changes} />`
  : value("value")(data.kind === "signal" ? { value: data.value.signals } : data));
const completed = ({ by, corrects }) => (corrects ? "had its result corrected" : by === "caller" ? "succeeded" : "was found to have happened");
const callArguments = ({ args }) => args && value("given")({ given: argumentsOf({ args: args[0], kwargs: args[1] }) });

// Per type of event: its tone, its line, and what is shown beneath.
const DESCRIPTIONS = {
  RunStarted: ["running", () => html`<b>Run started</b>`, writes("writes")],
  RunCompleted: ["done", () => html`<b>Run completed</b>`],
  RunFailed: ["failed", () => html`<b>Run failed</b>`, error],
  RunAborted: ["cancelled", node("aborted the run"), value("reason")],
  RunCancelled: ["cancelled", () => html`<b>Run cancelled</b>`],
  RetryRequested: ["running", () => html`<b>Retry requested</b>`],
  CancelRequested: ["cancelled", ({ data }) => html`<b>Cancel requested</b>${!data.compensate && ", without undoing,"}`],
  Claimed: ["in_doubt", () => "Taken over from a process that ended"],
  Forked: ["running", () => html`<b>Forked</b> from an earlier checkpoint`],
  Erased: ["cancelled", () => html`<b>Erased</b>`],
  StateUpdated: ["running", () => html`<b>State edited</b>`, writes("patch")],
  NodeCompleted: ["done", node("completed"), writes("writes")],
  NodeFailed: ["failed", (event) => node(THEN[event.data.then] ?? "failed")(event), error],
  NodeSkipped: ["ready", node("was skipped")],
  SubgraphStarted: ["ready", ({ node }) => html`<b>${node}</b> entered its subgraph`, writes("writes")],
  ValueRecorded: ["ready", (event) => node(html`recorded <b>${event.data.call}</b>`)(event), value("value")],
  CallCompleted: ["ready", (event) => node(html`ran <b>${event.data.call}</b>`)(event), value("result")],
  CallFailed: ["failed", (event) => node(html`caught the failure of <b>${event.data.call}</b>`)(event), error],
  Interrupted: ["waiting", (event) => node(ASKED[event.data.kind] ?? asks(event.data))(event), question],
  Resumed: ["waiting", node("was answered"), value("value")],
  Voted: ["waiting", (event) => node(event.data.approved ? "got an approval" : "got a rejection")(event)],
  Signalled: ["waiting", ({ data }) => html`Signal <b>${data.name}</b> was sent`, value("value")],
  SignalReceived: ["waiting", (event) => node(html`received the signal <b>${event.data.name}</b>`)(event)],
  SignalReturned: ["in_doubt", (event) => node(html`no longer took the signal <b>${event.data.name}</b>, and put it back`)(event)],
  ChildSpawned: ["running", (event) => node(html`started the child <${ThreadLink} id=${event.data.thread} />`)(event)],
  ChildEnded: ["done", ({ data }) => html`Child <${ThreadLink} id=${data.thread} />: ${data.end.status}`, (data) => value("value")(data.end)],
  ChildrenCancelled: ["cancelled", () => html`<b>Children cancelled</b>`, value("threads")],
  ParentLinked: ["running", ({ data }) => html`Started as a child of <${ThreadLink} id=${data.thread} />`],
  QueueAssigned: ["ready", ({ data }) => html`Put in the queue <b>${data.queue}</b>${data.key && `, with the key ${data.key}`}`],
  RunDelayed: ["ready", ({ data }) => `Delayed until ${instant(data.until / 1000)}`],
  RunLeft: ["in_doubt", () => "Left by a worker with older code"],
  HandedBack: ["running", () => html`<b>Handed back</b> to code of any version`],
  EffectsKept: ["done", node("made the effects so far final")],
  AttemptFailed: ["failed", (event) => node(html`had a failed attempt of <b>${event.data.call}</b>`)(event), error],
  AnswerUnused: ["in_doubt", node("did not use an earlier answer: that question has changed, or is no longer asked")],
  AnswerUsed: ["waiting", node("asked the answered question after all, and used its answer")],
  InterruptExpired: ["waiting", node("reached its deadline")],
  EffectIntended: ["ready", (event) => effect(event.data.undoes ? "is called to compensate" : "is called")(event), callArguments],
  EffectCompleted: ["done", (event) => effect(completed(event.data))(event), value("result")],
  EffectFailed: ["failed", (event) => effect(event.data.by === "caller" ? "failed" : "was found to have failed")(event), error],
  EffectInDoubt: ["in_doubt", effect("is in doubt"), value("reason")],
  ReconcileFailed: ["in_doubt", effect("could not be reconciled"), value("error")],
  EffectNotDone: ["in_doubt", (event) => effect(event.data.by === "retry" ? "is safe to call again" : "was found not to have happened")(event)],
  EffectDisputed: ["in_doubt", effect("is disputed"), value("reason")],
  DisputeClosed: ["done", effect("is no longer disputed")],
  EffectReused: ["done", effect("reused an earlier result"), value("result")],
  EffectShared: ["ready", effect("shared its result"), value("thread")],
};

function Entry({ event, named }) {
  const [tone, line, beneath] = DESCRIPTIONS[event.type] ?? ["ready", () => html`<b>${event.type}</b>`, (data) => value("data")({ data })];
  const detail = beneath?.(event.data);
  return html`<li data-tone=${tone}>
    <time datetime=${event.at} title=${instant(event.at)}>${clock(event.at)}</time>
    <div class="entry">
      <p>
        <span>${line(event)}${event.actor && html` by <b>${event.actor}</b>`}${event.data.unused && html` <span class="badge" data-tone="in_doubt">Not used</span>`}</span>
        ${named && html`<${ThreadLink} id=${event.thread_id} />`}<code>${event.type}</code>
      </p>
      ${event.comment && html`<blockquote class="text">${event.comment}</blockquote>`}
      ${"argument" in event.data && html`<div class="sent"><small>Sent</small><${Value} value=${event.data.argument} open=${0} /></div>`}
      ${detail && html`<div class="detail">${detail}</div>`}
    </div>
  </li>`;
}

export function Timeline({ page: { events, offset, total }, go, named }) {
  const end = offset + events.length;
  const button = (text, to, disabled) => html`<${Button} aria-disabled=${disabled} onClick=${() => disabled || go(to)}>${text}<//>`;
  const newDay = (event, index) => !index || date(event.at) !== date(events[index - 1].at);
  return html`${total > PAGE && html`<nav class="pager" aria-label="Pages of events">
      <small>${number(offset + 1)} to ${number(end)} of ${number(total)}</small>
      ${button("First", 0, !offset)}${button("Earlier", Math.max(offset - PAGE, 0), !offset)}
      ${button("Later", end, end >= total)}${button("Latest", total - PAGE, end >= total)}
    </nav>`}
    <ol class="timeline">${events.flatMap((event, index) => [
      newDay(event, index) && html`<li key=${`day ${offset + index}`} class="day">${date(event.at)}</li>`,
      html`<${Entry} key=${offset + index} event=${event} named=${named} />`,
    ])}</ol>`;
}
