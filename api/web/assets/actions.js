// The changes that a person can make. Each is described for the dialog:
//   thread, verb    where it is sent; or `path`, for a change that is not to one thread
//   uncommented     whether it takes no comment
//   title, confirm, done, danger
//   reviewable      whether preparing it again, after a refusal, shows the thread as it is then
//   prepare()       gives, or promises, the dialog's content:
//     view          what is shown and entered
//     read(form)    the body, as pairs of a name and JSON text; absent if there is nothing to send
//     report(reply) what is shown afterwards, if the dialog is to stay open
//     position      of the thread as it was shown, from which the decisions of others are looked up
//     subject, labels   the names of the value and of its fields, for errors
//   concerns(event) whether someone else's decision explains a refusal
import { get } from "./api.js";
import { voteName } from "./approvals.js";
import { Failures } from "./errors.js";
import { asText, counted, cut, number, words } from "./format.js";
import { choiceForm, jsonForm, schemaForm, textForm } from "./forms.js";
import { html, Session } from "./parts.js";
import { Question } from "./questions.js";
import { argumentsOf, isTree, Value } from "./values.js";
import { useContext, useState } from "./vendor/hooks.js";

// A button that readers do not get.
export function Act({ action, kind, children }) {
  const { session, act } = useContext(Session);
  return session.role === "operator" && html`<button class=${kind} onClick=${() => act(action())}>${children}</button>`;
}

export const answer = (thread, interrupt, chosen) => ({
  thread, verb: "answer",
  ...(interrupt.approval
    ? { title: `Vote on ${interrupt.name}`, confirm: "Send vote", done: "Vote counted" }
    : { title: `Answer ${interrupt.name ?? interrupt.node}`, confirm: "Send answer", done: "Answer sent" }),
  concerns: ({ type, data }) => (type === "Resumed" || type === "Voted" ? data.id === interrupt.id && (type === "Voted") === !!interrupt.approval : true),
  prepare() {
    const { choices, response_schema: schema } = interrupt;
    // An answer that a validator refused is offered for editing. One to a question that has changed is not.
    const again = thread.asked_again[interrupt.id];
    const refused = again?.answered && !again.changes.length ? again.answer : undefined;
    const { view, read, labels } = choices ? choiceForm(choices, chosen, interrupt.approval ? voteName : asText)
      : schema ? (schemaForm(schema, "Answer", refused) ?? jsonForm(schema, "Answer", refused)) : textForm("Answer");
    return {
      position: thread.position, subject: "The answer", labels,
      view: html`<div class="inset"><${Question} thread=${thread} interrupt=${interrupt} /></div>${view}`,
      read: (form) => [["interrupt_id", JSON.stringify(interrupt.id)], ["value", read(form)]],
    };
  },
});

export function signal(thread, { signals: names, id: wait }) {
  const id = `dashboard-${crypto.getRandomValues(new Uint32Array(4)).join("-")}`; // so that sending it again changes nothing
  const [name, value] = [choiceForm(names, names.length === 1 ? 0 : undefined, asText, "Signal"), textForm("Value", "optional")];
  return {
    thread, verb: "signal", title: "Send a signal", confirm: "Send signal", done: "Signal sent", uncommented: true,
    prepare: () => ({
      position: thread.position, subject: "The value",
      view: html`<p>It takes the place of the one that the thread waits for, and cannot be taken back.</p>${name.view}${value.view}`,
      read: (form) => [["name", name.read(form)], ["value", form.get("value") ? value.read(form) : null], ["id", JSON.stringify(id)], ["wait", JSON.stringify(wait)]],
    }),
  };
}

const Option = ({ title, children, ...input }) => html`<label><input type="radio" required ...${input} />
  <span>${title}<small>${children}</small></span></label>`;

// A value's types without its data, so that nobody copies the result of another call.
function shapeOf(value, depth = 2) {
  if (Array.isArray(value)) return "[…]";
  if (!isTree(value)) return value === null ? "null" : { string: "text", number: "number", boolean: "true or false" }[typeof value];
  const fields = Object.entries(value).filter(([key]) => key !== "$type");
  return depth ? `{${fields.map(([key, item]) => `${JSON.stringify(key)}: ${shapeOf(item, depth - 1)}`).join(", ")}}` : "{…}";
}

