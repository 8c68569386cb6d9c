// Events in order, a hundred at a time.
import { clock, date, instant, number } from "./format.js";
import { html, ThreadLink, Value } from "./parts.js";

export const PAGE = 100;

const effect = (verb) => ({ data }) => html`<b>${data.effect}</b> ${verb}${data.attempt > 1 && html` <span class="tag">attempt ${data.attempt}</span>`}`;
const node = (verb) => ({ node, path }) => html`<b>${[...path, node ?? "Input"].join(" / ")}</b> ${verb}`;
const error = ({ error }) => error && `${error.type}: ${error.message}`;
const THEN = { retry: "failed, and is retried", handle: "failed, and its handler takes over" };
const ASKED = { sleep: "sleeps", key: "waits for a key that another run holds", breakpoint: "stops at a breakpoint" };

// Per type of event: its tone, its line, and the part of its data that is shown beneath.
const TOLD = {
  RunStarted: ["running", () => html`<b>Run started</b>`, (data) => data.writes],
  RunCompleted: ["done", () => html`<b>Run completed</b>`],
  RunFailed: ["failed", () => html`<b>Run failed</b>`, error],
  RunAborted: ["cancelled", node("aborted the run"), (data) => data.reason],
  RunCancelled: ["cancelled", () => html`<b>Run cancelled</b>`],
  RetryRequested: ["running", () => html`<b>Retry requested</b>`],
  CancelRequested: ["cancelled", () => html`<b>Cancel requested</b>`],
  Claimed: ["in_doubt", () => "Taken over from a process that ended"],
  StateUpdated: ["running", () => html`<b>State edited</b>`, (data) => data.patch],
  NodeCompleted: ["done", node("completed"), (data) => data.writes],
  NodeFailed: ["failed", (event) => node(THEN[event.data.then] ?? "failed")(event), error],
  NodeSkipped: ["ready", node("was skipped")],
  SubgraphStarted: ["ready", ({ node }) => html`<b>${node}</b> entered its subgraph`, (data) => data.writes],
  ValueRecorded: ["ready", node("recorded a value"), (data) => data.value],
  CallCompleted: ["ready", node("finished a call"), (data) => data.result],
  Interrupted: ["waiting", (event) => node(ASKED[event.data.kind] ?? `asks ${event.data.name ?? "a question"}`)(event), (data) => data.value],
  Resumed: ["waiting", node("was answered"), (data) => data.value],
  InterruptExpired: ["waiting", node("reached its deadline")],
  EffectIntended: ["ready", (event) => effect(event.data.undoes ? "is called to compensate" : "is called")(event)],
  EffectCompleted: ["done", (event) => effect(event.data.by === "caller" ? "succeeded" : "was found to have happened")(event), (data) => data.result],
  EffectFailed: ["failed", effect("failed"), error],
  EffectInDoubt: ["in_doubt", effect("is in doubt"), (data) => data.reason],
  EffectNotDone: ["in_doubt", (event) => effect(event.data.by === "retry" ? "is safe to call again" : "was found not to have happened")(event)],
  EffectDisputed: ["in_doubt", effect("is disputed"), (data) => data.reason],
  DisputeClosed: ["done", effect("is no longer disputed")],
  EffectReused: ["done", effect("reused an earlier result"), (data) => data.result],
  EffectShared: ["ready", effect("shared its result"), (data) => data.thread],
};

function Entry({ event, named }) {
  const [tone, line, part] = TOLD[event.type] ?? ["ready", () => html`<b>${event.type}</b>`, (data) => data];
  const detail = part?.(event.data);
  const shown = detail != null && JSON.stringify(detail) !== "{}";
  return html`<li data-tone=${tone}>
    <time datetime=${event.at} title=${instant(event.at)}>${clock(event.at)}</time>
    <div class="entry">
      <p>
        <span>${line(event)}${event.actor && html` by <b>${event.actor}</b>`}</span>
        ${named && html`<${ThreadLink} id=${event.thread_id} />`}<code>${event.type}</code>
      </p>
      ${event.comment && html`<blockquote class="text">${event.comment}</blockquote>`}
      ${shown && html`<div class="detail"><${Value} value=${detail} open=${1} /></div>`}
    </div>
  </li>`;
}

export function Timeline({ page: { events, offset, total }, go, named }) {
  const end = offset + events.length;
  const button = (text, to, disabled) => html`<button aria-disabled=${disabled} onClick=${() => disabled || go(to)}>${text}</button>`;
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
