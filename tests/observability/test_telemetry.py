"""Spans and metrics, as OpenTelemetry's SDK and Prometheus's parser see them."""

import asyncio
import subprocess
import sys

import pytest
from faults.processes import die
from flows import Declined, State, chain, side_by_side, thread, types_of
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client.parser import text_string_to_metric_families

import foldline
from foldline import END, START, Command, StateGraph, effect, interrupt, metrics, otel
from foldline.func import task

SECRET = "4111-1111"


class Telemetry:
    def __init__(self):
        self.exporter, self.reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.tracers = TracerProvider(shutdown_on_exit=False)
        self.tracers.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.meters = MeterProvider([self.reader], shutdown_on_exit=False)
        self.span = self.tracers.get_tracer("application").start_as_current_span

    def attach(self, log, **options):
        otel.instrument(log, self.tracers, self.meters, **options)
        return log

    def named(self, name):
        return [span for span in self.exporter.get_finished_spans() if span.name == name]

    def parents(self):
        spans = self.exporter.get_finished_spans()
        names = {span.context.span_id: span.name for span in spans}
        return {span.name: span.parent and names[span.parent.span_id] for span in spans}

    def text(self):
        return "".join(span.to_json() for span in self.exporter.get_finished_spans())

    def points(self, name):
        (scope,) = self.reader.get_metrics_data().resource_metrics[0].scope_metrics
        (metric,) = (metric for metric in scope.metrics if metric.name == name)
        return {tuple(point.attributes.values()): point for point in metric.data.data_points}


@pytest.fixture
def telemetry():
    return Telemetry()


@pytest.fixture
def log(telemetry):
    with foldline.connect("memory:") as log:
        yield telemetry.attach(log)


def approve(state):
    return {"value": interrupt(SECRET)}


def outcome(span):
    return span.attributes["foldline.outcome"], span.status.is_ok


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("timeout", [None, 60])
def test_spans_nest_from_the_caller_to_the_http_client(log, telemetry, blocking, timeout):
    @effect(key=lambda card: "r1:pay", timeout=timeout)
    def charge(card):
        with telemetry.span("POST"):
            return card

    def pay(state):
        with telemetry.span("own"):
            return {"value": charge(state["value"])}

    def route(state):
        return END

    builder = StateGraph(State).add_node("checkout", chain(None, pay)).add_edge(START, "checkout")
    graph = builder.add_conditional_edges("checkout", route).compile(log, name="orders")
    input = {"request_id": "r1", "value": SECRET}
    with telemetry.span("request"):
        graph.invoke(input, thread()) if blocking else asyncio.run(graph.ainvoke(input, thread()))
    assert telemetry.parents() == {
        "request": None,
        "graph orders": "request",
        "node checkout": "graph orders",
        "edge route": "graph orders",
        "node pay": "node checkout",
        "own": "node pay",
        "effect charge": "own",
        "POST": "effect charge",
    }
    for name in ("graph orders", "node pay", "edge route", "effect charge"):
        assert telemetry.named(name)[0].attributes["foldline.request_id"] == "r1"
    assert telemetry.named("effect charge")[0].attributes["foldline.effect_key"] == "r1:pay"
    assert SECRET not in telemetry.text()


def test_parallel_nodes_are_siblings_and_a_stream_leaves_its_callers_span_current(log, telemetry):
    def left(state):
        pass

    async def right(state):
        pass

    with telemetry.span("request") as request:
        chunks = side_by_side(log, left, right).stream({}, thread())
        assert [trace.get_current_span() for _ in chunks] == [request, request]
    assert telemetry.parents()["node left"] == telemetry.parents()["node right"] != "request"


def test_a_pause_is_no_error_and_the_next_call_of_its_run_links_to_it(log, telemetry):
    graph = chain(log, approve, name="orders")
    for input in ({}, Command(resume=SECRET), {}):
        graph.invoke(input, thread())
    paused, resumed, next_run = telemetry.named("graph orders")
    assert outcome(paused) == outcome(telemetry.named("node approve")[0]) == ("paused", True)
    assert (outcome(resumed), resumed.attributes["foldline.status"]) == (("ok", True), "done")
    assert [link.context.span_id for link in resumed.links] == [paused.context.span_id]
    assert not paused.links
    assert not next_run.links
    assert SECRET not in telemetry.text()
    assert "Noted" not in types_of(log)


