// The fields in which an answer or a result is entered, and reading them back as JSON text.
// Values stay text until the server parses them: JavaScript would round a large integer.
import { createContext } from "preact";
import { asText, words } from "./format.js";
import { html } from "./parts.js";
import { useContext } from "./vendor/hooks.js";

// What is wrong in the form, as the server gives it: a list of {path, message}.
export const FieldErrors = createContext([]);

const mistake = (path, message) => Object.assign(new Error(message), { fields: [{ path, message }] });

export const object = (pairs) => `{${pairs.map(([key, text]) => `${JSON.stringify(key)}:${text}`)}}`;

const EXAMPLES = { date: "2027-01-15", "date-time": "2027-01-15T09:30:00+01:00", time: "09:30:00", duration: "P2DT90M", decimal: "12.50" };

// The schema of a value that fits one control, or null.
function simple(schema, root) {
  if (typeof schema?.$ref === "string") schema = { ...root.$defs?.[schema.$ref.split("/").pop()], title: undefined, ...schema };
  const options = schema?.anyOf ?? (Array.isArray(schema?.type) ? schema.type.map((type) => ({ type })) : null);
  if (options) {
    const others = options.filter((option) => option?.type !== "null");
    const decimal = others.length === 2 && others.some((option) => option?.format === "decimal"); // pydantic's is a number or text
    const only = decimal ? { type: "string", format: "decimal" } : others.length === 1 && others[0];
    return only ? simple({ ...schema, type: undefined, anyOf: undefined, ...only, nullable: others.length < options.length }, root) : null;
  }
  if (schema?.const !== undefined) return { ...schema, enum: [schema.const] };
  if (Array.isArray(schema?.enum)) return { ...schema, enum: schema.enum.filter((item) => item !== null), nullable: schema.nullable || schema.enum.includes(null) };
  if (schema?.type === "boolean") return { ...schema, enum: [true, false] };
  return ["string", "integer", "number"].includes(schema?.type) ? schema : null;
}

// `control(attributes)` draws the input. The errors at or below `path` are shown under it.
function Field({ path, label, hint, description, control }) {
  const errors = useContext(FieldErrors).filter((error) => path.every((key, index) => key === error.path[index]));
  return html`<label>
    <span>${label}${hint && html` <small>${hint}</small>`}</span>
    ${control({ "aria-invalid": errors.length > 0 })}
    ${errors.map((error) => html`<small class="wrong">${words([...error.path.slice(path.length), error.message].join(" "))}.</small>`)}
    ${description && html`<small>${String(description)}</small>`}
  </label>`;
}

// An empty control never stands for the default, which the control shows at first.
// It sends None where that is allowed, else empty text, and is left out only if it has no default.
function scalar({ name, path, label, schema, required, initial = schema.default }) {
  const text = schema.type === "string" && !schema.enum;
  const omitted = !required && schema.default === undefined;
  const empty = schema.nullable ? "null" : omitted ? null : text && !required && !schema.format ? '""' : undefined;
  const shared = { name, required: empty === undefined };
  const option = (value) => html`<option value=${JSON.stringify(value)} defaultSelected=${value === initial}>
    ${value === true ? "Yes" : value === false ? "No" : asText(value)}
  </option>`;
  const control = (attributes) => schema.enum
    ? html`<select ...${shared} ...${attributes}><option value="">${schema.nullable && "None"}</option>${schema.enum.map(option)}</select>`
    : html`<input ...${shared} ...${attributes} defaultValue=${initial ?? ""} autocomplete="off"
        inputmode=${text && schema.format !== "decimal" ? "text" : "decimal"} />`;
  const hint = [empty !== undefined && "optional", EXAMPLES[schema.format] && `as in ${EXAMPLES[schema.format]}`].filter(Boolean).join(", ");
  return {
    view: html`<${Field} path=${path} label=${label} hint=${hint} description=${schema.description} control=${control} />`,
    read(form) {
      const entered = text && !schema.format ? form.get(name) : form.get(name).trim();
      if (entered === "" && empty !== undefined) return empty;
      if (text) return JSON.stringify(entered);
      if (schema.enum || /^-?(0|[1-9]\d*)(\.\d+)?$/.test(entered)) return entered;
      throw mistake(path, "must be a number, written as in 1200 or 12.5");
    },
  };
}

// Each of these gives {view, read(form), labels}. For an object, `labels` has the title of each field by its key,
// and `pairs(form)` reads the fields one by one.

export function schemaForm(schema, label, initial) {
  const whole = simple(schema, schema);
  if (whole) return scalar({ name: "value", path: [], label, schema: whole, required: true, initial });
  const fields = Object.entries(schema.properties ?? {}).map(([key, field]) => [key, simple(field, schema)]);
  if (!fields.length || fields.length > 30 || fields.some(([, field]) => !field)) return null;
  const labels = new Map(fields.map(([key, field]) => [key, String(field.title ?? words(key))]));
  const controls = fields.map(([key, field], index) => [key, scalar({
    name: `field-${index}`, path: [key], label: labels.get(key), schema: field, required: !!schema.required?.includes?.(key), initial: initial?.[key],
  })]);
  const pairs = (form) => controls.map(([key, { read }]) => [key, read(form)]).filter(([, text]) => text != null);
  return { labels, pairs, view: controls.map(([, { view }]) => view), read: (form) => object(pairs(form)) };
}

export const choiceForm = (choices, chosen, caption = asText, legend = "Answer") => ({
  view: html`<fieldset class="options">
    <legend>${legend}</legend>
    ${choices.map((choice, index) => html`<label>
      <input type="radio" name="choice" value=${index} required defaultChecked=${index === chosen} />${caption(choice)}
    </label>`)}
  </fieldset>`,
  read: (form) => JSON.stringify(choices[form.get("choice")]),
});

function checkedJson(text) {
  try {
    JSON.parse(text);
  } catch {
    throw mistake([], 'is not valid JSON. Text needs double quotes, as in "approved"');
  }
  return text;
}

const Textarea = ({ label, hint, ...rest }) => html`<${Field} path=${[]} label=${label} hint=${hint}
  control=${(attributes) => html`<textarea name="value" rows="3" spellcheck=${false} ...${rest} ...${attributes}></textarea>`} />`;

export const jsonForm = (schema, label, initial) => ({
  view: html`<${Textarea} label=${label} hint="as JSON" class="id" required defaultValue=${JSON.stringify(initial) ?? ""} />
    ${schema && html`<details><summary>The schema that it must fit</summary><pre>${JSON.stringify(schema, null, 2)}</pre></details>`}`,
  read: (form) => checkedJson(form.get("value")),
});

export const textForm = (label, hint) => ({
  view: html`<${Textarea} label=${label} hint=${hint} /><label class="check"><input type="checkbox" name="json" />Send as JSON, not as text</label>`,
  read: (form) => (form.has("json") ? checkedJson(form.get("value")) : JSON.stringify(form.get("value"))),
});
