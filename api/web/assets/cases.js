// What needs a person: the first page, and the inbox.
import { Act, answer, cancel, resolve, retry } from "./actions.js";
import { get, pages, useLive } from "./api.js";
import { asText, number, words } from "./format.js";
import { Age, Badge, Empty, Heading, html, link, Loaded, More, Panel, ThreadLink, Value } from "./parts.js";
import { useState } from "./vendor/hooks.js";

function useCases(need, first) {
  const [wanted, want] = useState(first);
  const live = useLive(() => pages("inbox", { need }, "cases", wanted), [wanted], {
    unfinished: ({ items, more }) => more && !items.length,
  });
  return [live, live.data?.more && html`<${More} onClick=${() => want(wanted + 25)} />`];
}

export function Choices({ thread, interrupt }) {
  const { choices } = interrupt;
  if (!choices || choices.length > 4) return html`<${Act} action=${() => answer(thread, interrupt)}>Answer…<//>`;
  return choices.map((choice, index) => html`<${Act} action=${() => answer(thread, interrupt, index)}>${asText(choice)}<//>`);
}

export const Deadline = ({ interrupt: { deadline } }) =>
  deadline && (new Date(deadline) > Date.now() ? html`<span>Expires in <${Age} time=${deadline} /></span>` : html`<span>Expired</span>`);

function gist(value) {
  if (value === null || typeof value !== "object") return value === null ? "Paused until someone answers" : asText(value);
  return Object.entries(value).slice(0, 8).map(([key, item]) => html`<span class="pair"><i>${key}</i> ${asText(item).slice(0, 200)}</span>`);
}

const Row = ({ thread, title, detail, children }) => html`<li class="row">
  <div class="who"><${ThreadLink} id=${thread.thread_id} /><small>${thread.graph}</small></div>
  <div class="what"><b>${title}</b><small>${detail}</small></div>
  <${Age} time=${thread.since} />
  <div class="tools">${children}</div>
</li>`;

const NEEDS = {
  resolve: {
    status: "in_doubt", title: "In doubt", none: "No call is in doubt.", hint: "These calls may or may not have happened",
    rows: (thread) => (thread.doubts.length ? thread.doubts : [null]).map((effect) => effect
      ? html`<${Row} key=${effect.key} thread=${thread} title=${effect.name} detail=${effect.reason}>
          <${Act} action=${() => resolve(thread, effect)}>Resolve…<//><//>`
      : html`<${Row} key=${thread.thread_id} thread=${thread} title="In doubt" detail=${thread.error} />`),
  },
  retry: {
    status: "failed", title: "Failed", none: "No thread has failed.", hint: "Stopped until someone retries or cancels",
    rows: (thread) => html`<${Row} key=${thread.thread_id} thread=${thread} detail=${thread.error}
      title=${thread.compensating ? "Compensation" : thread.failed_nodes.join(", ") || "The run"}>
      <${Act} action=${() => retry(thread)}>Retry…<//>
      ${!thread.compensating && html`<${Act} action=${() => cancel(thread)}>Cancel…<//>`}<//>`,
  },
  answer: {
    status: "waiting", title: "Waiting longest", none: "No question is open.", hint: html`<a href="#/inbox">Open the inbox</a>`,
    rows: (thread) => thread.interrupts.map((interrupt) => html`<${Row} key=${interrupt.id} thread=${thread}
      title=${interrupt.name ?? interrupt.node} detail=${gist(interrupt.value)}><${Choices} thread=${thread} interrupt=${interrupt} /><//>`),
  },
};

const NONE_YET = "Looking for questions among the threads that are stuck…";

function Cases({ need }) {
  const { status, title, none, hint, rows } = NEEDS[need];
  const [live, more] = useCases(need, 5);
  return html`<div data-tone=${status} class="toned"><${Panel} title=${title} aside=${html`<small>${hint}</small>`}>
    <${Loaded} from=${live}>${({ items }) => items.length
      ? html`<ul>${items.flatMap(rows)}</ul>`
      : html`<${Empty} icon=${!more && "check"}>${more ? NONE_YET : none}<//>`}<//>
    ${more}
  <//></div>`;
}

export function Attention() {
  const { data: counts } = useLive(() => get("counts"), []);
  return html`<${Heading} title="Needs attention" note="Threads that will not move until a person acts." />
    <nav class="tiles" aria-label="Threads by status">
      ${["in_doubt", "failed", "waiting", "ready", "running", "done"].map((status) => html`<a class="tile" href=${link("threads", { status })} data-tone=${status}>
        <span>${words(status)}</span><b>${counts ? number(counts[status]) : "–"}</b>
      </a>`)}
    </nav>
    ${Object.keys(NEEDS).map((need) => html`<${Cases} need=${need} />`)}`;
}

const Question = ({ thread, interrupt }) => html`<article class="panel question">
  <header>
    <div class="who"><${ThreadLink} id=${thread.thread_id} /><small>${thread.graph} · ${interrupt.node}</small></div>
    <${Badge} status="waiting">${interrupt.name ?? "Question"}<//>
  </header>
  <div class="body">${interrupt.value === null ? gist(null) : html`<${Value} value=${interrupt.value} />`}</div>
  <footer>
    <small class="note"><span>Waiting <${Age} time=${interrupt.asked_at} /></span><${Deadline} interrupt=${interrupt} /></small>
    <div class="tools"><${Choices} thread=${thread} interrupt=${interrupt} /></div>
  </footer>
</article>`;

export function Inbox() {
  const [live, more] = useCases("answer", 24);
  const questions = (thread) => thread.interrupts.map((one) => html`<${Question} key=${one.id} thread=${thread} interrupt=${one} />`);
  return html`<${Heading} title="Inbox" note="Open questions, the oldest first." />
    <${Loaded} from=${live}>${({ items }) => items.length
      ? html`<div class="cards">${items.flatMap(questions)}</div>`
      : html`<div class="panel"><${Empty} icon=${!more && "check"}>${more ? NONE_YET : "No question is open."}<//></div>`}<//>
    ${more}`;
}
