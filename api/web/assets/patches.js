// What a task wrote. The log holds a write as a patch on the value before it, which is put into words here.
import { counted } from "./format.js";
import { html } from "./parts.js";
import { isTree, Value } from "./values.js";

const Said = ({ children, value }) => html`<div class="patch"><small>${children}</small>
  ${value?.length > 0 && html`<${Value} value=${value} open=${1} />`}</div>`;

function splice({ start, stop, items }) {
  const range = stop - start === 1 ? `item ${start}` : `items ${start} to ${stop - 1}`;
  const what = start === stop ? `inserted before item ${start}` : items?.length ? `replaced ${range} with` : `removed ${range}`;
  return html`<${Said} value=${items}>${what}<//>`;
}

const UNCHANGED = html`<${Said}>the same as before<//>`;

function merge({ changes = {}, removed = [] }) {
  const gone = [removed].flat().filter((key) => !Object.hasOwn(Object(changes), key)); // the others only moved
  const changed = Object.keys(Object(changes)).length > 0;
  if (!changed && !gone.length) return UNCHANGED;
  return html`${changed && html`<${Said}>changed only<//><${Writes} writes=${changes} />`}${gone.length > 0 && html`<${Said} value=${gone}>removed<//>`}`;
}

const KINDS = new Map(Object.entries({
  $append: ({ items }) => (items?.length ? html`<${Said} value=${items}>appended<//>` : UNCHANGED),
  $splice: splice,
  $slide: ({ drop, items }) => html`<${Said} value=${items}>dropped the first ${counted(Number(drop), "item")}${items?.length > 0 && ", and appended"}<//>`,
  $merge: merge,
  $inside: ({ patch = null }) => html`<${Patch} patch=${patch} />`,
}));

function Patch({ patch }) {
  const [first, second] = isTree(patch) ? Object.entries(patch) : [];
  const describe = first && !second && isTree(first[1]) && KINDS.get(first[0]);
  return describe ? describe(first[1]) : html`<${Value} value=${patch} open=${0} />`;
}

export const Writes = ({ writes }) => isTree(writes)
  ? html`<dl class="fields">${Object.entries(writes).map(([key, patch]) => html`<dt>${key}</dt><dd><${Patch} patch=${patch} /></dd>`)}</dl>`
  : html`<${Value} value=${writes} />`;
