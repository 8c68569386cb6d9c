"""Threads that version 0.2.0 left unfinished finish on this code, on every log, with no call repeated."""

import time

import pytest
from format import programs

import foldline


def finish(log, name, earlier_calls):
    _, out, calls = programs.PROGRAMS[name]
    programs.CALLS[:] = earlier_calls
    asked = []
    for _ in range(20):
        thread = log.thread(name)
        if thread.status == "done":
            break
        if thread.status == "in_doubt":
            with pytest.raises(foldline.EffectInDoubt) as doubt:
                programs.run(log, name, None)
            log.resolve(doubt.value.key, "found")
        elif thread.interrupts and name != "a_sleep":
            asked.append(min(question.value for question in thread.interrupts))
            programs.answer_one(log, name)
        else:
            time.sleep(0.05 * (name == "a_sleep"))
            programs.run(log, name, None)
    thread = log.thread(name)
    assert (thread.status, thread.values.get("out")) == ("done", out)
    assert sorted(programs.CALLS) == sorted(calls)
    assert len(asked) == max(0, str(out).count("yes to") - 1), "each open question is asked once"


def finish_all(log, left):
    statuses = {name: status for name, (status, _) in left.items()}
    assert statuses == dict.fromkeys(left, "waiting") | {"failed": "failed", "in_doubt": "in_doubt"}
    failures = []
    for name, (_, calls) in left.items():
        try:
            finish(log, name, calls)
        except Exception as error:
            error.add_note(f"in the program {name}")
            failures.append(error)
    if failures:
        raise ExceptionGroup("threads of 0.2.0 went wrong", failures)
    assert log.verify().problems == []


def test_unfinished_threads_finish_and_repeat_no_call(released, durable_url):
    with released.process(durable_url) as ask:
        left = ask("leave_unfinished")
    with foldline.connect(durable_url) as log:
        assert log.verify().problems == []
        finish_all(log, left)


def test_so_do_those_of_an_export(released, fresh_url, tmp_path):
    with released.process(fresh_url("sqlite")) as ask:
        left = ask("leave_unfinished")
        ask("export", str(tmp_path / "export.jsonl"))
    with foldline.connect("memory:") as log:
        log.import_(tmp_path / "export.jsonl")
        finish_all(log, left)
