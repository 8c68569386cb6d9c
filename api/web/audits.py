"""A page of a request's audit, from the histories of its threads, so that none is folded twice."""

import heapq
from dataclasses import replace
from itertools import groupby, islice, repeat

from foldline.projections.audit import AuditEvent
from foldline.web.histories import Histories, Run


def page_of(
    histories: Histories, request_id: str, thread_ids: list[str], offset: int, limit: int
) -> tuple[list[AuditEvent], int, list[Run]]:
    """That part of `log.audit(request_id)`, the length of the whole, and the request's runs."""
    trails, total, runs = [], 0, []
    for thread_id in thread_ids:
        with histories.of(thread_id) as history:
            places = history.events_of(request_id)
            runs.append(history.run_of(request_id))
        total += len(places.numbers)
        trails.append(zip(places.times[:], repeat(thread_id), places.numbers[:]))
    wanted = list(islice(heapq.merge(*trails, key=lambda place: place[0]), offset, offset + limit))
    found: dict[tuple[str, int], AuditEvent] = {}
    in_order = enumerate(sorted(place[1:] for place in wanted))
    for (thread_id, _), group in groupby(in_order, lambda row: (row[1][0], row[1][1] - row[0])):
        segment = [place for _, place in group]  # of events that follow one another in one thread
        with histories.of(thread_id) as history:
            found.update(zip(segment, history.trail(segment[0][1], len(segment)), strict=False))
    page = (found[place[1:]] for place in wanted if place[1:] in found)  # it may be erased meanwhile
    # A tombstone stands for many requests, and is shown under the one that was asked for.
    return [e if e.request_id == request_id else replace(e, request_id=request_id) for e in page], total, runs
