import json

import pytest

from foldline.cli import main


@pytest.fixture
def run(capsys, monkeypatch, tmp_path, shop):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FOLDLINE_LOG", shop.fill().log.url)
    monkeypatch.delenv("FOLDLINE_KEY", raising=False)

    def command(line, code=0):
        with pytest.raises(SystemExit) as stopped:
            main(line.split())
        out, err = capsys.readouterr()
        assert stopped.value.code == code, err
        return (out or err).strip()

    return command


def test_verify_seal_and_rebuild(run, sql):
    seal = run("seal")
    assert run(f"verify --seal {seal}").startswith("ok: 6 threads")
    sql("DELETE FROM foldline_heads WHERE thread_id = 'waits'")
    assert "thread waits: has no head" in run("verify", code=1)
    assert run("rebuild") == "checked 6 threads, and repaired 1"
    sql("DELETE FROM foldline_commits WHERE thread_id = 'paid' AND position = 2")
    report = json.loads(run("verify --json", code=1))
    assert not report["ok"] and report["problems"][0]["thread_id"] == "paid"
    assert "1 problem left" in run("rebuild", code=1)


def test_a_log_is_moved_under_a_new_key(run, monkeypatch):
    seal, old, new = run("seal"), run("keygen"), run("keygen")
    assert run("export all.jsonl").startswith("wrote all.jsonl: 6 threads")
    assert run(f"verify all.jsonl --seal {seal}").startswith("ok")
    monkeypatch.setenv("FOLDLINE_KEY", old)
    assert run("import all.jsonl --log sqlite:///old.db").startswith("imported 6 threads")
    assert run("export old.jsonl --log sqlite:///old.db").endswith("encrypted")
    monkeypatch.delenv("FOLDLINE_KEY")
    assert "is encrypted" in run("import old.jsonl --log sqlite:///new.db", code=4)
    monkeypatch.setenv("FOLDLINE_KEY", new)
    assert "wrong key" in run("verify --log sqlite:///old.db", code=4)
    monkeypatch.setenv("FOLDLINE_IMPORT_KEY", old)
    assert json.loads(run("import old.jsonl --log sqlite:///new.db --json"))["threads"] == 6
    assert run("verify --log sqlite:///new.db").startswith("ok: 6 threads")


def test_erase_prune_and_stats(run, shop):
    assert "either a thread" in run("erase", code=2) and "no request" in run("erase --request x", code=3)
    assert "thread copy reused a result" in run("erase --request req-paid --actor dpo")
    assert shop.log.audit("req-paid")[0].actor == "dpo"
    assert run("erase waits") == "erased thread waits"
    assert "long" in run("stats --largest 1").splitlines()[-1]
    assert json.loads(run("stats --json"))["statuses"]["erased"]["threads"] == 3
    assert run("prune --older-than 1d --archive old.jsonl") == "no finished thread is that old"
    assert run("prune --older-than 0 --archive old.jsonl") == "archived 2 threads in old.jsonl, and erased 2"


def test_a_thread_in_doubt_is_erased_only_by_force(run):
    assert "--force" in run("erase doubt", code=1) and "--force" in run("erase --request req-doubt", code=1)
    assert run("erase doubt --force") == "erased thread doubt"
