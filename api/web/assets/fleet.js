// Queues with their limits, and the versions of the code that live threads need.
import { Act } from "./actions.js";
import { get, useLive } from "./api.js";
import { instant, number } from "./format.js";
import { schemaForm } from "./forms.js";
import { Age, Button, Empty, Heading, html, link, Loaded, More, Panel, ThreadLink } from "./parts.js";
import { usePlace } from "./place.js";
import { useEffect, useState } from "./vendor/hooks.js";

const LIMITS = {
  properties: {
    concurrency: { type: ["integer", "null"], title: "Runs at once" },
    per_key: { type: ["integer", "null"], title: "Runs at once per key" },
    rate: { type: ["string", "null"], title: "Starts", description: "As in 5/s, 100/m or 1000/h" },
  },
};

const setLimits = (queue) => ({
  path: "queues", title: `Limits of ${queue.name}`, confirm: "Set the limits", done: "Limits set",
  prepare() {
    const { view, labels, pairs } = schemaForm(LIMITS, "Limits", queue);
    return {
      labels,
      view: html`<p>They hold for all workers, also for the runs that are queued already. An empty field means no limit.</p>${view}`,
      read: (form) => [["name", JSON.stringify(queue.name)], ...pairs(form)],
    };
  },
});

const pause = (queue) => ({
  path: "queues", title: `Pause ${queue.name}?`, confirm: "Pause", done: "Paused",
  prepare: () => ({
    view: html`<p>Workers take none of its runs until you set or reset its limits. Those that are running go on.</p>`,
    read: () => [["name", JSON.stringify(queue.name)], ["pause", true]],
  }),
});

const resetLimits = (queue) => ({
  path: "queues", title: `Reset the limits of ${queue.name}?`, confirm: "Reset", done: "Limits reset",
  prepare: () => ({
    view: html`<p>The queue goes back to the limits that its runs were started with.</p>`,
    read: () => [["name", JSON.stringify(queue.name)], ["reset", true]],
  }),
});

const handBack = (thread) => ({
  thread, verb: "hand-back", title: "Hand this run back?", confirm: "Hand it back", done: "Handed back", danger: true,
  prepare: () => ({
    view: html`<p>Do this after a rollback. Code of any version may then advance the run, although newer code has written its state.</p>`,
    read: () => [],
  }),
});

function limitsOf({ concurrency, per_key, rate, paused }) {
  const limits = [paused && "Paused", concurrency && `${number(concurrency)} at once`, per_key && `${number(per_key)} per key`, rate];
  return limits.filter(Boolean).join(" · ") || "No limit";
}

const Queue = ({ queue }) => html`<li class="row">
  <div class="who"><a href=${link("threads", { queue: queue.name })}><b>${queue.name}</b></a><small>${number(queue.queued)} queued${queue.running !== null && `, ${number(queue.running)} running`}</small></div>
  <div class="what"><b>${limitsOf(queue)}</b><small>${queue.overridden ? "Set by an operator" : "Set by the application"}</small></div>
  ${queue.next_since ? html`<${Age} time=${queue.next_since} />` : html`<span />`}
  <div class="tools">
    <${Act} action=${() => setLimits(queue)}>Limits…<//>${!queue.paused && html`<${Act} action=${() => pause(queue)}>Pause…<//>`}
    ${queue.overridden && html`<${Act} action=${() => resetLimits(queue)}>Reset…<//>`}
  </div>
</li>`;

const versionName = ({ version, shape }) => (version === null ? "Handed back" : version ? `Version ${version}` : `Shape ${shape.slice(0, 8)}`);

export function LeftRuns() {
  const [limit, setLimit] = usePlace("left runs", 10);
  const { data: runs = [] } = useLive(() => get("left-runs", { limit }), [limit]);
  return runs.length > 0 && html`<div data-tone="in_doubt" class="toned"><${Panel} title="Left to newer code"
    aside=${html`<small>Due, but the workers that found them run older code</small>`}>
    <ul>${runs.map((run) => html`<li key=${run.thread_id} class="row">
      <div class="who"><${ThreadLink} id=${run.thread_id} /><small>${run.graph}</small></div>
      <div class="what"><b>${versionName(run)}</b><small>Start a worker with that code, or hand the run back</small></div>
      <${Age} time=${run.since} />
      <div class="tools"><${Act} action=${() => handBack(run)}>Hand back…<//></div>
    </li>`)}</ul>
    ${runs.length === limit && limit < 1000 && html`<${More} onClick=${() => setLimit(limit * 10)} />`}
  <//></div>`;
}

// The server opens every live thread for this, so it is read only on request.
function Versions() {
  const [counts, setCounts] = useState(0);
  const [state, setState] = useState({});
  useEffect(() => {
    if (counts) get("versions").then((data) => setState({ data }), (error) => setState({ error }));
  }, [counts]);
  return html`<${Panel} title="Versions" aside=${html`<${Button} onClick=${() => setCounts(counts + 1)}>${counts ? "Count again" : "Count"}<//>`}>
    ${counts ? html`<${Loaded} from=${state}>${(versions) => versions.length ? html`<div class="scroll"><table>
        <thead><tr><th>Graph</th><th>Code</th><th class="wide">First used</th><th class="right">Live threads</th><th class="right">Left</th></tr></thead>
        <tbody>${versions.map((each) => html`<tr>
          <td><a href=${link("threads", { graph: each.graph })}>${each.graph}</a></td><td>${versionName(each)}</td>
          <td class="wide quiet">${each.first_used && instant(each.first_used)}</td>
          <td class="right">${number(each.threads)}</td><td class="right">${each.left ? number(each.left) : "–"}</td>
        </tr>`)}</tbody>
      </table></div>` : html`<${Empty}>No thread is live.<//>`}<//>`
      : html`<${Empty}>Which code the unfinished threads need. Counting opens each of them.<//>`}
  <//>`;
}

export function Fleet() {
  const queues = useLive(() => get("queues"), []);
  return html`<${Heading} title="Fleet" note="What holds runs back from the workers." />
    <${LeftRuns} />
    <${Panel} title="Queues" aside=${html`<small>With how long the next run has waited</small>`}>
      <${Loaded} from=${queues}>${(all) => all.length
        ? html`<ul>${all.map((queue) => html`<${Queue} key=${queue.name} queue=${queue} />`)}</ul>`
        : html`<${Empty}>No queue holds a run.<//>`}<//>
    <//>
    <${Versions} />`;
}
