"""What is particular to the log in a folder: crashes, damage, a full disk, forks and erasure."""

import os
import subprocess
import sys
import threading
from contextlib import closing

import pytest
from logs.appends import step

from foldline.adapters.logs.urls import open_backend
from foldline.kernel.errors import InvalidArgument, LogDamaged, LogError
from foldline.kernel.log.port import Refusal


def bodies(log, thread_id):
    return [commit.body for commit in log.read(thread_id, 0, 1000)]


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "foldline.journal"


def opened(journal):
    return closing(open_backend(journal.parent.as_uri()))


def write(journal, *contents):
    """Commit each in turn to thread t, and give the file's size after each."""
    sizes = []
    with opened(journal) as log:
        for position, body in enumerate(contents, 1):
            assert log.append([step("t", position, body)]) == [None]
            sizes.append(journal.stat().st_size)
    return sizes


def assert_second_commit_was_dropped(journal):
    with opened(journal) as log:
        assert bodies(log, "t") == [b"first"]
        assert log.append([step("t", 2, b"again")]) == [None]
    with opened(journal) as log:
        assert bodies(log, "t") == [b"first", b"again"]


def test_a_write_cut_short_at_any_byte_is_dropped(journal):
    first, second = write(journal, b"first", b"second")
    whole = journal.read_bytes()
    for size in range(first, second):
        journal.write_bytes(whole[:size])
        assert_second_commit_was_dropped(journal)


@pytest.mark.parametrize("sector", range(5))
def test_a_write_of_which_a_sector_missed_the_disk_is_dropped(journal, sector):
    first, second = write(journal, b"first", b"x" * 2000)
    content = bytearray(journal.read_bytes())
    start, end = max(first, sector * 512), min(second, sector * 512 + 512)
    assert start < end
    content[start:end] = bytes(end - start)
    journal.write_bytes(content)
    assert_second_commit_was_dropped(journal)


def test_rubbish_after_the_last_commit_is_dropped(journal):
    write(journal, b"first")
    journal.write_bytes(journal.read_bytes() + b"rubbish" * 100)
    assert_second_commit_was_dropped(journal)


def test_a_flipped_bit_anywhere_is_reported_and_nothing_is_cut(journal):
    with opened(journal) as log:
        log.append([step("t", 1, b"first", labels=["request"], snapshot=b"fold")])
        log.append([step("t", 2, b"second")])
    whole = journal.read_bytes()
    for index in range(len(whole)):
        damaged = whole[:index] + bytes([whole[index] ^ 0x40]) + whole[index + 1 :]
        journal.write_bytes(damaged)
        with pytest.raises(LogDamaged, match=r"foldline\.journal"), opened(journal) as log:
            log.tail("t")
            bodies(log, "t")
        assert journal.read_bytes() == damaged


def test_a_blank_stretch_in_the_middle_is_not_taken_for_a_torn_write(journal):
    first, second, _ = write(journal, b"first", b"x" * 2000, b"third")
    whole = journal.read_bytes()
    journal.write_bytes(whole[:first] + bytes(second - first) + whole[second:])
    with opened(journal) as log, pytest.raises(LogDamaged, match=f"at byte {first}"):
        log.append([step("t", 2)])


def test_a_journal_that_is_cut_or_deleted_while_open_is_noticed(journal):
    first, _ = write(journal, b"first", b"second")
    with opened(journal) as log:
        assert log.head("t").position == 2
        os.truncate(journal, first)
        for _ in range(2):
            with pytest.raises(LogDamaged, match="was cut"):
                log.head("t")
        journal.unlink()
        with pytest.raises(LogError, match="deleted"):
            log.append([step("t", 3)])


