import pytest

import foldline
from faults.processes import fork, race  # noqa: F401
from faults.provider import provider  # noqa: F401


@pytest.fixture
def shared(durable_url):
    """A log that processes can share. Its lease is short, so that a dead owner is soon replaced."""
    with foldline.connect(durable_url, lease=0.2) as log:
        yield log