def test_the_call_after_a_kill_links_to_the_trace_of_the_dead_process(fresh_url, telemetry, fork, provider):
    @effect(timeout=60, reconcile=lambda: "found")
    def charge():
        provider.do("trace", trace.get_current_span().get_span_context().trace_id)
        die()

    def pay(state):
        charge()

    with foldline.connect(fresh_url("sqlite"), lease=0.2) as log:
        graph = chain(telemetry.attach(log), pay, name="orders")
        assert fork(graph.invoke, {}, thread()).was_killed()
        graph.invoke(None, thread())
    (recovery,) = telemetry.named("graph orders")
    assert [link.context.trace_id for link in recovery.links] == provider.done("trace")
    assert telemetry.parents()["reconcile charge"] == "node pay"


@pytest.mark.parametrize("recorded", [False, True])
def test_an_error_shows_its_type_and_its_message_only_on_request(log, telemetry, recorded):
    @effect
    def charge():
        raise Declined(SECRET)

    def pay(state):
        charge()

    telemetry.attach(log, record_exceptions=recorded)
    with pytest.raises(foldline.EffectInDoubt):
        chain(log, pay, name="orders").invoke({}, thread())
    (call,), (graph,) = telemetry.named("effect charge"), telemetry.named("graph orders")
    assert (outcome(call), call.attributes["error.type"]) == (("error", False), "Declined")
    assert (outcome(graph), graph.attributes["foldline.status"]) == (("error", False), "in_doubt")
    assert (SECRET in telemetry.text()) == recorded


def test_a_compensation_has_its_span_under_the_graph(log, telemetry):
    def refund(receipt):
        pass

    buy = effect(lambda: 1, name="buy", key=lambda: "o1", compensate=refund)

    def order(state):
        buy()
        raise foldline.Abort(SECRET)

    with pytest.raises(foldline.Abort):
        chain(log, order, name="orders").invoke({}, thread())
    assert telemetry.parents()["effect refund"] == "graph orders"
    assert telemetry.named("effect refund")[0].attributes["foldline.effect_key"] == "o1:undo"
    assert outcome(telemetry.named("graph orders")[0]) == ("aborted", True)


def test_a_workers_turn_has_its_spans_and_a_task_has_its_own(log, telemetry):
    @task
    def fetch():
        pass

    def collect(state):
        fetch().result()

    graph = chain(log, collect, name="orders")
    graph.start({"request_id": "r1"}, thread())
    foldline.Worker(graph).run_due()
    assert telemetry.parents() == {
        "graph orders": None,
        "node collect": "graph orders",
        "task fetch": "node collect",
    }
    assert telemetry.named("task fetch")[0].attributes["foldline.request_id"] == "r1"


def do_business(log):
    """One run is done, one waits, one is in doubt and one has failed."""
    charge = effect(lambda n: 1 / n, name="charge")

    def pay(state):
        charge(state["n"])

    graph = chain(log, pay, approve, name='or"ders')
    graph.invoke({"n": 1}, thread("done"))
    graph.invoke(Command(resume=True), thread("done"))
    graph.invoke({"n": 1}, thread("waits"))
    for input, error in (({"n": 0}, foldline.EffectInDoubt), ({}, KeyError)):
        with pytest.raises(error):
            graph.invoke(input, thread(error.__name__))


def samples(log):
    families = text_string_to_metric_families(metrics.prometheus(log))
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }


