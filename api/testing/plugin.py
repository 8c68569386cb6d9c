"""Fixtures for pytest, which loads this module in every project that has Foldline installed."""

import pytest

from foldline.log import Log
from foldline.testing.sandbox import Sandbox


@pytest.fixture
def foldline_sandbox() -> Sandbox:
    """An empty log in memory with a virtual clock, as `.log` and `.clock`."""
    return Sandbox()


@pytest.fixture
def foldline_log(foldline_sandbox: Sandbox) -> Log:
    """The log of `foldline_sandbox`."""
    return foldline_sandbox.log
