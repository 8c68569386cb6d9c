"""Real processes, signals, sockets and disks."""

import pytest

pytest.register_assert_rewrite("faults.shop", "faults.processes")
