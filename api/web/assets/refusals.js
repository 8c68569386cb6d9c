// Why a change was not made, in the words of the person who sent it: no ids, JSON paths or headers.
import { get } from "./api.js";
import { age, asText, cut } from "./format.js";
import { html } from "./parts.js";

const DECISIONS = {
  Resumed: ({ value }) => `answered “${cut(asText(value), 200)}”`,
  Voted: ({ approved }) => (approved ? "approved" : "rejected"),
  EffectFailed: ({ effect }) => `resolved ${effect} as refused`,
  HandedBack: () => "handed it back",
  RetryRequested: () => "retried it",
  CancelRequested: ({ compensate }) => (compensate ? "cancelled it" : "stopped it without undoing"),
  StateUpdated: () => "edited its state",
  EffectCompleted: ({ effect, result, corrects }) => `${corrects ? "corrected" : "resolved"} ${effect} with the result ${cut(asText(result), 200)}`,
  EffectNotDone: ({ effect }) => `resolved ${effect} as not done`,
};

const Decision = ({ event }) => html`<li>
  <b>${event.actor ?? "Someone"}</b> ${DECISIONS[event.type]?.(event.data) ?? "changed it"} ${age(event.at)} ago${event.comment ? `: ${event.comment}` : "."}
</li>`;

const CONFLICTS = {
  answer: "This question is no longer open.",
  signal: "The thread no longer waits for this signal.",
  resolve: "This call has changed since you opened it. Look at the thread again.",
};

async function conflict(error, action, content) {
  const about = { thread_id: action.thread.thread_id, after: content.position };
  const since = content.position === undefined ? [] : await get("threads/-/decisions", about).catch(() => []);
  const decisions = since.filter(action.concerns ?? Boolean);
  const voted = error.message.includes("a vote cannot be changed");
  const expired = error.error === "AlreadyAnswered" && !decisions.length && error.message.includes("deadline");
  const why = voted ? "You have voted already." : expired ? "Its deadline has passed." : (CONFLICTS[action.verb] ?? "The thread has changed since you opened this.");
  return html`<p>Not saved. ${why}</p><ul>${decisions.map((event) => html`<${Decision} event=${event} />`)}</ul>`;
}

function wrongFields({ fields }, { subject, labels }) {
  const name = ([first, ...rest]) => (first === undefined ? subject : [labels?.get(first) ?? first, ...rest].join(" › "));
  return fields.map(({ path, message }) => html`<p>${name(path)} ${message}.</p>`);
}

// An answer that fits its question is refused only when that question is gone.
export const isConflict = (error) => error.status === 409 || (error.error === "InvalidAnswer" && !error.fields.length);

export async function explain(error, action, content) {
  if (error.error === "VoteRefused") return `Not saved: ${error.message}.`;
  if (error.fields?.length) return wrongFields(error, content);
  if (isConflict(error) && action.thread) return conflict(error, action, content);
  if (error.offline) return "The server or its database did not answer, so this may or may not have been saved. Send it again: it is never applied twice.";
  if (error.status === 401) return html`Not saved. You are no longer logged in. <a href="./" target="_blank">Log in again</a> in a new tab, then send it once more.`;
  if (error.status === 403) return "Not saved. You are not allowed to make this change.";
  if (error.status === 404 || error.status === 410) return "Not saved. This thread has been erased.";
  if (error.status === 413) return "Not saved. What you entered is too large.";
  return `Not saved: ${error.message}`;
}
