// The value of a question.
import { html } from "./parts.js";
import { Value } from "./values.js";

export const Question = ({ interrupt }) => html`<${Value} value=${interrupt.value} />`;
