from faults.processes import fork, race  # noqa: F401
from faults.provider import provider  # noqa: F401
