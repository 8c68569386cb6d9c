import pytest

import foldline

pytest.register_assert_rewrite("graphs.peers")


@pytest.fixture
def memory(fresh_url):
    """A log for what does not depend on the database."""
    with foldline.connect(fresh_url("memory")) as log:
        yield log