def test_opentelemetry_gets_counts_durations_and_gauges(log, telemetry):
    do_business(log)
    runs = {labels[1]: point.value for labels, point in telemetry.points("foldline.runs").items()}
    assert runs == {"started": 4, "completed": 1, "failed": 1}
    assert telemetry.points("foldline.doubts")['or"ders', "charge"].value == 1
    assert telemetry.points("foldline.duration")['or"ders', "effect", "charge"].count == 3
    assert telemetry.points("foldline.threads")["waiting",].value == 1
    with foldline.connect("memory:") as other:
        telemetry.attach(other, name="other")
        assert telemetry.points("foldline.threads")["waiting", "other"].value == 0
    assert ("waiting", "other") not in telemetry.points("foldline.threads")


def test_prometheus_gets_this_processs_counts(log):
    metrics.instrument(log), metrics.instrument(log)
    do_business(log)
    found = samples(log)
    assert found["foldline_runs_total", "started", 'or"ders'] == 4
    assert found["foldline_effects_total", "charge", "completed", 'or"ders'] == 2
    assert found["foldline_interrupts_total", "answered", 'or"ders'] == 1
    assert found["foldline_node_failures_total", 'or"ders', "pay"] == 1
    assert found["foldline_steps_total", 'or"ders'] == 7
    assert found["foldline_duration_seconds_count", 'or"ders', "graph", 'or"ders'] == 5


def test_prometheus_gets_threads_and_ages_from_the_log_alone(durable_url):
    with foldline.connect(durable_url) as application, foldline.connect(durable_url) as reader:
        do_business(application)
        since = next(reader.threads("waiting")).since.timestamp()
        reader.event_store.clock.now = lambda: round((since + 90) * 1e6)
        found = samples(reader)
    assert {key[1] for key, value in found.items() if key[0] == "foldline_threads" and value == 1} == {
        "done",
        "waiting",
        "in_doubt",
        "failed",
    }
    assert found["foldline_oldest_thread_age_seconds", "waiting"] == pytest.approx(90)
    assert found["foldline_oldest_thread_age_seconds", "ready"] == 0


def test_nothing_is_logged_for_a_trace_that_nobody_records():
    with foldline.connect("memory:") as log:
        otel.instrument(log, trace.NoOpTracerProvider(), gauges=False)
        chain(log, approve).invoke({}, thread())
        assert "Noted" not in [event.type for event in log.audit("t", everything=True)]


def test_no_telemetry_is_imported_until_asked_for_and_a_missing_extra_is_named():
    program = """
import sys, foldline
log = foldline.connect("memory:")
assert not {"opentelemetry", "prometheus_client"} & sys.modules.keys()
sys.modules["opentelemetry"] = None
from foldline import otel
try:
    otel.instrument(log)
except foldline.MissingExtra as error:
    print(error)
"""
    assert "foldline[otel]" in subprocess.check_output([sys.executable, "-c", program], text=True)


def test_a_vote_is_counted_and_has_a_span_linked_to_the_call_that_asked(log, telemetry):
    def finance(state):
        foldline.approval(SECRET, quorum=2)

    chain(log, finance, name="orders").invoke({}, thread())
    with telemetry.span("request"):
        log.answer("t", "approval", True, actor="Li Wei")
    (vote,), (asking,) = telemetry.named("vote finance"), telemetry.named("graph orders")
    assert (telemetry.parents()["vote finance"], vote.attributes["foldline.approved"]) == ("request", True)
    assert [link.context.span_id for link in vote.links] == [asking.context.span_id]
    assert telemetry.points("foldline.interrupts")["orders", "voted"].value == 1
    assert "Li Wei" not in telemetry.text()


def test_a_transaction_has_the_span_and_the_counts_of_an_effect(telemetry, fresh_url):
    @foldline.transaction
    def reserve(db):
        with telemetry.span("query"):
            db.execute("SELECT 1")

    async def order(state):
        await reserve.acall()

    with foldline.connect(fresh_url("sqlite")) as log:
        asyncio.run(chain(telemetry.attach(log), order).ainvoke({}, thread()))
    parents, counted = telemetry.parents(), telemetry.points("foldline.effects")
    assert (parents["query"], parents["effect reserve"]) == ("effect reserve", "node order")
    assert {labels[1:]: point.value for labels, point in counted.items()} == {
        ("reserve", "intended"): 1,
        ("reserve", "completed"): 1,
    }
