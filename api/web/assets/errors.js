// Errors, with their tracebacks, causes and sub-exceptions.
import { nodeName, number } from "./format.js";
import { Button, html } from "./parts.js";
import { Value } from "./values.js";
import { useState } from "./vendor/hooks.js";

const frame = (place) => (Array.isArray(place) ? `${place[0]}:${place[1]} in ${place[2]}` : place);

export function ErrorReport({ error, relation, open }) {
  if (typeof error !== "object") return html`<${Value} value=${error} />`; // the mark of a cut
  const { type, message, traceback, cause, members } = error;
  return html`<div class="error">
    <p class="text">${relation && html`<small>${relation} </small>`}<b>${type}</b>${message && `: ${message}`}</p>
    ${traceback?.length > 0 && html`<details open=${open}><summary>Traceback</summary><pre tabindex="0">${[traceback].flat().map(frame).join("\n")}</pre></details>`}
    ${[members ?? []].flat().map((member) => html`<${ErrorReport} error=${member} relation="Contains" />`)}
    ${cause && html`<${ErrorReport} error=${cause} relation="Caused by" open=${open} />`}
  </div>`;
}

export function Failures({ failures, open = true }) {
  const [shown, show] = useState(3);
  return html`<ul class="failures">
    ${failures.slice(0, shown).map(({ node, path, sent, argument, error }, index) => html`<li>
      ${node !== null && html`<p>In <b>${[...path, nodeName(node)].join(" / ")}</b></p>`}
      ${sent && html`<div class="sent"><small>Sent</small><${Value} value=${argument} open=${1} /></div>`}
      <${ErrorReport} error=${error} open=${open && index === 0} />
    </li>`)}
    ${failures.length > shown && html`<li><${Button} class="link" onClick=${() => show(shown * 8)}>${number(failures.length - shown)} more failed<//></li>`}
  </ul>`;
}
