import pytest

in_memory = pytest.mark.parametrize("log_url", ["memory:"])
"""For a test with the `log` fixture whose subject does not depend on the database."""
