"""Damaged commits and snapshots give a clear error or the right state, never a wrong one."""

import copy
import functools

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import foldline
from foldline.adapters.logs.memory import MemoryBackend
from foldline.kernel.log.commits import Envelope, chained, origin
from foldline.kernel.log.event_store import EventStore
from foldline.kernel.log.port import Commit, Tail
from foldline.kernel.model.thread import Thread
from simulation.scheduler import virtual_threads
from simulation.world import HISTORIES_PER_PROGRAM, simulate


class Stream(MemoryBackend):
    """Hands out one thread's commits and snapshot as they were given to it."""

    def __init__(self, commits, snapshot=None, snapshot_at=0):
        super().__init__()
        self._given = commits, snapshot, snapshot_at

    def tail(self, thread_id):
        commits, snapshot, at = self._given
        return Tail(snapshot, commits[at:])

    def read(self, thread_id, after, limit):
        return [commit for commit in self._given[0] if commit.position > after][:limit]


def opened(commits, *snapshot):
    return foldline.Log(EventStore(Stream(commits, *snapshot))).thread("a")


@functools.cache
def history(number):
    with virtual_threads():
        return simulate(number * HISTORIES_PER_PROGRAM + 1).database.read("a", 0, 10_000)


def snapshot_after(commits, count):
    thread = Thread("a")
    for _ in Envelope().replay(thread, commits[:count]):
        pass
    return Envelope().snapshot(thread)


def histories():
    return st.integers(0, 11).map(history).filter(lambda commits: len(commits) > 2)


@st.composite
def damaged(draw, data):
    start = draw(st.integers(0, len(data) - 1))
    flipped = data[:start] + bytes([data[start] ^ 1 << draw(st.integers(0, 7))]) + data[start + 1 :]
    spliced = data[:start] + draw(st.binary(max_size=4)) + data[start + draw(st.integers(0, 4)) :]
    return draw(st.sampled_from([flipped, data[:start], spliced]).filter(data.__ne__))


def rechained(commits, index, body):
    """With hashes that fit, as a faulty or a newer writer would leave it."""
    result, previous = [], origin("a")
    for number, commit in enumerate(commits):
        content = body if number == index else commit.body
        previous = chained(previous, content)
        result.append(Commit("a", commit.position, previous, content))
    return result


@given(histories(), st.data(), st.sampled_from(["body", "hash"]))
def test_a_changed_commit_is_named(commits, data, part):
    index = data.draw(st.integers(0, len(commits) - 1))
    changed = msgspec.structs.replace(
        commits[index], **{part: data.draw(damaged(getattr(commits[index], part)))}
    )
    with pytest.raises(foldline.LogDamaged, match=f"commit {index + 1} of thread a"):
        opened([*commits[:index], changed, *commits[index + 1 :]])


@given(histories(), st.data(), st.sampled_from(["dropped", "doubled", "swapped"]))
def test_commits_out_of_line_are_refused(commits, data, how):
    index = data.draw(st.integers(0, len(commits) - 2))
    first, second = commits[index : index + 2]
    middle = {"dropped": [second], "doubled": [first, first, second], "swapped": [second, first]}[how]
    with pytest.raises(foldline.LogDamaged):
        opened([*commits[:index], *middle, *commits[index + 2 :]])


@given(histories(), st.data())
def test_any_snapshot_whole_or_damaged_gives_the_fold(commits, data):
    count = data.draw(st.integers(1, len(commits)))
    snapshot = snapshot_after(commits, count)
    assert opened(commits, snapshot, count) == opened(commits)
    assert opened(commits, data.draw(damaged(snapshot).filter(bool)), count) == opened(commits)


def _replaced(tree, data):
    """The tree with one of its parts replaced."""
    if isinstance(tree, list | dict) and tree and data.draw(st.integers(0, 7)):
        tree = copy.copy(tree)
        place = data.draw(st.sampled_from(list(tree) if isinstance(tree, dict) else range(len(tree))))
        tree[place] = _replaced(tree[place], data)
        return tree
    return data.draw(st.sampled_from([None, True, -1, 2**63 - 1, 0.5, "", "n1:1.0", "append", [], [[]], {}]))


@settings(max_examples=400)
@given(histories(), st.data(), st.booleans())
def test_nonsense_under_a_good_hash_is_reported_as_damaged_or_newer(commits, data, well_formed):
    index = data.draw(st.integers(0, len(commits) - 1))
    body = commits[index].body
    if well_formed:
        body = body[:1] + msgspec.msgpack.encode(_replaced(msgspec.msgpack.decode(body[1:]), data))
    else:
        body = body[:1] + data.draw(damaged(body[1:]))
    try:
        thread = EventStore(Stream(rechained(commits, index, body))).load("a").thread
    except (foldline.LogDamaged, foldline.NewerFormat) as error:  # an unknown event may be a newer one
        assert "of thread a" in str(error)
    else:
        assert thread.position == len(commits)
