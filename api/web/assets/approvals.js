// Questions that are decided by votes.
import { instant } from "./format.js";
import { Age, Badge, html } from "./parts.js";

// Why this person gets no buttons, or null. The server has the last word, and also matches other spellings of a name.
export function cannotVote({ role, exclude, votes }, { name, roles }) {
  if (!name) return "Voting needs a personal login";
  if (votes.some((vote) => vote.actor === name)) return "You have voted";
  if (exclude.includes(name)) return "Someone else must decide this";
  return role !== null && !roles.includes(role) ? `You lack the role ${role}` : null;
}

export const voteName = (approved) => (approved ? "Approve" : "Reject");

export const Votes = ({ approval }) => html`<section class="votes" aria-label="Votes">
  <p><${Badge} status="waiting">${approval.votes.length} of ${approval.quorum} approved<//>
    <small>${approval.role !== null && `Needs the role ${approval.role}. `}${approval.exclude.length > 0 && `Not ${approval.exclude.join(", ")}.`}</small></p>
  <ul>${approval.votes.map(({ actor, approved, comment, at }) => html`<li title=${instant(at)}>
    <b>${actor}</b> ${approved ? "approved" : "rejected"} <${Age} time=${at} /> ago${comment && html`: <q>${comment}</q>`}</li>`)}</ul>
</section>`;
