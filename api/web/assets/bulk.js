// One change to many threads: the server plans it for a filter, and the person picks among its targets.
import { send } from "./api.js";
import { counted, number } from "./format.js";
import { Button, html } from "./parts.js";
import { useState } from "./vendor/hooks.js";

const MOST = 1000; // targets in one change
const MOST_PAGES = 10;

export const BULK = {
  retry: { button: "Retry", confirm: "Retry the selected", fields: { action: "retry" } },
  cancel: { button: "Cancel", confirm: "Cancel the selected", danger: true, fields: { action: "cancel" } },
  stop: { button: "Stop without undoing", confirm: "Stop the selected", danger: true, fields: { action: "cancel", compensate: false } },
};

async function planOf(body) {
  const plan = { targets: [], refused: [], next: null };
  for (let page = 0; page < MOST_PAGES && plan.targets.length < MOST; page++) {
    const { targets, refused, next } = await send("POST", "bulk/plan", { after: plan.next, limit: MOST - plan.targets.length }, JSON.stringify(body));
    Object.assign(plan, { targets: [...plan.targets, ...targets], refused: [...plan.refused, ...refused], next });
    if (!next) break;
  }
  return plan;
}

const Outcomes = ({ title, outcomes }) => outcomes.length > 0 && html`<section aria-label=${title}>
  <h3>${title} <small>${number(outcomes.length)}</small></h3>
  <ul class="inset calls">${outcomes.map(({ id, reason }) => html`<li><b>${id}</b> <small>${reason}</small></li>`)}</ul>
</section>`;

function Targets({ targets }) {
  const [omitted, omit] = useState(new Set());
  const toggle = (index) => omit(new Set(omitted.delete(index) ? omitted : omitted.add(index)));
  return html`<section aria-label="Threads">
    <h3>${number(targets.length - omitted.size)} of ${counted(targets.length, "thread")} selected ${" "}
      <${Button} class="link" onClick=${() => omit(new Set(omitted.size ? [] : targets.keys()))}>${omitted.size ? "Select all" : "Select none"}<//></h3>
    <ul class="inset calls">${targets.map(({ id, change }, index) => html`<li><label class="target">
      <input type="checkbox" name="target" value=${index} checked=${!omitted.has(index)} onChange=${() => toggle(index)} />
      <span><b>${id}</b> <small>${change}</small></span></label></li>`)}</ul>
  </section>`;
}

export const bulk = ({ button, confirm, danger, fields }, filter) => ({
  path: "bulk/apply", title: `${button}: threads that match`, confirm, danger,
  async prepare() {
    const body = { ...fields, filter };
    const { targets, refused, next } = await planOf(body);
    const read = (form) => {
      const chosen = form.getAll("target").map((index) => targets[index]);
      if (!chosen.length) throw new Error("no thread is selected.");
      return Object.entries({ ...body, targets: chosen }).map(([name, value]) => [name, JSON.stringify(value)]);
    };
    return {
      read: targets.length ? read : null,
      view: html`${targets.length ? html`<${Targets} targets=${targets} />` : html`<p>This would change none of the threads that were read.</p>`}
        ${next && html`<p>More threads match than are taken at once. Repeat this, or narrow the filter.</p>`}
        <${Outcomes} title="Cannot be changed" outcomes=${refused} />`,
      report: ({ changed, skipped, failed }) => html`<p role="status"><b>${counted(changed.length, "thread")} changed.</b></p>
        <${Outcomes} title="Left alone, as they had changed" outcomes=${skipped} /><${Outcomes} title="Failed" outcomes=${failed} />`,
    };
  },
});
