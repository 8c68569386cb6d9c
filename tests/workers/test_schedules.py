from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from command import foldline as command
from command import foldline_json
from faults.processes import until
from flows import Crash, State, chain, thread

import foldline
from foldline import START, FoldlineError, StateGraph, interrupt
from foldline.func import entrypoint
from foldline.schedules import schedules
from foldline.testing import Sandbox, VirtualClock, crash_everywhere
from foldline.worker import Worker


class Report:
    def __init__(self, log):
        self.ticks = []

        def report(state, config):
            self.ticks.append(datetime.fromisoformat(config["configurable"]["scheduled_at"]))

        self.graph = chain(log, report, name="reports")

    def fired(self, form="%H:%M"):
        """The ticks that a new worker fires now."""
        self.ticks.clear()
        Worker(self.graph).run_due()
        return [tick.strftime(form) for tick in sorted(self.ticks)]


@pytest.fixture
def report(memory, clock):
    return Report(memory)


@pytest.mark.parametrize("times", [{"cron": "0 * * * *"}, {"every": timedelta(hours=1)}])
@pytest.mark.parametrize(
    "rule, fired",
    [("all", ["01:00", "02:00", "03:00", "04:00", "05:00"]), ("latest", ["05:00"]), ("none", [])],
)
def test_workers_were_down_over_five_ticks(report, clock, times, rule, fired):
    report.graph.schedule("hourly", {}, catch_up=rule, **times)
    assert report.fired() == []
    clock.advance(timedelta(hours=5, seconds=10))
    assert (report.fired(), report.fired()) == (fired, [])
    clock.advance(timedelta(hours=1))
    assert report.fired() == ["06:00"]


@pytest.mark.parametrize("rule", ["latest", "all", "none"])
@pytest.mark.parametrize(
    "eve, cron, ticks",
    [
        ("2030-03-30T23:00Z", "30 2 * * *", ["01:00"]),  # 02:30 does not exist in Berlin: it runs at 03:00
        ("2030-10-26T23:00Z", "30 2 * * *", ["00:30"]),  # 02:30 comes twice
        ("2030-10-26T23:00Z", "30 * * * *", ["23:30", "00:30", "01:30", "02:30"]),
    ],
)
def test_a_tick_in_a_clock_change_fires_once(memory, rule, eve, cron, ticks):
    clock = memory.event_store.clock = VirtualClock(datetime.fromisoformat(eve))
    report, fired = Report(memory), []
    for _ in range(24):
        report.graph.schedule("nightly", {}, cron=cron, timezone="Europe/Berlin", catch_up=rule)
        clock.advance(600)
        fired += report.fired()
    assert fired == ticks


def test_a_schedule_declared_in_the_repeated_hour_fires_no_past_tick(memory):
    memory.event_store.clock = VirtualClock(datetime.fromisoformat("2030-10-27T01:10Z"))
    Report(memory).graph.schedule("nightly", {}, cron="30 2 * * *", timezone="Europe/Berlin")
    assert schedules(memory)[0].next_at == datetime.fromisoformat("2030-10-28T01:30Z")


def test_a_crontab_nickname(memory):
    memory.event_store.clock = VirtualClock(datetime.fromisoformat("2030-01-10T12:00Z"))
    Report(memory).graph.schedule("rent", {}, cron="@monthly", timezone="Europe/Berlin")
    assert schedules(memory)[0].next_at == datetime.fromisoformat("2030-01-31T23:00Z")


def test_long_downtime(report, clock):
    report.graph.schedule("often", {}, cron="* * * * * *")
    clock.advance(timedelta(days=3650))
    assert report.fired("%F %T") == ["2039-12-30 00:00:00"]
    report.graph.schedule("often", {}, cron="* * * * * *", catch_up="all")
    clock.advance(250)
    assert len(set(report.fired("%T"))) == 250


