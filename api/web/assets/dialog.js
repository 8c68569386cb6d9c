// The dialog that confirms a change. It belongs to no list, so a live update cannot take away what is being typed.
import { send } from "./api.js";
import { FieldErrors, object } from "./forms.js";
import { Button, html, Session } from "./parts.js";
import { explain, isConflict } from "./refusals.js";
import { useContext, useEffect, useLayoutEffect, useRef, useState } from "./vendor/hooks.js";

const DOUBLE_CLICK_MS = 500;

// The second half of a double click or double tap lands on whatever has just appeared under it.
// So a form ignores the pointer for a moment after `shown` changes, and then any click that continues a series.
function useClickGuard(shown) {
  const [armedFor, arm] = useState();
  const clicked = useRef();
  useEffect(() => {
    clicked.current = false;
    const timer = setTimeout(() => arm(shown), DOUBLE_CLICK_MS);
    return () => clearTimeout(timer);
  }, [shown]);
  const onClickCapture = (event) => {
    clicked.current ||= event.detail === 1;
    if (event.detail > 1 && !clicked.current) event.preventDefault();
  };
  return { class: shown && armedFor === shown ? "" : "opening", onClickCapture };
}

export function Dialog({ action, onClose }) {
  const { session } = useContext(Session);
  const [dialog, title] = [useRef(), useRef()];
  const [content, setContent] = useState();
  const [{ problem, fields = [], conflict }, setRefusal] = useState({});
  const [sending, setSending] = useState(false);
  const guard = useClickGuard(content);

  // The focus begins on the title, where no key chooses or confirms anything.
  async function prepare() {
    title.current.focus();
    try {
      setContent(await action.prepare());
    } catch (error) {
      setContent({ view: html`<p class="problem" role="alert">${error.message}</p>` });
    }
    setRefusal({});
  }
  useLayoutEffect(() => {
    dialog.current.showModal();
    prepare();
  }, []);
  useLayoutEffect(() => dialog.current.querySelector('[aria-invalid="true"]')?.focus(), [problem]);
  useLayoutEffect(() => {
    const warn = (event) => event.preventDefault();
    if (sending) addEventListener("beforeunload", warn);
    return () => removeEventListener("beforeunload", warn);
  }, [sending]);

  async function submit(event) {
    event.preventDefault();
    if (sending || !content?.read) return;
    const form = new FormData(event.target);
    const [actor, comment] = [form.get("actor")?.trim() ?? null, form.get("comment") || null];
    setSending(true);
    setRefusal({});
    try {
      const signed = [["actor", JSON.stringify(actor)], ...(action.uncommented ? [] : [["comment", JSON.stringify(comment)]])];
      const body = object([...content.read(form), ...signed]);
      const reply = await send("POST", action.path ?? `threads/-/${action.verb}`, { thread_id: action.thread?.thread_id }, body);
      if (actor) localStorage.setItem("foldline.actor", actor);
      if (!content.report) return dialog.current.close(action.done);
      title.current.focus();
      setContent({ view: content.report(reply) });
      setSending(false);
    } catch (error) {
      setRefusal({ problem: await explain(error, action, content), fields: error.fields, conflict: isConflict(error) });
      setSending(false);
    }
  }

  // It stays open until the outcome is known. A browser may close it all the same, at a second Esc.
  const closed = ({ target }) => (sending && !target.returnValue ? target.showModal() : onClose(target.returnValue));

  return html`<dialog ref=${dialog} aria-labelledby="dialog-title" onCancel=${(event) => sending && event.preventDefault()} onClose=${closed}>
    <form onSubmit=${submit} ...${guard}>
      <header><h2 ref=${title} id="dialog-title" tabindex="-1">${action.title}</h2><span class="id">${action.thread?.thread_id}</span></header>
      <div class="content">
        <${FieldErrors.Provider} value=${fields}>${content?.view ?? html`<p class="quiet loading">Loading…</p>`}<//>
        ${content?.read && html`${!action.uncommented && html`<label><span>Comment <small>optional</small></span><textarea name="comment" rows="2" maxlength="10000"></textarea></label>`}
          ${!session.name && html`<label><span>Your name <small>for the audit trail</small></span>
            <input name="actor" required pattern=".*\\S.*" maxlength="255" autocomplete="name" defaultValue=${localStorage.getItem("foldline.actor") ?? ""} /></label>`}`}
      </div>
      <footer>
        ${problem && html`<div class="problem" role="alert">${problem}</div>`}
        <${Button} aria-disabled=${sending} onClick=${() => sending || dialog.current.close("")}>${content && !content.read ? "Close" : "Back"}<//>
        ${conflict && action.reviewable
          ? html`<${Button} key="review" onClick=${prepare}>Show it as it is now<//>`
          : content?.read && html`<button class=${action.danger ? "danger" : "primary"} aria-disabled=${sending}>${sending ? "Sending…" : action.confirm}</button>`}
      </footer>
    </form>
  </dialog>`;
}
