"""Runs the programs, and writes what they did as JSON: `observe.py langgraph|foldline|kills FILE`.

A process can have only one package under the name `langgraph`, so each side runs in its own.
"""

# ruff: noqa: E402 - the libraries are imported after Foldline is installed

import asyncio
import dataclasses
import json
import re
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import foldline
from foldline import NOT_DONE, effect_key

SIDE, OUTPUT, *CHOSEN = sys.argv[1:]
if SIDE != "langgraph":
    foldline.install_as_langgraph()
warnings.simplefilter("ignore")

from ag_ui.core import RunAgentInput
from ag_ui_langgraph import LangGraphAgent
from langchain.agents import middleware
from langchain_core.messages import BaseMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.memory import InMemoryStore
from programs import PROGRAMS, USED_MIDDLEWARE
from pydantic import BaseModel
from world import World

THREAD = {"configurable": {"thread_id": "1"}}
MODES = {"stream_mode": ["updates", "messages", "custom"], "subgraphs": True}
INCIDENTAL = re.compile(
    r"(lc_)?[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|\b[0-9a-f]{32}\b"
    r"|\d{4}-\d\d-\d\dT[\d:.+Z]+|\"score\": ?[\w.]+"
)


def plain(value):
    """Without the ids and times that differ from run to run."""
    if isinstance(value, BaseMessage):
        calls = [[call["name"], call["args"]] for call in getattr(value, "tool_calls", ())]
        return plain([value.type, value.name, value.content, calls, getattr(value, "status", None)])
    if type(value).__name__ == "Interrupt":
        return ["interrupt", plain(value.value)]
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        return [type(value).__name__, plain(vars(value)) if type(value).__name__[0] != "_" else None]
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [*map(plain, value)]
    return INCIDENTAL.sub("*", value) if isinstance(value, str) else value


def unordered(items):
    """Tasks of one step finish in any order."""
    return sorted(json.dumps(plain(item), sort_keys=True) for item in items)


def new_world(folder, saver=None, effect=None):
    effect = effect or (foldline.effect if SIDE != "langgraph" else lambda function: function)
    return World(saver or InMemorySaver(), InMemoryStore(), folder, effect)


def input_for(graph, input):
    return input(graph.get_state(THREAD).interrupts) if callable(input) else json_copy(input)


def json_copy(input):
    return json.loads(json.dumps(input)) if isinstance(input, dict) else input


def config_for(graph):
    """LangGraph's `astream_events` forgets a graph's own limit."""
    return THREAD | {"recursion_limit": (graph.config or {}).get("recursion_limit", 100)}


def is_handover(namespace, mode, data):
    """Foldline streams the ToolMessage of a tool that hands over to another agent, and LangGraph does not."""
    return mode == "messages" and (data[0].name or "").startswith("transfer_to_")


def chunk_shown(namespace, mode, data):
    data = [data[0], data[1]["langgraph_node"]] if mode == "messages" else data
    return [[part.partition(":")[0] for part in namespace], mode, data]


def by_invoke(graph, input):
    output = graph.invoke(input, config_for(graph))
    return [unordered(output.pop("__interrupt__", ())), plain(output)]


def by_astream(graph, input):
    async def chunks():
        stream = graph.astream(input, config_for(graph), **MODES)
        return [chunk_shown(*chunk) async for chunk in stream if not is_handover(*chunk)]

    return unordered(asyncio.run(chunks()))


def by_events(graph, input):
    """Each node, model and tool that starts, with the nodes and tools around it; and each token."""

    async def events():
        names, shown = {}, []
        async for event in graph.astream_events(input, config_for(graph), version="v2"):
            node, kind = event["metadata"].get("langgraph_node"), event["event"]
            if node == "tools" and type(event["data"].get("error")).__name__ == "ParentCommand":
                kind = "on_chain_end"  # on Foldline a hand-over is no error of the node that makes it
            if "chain" not in kind or (
                any(tag.startswith("graph:step:") for tag in event["tags"]) and "stream" not in kind
            ):
                names[event["run_id"]] = event["name"]
                shown.append(
                    [kind, event["name"], node, [names[id] for id in event["parent_ids"] if id in names]]
                )
        return shown

    return unordered(asyncio.run(events()))


def observed(program, run, folder):
    world = new_world(folder)
    graph, inputs = program(world)
    calls = []
    for input in inputs:
        try:
            output = run(graph, input_for(graph, input))
        except Exception as error:
            output = {"raised": type(error).__name__}
            if CHOSEN:
                traceback.print_exc()
        state = graph.get_state(THREAD)
        calls.append({"output": output, "state": plain([state.values, state.next, state.interrupts])})
    return {"calls": calls, "model requests": unordered(world.requests), "payments": sorted(world.payments)}


def through_ag_ui(program, folder):
    """The events that a front end gets for a question and, if the agent pauses, for its approval."""
    world = new_world(folder)
    graph, _ = program(world)

    async def events(**props):
        messages = [{"id": "m", "role": "user", "content": "hello"}]
        ids = {"thread_id": "1", "run_id": "r"}
        given = RunAgentInput(**ids, messages=messages, state={}, tools=[], context=[], forwarded_props=props)
        told = [event async for event in LangGraphAgent(name="ui", graph=graph).run(given)]
        details = ("step_name", "delta", "tool_call_name", "content", "name", "message")
        return [
            [event.type.value, *(getattr(event, name, None) for name in details)]
            for event in told
            if event.type.value not in ("RAW", "STATE_SNAPSHOT")
        ]

    calls = [asyncio.run(events())]
    if graph.get_state(THREAD).interrupts:
        calls.append(asyncio.run(events(command={"resume": {"decisions": [{"type": "approve"}]}})))
    return {"calls": plain(calls), "payments": world.payments}


def behaviour(folder):
    found = {}
    for name in CHOSEN or PROGRAMS:
        for run in (by_invoke, by_astream, by_events):
            found[f"{name} {run.__name__}"] = observed(PROGRAMS[name], run, folder)
    for name in () if CHOSEN else ("todo_list", "an_agent_as_a_node", "swarm", "tool_retry"):
        found[f"{name} through_ag_ui"] = through_ag_ui(PROGRAMS[name], folder)
    shipped = {name for name in middleware.__all__ if name.endswith(("Middleware", "Emulator"))}
    return found | {"middleware without a program": sorted(shipped - USED_MIDDLEWARE - {"AgentMiddleware"})}


def killed_everywhere(program, folder):
    def scenario(sandbox):
        receipts = {}

        def effect(function):
            """The bank can be asked about a payment whose outcome a kill has hidden."""

            @foldline.effect(timeout=5, reconcile=lambda amount: receipts.get(effect_key(), NOT_DONE))
            def charge(amount):
                receipts[effect_key()] = function(amount)
                return receipts[effect_key()]

            return charge

        world = new_world(folder, sandbox.log, effect)
        graph, inputs = program(world)
        for input in inputs:
            sandbox.invoke(graph, input_for(graph, input), THREAD)
        state = graph.get_state(THREAD)
        return {
            "state": plain([state.values, state.next]),
            "payments": sorted(world.payments),
            "model requests": len(world.requests),
        }

    trials = foldline.crash_everywhere(scenario)
    return [{"kill": t.crash and f"{t.crash.when} {t.crash.what}", **t.result} for t in trials]


with tempfile.TemporaryDirectory() as folder:
    if SIDE == "kills":
        result = {name: killed_everywhere(PROGRAMS[name], Path(folder)) for name in CHOSEN}
    else:
        result = behaviour(Path(folder))
Path(OUTPUT).write_text(json.dumps(result))
