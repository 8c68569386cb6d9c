import pytest

pytest.register_assert_rewrite("identity.apps")

from identity.apps import App  # noqa: E402


@pytest.fixture(params=["sync", "async", "worker"])
def flat(request, memory):
    """An application whose code is directly in its nodes."""
    return App(memory, request.param)


@pytest.fixture(params=["node", "task", "subgraph"])
def app(request, flat):
    """The same, with its code in each place where code can run."""
    flat.place = request.param
    return flat
