"""The graphs of the features suite. Commands import this module, so it imports nothing else."""

from typing import TypedDict

from foldline import START, Send, StateGraph, approval, effect, interrupt, receive, spawn, transaction


class State(TypedDict, total=False):
    n: int
    customer: str
    rows: list[dict]


def one_node(node, name, log=None, **options):
    builder = StateGraph(State).add_node("node", node).add_edge(START, "node")
    return builder.compile(log, name=name, search=["customer", "n"], **options)


def add_one(state):
    return {"n": state["n"] + 1}


def ask(state):
    return {"n": interrupt("How many?", name="count")}


def fail(state):
    raise TimeoutError("the bank is slow")


@effect(rate="100000/s", concurrency=3)
def limited(n):
    return n + 1


@transaction
def reserve(db, n):
    return n + db.execute("UPDATE stock SET n = n - 1").rowcount


def in_a_row(call):
    def node(state):
        total = 0
        for _ in range(state["n"]):
            total = call(total)
        return {"n": total}

    return node


def parent_of(child):
    def node(state):
        children = [spawn(child, {"n": n}) for n in range(state["n"])]
        return {"n": sum(each.result()["n"] - n for n, each in enumerate(children))}

    return node


def listening(log):
    builder = StateGraph(State).add_node("node", lambda state: {"n": state["n"] + receive("add").value})
    return builder.add_edge(START, "node").add_edge("node", "node").compile(log, name="listening")


def fanned_out(node, name, log=None):
    builder = StateGraph(State).add_node("node", node)
    builder.add_conditional_edges(START, lambda state: [Send("node", {"n": n}) for n in range(state["n"])])
    return builder.compile(log, name=name)


def vote(state):
    approval(state["n"], role="finance", quorum=1000)


def second_version(log=None):
    return one_node(ask, "asking", log, version=2, migrations={2: lambda state: state | add_one(state)})


jobs, asking, migrating = one_node(add_one, "jobs"), one_node(ask, "asking"), second_version()