def test_declaring_again_changes_nothing_and_a_change_takes_effect(memory, report, clock):
    report.graph.schedule("r", {"n": 1}, every=3600)
    clock.advance(1800)
    end = memory.event_store.backend.feed_end()
    report.graph.schedule("r", {"n": 1}, every=3600)
    assert memory.event_store.backend.feed_end() == end
    report.graph.schedule("r", {"n": 2}, every=3600)
    clock.advance(1800)
    assert report.fired() == ["01:00"]
    request = "reports:r:2030-01-01T01:00:00Z"
    assert (memory.thread(request).values["n"], memory.thread(request).request_id) == (2, request)
    report.graph.schedule("r", {"n": 2}, every=600)
    clock.advance(600)
    assert report.fired() == ["01:10"]
    for _ in range(2):
        report.graph.unschedule("r")
    clock.advance(7200)
    assert (report.fired(), schedules(memory)) == ([], [])


def test_once_is_once_even_if_it_is_declared_again_and_its_thread_is_deleted(memory, report, clock):
    fired = []
    for _ in range(4):
        report.graph.schedule("launch", {}, at=datetime(2030, 1, 1, 11), timezone="Asia/Tokyo")
        clock.advance(3600)
        fired.append(report.fired())
        for done in list(memory.threads("done")):
            memory.delete_thread(done.thread_id)
    assert fired == [[], ["02:00"], [], []]
    assert schedules(memory)[0].next_at is None


def test_a_crash_between_a_tick_and_its_note_repeats_nothing(memory, report, clock, monkeypatch):
    def start_and_crash(*arguments, start=report.graph.start):
        start(*arguments)
        raise Crash

    report.graph.schedule("r", {}, every=60, catch_up="all")
    clock.advance(120)
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(report.graph, "start", start_and_crash)
        report.fired()
    assert report.fired() == ["00:01", "00:02"]


def test_each_tick_fires_once_among_many_workers(durable_url):
    clock, logs = VirtualClock(), [foldline.connect(durable_url) for _ in range(3)]
    for log in logs:
        log.event_store.clock = clock
    reports = [Report(log) for log in logs]
    with logs[0], logs[1], logs[2]:
        reports[0].graph.schedule("r", {}, cron="* * * * *", catch_up="all")
        clock.advance(600)
        with Worker(reports[0].graph), Worker(reports[1].graph), Worker(reports[2].graph):
            until(lambda: logs[0].counts()["done"] == 10)
        assert sorted(tick.minute for report in reports for tick in report.ticks) == list(range(1, 11))
        assert len(list(logs[0].threads())) == sum(logs[0].counts().values()) == 10


def test_ticks_on_one_thread_wait_for_the_run_before(memory, clock):
    def ask(state, config):
        return {"seen": [(config["configurable"]["team"], interrupt("ok?"))]}

    graph = chain(memory, ask)
    graph.schedule("r", {}, every=60, config=thread(team="ops"))
    for answer in ("first", "second"):
        clock.advance(60)
        Worker(graph).run_due()
        (question,) = memory.thread("t").interrupts
        clock.advance(180)
        Worker(graph).run_due()
        memory.answer("t", question.id, answer)
        Worker(graph).run_due()
    assert memory.thread("t").values["seen"] == [("ops", "first"), ("ops", "second")]


def test_one_pass_catches_up_on_all_the_ticks_of_one_thread(report, clock):
    report.graph.schedule("r", {}, every=60, catch_up="all", config=thread())
    clock.advance(240)
    assert report.fired() == ["00:01", "00:02", "00:03", "00:04"]


def test_a_tick_that_cannot_start_shows_why_and_holds_up_no_other(memory, report, clock):
    report.graph.start({}, thread("gone"))
    memory.erase("gone")
    report.graph.schedule("broken", {}, every=60, config=thread("gone"))
    report.graph.schedule("sound", {}, every=60)
    clock.advance(60)
    assert report.fired() == ["00:01"]
    assert [each.error and "was erased" in each.error for each in schedules(memory)] == [True, None]
    report.graph.schedule("broken", {}, every=60)
    assert (report.fired(), schedules(memory)[0].error) == (["00:01"], None)


def test_an_input_from_the_other_side_of_a_migration_starts_no_run(memory, clock):
    ran = []

    def code(version, migrations=()):
        builder = StateGraph(State).add_node("node", lambda state: ran.append(state["n"]))
        migrations = {to: lambda state: {"n": state["n"] * 100} for to in migrations}
        return builder.add_edge(START, "node").compile(memory, version=version, migrations=migrations)

    def tick(graph):
        clock.advance(60)
        Worker(graph).run_due()
        return schedules(memory)[0].error

    code(1).schedule("rent", {"n": 9}, every=60, catch_up="all")
    assert tick(code(2)) is None
    assert "declared before the state's migration to version 3" in tick(code(3, [3]))
    code(3, [3]).schedule("rent", {"n": 900}, every=60, catch_up="all")
    assert "declared after the state's migration to version 3" in tick(code(2))
    assert ran == [9]
    assert tick(code(4)) is None
    assert ran == [9, 900, 900, 900]


