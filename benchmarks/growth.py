"""One answer or one turn of a chat, in a thread that holds N of them and in one that holds 10 N."""

import statistics
import time

from langchain_core.messages import AIMessage, HumanMessage

import foldline
from benchmarks import feature_graphs as graphs
from benchmarks.harness import new_thread, shown
from foldline import START, Command, MessagesState, StateGraph, Worker, effect, interrupt

SIZES, CALLS = (500, 5000), 100


@effect
def pay(n):
    return n


def review(state):
    if interrupt(state["n"]):
        pay(state["n"])


def answering(log, graph, n):
    """A call answers one of `n` open questions, and has a worker run the thread."""
    id, worker = graph.start({"n": n}, new_thread()), Worker(graph)
    worker.run_due()
    for question in log.thread(id).interrupts[:CALLS]:
        yield lambda question=question: (log.answer(id, question.id, True), worker.run_due())
    left = log.thread(id)
    assert (len(left.interrupts), len(left.effects)) == (n - CALLS, CALLS)


def among_sends(log, n):
    return answering(log, graphs.fanned_out(review, "reviews", log), n)


def in_a_subgraph(log, n):
    return answering(log, graphs.one_node(graphs.fanned_out(review, "inner"), "reviews", log), n)


def after_answers(log, n):
    builder = StateGraph(graphs.State).add_node(graphs.ask).add_edge(START, "ask").add_edge("ask", "ask")
    graph, config = builder.compile(log), new_thread()
    graph.invoke({}, config)
    for number in range(n):
        graph.invoke(Command(resume={graph.get_state(config).interrupts[0].id: number}), config)
    for number in range(CALLS):
        answer = Command(resume={graph.get_state(config).interrupts[0].id: number})
        yield lambda answer=answer: graph.invoke(answer, config)
        assert graph.get_state(config).values == {"n": number}


def chatting(log, n):
    """The node reads the last message, and the call returns none."""
    builder = StateGraph(MessagesState, output_schema=graphs.State).add_edge(START, "reply")
    builder.add_node("reply", lambda state: {"messages": [AIMessage(state["messages"][-1].content)]})
    graph, config = builder.compile(log), new_thread()
    graph.invoke({"messages": [HumanMessage(f"message {number}") for number in range(n - 1)]}, config)
    for _ in range(CALLS):
        yield lambda: graph.invoke({"messages": [HumanMessage("and then?")]}, config)
    assert len(graph.get_state(config).values["messages"]) == n + 2 * CALLS


WORK = [
    ("An answer and its payment, among N open questions", among_sends),
    ("The same, with all N in one subgraph", in_a_subgraph),
    ("An answer after N earlier ones", after_answers),
    ("A chat's turn after N messages", chatting),
]


def _timed(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def run(bench):
    bench.table("Work", "Log", *(f"N = {n:,}" for n in SIZES))
    for work, calls in WORK:
        for kind in ("memory", "sqlite"):
            if bench.wants(work, kind):
                times = []
                for n in SIZES:
                    with foldline.connect(bench.url(kind)) as log:
                        times.append(statistics.median(map(_timed, calls(log, n))))
                bench.row(work, kind, *map(shown, times))
