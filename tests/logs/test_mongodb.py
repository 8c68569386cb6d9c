"""What is particular to the log on MongoDB: its settings, chunks, stalled transactions and lost replies."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pymongo
import pytest
from logs.appends import step
from servers.mongodb import serve_own

from foldline.adapters.logs.urls import open_backend
from foldline.kernel.errors import InvalidArgument, LogDamaged, LogError, LogUnavailable
from foldline.kernel.log.port import Refusal

LARGE = bytes(range(256)) * (17 * 2**12)  # 17 MiB, more than a document holds


def bodies(log, thread_id):
    return [commit.body for commit in log.read(thread_id, 0, 1000)]


@pytest.fixture(scope="module")
def server():
    with serve_own() as own:
        yield own


@pytest.fixture
def url(server):
    return server.fresh_url()


@pytest.fixture
def log(url):
    with closing(open_backend(url)) as backend:
        yield backend


@pytest.fixture
def database(url):
    with pymongo.MongoClient(url) as client:
        yield client.get_default_database()


def fail_once(server, command, **how):
    data = {"failCommands": [command], **how}
    server.command("configureFailPoint", "failCommand", mode={"times": 1}, data=data)


def test_a_server_without_transactions_is_refused():
    with serve_own(replicated=False) as standalone, pytest.raises(LogError, match="replSetName"):
        open_backend(standalone.fresh_url())


@pytest.mark.parametrize(
    ("option", "advice"),
    [
        ("w=1", "w=majority"),
        ("w=0", "w=majority"),
        ("journal=false", "journal=true"),
        ("readPreference=secondaryPreferred", "readPreference=primary"),
    ],
)
def test_a_url_that_weakens_writes_or_reads_is_refused(url, option, advice):
    with pytest.raises(LogError, match=f"(?i){advice}"):
        open_backend(f"{url}&{option}")


def test_the_options_of_a_hosted_services_url_are_taken(url):
    with closing(
        open_backend(f"{url}&retryWrites=true&w=majority&appName=shop&readPreference=primary")
    ) as log:
        assert log.append([step("t", 1)]) == [None]


@pytest.mark.parametrize("password", ["hunter2", "hunter2@x", "hunter2/x"])
def test_no_error_shows_the_password(url, password):
    with pytest.raises((LogError, InvalidArgument)) as refusal:
        open_backend(url.replace("//", f"//app:{password}@"))
    assert not isinstance(refusal.value, LogUnavailable)
    assert "hunter2" not in str(refusal.value)


def test_reading_creates_nothing(url, database):
    with pytest.raises(LogError, match="no log"):
        open_backend(url, create=False)
    assert database.list_collection_names() == []


def test_a_newer_format_is_refused(url, log, database):
    database.foldline_counts.update_one({"_id": "format"}, {"$set": {"format": 99}})
    with pytest.raises(LogError, match="newer format 99"):
        open_backend(url)


def test_a_plain_step_is_one_majority_journaled_command(log, database):
    log.append([step("t", 1), step("u", 1)])
    database.command("profile", 2)
    assert log.append([step("t", 2, reindex=False), step("u", 2, reindex=False)]) == [None, None]
    (seen,) = database.system.profile.find({"appName": f"foldline {database.name}"})
    assert seen["command"]["insert"] == "foldline_commits"
    assert seen["command"]["writeConcern"] == {"w": "majority", "j": True}


@pytest.mark.parametrize("restored", ["collection", "server"])
def test_a_plain_step_does_not_follow_a_restored_history(server, log, database, restored):
    log.append([step("t", 1)])
    log.append([step("t", 2, reindex=False)])
    if restored == "server":
        server.kill()
        server.start()
        database.foldline_commits.update_many({}, {"$set": {"hash": bytes(32)}})
    else:
        database.foldline_commits.aggregate([{"$set": {"hash": bytes(32)}}, {"$out": "foldline_commits"}])
    try:
        outcome = log.append([step("t", 3, reindex=False)])
    except LogUnavailable:
        outcome = log.append([step("t", 3, reindex=False)])
    assert outcome == [Refusal.MOVED] and log.head("t").position == 2


def test_queries_read_no_more_than_their_page(log, database):
    log.append([step(f"t{n:03}", 1, wake_at=5) for n in range(600)])
    log.append([step("t000", 2, wake_at=5)])
    for position in range(3, 100):
        log.append([step("t000", position, reindex=False)])
    end, middle = log.feed_end(), log.head("t300")
    database.command("profile", 2)
    for graph in (None, "g"):
        for newest_first in (False, True):
            assert (
                len(log.heads("running", graph=graph, after=middle, newest_first=newest_first, limit=3)) == 3
            )
    assert len(log.due("g", 9, 3)) == len(log.feed(end - 300, 3)) == len(log.read("t000", 9, 3)) == 3
    assert (log.head("t000").position, log.counts()) == (99, {"running": 600})
    seen = list(database.system.profile.find({"appName": f"foldline {database.name}"}))
    assert len(seen) >= 9
    assert max(max(query["keysExamined"], query["docsExamined"]) for query in seen) < 20


def test_chunks_go_with_what_refers_to_them(log, database):
    def chunked_values():
        return len(database.foldline_chunks.distinct("value"))

    log.append([step("t", 1, LARGE, snapshot=LARGE)])
    assert log.append([step("t", 1, LARGE)]) == [Refusal.MOVED]
    log.append([step("t", 2, snapshot=LARGE[1:])])
    log.put_records({b"key": LARGE})
    assert chunked_values() == 3
    assert (bodies(log, "t")[0], log.tail("t").snapshot) == (LARGE, LARGE[1:])
    assert log.get_records([b"key"]) == {b"key": LARGE}
    log.put_records({b"key": b"small"})
    log.append([step("t", 3, LARGE, erase=True)])
    assert chunked_values() == 1
    database.foldline_chunks.delete_one({})
    with pytest.raises(LogDamaged, match="chunks"):
        log.tail("t")


def test_a_write_that_no_majority_confirmed_is_an_outage(server, log):
    log.append([step("t", 1, b"first")])
    fail_once(server, "insert", writeConcernError={"code": 189, "errmsg": "the primary stepped down"})
    with pytest.raises(LogUnavailable):
        log.append([step("t", 2, b"second", reindex=False)])
    assert log.append([step("t", 2, b"second", reindex=False)]) == [Refusal.MOVED]
    assert bodies(log, "t") == [b"first", b"second"]


def test_a_transaction_whose_commit_is_sent_again_lands_once(server, log):
    fail_once(server, "commitTransaction", writeConcernError={"code": 64, "errmsg": "timed out"})
    assert log.append([step("t", 1, b"first")]) == [None]
    assert (bodies(log, "t"), log.counts()) == ([b"first"], {"running": 1})


@pytest.mark.parametrize("reindex", [False, True])
def test_the_open_transaction_of_a_dead_writer_does_not_hold_a_thread(url, log, database, reindex):
    log.append([step("t", 1, b"first")])
    with pymongo.MongoClient(url, appname=f"foldline {database.name}") as dead:
        ours, foreign = dead.start_session(), database.client.start_session()
        ours.start_transaction()
        dead[database.name].foldline_commits.insert_one({"thread": "t", "position": 2}, session=ours)
        foreign.start_transaction()
        database.orders.insert_one({}, session=foreign)
        try:
            outcome = log.append([step("t", 2, b"second", reindex=reindex)])
        except LogUnavailable:
            outcome = log.append([step("t", 2, b"second", reindex=reindex)])
        assert (outcome, bodies(log, "t")) == ([None], [b"first", b"second"])
        foreign.commit_transaction()
        assert database.orders.count_documents({}) == 1


def test_readers_that_number_the_feed_at_once_agree(url, log):
    def write():
        for position in range(1, 41):
            log.append([step(f"t{n}", position, reindex=False) for n in range(20)])

    def follow():
        seen = []
        with closing(open_backend(url)) as reader:
            while len(seen) < 800:
                seen += reader.feed(seen[-1][0] if seen else 0, 100)
        return seen

    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(follow) for _ in range(3)]
        write()
    first, *others = (reader.result() for reader in readers)
    assert others == [first, first]
    assert [commit.position for _, commit in first if commit.thread_id == "t7"] == list(range(1, 41))


def test_commits_outlive_the_server(server, url):
    with closing(open_backend(f"{url}&serverSelectionTimeoutMS=100")) as log:
        log.append([step("t", 1, b"first")])
        log.append([step("t", 2, b"second", reindex=False)])
        server.kill()
        try:
            with pytest.raises(LogUnavailable):
                log.append([step("t", 3)])
        finally:
            server.start()
    with closing(open_backend(url)) as log:
        assert log.append([step("t", 3, b"third")]) == [None]
        assert [commit.body for _, commit in log.feed(0, 10)] == [b"first", b"second", b"third"]
