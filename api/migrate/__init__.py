"""Importing threads from a LangGraph SQLite or PostgreSQL saver, with their state and open questions."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from foldline._async_forms import async_form
from foldline._inputs.signatures import signed
from foldline._maintenance.reports import Progress, counted
from foldline.graph._compiled import CompiledStateGraph
from foldline.kernel.errors import FoldlineError, InvalidArgument
from foldline.kernel.log import edit
from foldline.kernel.model import Thread, Tx, checked_thread_id
from foldline.migrate._decoding import Decoder, NotImportable
from foldline.migrate._events import emit_thread, imported_from
from foldline.migrate._positions import Position, PositionReader
from foldline.migrate._savers import Saver, open_saver

__all__ = ["ImportReport", "aimport_langgraph", "import_langgraph"]


@dataclass
class ImportReport:
    imported: list[str] = field(default_factory=list)
    present: list[str] = field(default_factory=list)  # imported before, and unchanged in the saver since
    skipped: dict[str, str] = field(default_factory=dict)  # with the reason
    notes: dict[str, list[str]] = field(default_factory=dict)  # what will run again, or be asked again
    questions: dict[str, dict[str, str]] = field(default_factory=dict)  # by thread, old id to new id

    @property
    def ok(self) -> bool:
        return not self.skipped


def import_langgraph(
    source: str,
    graph: CompiledStateGraph[Any, Any, Any, Any],
    *,
    threads: Iterable[str] | None = None,
    types: Iterable[type] = (),
    rerun: bool = False,
    actor: str | None = None,
    progress: Progress | None = None,
) -> ImportReport:
    """Brings a saver's threads into the log of the ported graph. It runs no node, and can be run again.

    source   sqlite:///path or postgresql://...; it is only read
    threads  the ids to import; all by default
    types    classes that have moved since their values were saved
    rerun    also import threads with finished work that cannot be brought, and so will run again
    """
    if isinstance(threads, str):
        raise InvalidArgument(f"threads is a list of ids: write threads=[{threads!r}]")
    importer = _Importer(graph, Decoder(types), rerun, signed(actor, None)[0])
    with open_saver(source) as saver:
        ids = saver.thread_ids() if threads is None else list(dict.fromkeys(map(str, threads)))
        for thread_id in counted(ids, progress, "importing", len(ids)):
            try:
                importer.bring(saver, thread_id)
            except NotImportable as reason:
                importer.report.skipped[thread_id] = str(reason)
    return importer.report


aimport_langgraph = async_form(import_langgraph)


class _Importer:
    def __init__(
        self, graph: CompiledStateGraph[Any, Any, Any, Any], decoder: Decoder, rerun: bool, actor: str | None
    ) -> None:
        self.report = ImportReport()
        self._plan, self._event_store = graph.plan, graph.event_store
        self._decoder, self._rerun, self._actor = decoder, rerun, actor
        self._event_store.save_plan(self._plan)

    def bring(self, saver: Saver, thread_id: str) -> None:
        try:
            checked_thread_id(thread_id)
        except FoldlineError as error:
            raise NotImportable(str(error)) from None
        with saver.snapshot():
            reader = PositionReader(saver, self._decoder, thread_id)
            earlier = self._event_store.load(thread_id).thread
            if self._is_present(earlier, reader.revision):
                self.report.present.append(thread_id)
                return
            position = reader.read(self._plan)
        if reader.lost and not self._rerun:
            raise NotImportable(
                f"{'; '.join(reader.lost)}. Finish the step in LangGraph, or accept a repeat with rerun"
            )
        self._commit(thread_id, position, reader.revision)
        self.report.imported.append(thread_id)
        if notes := [*reader.notes, *(f"{work}, so that work will be repeated" for work in reader.lost)]:
            self.report.notes[thread_id] = list(dict.fromkeys(notes))

    def _commit(self, thread_id: str, position: Position, revision: str) -> None:
        ids: dict[str, str] = {}

        def decide(tx: Tx) -> None:
            thread = tx.thread
            if not self._is_present(thread, revision):
                emit_thread(tx, position, revision, self._actor, ids)

        edit(self._event_store, thread_id, decide)
        if ids:
            self.report.questions[thread_id] = ids

    def _is_present(self, thread: Thread, revision: str) -> bool:
        """False if the thread may be written: it is new, or holds nothing but an older import."""
        if not thread.position:
            return False
        if (origin := imported_from(thread)) is None:
            raise NotImportable("the log has another thread of this id, or has erased it")
        if thread.graph != self._plan.name:
            raise NotImportable(f"it was imported for graph {thread.graph}")
        if origin["revision"] != revision and origin["position"] != thread.position:
            raise NotImportable("since its import, it has gone on both in LangGraph and in the log")
        return bool(origin["revision"] == revision)
