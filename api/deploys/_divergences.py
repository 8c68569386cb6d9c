"""Where a replay of a segment diverges from what the log holds."""

from collections.abc import Iterable, Iterator, Mapping

from foldline.deploys._replayer import Divergence, Replayer
from foldline.graph._nesting import plan_at
from foldline.kernel.decide import alike
from foldline.kernel.model import ROOT, Scope, Task, call_id, nodes_along, path_of, task_of
from foldline.kernel.model import events as e
from foldline.kernel.plan import Plan, is_handle
from foldline.kernel.values import Stored


def divergences(run: Replayer) -> Iterator[Divergence]:
    """The one to show comes first."""
    if run.divergence is not None:
        yield run.divergence
    segment, plan = run.segment, run.loop.plan
    logged, today = segment.outcomes, run.outcomes
    raced = False  # an any-of join went another way, which is timing and not code
    for id, task in today.tasks.items():
        if id not in logged.tasks:
            yield id, "runs, and did not then", None, None
        elif "skipped" in (task.state, logged.tasks[id].state):
            raced |= task.state != logged.tasks[id].state
        else:
            yield from _of_task(plan_at(plan, path_of(id), [task.node]), logged.tasks[id], task)
    if raced:
        return
    yield from _omissions(run)
    if logged.end is not None and today.end is not None:
        yield from _of_step(plan, logged.end, today.end)


def _of_task(plan: Plan | None, logged: Task, today: Task) -> Iterator[Divergence]:
    if _ending(logged, brief=True) != _ending(today, brief=True):
        yield today.id, "ends in another way", _ending(logged), _ending(today)
    elif logged.error is None and logged.waits is None:
        before, after = ({key: value for key, value, _ in task.writes or ()} for task in (logged, today))
        for keys, then, now in _changed(before, after):
            yield today.id, f"writes {keys} otherwise", then, now
        went, goes = (_targets(plan, task.goto or ()) for task in (logged, today))
        if not alike(went, goes):
            yield today.id, "routes elsewhere", went, goes


def _ending(task: Task, *, brief: bool = False) -> str:
    if task.error is not None:
        return f"raises {task.error['type']}" + ("" if brief else f": {task.error['message']}")
    if task.waits is not None:
        return "pauses"
    return "returns" if task.state == "done" else "fails, and its error handler returns"


def _omissions(run: Replayer) -> Iterator[Divergence]:
    segment, today = run.segment, run.outcomes.tasks

    def ran(caller: str) -> bool:
        """Code inside a `@task` whose result is recorded does not run."""
        owner, call = task_of(caller), caller
        while len(call) > len(owner) and call not in segment.results:
            call = call.rpartition("/")[0]
        return owner in today and today[owner].state != "skipped" and call not in segment.results

    for id in segment.effects:
        effect = segment.thread.effects[id]
        made = effect.state in ("completed", "reused", "compensated") and effect.undoes is None
        if made and id not in run.policies and ran(effect.task):
            yield effect.task, f"no longer calls effect {effect.name}", effect.args, None
    for call, (caller, slot, signal) in segment.received.items():
        if call not in run.reached and slot.startswith("=") and ran(caller):
            yield caller, f"no longer receives signal {signal.name}", signal.value, None
    for child in segment.spawns:
        if call_id(child.task, child.slot) not in run.reached and ran(child.task):
            yield child.task, f"no longer spawns {child.graph}", child.thread, None
    for caller, line in run.unasked.items():
        for asked in line:
            if asked.reply is not None and not asked.unused and ran(caller):
                what = "sleeps" if asked.question.kind == "sleep" else "asks a question"
                yield caller, f"no longer {what}", asked.question.value, None
    for id, task in segment.outcomes.tasks.items():
        if (
            id not in today
            and task.state != "skipped"
            and path_of(id) in today
            and not today[path_of(id)].error
        ):
            yield id, "no longer runs", None, None


def _of_step(plan: Plan, logged: Scope, today: Scope) -> Iterator[Divergence]:
    for keys, then, now in _changed(logged.values, today.values):
        if then:  # a key that a deploy has added is no divergence
            yield ROOT, f"leaves {keys} otherwise", then, now
    went, goes = (_targets(plan, (t.sent or t.node for t in end.tasks.values())) for end in (logged, today))
    if not alike(went, goes):
        yield ROOT, "is followed by other nodes", went, goes


def _changed(
    before: Mapping[str, Stored], after: Mapping[str, Stored]
) -> Iterator[tuple[str, Stored, Stored]]:
    def agree(then: Stored, now: Stored) -> bool:
        """A value that is not stored leaves a random handle, which says only that it was written."""
        return alike(then, now) or (is_handle(then) and is_handle(now))

    keys = [
        k for k in {**before, **after} if k not in before or k not in after or not agree(before[k], after[k])
    ]
    if keys:
        then, now = ({key: values[key] for key in keys if key in values} for values in (before, after))
        yield ", ".join(keys), then, now


def _targets(plan: Plan | None, targets: Iterable[e.Target]) -> list[Stored]:
    """Under today's names: nodes in name order, then Sends in theirs."""

    def named(node: str) -> str:
        return plan.nodes[node].name if plan and node in plan.nodes else node

    given = list(targets)
    nodes = sorted({named(target) for target in given if isinstance(target, str)})
    return [*nodes, *([named(target.node), target.arg] for target in given if isinstance(target, e.Sent))]


def place_of(task: str, step: Scope) -> str:
    """The node of a divergence, below those of its subgraphs; or all the nodes of the step."""
    return "/".join(nodes_along(task)) or ", ".join(sorted({each.node for each in step.tasks.values()}))
