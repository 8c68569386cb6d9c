// The value of a question, and what changed in one that is asked again.
import { Votes } from "./approvals.js";
import { cut, number } from "./format.js";
import { html } from "./parts.js";
import { Value } from "./values.js";

const CONTEXT = 40; // characters that are kept on each side of a change in a long text

// Two long texts, without most of the start and the end that they share.
function aroundChange(before, after) {
  if (typeof before !== "string" || typeof after !== "string") return [before, after];
  const [old, now] = [[...before], [...after]];
  const shorter = Math.min(old.length, now.length);
  let [start, end] = [0, 0];
  while (start < shorter && old[start] === now[start]) start++;
  while (start + end < shorter && old.at(-1 - end) === now.at(-1 - end)) end++;
  [start, end] = [start, end].map((shared) => (shared > 2 * CONTEXT ? shared - CONTEXT : 0));
  return [old, now].map((text) => `${start ? "…" : ""}${text.slice(start, text.length - end).join("")}${end ? "…" : ""}`);
}

const PARTS = { choices: "Choices", response_schema: "The form", policy: "Who decides" };

function placeOf([part, ...inside]) {
  if (part === "value") return inside.join(" › ") || "Question";
  return PARTS[part] ?? part;
}

function Difference({ difference: { path, kind, before, after } }) {
  const [old, now] = aroundChange(before, after);
  return html`<li><div><b>${placeOf(path)}</b></div><div>
    ${kind !== "added" && html`<del><${Value} value=${old} open=${1} /></del>`}
    ${kind !== "removed" && html`<ins><${Value} value=${now} open=${1} /></ins>`}
  </div></li>`;
}

export const Differences = ({ changes, more }) => html`<ul class="changes">
  ${changes.map((each) => (each.path ? html`<${Difference} difference=${each} />` : html`<li class="cut">${each}</li>`))}
  ${more > 0 && html`<li><small>and ${number(more)} more</small></li>`}
</ul>`;

const AskedAgain = ({ again: { changes, more, note, answered, answer, actor }, voted }) => html`<section class="again" data-tone="in_doubt" aria-label="Asked again">
  <p><b>Asked again${changes.length > 0 && ", because it changed"}.</b>
    ${voted ? " Earlier votes do not count." : answered && ` ${actor ? `The answer of ${actor}` : "The earlier answer"}, ${cut(JSON.stringify(answer), 120)}, was not used.`}</p>
  ${note && html`<p class="text">${note}</p>`}
  <${Differences} changes=${changes} more=${more} />
</section>`;

export function Question({ thread, interrupt }) {
  const again = thread.asked_again[interrupt.id];
  return html`${again && html`<${AskedAgain} again=${again} voted=${interrupt.approval} />`}
    ${interrupt.value === null ? "Paused until someone answers" : html`<${Value} value=${interrupt.value} />`}
    ${interrupt.approval && html`<${Votes} approval=${interrupt.approval} />`}`;
}
