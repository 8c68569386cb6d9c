// The filter of the list of threads: by graph, by queue, by error, and by the values of indexed state keys.
import { get, useLive } from "./api.js";
import { asText } from "./format.js";
import { html } from "./parts.js";

const OPERATORS = { $eq: "=", $ne: "≠", $gte: "≥", $gt: ">", $lte: "≤", $lt: "<" };

// `where` as [key, operator, value] triples. The server reports one that it cannot read.
function conditionsOf(where) {
  try {
    return Object.entries(JSON.parse(where || "{}")).flatMap(([key, tests]) =>
      Object.entries(tests !== null && typeof tests === "object" ? tests : { $eq: tests }).map((test) => [key, ...test]));
  } catch {
    return [];
  }
}

function whereOf(conditions) {
  const where = new Map();
  for (const [key, operator, value] of conditions) where.set(key, { ...where.get(key), [operator]: value });
  return conditions.length ? JSON.stringify(Object.fromEntries(where)) : "";
}

// A value is sent as the text that was typed, which also matches the number or date that it spells.
export function Filters({ graph, queue, error, where, to }) {
  const { data } = useLive(() => get("search-keys"), []);
  const keys = [...new Set(Object.entries(data?.keys ?? {}).flatMap(([name, keys]) => (!graph || name === graph ? keys : [])))];
  const operators = Object.entries(OPERATORS).slice(0, data?.ranges ? undefined : 1);
  const conditions = conditionsOf(where);
  function apply(event) {
    event.preventDefault();
    const { key, operator, value, ...texts } = Object.fromEntries([...new FormData(event.target)].map(([name, text]) => [name, text.trim()]));
    location.hash = to({ ...texts, where: value ? whereOf([...conditions, [key, operator, value]]) : where });
  }
  return html`<form class="tools filters" key=${JSON.stringify([graph, queue, error, where])} aria-label="Filter" onSubmit=${apply}>
      <input name="graph" aria-label="Graph" placeholder="Graph" defaultValue=${graph} />
      <input name="queue" aria-label="Queue" placeholder="Queue" defaultValue=${queue} />
      <input name="error" aria-label="Error contains" placeholder="Error contains" defaultValue=${error} />
      ${keys.length > 0 && html`<span class="condition">
        <select name="key" aria-label="State key">${keys.map((key) => html`<option>${key}</option>`)}</select>
        <select name="operator" aria-label="Comparison">${operators.map(([name, sign]) => html`<option value=${name}>${sign}</option>`)}</select>
        <input name="value" aria-label="Value" placeholder="Value" autocomplete="off" />
      </span>`}
      <button>Filter</button>
      ${conditions.map((each) => html`<a class="tag" title="Remove" href=${to({ where: whereOf(conditions.filter((other) => other !== each)) })}>
        ${each[0]} ${OPERATORS[each[1]] ?? each[1]} ${asText(each[2])} ×</a>`)}
    </form>`;
}
