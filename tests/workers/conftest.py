import pytest

from foldline.testing import VirtualClock
from workers.depot import Depot


@pytest.fixture
def clock(memory):
    """The time of `memory`, which starts on 1 January 2030."""
    memory.event_store.clock = VirtualClock()
    return memory.event_store.clock


@pytest.fixture
def depot_at(tmp_path):
    depots = []

    def open_depot(url, lease=60):
        depots.append(Depot(url, tmp_path, lease))
        return depots[-1]

    yield open_depot
    for depot in depots:
        depot.close()


@pytest.fixture
def depot(depot_at, fresh_url):
    return depot_at(fresh_url("sqlite"))
