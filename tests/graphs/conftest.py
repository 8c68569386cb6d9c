import pytest

pytest.register_assert_rewrite("graphs.peers")
