import base64
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from foldline import InvalidArgument, LogError, MissingExtra, connect, generate_key, verify_export

OLD, NEW = generate_key(), generate_key()


@pytest.fixture
def url(db_path):
    return f"sqlite:///{db_path}"


def test_only_the_right_key_opens_a_log(open_shop, durable_url):
    open_shop(durable_url, key=OLD).ask("a")
    with pytest.raises(LogError, match="is encrypted"):
        connect(durable_url)
    with pytest.raises(LogError, match="wrong key") as caught:
        connect(durable_url, key=NEW)
    assert NEW not in str(caught.value)
    assert open_shop(durable_url, key=OLD).approve("a")["seen"][-1] == {"receipt": "receipt-of-a"}


def test_no_value_is_in_the_files_or_in_an_export(open_shop, url, tmp_path):
    log = open_shop(url, key=OLD).fill().log
    assert log.export(tmp_path / "all.jsonl").encrypted and log.verify(log.seal()).ok
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert b"waits" in stored
    for secret in (b"receipt-of", b"Li Wei", b"x" * 50, b"checked", b"req-paid", b"approve", b"paid:pay"):
        assert secret not in stored
    assert verify_export(tmp_path / "all.jsonl", key=OLD).ok
    with pytest.raises(LogError, match="encrypted"):
        verify_export(tmp_path / "all.jsonl")
    assert not log.export(tmp_path / "clear.jsonl", decrypt=True).encrypted
    assert verify_export(tmp_path / "clear.jsonl").ok and "Li Wei" in (tmp_path / "clear.jsonl").read_text()


@pytest.mark.parametrize(
    ("first", "second"), [(OLD, None), (None, OLD), (OLD, NEW)], ids=["no key", "a key", "another key"]
)
def test_even_an_empty_log_keeps_to_how_it_was_made(url, first, second):
    connect(url, key=first).close()
    with pytest.raises(LogError, match="key"):
        connect(url, key=second)
    connect(url, key=first).close()


def test_the_commits_tell_the_key_if_the_record_of_it_is_lost(open_shop, url, sql):
    open_shop(url, key=OLD).ask("a")
    sql("DELETE FROM foldline_records")
    with pytest.raises(LogError, match="is encrypted"):
        connect(url)


def test_of_founders_with_different_keys_at_most_one_kind_gets_in(tmp_path):
    def enters(url, key):
        try:
            connect(url, key=key).close()
        except LogError:
            return set()
        return {key}

    with ThreadPoolExecutor(4) as pool:
        for round in range(10):
            url = f"sqlite:///{tmp_path}/{round}.db"
            entered = set().union(*pool.map(enters, [url] * 4, [OLD, None, NEW, OLD]))
            assert len(entered) <= 1
            assert all(enters(url, key) for key in entered)


def test_a_key_is_rotated_and_then_retired(open_shop, url, tmp_path):
    stale = open_shop(url, key=OLD).fill()
    both = open_shop(url, key=[NEW, OLD])
    both.approve("waits")
    with pytest.raises(LogError, match="pass every key"):
        stale.log.thread("waits")
    with pytest.raises(LogError, match="wrong key"):
        connect(url, key=NEW)
    both.log.export(tmp_path / "all.jsonl")

    with pytest.raises(InvalidArgument, match="the log is not"):
        open_shop("memory:").log.import_(tmp_path / "all.jsonl", key=[NEW, OLD])
    fresh = open_shop(f"sqlite:///{tmp_path}/new.db", key=NEW)
    with pytest.raises(LogError, match="wrong key"):
        fresh.log.import_(tmp_path / "all.jsonl")
    assert not list(fresh.log.feed())
    assert fresh.log.import_(tmp_path / "all.jsonl", key=f"{NEW}, {OLD}").rehashed
    assert fresh.log.import_(tmp_path / "all.jsonl", key=[NEW, OLD]).present == 6
    assert fresh.log.verify().ok
    assert fresh.log.audit("req-waits") == both.log.audit("req-waits")
    assert fresh.log.store.get(("users", "1"), "name").value == {"text": "Li Wei"}
    fresh.order("long", request="again", key="paid")
    assert not fresh.calls and fresh.log.verify().ok


def test_a_plain_log_is_encrypted_by_import(shop, open_shop, tmp_path):
    shop.fill().log.export(tmp_path / "all.jsonl")
    (folder := tmp_path / "new").mkdir()
    log = open_shop(f"sqlite:///{folder}/log.db", key=NEW).log
    log.import_(tmp_path / "all.jsonl")
    stored = b"".join(path.read_bytes() for path in folder.iterdir())
    assert log.verify().ok and b"receipt-of" not in stored and b"Li Wei" not in stored


def test_verify_finds_a_plain_thread_put_into_an_encrypted_log(open_shop, url, sql):
    log, plain = open_shop(url, key=OLD).log, open_shop("memory:")
    plain.ask("a")
    for c in plain.log.event_store.commits("a"):
        sql("INSERT INTO foldline_commits VALUES (NULL, 'a', ?, ?, ?)", c.position, c.hash, c.body)
    assert "not encrypted" in log.verify().problems[0].message


def test_each_spelling_of_a_key_is_the_same_key(url):
    raw = bytes(range(224, 256))
    text = base64.b64encode(raw).decode()
    for key in (raw, text, f" {text}\n", text.encode(), base64.urlsafe_b64encode(raw), [text], (raw, NEW)):
        connect(url, key=key).close()


@pytest.mark.parametrize("key", ["", "hunter2", "a" * 32, "ab" * 32, b"short", 7, [], [OLD, None], "é" * 44])
def test_what_is_no_key_is_refused_before_a_log_is_made(url, db_path, key):
    with pytest.raises(InvalidArgument, match="key") as caught:
        connect(url, key=key)
    assert "hunter2" not in str(caught.value) and not db_path.exists()


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "eventsourcing.cryptography", None)
    with pytest.raises(MissingExtra, match="crypto"):
        connect("memory:", key=OLD)
