"""The end of a step: what its writes make of the state, which nodes come next, and breakpoints."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from foldline.kernel import events as e
from foldline.kernel.fold.steps import written
from foldline.kernel.names import hashed, inside
from foldline.kernel.plan import Breakpoints, Codec, Plan
from foldline.kernel.rules.writes import BadWrite, changes_of, read
from foldline.kernel.thread import Task, Thread
from foldline.kernel.values import Stored


def successors(plan: Plan, tasks: Iterable[Task], held: e.Held) -> tuple[list[str], e.Held]:
    """The nodes that these finished tasks trigger, in name order, and the joins still filling."""
    nodes = plan.nodes
    names: set[str] = set()
    sends = False
    if held:
        held = {_renamed(plan, id): [nodes[n].name for n in sources] for id, sources in held.items()}
    for task in tasks:
        for target in task.goto or ():
            if type(target) is str:
                names.add(nodes[target].name)
            else:
                sends = True
        if task.state != "done":  # after an error handler, only its goto counts
            continue
        node = nodes[task.node]
        names.update(node.edges)
        for join in node.joins:
            arrived = {*held.get(join.id, ()), node.name}
            held = {id: sources for id, sources in held.items() if id != join.id}
            if join.any or arrived >= join.sources:
                names.add(join.target)
            else:
                held[join.id] = sorted(arrived)
    for name in [name for name in names if nodes[name].defer]:
        names.remove(name)
        held = {**held, f"{name}:defer": []}
    if held and not names and not sends:
        names = {id.partition(":")[0] for id in held if id.endswith(":defer")}
        held = {id: sources for id, sources in held.items() if not id.endswith(":defer")}
    return sorted(names), held


def _renamed(plan: Plan, join: str) -> str:
    target, _, which = join.partition(":")
    return f"{plan.nodes[target].name}:{which}"


def end_step(plan: Plan, codec: Codec, thread: Thread, path: str) -> e.StepEnded:
    scope = thread.scopes[path]
    tasks = scope.tasks.values()
    changes = changes_of(plan, codec, scope.values, tasks)
    names, held = successors(plan, tasks, scope.held)
    return e.StepEnded(names, changes, path, held)


def preview(plan: Plan, codec: Codec, thread: Thread, path: str) -> Iterator[e.Event]:
    scope = thread.scopes[path]
    if tasks := written(scope):
        with suppress(BadWrite):  # the step's end will report it
            yield e.StepPaused(changes_of(plan, codec, scope.values, tasks), path)


def gate(thread: Thread, path: str, node: str, value: Stored = None) -> e.Interrupted:
    """A breakpoint before the open step."""
    id = hashed(thread.id, thread.seed, path, thread.scopes[path].checkpoint)
    return e.Interrupted(f"{inside(path)}{node}:", id, value, kind="breakpoint")


def breakpoint_at(
    plan: Plan,
    codec: Codec,
    thread: Thread,
    path: str,
    ended: Iterable[Task],
    before: Breakpoints,
    after: Breakpoints,
) -> e.Interrupted | None:
    """A predicate in `after` is given the node's update; one in `before`, the node's input."""
    scope = thread.scopes[path]
    for task in ended:
        if task.node in after and task.state != "skipped":
            test = after[task.node]
            if test is None:
                return gate(thread, path, task.node)
            if verdict := test({key: codec.thaw(value) for key, value, _ in task.writes or ()}):
                return gate(thread, path, task.node, codec.freeze(verdict))
    for task in scope.tasks.values():
        if task.node in before:
            test = before[task.node]
            if test is None:
                return gate(thread, path, task.node)
            state = codec.thaw(task.sent.arg) if task.sent else read(plan, codec, plan.state, scope.values)
            if verdict := test(state):
                return gate(thread, path, task.node, codec.freeze(verdict))
    return None