def test_a_write_that_does_not_fit_changes_nothing(journal):
    write(journal, b"first")
    program = """if True:
        import resource, sys
        from logs.appends import step
        from foldline.adapters.logs.urls import open_backend
        from foldline.kernel.errors import LogError
        log = open_backend(sys.argv[1])
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        try:
            log.append([step("t", 2, b"x" * 5000, claims=["key"]), step("u", 1)])
        except LogError as error:
            print(error)
        assert (log.claimant("key"), log.head("u"), log.head("t").position) == (None, None, 1)
        assert log.append([step("t", 2, b"fits")]) == [None]
    """
    tests = os.path.dirname(os.path.dirname(__file__))
    command = [sys.executable, "-B", "-c", program, journal.parent.as_uri()]
    done = subprocess.run(command, cwd=tests, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "nothing was written" in done.stdout
    with opened(journal) as log:
        assert bodies(log, "t") == [b"first", b"fits"]


def test_erasure_and_deleted_records_leave_nothing_on_disk(journal):
    with opened(journal) as log, opened(journal) as other:
        log.append(
            [step("t", 1, b"secret 1", snapshot=b"secret 2", labels=["secret-3"]), step("u", 1, b"kept")]
        )
        log.append([step("t", 2, b"secret 4", snapshot=b"secret 5")])
        log.drop_snapshot("t")
        log.put_records({b"a": b"secret 6", b"b": b"secret 7"})
        assert journal.read_bytes().count(b"secret") == 7
        other.put_records({b"a": None, b"b": b"new"})
        other.append([step("t", 3, b"tombstone", erase=True)])
        assert b"secret" not in journal.read_bytes()
        assert bodies(log, "t") == [b"tombstone"]
    with opened(journal) as log:
        assert [commit.body for _, commit in log.feed(0, 10)] == [b"kept", b"tombstone"]
        assert log.get_records([b"a", b"b"]) == {b"b": b"new"}


def test_an_erasure_cut_off_by_a_crash_is_finished_by_the_next_reader(journal):
    write(journal, b"secret")
    before = journal.read_bytes()
    with opened(journal) as log:
        log.append([step("t", 2, b"tombstone", erase=True)])
    journal.write_bytes(before + journal.read_bytes()[len(before) :])
    with opened(journal) as log:
        assert bodies(log, "t") == [b"tombstone"]
    assert b"secret" not in journal.read_bytes()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_children_and_threads_take_turns(journal):
    def count(log, name):
        won = 0
        while won < 40:
            outcome = log.append([step("t", log.head("t").position + 1, name)])
            assert outcome in ([None], [Refusal.MOVED])
            won += outcome == [None]

    with opened(journal) as log:
        log.append([step("t", 1, b"start")])
        busy = threading.Thread(target=count, args=(log, b"parent"))
        busy.start()
        children = []
        for _ in range(3):
            if not (child := os.fork()):
                try:
                    count(log, b"child")
                    os._exit(0)
                finally:
                    os._exit(1)
            children.append(child)
        busy.join()
        assert [os.waitpid(child, 0)[1] for child in children] == [0, 0, 0]
        assert sorted(bodies(log, "t")) == [b"child"] * 120 + [b"parent"] * 40 + [b"start"]


def test_ids_and_owners_never_become_paths_and_other_files_are_left_alone(tmp_path):
    folder = tmp_path / "my log"
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    names = ["../outside", str(tmp_path / "outside"), "notes.txt", "..", "CON", "长" * 255]
    with closing(open_backend(folder.as_uri())) as log:
        assert log.append([step(name, 1, name.encode()) for name in names]) == [None] * len(names)
        log.beat("../../outside", 10)
        assert [bodies(log, name) for name in names] == [[name.encode()] for name in names]
    assert os.listdir(tmp_path) == ["my log"]
    assert sorted(os.listdir(folder)) == ["foldline.journal", "foldline.leases", "notes.txt"]
    assert (folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"my diary", "does not begin as a log"), (b"foldline journal, format 99".ljust(64), "newer format 99")],
)
def test_a_journal_that_is_not_ours_is_refused_and_kept(journal, content, cause):
    journal.write_bytes(content)
    with pytest.raises(LogError, match=cause):
        opened(journal)
    assert journal.read_bytes() == content


def test_reading_creates_nothing(tmp_path):
    for folder in (tmp_path, tmp_path / "missing"):
        with pytest.raises(LogError, match="no log"):
            open_backend(folder.as_uri(), create=False)
    assert os.listdir(tmp_path) == []


def test_urls(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    open_backend("file:logs/orders").close()
    open_backend(f"file://localhost{tmp_path}/logs/orders", create=False).close()
    for url in ("file://logs/orders", "file:", f"file://{tmp_path}?mode=ro"):
        with pytest.raises(InvalidArgument, match="file:///absolute/folder"):
            open_backend(url)
    with pytest.raises(LogError, match="Not a directory"):
        open_backend("file:logs/orders/foldline.journal")
