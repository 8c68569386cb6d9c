"""A log of format 1 becomes one of format 2, beside processes of the real version 0.2.0."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from format import programs
from logs.appends import follow

import foldline
from foldline.errors import LogError

NAME = "unnamed_questions"


def commits(log):
    return follow(log.event_store.backend)


def test_an_older_process_is_waited_for_and_then_locked_out(released, durable_url):
    with released.process(durable_url) as ask:
        ask("start", NAME)
        ask("heartbeat", 600)
        with foldline.connect(durable_url, create=False) as reader:
            before = commits(reader)
            assert [thread.status for thread in reader.threads()] == ["waiting"] and reader.verify().ok
            for write in (lambda: foldline.connect(durable_url), lambda: reader.cancel(NAME)):
                with pytest.raises(LogError, match="older Foldline is running threads"):
                    write()
            ask("start", "named_questions")  # the refusals changed nothing
            ask("heartbeat", 0.3)
            with ThreadPoolExecutor(3) as pool:
                for log in pool.map(foldline.connect, [durable_url] * 3):
                    assert log.event_store.backend.format == 2
                    log.close()
            migrated = commits(reader)
            assert migrated[: len(before)] == before

            assert ask("attempts", NAME) == [[], []]
            assert commits(reader) == migrated and reader.verify().ok
            programs.answer_one(reader, NAME)
            assert [question.value for question in reader.thread(NAME).interrupts] == ["ship b?"]


def test_without_create_the_first_write_migrates(released, fresh_url):
    url = fresh_url("sqlite")
    with released.process(url) as ask:
        ask("start", NAME)
        with foldline.connect(url, create=False) as log:
            assert log.thread(NAME).status == "waiting"
            assert ask("attempts", NAME)[0] == ["resume", "cancel", "erase", "connect"]
            ask("start", "named_questions")
            log.cancel("named_questions")
            assert ask("attempts", "named_questions") == [[], []]


def test_a_role_that_may_only_read_sees_an_old_log_and_leaves_it_alone(released, postgres_server):
    url = postgres_server.fresh_url()
    with released.process(url) as ask:
        ask("start", NAME)
        ask("heartbeat", 600)
        with foldline.connect(postgres_server.reader_of(url)[0]) as log:
            assert [thread.status for thread in log.threads()] == [log.thread(NAME).status] == ["waiting"]
            with pytest.raises(LogError, match=r"only be read until it is migrated.*permission denied"):
                log.cancel(NAME)
        assert ask("attempts", NAME)[0] == ["resume", "cancel", "erase", "connect"]


def test_a_commit_that_mysql_left_in_the_head_for_lack_of_a_trigger_is_stored(released, server_of):
    server = server_of("mysql")
    url = server.fresh_url()
    with released.process(url) as ask:
        ask("start", NAME)
        server.execute(f"DROP TRIGGER {url.rpartition('/')[2]}.foldline_heads_add_commit")
        ask("cancel", NAME)
    with foldline.connect(url, create=False) as log:
        assert not log.verify().ok
    with foldline.connect(url) as log:
        assert log.verify().ok and "CancelRequested" in [event.type for event in log.events(NAME)]
