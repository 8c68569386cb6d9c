"""A fresh log of each kind for every test.

FOLDLINE_TEST_LOGS=memory,sqlite narrows the kinds. FOLDLINE_TEST_<KIND>_URL names a server to use
in place of one that the tests start.
"""

import gc
import os
from contextlib import ExitStack
from importlib import import_module

import pytest
from hypothesis import HealthCheck, settings
from servers.process import unavailable

settings.register_profile(
    "foldline", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("foldline")

KNOWN = ["memory", "sqlite", "postgresql", "mysql", "mongodb", "redis", "files", "oracle"]
CHOSEN = os.environ.get("FOLDLINE_TEST_LOGS", "").replace(",", " ").split() or KNOWN
if unknown := set(CHOSEN) - set(KNOWN):
    raise pytest.UsageError(f"FOLDLINE_TEST_LOGS names {sorted(unknown)}; the logs are {KNOWN}")
KINDS = [kind for kind in CHOSEN if kind != "oracle" or os.environ.get("FOLDLINE_TEST_ORACLE_URL")]


def pytest_collection_finish():
    """Spares each full garbage collection the imported libraries and the collected tests."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def server_of():
    """`server_of("mysql")` starts that server on first use, and keeps it for the session."""
    servers = {}

    def get(kind):
        if kind not in KINDS:
            pytest.skip(f"FOLDLINE_TEST_LOGS leaves out {kind}")
        if kind not in servers:
            try:
                module = import_module(f"servers.{kind}")
            except ModuleNotFoundError as error:
                unavailable(f"{error.name} is not installed")
            servers[kind] = stack.enter_context(module.serve())
        return servers[kind]

    with ExitStack() as stack:
        yield get


@pytest.fixture
def fresh_url(server_of, tmp_path_factory):
    """`fresh_url("sqlite")` gives the URL of another empty log at each call."""

    def make(kind):
        if kind == "memory":
            return "memory:"
        if kind == "sqlite":
            return f"sqlite:///{tmp_path_factory.mktemp('log')}/log.db"
        if kind == "files":
            return (tmp_path_factory.mktemp("log") / "log").as_uri()
        return server_of(kind).fresh_url()

    return make


@pytest.fixture(params=KINDS)
def log_url(request, fresh_url):
    return fresh_url(request.param)


@pytest.fixture(params=[kind for kind in KINDS if kind != "memory"])
def durable_url(request, fresh_url):
    return fresh_url(request.param)


@pytest.fixture(params=[kind for kind in KINDS if kind in ("memory", "sqlite", "postgresql")])
def core_url(request, fresh_url):
    return fresh_url(request.param)


@pytest.fixture
def postgres_url(fresh_url):
    return fresh_url("postgresql")


@pytest.fixture(scope="session")
def postgres_server(server_of):
    """A PostgreSQL with `fresh_url()`, `stop()`, `start()`, `restart()` and `with pgbouncer() as url`.

    Tests share it, so leave it running, with its usual settings.
    """
    server = server_of("postgresql")
    if hasattr(server, "restart"):
        yield server
    else:
        with import_module("servers.postgresql").serve_own() as own:
            yield own


@pytest.fixture
def log(log_url):
    import foldline

    with foldline.connect(log_url) as opened:
        yield opened


@pytest.fixture
def memory():
    """A log for what does not depend on the database."""
    import foldline

    with foldline.connect("memory:") as log:
        yield log
