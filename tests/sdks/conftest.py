import pytest
from faults.processes import fork  # noqa: F401

from foldline import connect, effect
from sdks.model_api import ModelApi


@pytest.fixture(scope="session")
def model_api():
    with ModelApi() as server:
        yield server
        server.shutdown()


@pytest.fixture
def api(model_api, monkeypatch):
    """The mock, with nothing sent anywhere else."""
    for name in ("OPENAI_AGENTS_DISABLE_TRACING", "PYDANTIC_AI_NO_VERSION_CHECK", "PYDANTIC_AI_NO_BANNER"):
        monkeypatch.setenv(name, "1")
    model_api.reset()
    return model_api


@pytest.fixture
def log():
    with connect("memory:") as log:
        yield log


@pytest.fixture
def calls():
    return []


@pytest.fixture
def pay(calls):
    @effect
    def pay(order: str) -> str:
        calls.append(order)
        return f"paid {order}"

    return pay
