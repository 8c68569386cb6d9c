// Values from the log, as fields, lists or a chat.
import { createContext } from "preact";
import { isChat, isMessage, messageOf } from "./chats.js";
import { asText, counted, cut } from "./format.js";
import { Button, html } from "./parts.js";
import { useContext, useState } from "./vendor/hooks.js";

// Where it is provided: a function that loads more of the values that the server cut short.
export const LoadMore = createContext();

export const isTree = (value) => value !== null && typeof value === "object";
export const isCut = (value) => typeof value === "string" && /… \([\d,]+ (more )?(items|characters)\)$/.test(value.slice(-40));
export const argumentsOf = ({ args, kwargs }) => (Object.keys(kwargs).length ? { ...args, ...kwargs } : args);

const isShortRecord = (value) =>
  !Array.isArray(value) && Object.keys(value).length < 6 && !Object.values(value).some(isTree) && Object.entries(value).join().length < 80;
const pair = ([key, item]) => html`<span class="pair"><i>${key}</i> ${asText(item)}</span>`;

// Branches past `open` levels are drawn only when they are opened.
export function Value({ value, open = 2 }) {
  if (!isTree(value) || !Object.keys(value).length) return html`<${Leaf} value=${value} />`;
  if (isMessage(value) || isChat(value)) return html`<${Chat} items=${[value].flat()} first=${open > 0 ? 30 : 4} />`;
  if (Array.isArray(value) && value.length < 9 && !value.some(isTree) && value.join().length < 80) {
    return html`<span class="chips">${value.map((item) => html`<${Leaf} value=${item} />`)}</span>`;
  }
  if (open <= 0 && isShortRecord(value)) return html`<span>${Object.entries(value).map(pair)}</span>`;
  return open > 0 ? html`<${Fields} value=${value} open=${open} />` : html`<${Folded} value=${value} />`;
}

function Leaf({ value }) {
  const loadMore = useContext(LoadMore);
  const text = typeof value === "string" && value !== "";
  return html`<span class=${text ? "text" : "atom"}>${text ? value : JSON.stringify(value)}</span>
    ${loadMore && isCut(value) && html`<${Button} class="link" onClick=${loadMore}>Load more<//>`}`;
}

// The items of a list are numbered by their place in the whole list, also after a cut.
function entriesOf(value) {
  if (!Array.isArray(value)) return Object.entries(value);
  let index = 0;
  return value.map((item) => {
    const skipped = typeof item === "string" && item.match(/^… \(([\d,]+) more items\)$/)?.[1];
    index += skipped ? Number(skipped.replaceAll(",", "")) : 1;
    return [skipped ? "…" : index - 1, item];
  });
}

function Fields({ value, open }) {
  const [shown, show] = useState(30);
  const entries = entriesOf(value);
  const within = entries.length > 12 ? 0 : open - 1;
  return html`<dl class="fields">
      ${entries.slice(0, shown).map(([key, item]) => html`<dt>${key}</dt><dd class=${isChat(item) && "whole-row"}><${Value} value=${item} open=${within} /></dd>`)}
    </dl>
    ${entries.length > shown && html`<${Button} class="link" onClick=${() => show(shown * 4)}>Show more<//>`}`;
}

function* leaves(value) {
  if (isTree(value)) for (const item of Object.values(value)) yield* leaves(item);
  else if (value !== null && value !== "") yield cut(String(value).slice(0, 400), 100);
}

function Folded({ value }) {
  const [open, setOpen] = useState(false);
  const [first, second, third] = leaves(value);
  return html`<details onToggle=${(event) => setOpen(event.target.open)}>
    <summary>${counted(Object.keys(value).length, Array.isArray(value) ? "item" : "field")}
      ${!open && html`<span>${[first, second, third].filter(Boolean).join(" · ")}</span>`}</summary>
    ${open && html`<${Fields} value=${value} open=${2} />`}
  </details>`;
}

function Message({ item, toolNames }) {
  const [whole, setWhole] = useState(false);
  const { role, name, parts, calls, others, answers, failed } = messageOf(item);
  const who = [role, name ?? toolNames.get(answers), failed && "failed"].filter(Boolean).join(" · ");
  return html`<li data-role=${role}>
    <small>${who} <${Button} class="link" aria-expanded=${whole} onClick=${() => setWhole(!whole)}>${whole ? "Less" : "Details"}<//></small>
    ${whole ? html`<${Fields} value=${item} open=${2} />` : html`
      ${parts.map((part) => html`<div><${Value} value=${part} open=${1} /></div>`)}
      ${calls.map((call) => html`<div class="tool-call">Calls <b>${call.name}</b> <${Value} value=${call.args} /></div>`)}
      ${others && html`<${Fields} value=${others} open=${1} />`}`}
  </li>`;
}

function Chat({ items, first }) {
  const [shown, show] = useState(first);
  const calls = items.filter(isMessage).flatMap((item) => messageOf(item).calls);
  const toolNames = new Map(calls.map((call) => [call.id, call.name]));
  const start = Math.max(items.length - shown, 0);
  return html`<ol class="chat">
    ${start > 0 && html`<li><${Button} class="link" onClick=${() => show(shown * 8)}>Show earlier messages<//></li>`}
    ${items.slice(start).map((item, index) => isMessage(item)
      ? html`<${Message} key=${start + index} item=${item} toolNames=${toolNames} />`
      : html`<li key=${start + index} class="cut"><${Leaf} value=${item} /></li>`)}
  </ol>`;
}
