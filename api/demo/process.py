"""A process of the demo's application: `python -m foldline.demo.process URL PORT THREAD`.

Its input is JSON: the fields of a `Command` that answers the thread, or null to continue it.
"""

import json
import sys

from foldline import Command, connect
from foldline.demo.client import payments
from foldline.demo.orders import SEARCH, builder

LEASE = 1.0  # short, so that nobody waits long for the killed process's lease to end


def main(url: str, port: str, thread_id: str) -> None:
    payments.port = int(port)
    answer = json.load(sys.stdin)
    with connect(url, lease=LEASE) as log:
        graph = builder.compile(checkpointer=log, name="orders", search=SEARCH)
        graph.invoke(answer and Command(**answer), {"configurable": {"thread_id": thread_id}})


if __name__ == "__main__":
    main(*sys.argv[1:])