def test_the_schedules_stay_quick_to_open(memory, report, clock):
    report.graph.schedule("r", {}, every=1)
    for _ in range(300):
        clock.advance(1)
        report.fired()
    (head,) = memory.event_store.heads("system")
    assert head.position > 300 > 3 * len(memory.event_store.backend.tail(head.thread_id).commits)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({}, "exactly one"),
        ({"cron": "* * * * *", "every": 1}, "exactly one"),
        ({"cron": "61 * * * *"}, "minute"),
        ({"cron": "0 0 30 2 *"}, "day-of-month"),
        ({"cron": 5}, "text"),
        ({"every": 0}, "more than zero"),
        ({"at": "tomorrow"}, "datetime"),
        ({"every": 1, "timezone": "Mars/Olympus"}, "time zone"),
        ({"every": 1, "timezone": "../etc"}, "time zone"),
        ({"every": 1, "catch_up": True}, "catch_up"),
        ({"every": 1, "input": None}, "input"),
        ({"every": 1, "input": {"value": object()}}, "object"),
        ({"every": 1, "name": "x" * 250}, "too long"),
        ({"every": 1, "config": thread(request_id="r")}, "request_id"),
    ],
)
def test_a_schedule_that_cannot_be_meant_is_refused(memory, report, arguments, message):
    with pytest.raises(FoldlineError, match=message):
        report.graph.schedule(**{"name": "r", "input": {}} | arguments)
    assert schedules(memory) == []


def test_input_that_a_reducer_refuses_is_refused_at_once(report):
    with pytest.raises(TypeError, match="seen"):
        report.graph.schedule("r", {"seen": 5}, every=1)


def test_an_entrypoint_is_scheduled_with_any_value(memory, clock):
    seen = []
    flow = entrypoint(memory)(lambda n: seen.append(n))
    flow.schedule("s", 5, every=60)
    clock.advance(60)
    assert (Worker(flow).run_due(), seen) == (1, [5])


def test_one_pass_ends_although_runs_outlast_the_interval(memory, clock):
    def slow(state):
        clock.advance(90)

    graph = chain(memory, slow)
    graph.schedule("r", {}, every=60)
    clock.advance(60)
    assert Worker(graph).run_due() == 1


def test_the_command_lists_schedules(depot):
    depot.graph.schedule("mornings", {"n": 1}, cron="0 9 * * MON-FRI", timezone="Europe/Berlin")
    depot.graph.schedule("launch", {}, at=datetime(2099, 1, 1, tzinfo=UTC))
    depot.graph.schedule("often", {}, every=90)
    assert "0 9 * * MON-FRI (Europe/Berlin)" in command("schedules", "--log", depot.url).stdout
    launch, mornings, often = foldline_json("schedules", "--log", depot.url, "--graph", "depot")
    assert (launch["next_at"][:10], mornings["input"], often["every"]) == ("2099-01-01", {"n": 1}, 90)


@pytest.mark.parametrize(("cure", "months"), [("retry", [2, 2, 3]), ("cancel", [2, 3])])
def test_a_failed_tick_holds_its_thread_until_it_is_retried_or_cancelled(memory, clock, cure, months):
    billed = []

    def bill(state, config):
        billed.append(datetime.fromisoformat(config["configurable"]["scheduled_at"]).month)
        if len(billed) == 1:
            raise ConnectionError("the bank is closed")

    graph = chain(memory, bill)
    graph.schedule("rent", {}, cron="@monthly", config=thread())
    for _ in range(2):
        clock.advance(timedelta(days=31))
        Worker(graph).run_due()
    assert (billed, memory.thread("t").status) == ([2], "failed")
    assert "Retry or cancel" in schedules(memory)[0].error
    getattr(memory, cure)("t")
    Worker(graph).run_due()
    assert (billed, memory.thread("t").status, schedules(memory)[0].error) == (months, "done", None)


