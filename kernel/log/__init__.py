"""Storage: the backend port, a thread's session, the writer, the cache of folds, and leases."""

from foldline.kernel.log import appends, history, queues, search
from foldline.kernel.log.batching import edit_shared
from foldline.kernel.log.commits import (
    FINGERPRINT_BYTES,
    HALF_IMPORTED,
    NO_SNAPSHOT,
    BrokenChain,
    Envelope,
    chained,
    is_readable,
    is_sealed,
    is_whole,
    key_of,
    origin,
)
from foldline.kernel.log.event_store import FIRST_PAGE, EventStore, next_page
from foldline.kernel.log.history import Moment, folding, moments
from foldline.kernel.log.limiter import LIMITS, Permit, limiter_of
from foldline.kernel.log.listing import (
    ASLEEP,
    IN_QUEUE,
    REMINDING,
    count_of,
    head_of,
    lists_of,
    place,
    public,
)
from foldline.kernel.log.mailbox import Rule
from foldline.kernel.log.port import (
    ENDS,
    FORMAT,
    MAX_BODY,
    MAX_RECORD_KEY,
    REGISTER,
    Append,
    Backend,
    Commit,
    Head,
    Lease,
    Refusal,
    Scan,
    Tail,
)
from foldline.kernel.log.readonly import REPLAYING
from foldline.kernel.log.session import Session, commit, edit
from foldline.kernel.log.shapes import SHAPES

__all__ = [
    "ASLEEP",
    "ENDS",
    "FINGERPRINT_BYTES",
    "FIRST_PAGE",
    "FORMAT",
    "HALF_IMPORTED",
    "IN_QUEUE",
    "LIMITS",
    "MAX_BODY",
    "MAX_RECORD_KEY",
    "NO_SNAPSHOT",
    "REGISTER",
    "REMINDING",
    "REPLAYING",
    "SHAPES",
    "Append",
    "Backend",
    "BrokenChain",
    "Commit",
    "Envelope",
    "EventStore",
    "Head",
    "Lease",
    "Moment",
    "Permit",
    "Refusal",
    "Rule",
    "Scan",
    "Session",
    "Tail",
    "appends",
    "chained",
    "commit",
    "count_of",
    "edit",
    "edit_shared",
    "folding",
    "head_of",
    "history",
    "is_readable",
    "is_sealed",
    "is_whole",
    "key_of",
    "limiter_of",
    "lists_of",
    "moments",
    "next_page",
    "origin",
    "place",
    "public",
    "queues",
    "search",
]
