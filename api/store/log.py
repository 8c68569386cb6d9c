"""The store, kept in a log's database."""

import asyncio
import heapq
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from itertools import groupby, islice, takewhile
from typing import Any, Final

from foldline.kernel.control import moment
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.log import EventStore
from foldline.kernel.values import plain, thaw
from foldline.store._fields import WHOLE, check_fields, select, texts_in
from foldline.store._filters import Test
from foldline.store._records import Body, Entry, Records, now
from foldline.store._requests import Delete, Get, Listing, Put, Request, Search, microseconds, parse
from foldline.store._vectors import Embedder, Vector, floats, similarity, text_to_embed
from foldline.store._versions import Version
from foldline.store._words import score_words
from foldline.store.base import (
    BaseStore,
    IndexConfig,
    Item,
    MatchCondition,
    Namespace,
    Op,
    Result,
    SearchItem,
    TTLConfig,
)

_SWEEP_MINUTES: Final = 5


class _Texts:
    """What a batch has to embed."""

    def __init__(self, requests: list[Request], fields: list[str]) -> None:
        writes = {r.name: r for r in requests if isinstance(r, Put | Delete)}
        self._puts = [
            (
                put,
                [*map(text_to_embed, select(plain(put.value), fields if put.fields is None else put.fields))],
            )
            for put in writes.values()
            if isinstance(put, Put)
        ]
        self._searches = [(r, r.query) for r in requests if isinstance(r, Search) and r.query]
        self.documents = list(dict.fromkeys(text for _, texts in self._puts for text in texts))
        self.queries = list(dict.fromkeys(query for _, query in self._searches))

    def give_vectors(self, documents: Mapping[str, Vector], queries: Mapping[str, Vector]) -> None:
        for put, texts in self._puts:
            put.vectors = [documents[text] for text in texts]
        for search, query in self._searches:
            search.vector = queries[query]