@pytest.mark.parametrize("how", ["unschedule", "replace"])
def test_an_input_that_is_no_longer_scheduled_is_erased(log, tmp_path_factory, how):
    def stored():
        (head,) = log.event_store.heads("system")
        tail = log.event_store.backend.tail(head.thread_id)
        found = [tail.snapshot or b"", *(commit.body for commit in log.event_store.commits(head.thread_id))]
        if log.url.startswith(("sqlite:", "file:")):
            folder = Path("/", log.url.partition(":")[2].lstrip("/")).parent
            found += [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
        return b"".join(found)

    clock = log.event_store.clock = VirtualClock()
    report = Report(log)
    report.graph.schedule("kept", {"value": "public"}, every=60)
    report.graph.schedule(
        "r", {"value": "Li Wei " * 1000}, every=3600, config={"metadata": {"for": "Li Wei"}}
    )
    before, seal = schedules(log)[0], log.seal()
    assert b"Li Wei" in stored()
    if how == "replace":
        report.graph.schedule("r", {}, every=3600)
    else:
        report.graph.unschedule("r")
    assert b"Li Wei" not in stored() and schedules(log)[0] == before
    assert log.verify(seal).ok
    log.export(file := tmp_path_factory.mktemp("export") / "log.jsonl")
    with foldline.connect("memory:") as copy:
        assert copy.import_(file).ok and schedules(copy) == schedules(log)
    clock.advance(60)
    assert report.fired() == ["00:01"]


@pytest.mark.parametrize(
    ("declared", "every", "ticks"),
    [
        ("2030-03-18T09:00", timedelta(days=7), ["25 09:00", "01 09:00", "08 09:00"]),
        ("2030-10-14T09:00", timedelta(days=7), ["21 09:00", "28 09:00", "04 09:00"]),
        ("2030-03-29T02:30", timedelta(days=1), ["30 02:30", "31 03:30", "01 02:30"]),  # a skipped hour
        ("2030-10-25T02:30", timedelta(days=1), ["26 02:30", "27 02:30", "28 02:30"]),  # a repeated hour
        ("2030-03-30T08:00", timedelta(hours=12), ["30 20:00", "31 08:00", "31 20:00"]),
        ("2030-10-27T01:30", timedelta(hours=1), ["27 02:30", "27 02:30", "27 03:30"]),
    ],
)
@pytest.mark.parametrize("rule", ["latest", "all"])
def test_an_interval_keeps_its_local_time_across_a_clock_change(memory, declared, every, ticks, rule):
    berlin = ZoneInfo("Europe/Berlin")
    clock = memory.event_store.clock = VirtualClock(datetime.fromisoformat(declared).replace(tzinfo=berlin))
    report, fired = Report(memory), []
    for _ in range(10):
        report.graph.schedule("r", {}, every=every, timezone="Europe/Berlin", catch_up=rule)
        clock.advance(every / 3)
        report.fired()
        fired += [tick.astimezone(berlin).strftime("%d %H:%M") for tick in report.ticks]
    assert fired == ticks


def test_a_sandbox_fires_each_tick_and_timer_at_its_own_time():
    sandbox, seen = Sandbox(), []

    def begin(state):
        seen.append(f"tick {sandbox.clock.time:%d %H}")

    def end(state):
        foldline.sleep(timedelta(hours=30))
        seen.append(f"woke {sandbox.clock.time:%d %H}")

    graph = chain(sandbox.log, begin, end)
    graph.schedule("r", {}, cron="0 9 * * *")
    sandbox.advance(timedelta(days=3), graph)
    assert seen == ["tick 01 09", "tick 02 09", "woke 02 15", "tick 03 09", "woke 03 15"]
    assert sandbox.clock.time == datetime(2030, 1, 4, tzinfo=UTC)


@pytest.mark.parametrize("config", [None, thread()])
def test_each_tick_fires_once_wherever_a_sandbox_crashes(config):
    def scenario(sandbox):
        graph = chain(sandbox.log, lambda state: {"seen": ["tick"]})
        graph.schedule("r", {}, cron="@daily", config=config)
        sandbox.advance(timedelta(days=2), graph)
        return sum(len(sandbox.log.thread(each.thread_id).values["seen"]) for each in sandbox.log.threads())

    assert {trial.result for trial in crash_everywhere(scenario)} == {2}
