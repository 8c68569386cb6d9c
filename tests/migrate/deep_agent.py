"""A library-built agent: it pauses on LangGraph ("old"), and is imported and approved here ("new")."""

import json
import sys

import foldline

side = sys.argv[1]
if side == "new":
    foldline.install_as_langgraph()

from deepagents import create_deep_agent  # noqa: E402
from langchain_core.language_models import BaseChatModel  # noqa: E402
from langchain_core.messages import AIMessage  # noqa: E402
from langchain_core.outputs import ChatGeneration, ChatResult  # noqa: E402
from langgraph.checkpoint.sqlite import SqliteSaver  # noqa: E402

calls = []


class Model(BaseChatModel):
    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, *args, **options):
        calls.append("model")
        asking = AIMessage("", tool_calls=[{"name": "pay", "args": {}, "id": "1"}])
        reply = AIMessage("done") if messages[-1].type == "tool" else asking
        return ChatResult(generations=[ChatGeneration(message=reply)])


def pay() -> str:
    """Pays."""
    calls.append("pay")
    return "paid"


config = {"configurable": {"thread_id": "t"}}
with SqliteSaver.from_conn_string(f"{side}.db") as saver:
    agent = create_deep_agent(Model(), [pay], interrupt_on={"pay": True}, checkpointer=saver)
    input = {"messages": ["hello"]}
    if side == "new":
        from foldline.migrate import import_langgraph

        assert import_langgraph("sqlite:///old.db", agent).skipped == {}
        input = foldline.Command(resume={"decisions": [{"type": "approve"}]})
    print(json.dumps([[message.content for message in agent.invoke(input, config)["messages"]], calls]))
