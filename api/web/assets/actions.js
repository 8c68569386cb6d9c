// The changes that a person can make, and the dialog that confirms each. The dialog belongs to no
// list, so that a live update cannot take away what is being typed.
import { answerFields, checkedJson, object } from "./answers.js";
import { send } from "./api.js";
import { Desk, html, Value } from "./parts.js";
import { useContext, useLayoutEffect, useRef, useState } from "./vendor/hooks.js";

export const argumentsOf = ({ args, kwargs }) => (Object.keys(kwargs).length ? { ...args, ...kwargs } : args);

export function answer(thread, interrupt, chosen) {
  const { view, read } = answerFields(interrupt, chosen);
  return {
    thread, verb: "answer", title: `Answer ${interrupt.name ?? interrupt.node}`, confirm: "Send answer", done: "Answer sent",
    view: html`${interrupt.value != null && html`<div class="inset"><${Value} value=${interrupt.value} /></div>`}${view}`,
    read: (form) => [["interrupt_id", JSON.stringify(interrupt.id)], ["value", read(form)]],
  };
}

function Verdict({ effect }) {
  const [done, setDone] = useState(false);
  return html`<p>Check with the provider whether this call happened.</p>
    <div class="inset"><${Value} value=${{ key: effect.key, attempt: effect.attempts, arguments: argumentsOf(effect), reason: effect.reason }} open=${3} /></div>
    <fieldset class="options stacked" onChange=${(event) => setDone(event.target.value === "true")}>
      <legend>What did you find?</legend>
      <label><input type="radio" name="done" value="true" required />
        <span>It happened<small>The run goes on with the result that you enter.</small></span></label>
      <label><input type="radio" name="done" value="false" />
        <span>It did not happen<small>The call may be made again. If it did happen, it would happen twice.</small></span></label>
    </fieldset>
    <label hidden=${!done}><span>Result <small>JSON, as the call would have returned it</small></span>
      <textarea name="result" class="id" rows="2" required=${done} spellcheck=${false}></textarea></label>`;
}

export const resolve = (thread, effect) => ({
  thread, verb: "resolve", title: `Resolve ${effect.name}`, confirm: "Resolve", done: "Doubt resolved",
  view: html`<${Verdict} effect=${effect} />`,
  read: (form) => [
    ["key", JSON.stringify(effect.key)], ["attempt", effect.attempts], ["done", form.get("done")],
    ...(form.get("done") === "true" ? [["result", checkedJson(form.get("result"), "The result")]] : []),
  ],
});

export const retry = (thread) => ({
  thread, verb: "retry", title: "Retry this thread?", confirm: "Retry", done: "Retry requested",
  view: html`<div class="inset text">${thread.error}</div>
    <p>A worker runs the failed step again. Effects that completed are not repeated.</p>`,
});

export const cancel = (thread) => ({
  thread, verb: "cancel", title: "Cancel this run?", confirm: "Cancel the run", done: "Cancel requested", danger: true,
  view: html`<p>${thread.status === "done" ? "This run has finished." : "The run stops."} Those of its effects that
    have a compensation are undone, newest first. This cannot be taken back.</p>`,
});

// A button that readers do not get.
export function Act({ action, kind, children }) {
  const { session, act } = useContext(Desk);
  return session.role === "operator" && html`<button class=${kind} onClick=${() => act(action())}>${children}</button>`;
}

export function Dialog({ action, onClose }) {
  const { session } = useContext(Desk);
  const dialog = useRef();
  const [{ busy, error }, setState] = useState({});
  useLayoutEffect(() => dialog.current.showModal(), []);

  async function submit(event) {
    event.preventDefault();
    if (busy) return;
    const form = new FormData(event.target);
    const [actor, comment] = [form.get("actor")?.trim() ?? null, form.get("comment") || null];
    setState({ busy: true });
    try {
      const signed = [["actor", JSON.stringify(actor)], ["comment", JSON.stringify(comment)]];
      const body = object([...(action.read?.(form) ?? []), ...signed]);
      await send("POST", `threads/-/${action.verb}`, { thread_id: action.thread.thread_id }, body);
      if (actor) localStorage.setItem("foldline.actor", actor);
      dialog.current?.close(action.done);
    } catch (error) {
      setState({ error });
    }
  }

  return html`<dialog ref=${dialog} aria-labelledby="dialog-title" onClose=${(event) => onClose(event.target.returnValue)}>
    <form onSubmit=${submit}>
      <header><h2 id="dialog-title">${action.title}</h2><span class="id">${action.thread.thread_id}</span></header>
      ${action.view}
      <label><span>Comment <small>optional</small></span><textarea name="comment" rows="2" maxlength="10000"></textarea></label>
      ${!session.name && html`<label><span>Your name <small>for the audit trail</small></span>
        <input name="actor" required maxlength="255" autocomplete="name" defaultValue=${localStorage.getItem("foldline.actor") ?? ""} /></label>`}
      ${error && html`<p class="problem" role="alert">${error.message}</p>`}
      <footer>
        <button type="button" onClick=${() => dialog.current.close("")}>Back</button>
        <button class=${action.danger ? "danger" : "primary"} aria-disabled=${busy}>${action.confirm}</button>
      </footer>
    </form>
  </dialog>`;
}
