import runpy
import sys
from pathlib import Path

import foldline

AGENT = Path(__file__).parents[2] / "examples" / "refund_agent" / "agent.py"


def test_the_agent_refunds_only_with_approval_and_only_once(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["agent.py", *args])
        runpy.run_path(str(AGENT), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    for ticket in "123":
        assert run("ask", ticket, "Refund A-17")[-1] == "waiting for the manager: Refund 40 for order A-17?"
    assert run("answer", "1", "rejected") == ["agent: The manager rejected the refund."]
    paid, told = run("answer", "2", "approved")
    assert paid == "provider: paid back 40 under the key A-17:refund"
    assert run("answer", "3", "approved") == [told] == ["agent: Refunded 40 for order A-17."]
    with foldline.connect("sqlite:///desk.db") as log:
        assert "A manager approves each refund" in log.thread("2").values["messages"][2].content
