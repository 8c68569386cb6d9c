"""A crash test that catches a payment which someone forgot to mark as an effect.

Run it with pytest, or with python to see the crash that charges twice.
"""

from functools import partial
from typing import TypedDict

from foldline import NOT_DONE, START, Command, StateGraph, effect, interrupt
from foldline.testing import Sandbox, Trial, crash_everywhere


class Order(TypedDict, total=False):
    amount: int
    approved: bool
    receipt: str


def checkout(sandbox: Sandbox, *, marked: bool) -> list[int]:
    """One order, from start to finish. It gives what the bank charged."""
    charges: list[int] = []

    def charge(amount: int) -> str:
        charges.append(amount)
        return "receipt-1"

    def find_charge(amount: int) -> object:
        return "receipt-1" if charges else NOT_DONE

    if marked:
        charge = effect(charge, timeout=10, reconcile=find_charge)

    def approve(state: Order) -> Order:
        return {"approved": interrupt({"amount": state["amount"]})}

    def pay(state: Order) -> Order:
        return {"receipt": charge(state["amount"])}

    builder = StateGraph(Order).add_sequence([approve, pay]).add_edge(START, "approve")
    graph = builder.compile(checkpointer=sandbox.log)
    config = {"configurable": {"thread_id": "order-1"}}
    sandbox.invoke(graph, {"amount": 12000}, config)
    assert sandbox.invoke(graph, Command(resume=True), config)["receipt"] == "receipt-1"
    return charges


def wrong_charges(*, marked: bool) -> list[Trial[list[int]]]:
    return [trial for trial in crash_everywhere(partial(checkout, marked=marked)) if trial.result != [12000]]


def test_an_effect_is_charged_once_wherever_the_process_dies() -> None:
    assert wrong_charges(marked=True) == []


def test_a_plain_function_is_caught_charging_twice() -> None:
    assert [trial.result for trial in wrong_charges(marked=False)] == [[12000, 12000]]


if __name__ == "__main__":
    test_an_effect_is_charged_once_wherever_the_process_dies()
    print("With @effect, every crash ends with one charge. Without it:")
    for trial in wrong_charges(marked=False):
        print(" ", trial)