// Says how a result differs from an earlier one. Unlike a schema, that is only a hint.
function difference(result, earlier) {
  if (shapeOf(result, 0) !== shapeOf(earlier, 0)) return `is ${shapeOf(result, 0)}, but earlier calls returned ${shapeOf(earlier)}`;
  const missing = shapeOf(earlier, 0) === "{…}" ? Object.keys(earlier).filter((key) => key !== "$type" && !Object.hasOwn(result, key)) : [];
  return missing.length ? `lacks ${missing.join(", ")}, which earlier calls returned` : null;
}

// The form for an effect's result: from its declared type, or else JSON that is compared with an earlier result.
async function resultForm(thread, effect) {
  const schema = effect.result_schema;
  const typed = schema && schemaForm(schema, "Result");
  if (typed) return typed;
  const { view, read } = jsonForm(schema, "Result");
  const example = await get("threads/-/example", { thread_id: thread.thread_id, effect: effect.name });
  if (!example.found) return { view, read };
  return {
    view: html`${view}<small>Earlier calls returned <code>${cut(shapeOf(example.result), 600)}</code></small>
      <label class="check"><input type="checkbox" name="unusual" />Send it even if it has another shape</label>`,
    read(form) {
      const message = !form.has("unusual") && difference(JSON.parse(read(form)), example.result);
      if (message) throw Object.assign(new Error(message), { fields: [{ path: [], message }] });
      return read(form);
    },
  };
}

function Verdict({ effect, children }) {
  const [found, setFound] = useState();
  return html`<p>Check with the provider whether this call happened.</p>
    <div class="inset"><${Value} value=${{ key: effect.key, attempt: effect.attempts, arguments: argumentsOf(effect), reason: effect.reason }} open=${3} /></div>
    <fieldset class="options stacked" onChange=${(event) => setFound(event.target.value)}>
      <legend>What did you find?</legend>
      <${Option} name="found" value="done" title="It happened">The run goes on with the result that you enter.<//>
      <${Option} name="found" value="not done" title="It did not happen">The call may be made again. If it did happen, it would happen twice.<//>
      <${Option} name="found" value="failed" title="It was refused">The run goes on as if the call had raised this error.<//>
    </fieldset>
    <fieldset class="group" hidden=${found !== "done"} disabled=${found !== "done"}>${children}</fieldset>
    ${found === "failed" && html`<label><span>Error <small>as in CardDeclined: it has expired</small></span><input name="error" required autocomplete="off" /></label>`}`;
}

export const resolve = (thread, effect) => ({
  thread, verb: "resolve", title: `Resolve ${effect.name}`, confirm: "Resolve", done: "Doubt resolved",
  concerns: (event) => event.key === effect.key,
  async prepare() {
    const { view, read, labels } = await resultForm(thread, effect);
    return {
      position: thread.position, subject: "The result", labels,
      view: html`<${Verdict} effect=${effect}>${view}<//>`,
      read: (form) => [
        ["key", JSON.stringify(effect.key)], ["attempt", effect.attempts], ["done", form.get("found") === "done"],
        ...(form.get("found") === "done" ? [["result", read(form)]] : []),
        ...(form.has("error") ? [["error", JSON.stringify(form.get("error"))]] : []),
      ],
    };
  },
});

const ifMatch = ({ etag }) => () => [["if_match", JSON.stringify(etag)]];

export const correct = (thread, effect) => ({
  thread, verb: "resolve", title: `Correct the result of ${effect.name}`, confirm: "Correct it", done: "Result corrected",
  async prepare() {
    const { view, read, labels } = await resultForm(thread, effect);
    return {
      position: thread.position, subject: "The result", labels,
      view: html`<div class="inset"><${Value} value=${{ arguments: argumentsOf(effect), "result now": effect.result }} open=${3} /></div>
        <p>Its compensation, and a step that has not ended, get the new result. What finished steps wrote to the state stays.</p>${view}`,
      read: (form) => [["key", JSON.stringify(effect.key)], ["done", true], ["correct", true], ["result", read(form)], ...ifMatch(thread)()],
    };
  },
});

