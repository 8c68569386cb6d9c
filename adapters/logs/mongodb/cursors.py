"""The feed's cursors on MongoDB, which readers of the feed assign, so that writers share no counter.

A new commit's `cursor` is a timestamp from the server. Commits can become visible out of that
order, so it serves only as a queue: a reader takes the queue as of one moment and numbers it on
from the highest cursor. Cursors are unique and never removed. Two readers that race both try the
next free number and one meets a duplicate key, so cursors appear in order and without gaps.
"""

from bson import Timestamp

from foldline.adapters.logs.mongodb.server import Server, Session

_PAGE = 500


def number_commits(server: Server) -> bool:
    """Number a page of the commits that have no cursor yet. True if more may be waiting."""
    with server.moment() as session:
        queue = server.database.foldline_commits.find(
            {"cursor": {"$gt": Timestamp(0, 0)}}, {"_id": 0, "cursor": 1}, session=session, batch_size=_PAGE
        )
        stamps = [commit["cursor"] for commit in queue.sort("cursor").limit(_PAGE)]
        if not stamps:
            return False
        first = last_cursor(server, session) + 1
    updates = [
        {"q": {"cursor": stamp}, "u": {"$set": {"cursor": cursor}}}
        for cursor, stamp in enumerate(stamps, first)
    ]
    overtaken = server.write({"update": "foldline_commits", "updates": updates, "ordered": True})
    return bool(overtaken) or len(stamps) == _PAGE


def last_cursor(server: Server, session: Session | None = None) -> int:
    last = server.database.foldline_commits.find_one(
        {"cursor": {"$gt": 0}}, {"_id": 0, "cursor": 1}, sort=[("cursor", -1)], session=session
    )
    return int(last["cursor"]) if last else 0
