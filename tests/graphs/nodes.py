"""Nodes that many tests use."""

from foldline import interrupt


def note(name):
    def node(state):
        return {"seen": [name]}

    node.__name__ = name
    return node


def ask(state):
    return {"value": interrupt("?")}