// Retry and cancel read the thread when their dialog opens, and name that state in what they send.
export const retry = (thread) => ({
  thread, verb: "retry", title: "Retry this thread?", confirm: "Retry", done: "Retry requested", reviewable: true,
  async prepare() {
    const now = await get("threads/-", { thread_id: thread.thread_id, brief: true });
    return {
      position: now.position,
      read: now.failures.length ? ifMatch(now) : null,
      view: now.failures.length
        ? html`<div class="inset"><${Failures} failures=${now.failures} open=${false} /></div>
            <p>A worker runs the failed step again. Effects that completed are not repeated.</p>`
        : html`<p>There is nothing to retry. The thread is now: <b>${words(now.status)}</b>.</p>`,
    };
  },
});

const Calls = ({ title, effects: { count, newest } }) => count > 0 && html`<section aria-label=${title}>
  <h3>${title} <small>${counted(count, "call")}</small></h3>
  <ul class="inset calls">
    ${newest.map((effect) => html`<li><b>${effect.name}</b>(${cut(Object.values(argumentsOf(effect)).map(asText).join(", "), 200)})
      ${effect.result !== null && html`<small> returned ${cut(asText(effect.result), 200)}</small>`}</li>`)}
    ${count > newest.length && html`<li class="quiet">and ${number(count - newest.length)} older ones</li>`}
  </ul>
</section>`;

const STANDING = {
  done: "This run has finished.", failed: "This run has failed.", waiting: "This run is waiting.", in_doubt: "This run has a call in doubt.",
};

function Consequences({ now }) {
  const [undoing, setUndoing] = useState(true);
  const underWay = !STANDING[now.status];
  const matters = underWay || now.undone.count + now.unknown.count + now.children.length > 0;
  return html`<p><b>${STANDING[now.status] ?? "This run is under way."}</b> ${" "}
      ${!matters && "It has done nothing that would be undone. "}A cancel cannot be taken back.</p>
    ${matters && html`<fieldset class="options stacked" onChange=${(event) => setUndoing(event.target.value === "true")}>
      <${Option} name="compensate" value="true" defaultChecked title="Stop and undo">${underWay && "Also the calls that it makes before it stops."}<//>
      <${Option} name="compensate" value="false" title="Stop without undoing">All that it has done stays, for good.<//>
    </fieldset>`}
    <${Calls} title=${undoing ? "Will be undone" : "Will not be undone"} effects=${now.undone} />
    <${Calls} title=${undoing ? "Undone only if they happened and can be" : "May have happened"} effects=${now.unknown} />
    <${Calls} title="Cannot be undone" effects=${now.kept} />
    ${now.children.length > 0 && html`<section aria-label="Children">
      <h3>${undoing ? "Children that are cancelled and undone too" : "Children that are stopped too, unless they are done"}</h3>
      <p class="inset">${now.children.map((child) => child.thread_id).join(", ")}</p></section>`}`;
}

// A run that is being undone already can only be told to leave the rest.
export const cancel = (thread, givingUp) => ({
  thread, verb: "cancel", danger: true, reviewable: true,
  ...(givingUp
    ? { title: "Stop undoing this run?", confirm: "Stop undoing", done: "The rest will not be undone" }
    : { title: "Cancel this run?", confirm: "Cancel the run", done: "Cancel requested" }),
  async prepare() {
    const now = await get("threads/-/undo", { thread_id: thread.thread_id });
    if (now.status === "cancelled" || (now.cancelled && !givingUp)) return { view: html`<p>This run has been cancelled already.</p>` };
    return {
      position: now.position,
      read: (form) => [...ifMatch(now)(), ["compensate", !givingUp && form.get("compensate") !== "false"]],
      view: givingUp
        ? html`<p>The run ends as cancelled. This cannot be taken back.</p><${Calls} title="Will not be undone" effects=${now.undone} />`
        : html`<${Consequences} now=${now} />`,
    };
  },
});
