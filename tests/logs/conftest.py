from contextlib import ExitStack, closing

import pytest

from foldline.adapters.logs.urls import open_backend


@pytest.fixture
def opened():
    """`open_backend`, with everything closed after the test."""
    with ExitStack() as stack:
        yield lambda url, **options: stack.enter_context(closing(open_backend(url, **options)))


@pytest.fixture
def backend(log_url, opened):
    return opened(log_url)