class LogStore(BaseStore):
    """On an encrypted log, each item's value and vectors are encrypted too."""

    supports_ttl = True
    _query_only_ranks = False  # as in LangGraph: items that share no word with a query follow the others

    def __init__(
        self, event_store: EventStore, *, index: IndexConfig | None = None, ttl: TTLConfig | None = None
    ) -> None:
        self._event_store, self._records = event_store, Records(event_store)
        self.index_config, self.ttl_config = index, ttl
        index, ttl = index or {}, ttl or {}
        _refuse_unknown("index", index, IndexConfig)
        _refuse_unknown("ttl", ttl, TTLConfig)
        if not ttl.get("omit_expired", True):
            raise InvalidArgument("this store never returns an expired item: leave out omit_expired")
        if ttl.get("default_ttl") is not None:
            microseconds("default_ttl", ttl["default_ttl"])
        self._fields = check_fields(index.get("fields") or WHOLE)
        self._embedder = (
            Embedder(index.get("embed"), index.get("dims")) if index.keys() - {"fields"} else None
        )
        minutes = ttl.get("sweep_interval_minutes", _SWEEP_MINUTES)
        self._sweep_interval = None if minutes is None else microseconds("sweep_interval_minutes", minutes)
        self._sweeping = threading.Lock()
        self._sweep_at, self._sweep_after = 0, b""
        self._expects_expiry = bool(ttl)

    def configured(self, *, index: IndexConfig | None = None, ttl: TTLConfig | None = None) -> "LogStore":
        """A store over the same items, with these settings."""
        index, ttl = index or self.index_config, ttl or self.ttl_config
        return LogStore(self._event_store, index=index, ttl=ttl)

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        requests = [*map(parse, ops)]
        if embedder := self._embedder:
            texts = _Texts(requests, self._fields)
            texts.give_vectors(embedder.embed(texts.documents), embedder.embed(texts.queries, queries=True))
        return self._run(requests)

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        requests = [*map(parse, ops)]
        if embedder := self._embedder:
            texts = _Texts(requests, self._fields)
            documents = await embedder.aembed(texts.documents)
            texts.give_vectors(documents, await embedder.aembed(texts.queries, queries=True))
        if self._event_store.backend.blocking or any(isinstance(r, Search) and r.query for r in requests):
            return await asyncio.to_thread(self._run, requests)
        return self._run(requests)

    def sweep_ttl(self) -> int:
        """Delete every expired item now, and give their number. Readers never see them anyway."""
        total, after = self._records.sweep(b"")
        while after:
            count, after = self._records.sweep(after)
            total += count
        return total

    def _run(self, requests: list[Request]) -> list[Result]:
        if self._expects_expiry:
            self._sweep_one_page()
        results: list[Result] = []
        read: list[Version] = []
        writes: dict[bytes, Put | Delete] = {}
        for request in requests:
            result: Result = None
            if type(request) is Get:
                if entry := self._records.get(request.name):
                    result = Item(request.namespace, request.key, self._value(entry), *_times(entry.version))
                    if entry.version.lifetime and request.refresh:
                        read.append(entry.version)
            elif isinstance(request, (Put, Delete)):
                writes[request.name] = request
                self._expects_expiry |= type(request) is Put and request.lifetime > 0
            elif type(request) is Search:
                found = self._search(request)
                result = [SearchItem(*at.address, value, *_times(at), score) for at, value, score in found]
                read += [version for version, _, _ in found if version.lifetime and request.refresh]
            elif type(request) is Listing:
                result = self._list(request)
            results.append(result)
        if read:
            self._records.refresh(read)
        if writes:
            self._records.write(writes)
        return results

    def _value(self, entry: Entry) -> Any:
        return thaw(self._records.body(entry).value)

    def _passing(self, entries: Iterable[Entry], test: Test | None) -> Iterator[tuple[Entry, Any]]:
        """With their values."""
        for entry in entries:
            value = self._value(entry)
            if test is None or test(value):
                yield entry, value
            else:
                self._records.keep_value(entry.version, value)

    def _search(self, search: Search) -> list[tuple[Version, Any, float | None]]:
        test = search.test
        if search.query is None:
            entries = self._records.by_age(search, search.stop)
            if test is None:  # so the items before the page are not decoded
                found = self._passing(islice(entries, search.start, search.stop), None)
            else:
                found = islice(self._passing(entries, test), search.start, search.stop)
            return [(entry.version, value, None) for entry, value in found]
        entries = (
            self._records.by_age(search, sys.maxsize)
            if search.lookups
            else self._records.by_name(search.namespace)
        )
        if test is not None:
            entries = (entry for entry, _ in self._passing(entries, test))
        bodies = ((entry.version, self._records.body(entry)) for entry in entries)
        scored: Iterable[tuple[float | None, Version]]
        if self._embedder:
            query = floats(search.vector)
            scored = ((max((similarity(query, v) for v in b.vectors), default=None), at) for at, b in bodies)
        elif self._query_only_ranks:
            texts = dict(self._searchable(bodies))
            scores = {version: score for score, version in score_words(search.query, texts.items())}
            scored = ((scores.get(version), version) for version in texts)
        else:
            scored = score_words(search.query, self._searchable(bodies))
        best = heapq.nsmallest(search.stop, scored, key=_rank)[search.start :]
        by_name = {version.name: score for score, version in best}
        loaded = self._passing(filter(None, self._records.load([version for _, version in best])), test)
        return [(entry.version, value, by_name[entry.version.name]) for entry, value in loaded]

    def _searchable(self, bodies: Iterable[tuple[Version, Body]]) -> Iterator[tuple[Version, str]]:
        for version, body in bodies:
            parts = select(plain(body.value), self._fields if body.fields is None else body.fields)
            yield version, "\n".join(texts_in(parts))

    def _list(self, listing: Listing) -> list[Namespace]:
        prefixes = (path for end, path in listing.conditions if end == "prefix")
        root = tuple(takewhile("*".__ne__, next(prefixes, ())))
        found = (n for n in self._records.namespaces(root) if all(_meets(n, c) for c in listing.conditions))
        distinct = (cut for cut, _ in groupby(namespace[: listing.depth] for namespace in found))
        return list(islice(distinct, listing.start, listing.stop))

    def _sweep_one_page(self) -> None:
        """Deletes one page of expired items. Ordinary calls do this, so no background thread is needed."""
        if self._sweep_interval is None or now() < self._sweep_at:
            return
        if self._sweeping.acquire(blocking=False):
            try:
                _, self._sweep_after = self._records.sweep(self._sweep_after)
                if not self._sweep_after:
                    self._sweep_at = now() + self._sweep_interval
            finally:
                self._sweeping.release()


def _times(version: Version) -> tuple[datetime, datetime]:
    created = moment(version.created)
    return created, created if version.updated == version.created else moment(version.updated)


def _rank(scored: tuple[float | None, Version]) -> tuple[float, int]:
    score, version = scored
    return float("inf") if score is None else -score, version.created


def _meets(namespace: Namespace, condition: MatchCondition) -> bool:
    end, path = condition
    labels = namespace if end == "prefix" else namespace[len(namespace) - len(path) :]
    pairs = zip(path, labels, strict=False)
    return len(namespace) >= len(path) and all(wanted in ("*", label) for wanted, label in pairs)


def _refuse_unknown(setting: str, given: Mapping[str, object], config: type) -> None:
    if unknown := given.keys() - config.__annotations__.keys():
        known = ", ".join(config.__annotations__)
        raise InvalidArgument(f"{setting} has no setting {min(unknown)!r}. Its settings are: {known}")
