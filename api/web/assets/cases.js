// What needs a person: the first page, and the inbox.
import { Act, answer, cancel, resolve, retry } from "./actions.js";
import { get, pages, useLive } from "./api.js";
import { cannotVote, voteName } from "./approvals.js";
import { LeftRuns } from "./fleet.js";
import { asText, counted, cut, number, words } from "./format.js";
import { Age, Badge, Button, Empty, Heading, html, link, Loaded, More, Panel, Session, Tabs, ThreadLink } from "./parts.js";
import { usePlace } from "./place.js";
import { Question } from "./questions.js";
import { useContext } from "./vendor/hooks.js";

// Gives the cases, the button for more threads, and a function that gives a thread's button for its other items.
function useCases(need, first, mine = false) {
  const [wanted, want] = usePlace(`${need} threads`, first);
  const [perThread, setPerThread] = usePlace(`${need} per thread`, 20);
  const live = useLive(() => pages("inbox", { need, mine, per_thread: perThread }, "cases", wanted), [wanted, perThread], {
    unfinished: ({ items, more }) => more && !items.length,
  });
  const rest = ({ thread_id, more }) => more > 0 && html`<${Button} class="more" onClick=${() => setPerThread(perThread + Math.min(more, 200))}>
    ${counted(more, need === "answer" ? "more question" : "more call")} in ${thread_id}<//>`;
  // A longer list begins like the shorter one, which is therefore not outdated.
  return [{ ...live, outdated: false }, live.data?.more && html`<${More} onClick=${() => want(wanted + 25)} />`, rest];
}

export function Choices({ thread, interrupt }) {
  const { session } = useContext(Session);
  const { choices, approval } = interrupt;
  const barred = approval && session.role === "operator" && cannotVote(approval, session);
  if (barred) return html`<small>${barred}</small>`;
  if (!choices || choices.length > 4) return html`<${Act} action=${() => answer(thread, interrupt)}>Answer…<//>`;
  return choices.map((choice, index) => html`<${Act} action=${() => answer(thread, interrupt, index)}>${approval ? voteName(choice) : asText(choice)}<//>`);
}

export const Deadline = ({ interrupt: { deadline } }) =>
  deadline && (new Date(deadline) > Date.now() ? html`<span>Expires in <${Age} time=${deadline} /></span>` : html`<span>Expired</span>`);

const GIST_FIELDS = 8;

// Only long text is cut, never a number.
function gist(value) {
  if (value === null || typeof value !== "object") return value === null ? "Paused until someone answers" : cut(asText(value), 400);
  const fields = Object.entries(value);
  return [
    ...fields.slice(0, GIST_FIELDS).map(([key, item]) => html`<span class="pair"><i>${key}</i> ${summary(item)}</span>`),
    fields.length > GIST_FIELDS && html`<span class="pair"><i>and ${number(fields.length - GIST_FIELDS)} more</i></span>`,
  ];
}

function summary(value) {
  const text = asText(value);
  if (typeof value !== "object" || text.length <= 80) return cut(text, 160);
  return counted(Object.keys(value).length, Array.isArray(value) ? "item" : "field");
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
      ? html`<${Row} key=${effect.key} thread=${thread} title=${effect.name} detail=${cut(effect.reason ?? "", 300)}>
          <${Act} action=${() => resolve(thread, effect)}>Resolve…<//><//>`
      : html`<${Row} key=${thread.thread_id} thread=${thread} title="In doubt" detail=${thread.error} />`),
  },
  retry: {
    status: "failed", title: "Failed", none: "No thread has failed.", hint: "Stopped until someone retries or cancels",
    rows: (thread) => html`<${Row} key=${thread.thread_id} thread=${thread} detail=${cut(thread.error ?? "", 300)}
      title=${thread.compensating ? "Compensation" : thread.failed_nodes.join(", ") || "The run"}>
      <${Act} action=${() => retry(thread)}>Retry…<//>
      <${Act} action=${() => cancel(thread, thread.compensating)}>${thread.compensating ? "Stop undoing…" : "Cancel…"}<//><//>`,
  },
  answer: {
    status: "waiting", title: "Waiting longest", none: "No question is open.", hint: html`<a href="#/inbox">Open the inbox</a>`,
    rows: (thread) => thread.interrupts.map((interrupt) => html`<${Row} key=${interrupt.id} thread=${thread}
      title=${html`${interrupt.name ?? interrupt.node}${interrupt.approval && html` <small>${interrupt.approval.votes.length} of ${interrupt.approval.quorum} approved</small>`}`} detail=${html`${thread.asked_again[interrupt.id] && html`<span class="badge" data-tone="in_doubt">Asked again</span> `}${gist(interrupt.value)}`}><${Choices} thread=${thread} interrupt=${interrupt} /><//>`),
  },
};

const NONE_YET = "Still looking for questions…";

function Cases({ need }) {
  const { status, title, none, hint, rows } = NEEDS[need];
  const [live, more, rest] = useCases(need, 5);
  return html`<div data-tone=${status} class="toned"><${Panel} title=${title} aside=${html`<small>${hint}</small>`}>
    <${Loaded} from=${live}>${({ items }) => items.length
      ? html`<ul>${items.flatMap((thread) => [rows(thread), thread.more > 0 && need !== "retry" && html`<li>${rest(thread)}</li>`].flat())}</ul>`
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
    <${LeftRuns} />
    ${Object.keys(NEEDS).map((need) => html`<${Cases} need=${need} />`)}`;
}

const Card = ({ thread, interrupt }) => html`<article class="panel question">
  <header>
    <div class="who"><${ThreadLink} id=${thread.thread_id} /><small>${thread.graph} · ${interrupt.node}</small></div>
    <${Badge} status="waiting">${interrupt.name ?? "Question"}<//>
  </header>
  <div class="body"><${Question} thread=${thread} interrupt=${interrupt} /></div>
  <footer>
    <small class="note"><span>Waiting <${Age} time=${interrupt.asked_at} /></span><${Deadline} interrupt=${interrupt} /></small>
    <div class="tools"><${Choices} thread=${thread} interrupt=${interrupt} /></div>
  </footer>
</article>`;

// Someone with a name sees at first only what they may answer.
export function Inbox({ show = "" }) {
  const { name, role } = useContext(Session).session;
  const personal = !!name && role === "operator";
  const mine = personal && show !== "all";
  return html`<${Heading} title="Inbox" note=${mine ? "What you may answer or approve, the oldest first." : "Open questions, the oldest first."}>
      ${personal && html`<${Tabs} label="Whose" chosen=${show} href=${(show) => link("inbox", { show })} options=${[["", "For me"], ["all", "All"]]} />`}
    <//>
    <${Cards} key=${mine} mine=${mine} />`;
}

function Cards({ mine }) {
  const [live, more, rest] = useCases("answer", 24, mine);
  const questions = (thread) => [
    ...thread.interrupts.map((one) => html`<${Card} key=${one.id} thread=${thread} interrupt=${one} />`),
    thread.more > 0 && html`<div class="panel rest">${rest(thread)}</div>`,
  ];
  return html`<${Loaded} from=${live}>${({ items }) => items.length
      ? html`<div class="cards">${items.flatMap(questions)}</div>`
      : html`<div class="panel"><${Empty} icon=${!more && "check"}>${more ? NONE_YET : `No question is open${mine ? " for you" : ""}.`}<//></div>`}<//>
    ${more}`;
}
