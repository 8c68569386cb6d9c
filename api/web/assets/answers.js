// The fields in which an answer is entered, and reading them back as JSON text.
// Answers stay text until the server parses them: JavaScript would round a large integer.
import { asText, words } from "./format.js";
import { html } from "./parts.js";

export function checkedJson(text, what) {
  try {
    JSON.parse(text);
  } catch {
    throw new Error(`${what} is not valid JSON. Text needs double quotes, as in "approved".`);
  }
  return text;
}

export const object = (pairs) => `{${pairs.map(([key, text]) => `${JSON.stringify(key)}:${text}`)}}`;

// The schema of one value that fits one control, or null.
function simple(schema, root) {
  if (typeof schema?.$ref === "string") schema = { ...root.$defs?.[schema.$ref.split("/").pop()], ...schema };
  const others = schema?.anyOf?.filter((option) => option?.type !== "null");
  if (others?.length === 1) return simple({ ...schema, ...others[0], anyOf: undefined }, root);
  if (Array.isArray(schema?.enum)) return schema;
  if (schema?.type === "boolean") return { ...schema, enum: [true, false] };
  return ["string", "integer", "number"].includes(schema?.type) ? schema : null;
}

function control(name, label, schema, required) {
  const numeric = schema.type !== "string";
  const option = (value) => html`<option value=${JSON.stringify(value)} defaultSelected=${value === schema.default}>
    ${value === true ? "Yes" : value === false ? "No" : asText(value)}
  </option>`;
  return {
    view: html`<label>
      <span>${label}${!required && html` <small>optional</small>`}</span>
      ${schema.enum
        ? html`<select name=${name} required=${required}><option value=""></option>${schema.enum.map(option)}</select>`
        : html`<input name=${name} required=${required} defaultValue=${schema.default ?? ""} autocomplete="off"
            inputmode=${numeric ? "decimal" : "text"} />`}
      ${schema.description && html`<small>${String(schema.description)}</small>`}
    </label>`,
    read(form) {
      const text = form.get(name);
      if (text === "") return null;
      if (!schema.enum && !numeric) return JSON.stringify(text);
      if (schema.enum || /^-?(0|[1-9]\d*)(\.\d+)?$/.test(text.trim())) return text;
      throw new Error(`${label} must be a number, written as in 1200 or 12.5.`);
    },
  };
}

function fromSchema(schema) {
  const whole = simple(schema, schema);
  if (whole) return control("value", "Answer", whole, true);
  const fields = Object.entries(schema.properties ?? {}).map(([key, field]) => [key, simple(field, schema)]);
  if (!fields.length || fields.length > 30 || fields.some(([, field]) => !field)) return null;
  const controls = fields.map(([key, field], index) => [
    key,
    control(`field-${index}`, String(field.title ?? words(key)), field, !!schema.required?.includes?.(key)),
  ]);
  return {
    view: controls.map(([, { view }]) => view),
    read: (form) => object(controls.map(([key, { read }]) => [key, read(form)]).filter(([, text]) => text != null)),
  };
}

const fromChoices = (choices, chosen) => ({
  view: html`<fieldset class="options">
    <legend>Answer</legend>
    ${choices.map((choice, index) => html`<label>
      <input type="radio" name="choice" value=${index} required defaultChecked=${index === chosen} />${asText(choice)}
    </label>`)}
  </fieldset>`,
  read: (form) => JSON.stringify(choices[form.get("choice")]),
});

const free = (schema) => ({
  view: html`<label><span>Answer</span><textarea name="value" rows="3" spellcheck=${false}></textarea></label>
    ${schema
      ? html`<details><summary>JSON that fits this schema</summary><pre>${JSON.stringify(schema, null, 2)}</pre></details>`
      : html`<label class="check"><input type="checkbox" name="json" />Send as JSON, not as text</label>`}`,
  read: (form) =>
    schema || form.has("json") ? checkedJson(form.get("value"), "The answer") : JSON.stringify(form.get("value")),
});

export function answerFields({ choices, response_schema: schema }, chosen) {
  return choices ? fromChoices(choices, chosen) : (schema && fromSchema(schema)) || free(schema);
}
