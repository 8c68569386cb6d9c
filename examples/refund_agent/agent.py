"""A help desk agent that loads a skill, calls tools, and waits for a manager before it refunds.

    python agent.py ask ticket-1 "Please refund order A-17"
    python agent.py answer ticket-1 approved

Each command is a process of its own: the chat and the open question are in desk.db. It runs offline,
with a script in place of a model, and needs foldline[langchain,skills].
"""

import argparse
import json
import re
from pathlib import Path

from langchain_core.messages import AIMessage, SystemMessage

from foldline import START, Command, MessagesState, Skills, StateGraph, connect, effect, effect_key, interrupt
from foldline.prebuilt import ToolNode, tools_condition

ORDERS = {"A-17": {"item": "kettle", "amount": 40, "status": "delivered"}}
skills = Skills(user=None, project=Path(__file__).parent / "skills")


@effect(key=lambda order_id, amount: f"{order_id}:refund")
def pay_back(order_id: str, amount: int) -> str:
    """Stands for a payment provider. The key allows one refund of an order, over all tickets."""
    print(f"provider: paid back {amount} under the key {effect_key()}")
    return f"Refunded {amount} for order {order_id}."


def look_up_order(order_id: str) -> dict:
    """Gives an order's item, amount and status."""
    return ORDERS.get(order_id, {"status": "unknown"})


def refund(order_id: str) -> str:
    """Refunds an order in full, if a manager approves."""
    amount = ORDERS[order_id]["amount"]
    question = f"Refund {amount} for order {order_id}?"
    if interrupt(question, name="manager", choices=["approved", "rejected"]) == "rejected":
        return "The manager rejected the refund."
    return pay_back(order_id, amount)


TOOLS = [skills.tool, look_up_order, refund]


def scripted_model(messages: list) -> AIMessage:
    """Follows the skill as a model would. For a real one: `chat_model.bind_tools(TOOLS).invoke`."""

    def call(tool: str, **args: str) -> AIMessage:
        return AIMessage("", tool_calls=[{"name": tool, "args": args, "id": f"call-{len(messages)}"}])

    last, request = messages[-1], next(m for m in reversed(messages) if m.type == "human")
    order = re.search(r"[A-Z]-\d+", request.text)
    if order is None:
        return AIMessage("Which order is this about?")
    if last is request:
        return call("load_skill", name="refunds")
    if last.name == "load_skill":
        return call("look_up_order", order_id=order[0])
    if last.name == "look_up_order":
        delivered = json.loads(last.text)["status"] == "delivered"
        return call("refund", order_id=order[0]) if delivered else AIMessage("I found no such delivery.")
    return AIMessage(last.text)


def model(state: MessagesState) -> dict:
    prompt = SystemMessage(f"You run a shop's help desk.\n\n{skills.catalogue()}")
    return {"messages": [scripted_model([prompt, *state["messages"]])]}


builder = StateGraph(MessagesState).add_node(model).add_node(ToolNode(TOOLS))
builder.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("verb", choices=["ask", "answer"])
    parser.add_argument("ticket")
    parser.add_argument("text", help="the customer's words, or the manager's: approved or rejected")
    args = parser.parse_args()
    config = {"configurable": {"thread_id": args.ticket}}
    with connect("sqlite:///desk.db") as log:
        graph = builder.compile(checkpointer=log, name="desk")
        input = {"messages": [("user", args.text)]}
        if args.verb == "answer":
            questions = graph.get_state(config).interrupts
            if not questions or args.text not in questions[0].choices:
                parser.error("answer a ticket that waits, with approved or rejected")
            input = Command(resume={questions[0].id: args.text}, actor="manager")
        for update in graph.stream(input, config):
            for question in update.get("__interrupt__", ()):
                print(f"waiting for the manager: {question.value}")
            for message in update.get("model", {}).get("messages", ()):
                calls = [f"calls {call['name']} with {call['args']}" for call in message.tool_calls]
                print("agent:", message.text or ", ".join(calls))


if __name__ == "__main__":
    main()
