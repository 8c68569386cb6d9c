"""Group commit: appends that arrive while one is under way share the next round trip and fsync."""

from foldline.kernel.errors import LogError, LogUnavailable
from foldline.kernel.log.batching import Batcher
from foldline.kernel.log.port import Append, Backend, Refusal

_MAX_BYTES = 4 * 2**20

Outcome = Refusal | BaseException | None


class Writer(Batcher[Append, Refusal | None]):
    def __init__(self, backend: Backend) -> None:
        super().__init__(lambda waiting: self._write(_batch_of(waiting)))
        self._backend = backend

    def append(self, append: Append) -> Refusal | None:
        """A caller who is alone writes for itself."""
        if self.serving or self.turn.locked():
            return self.wait_for(append)
        with self.turn:
            return self._backend.append((append,))[0]

    def _write(self, batch: list[Append]) -> list[Outcome]:
        try:
            return [*self._backend.append(batch)]
        except BaseException as error:
            if len(batch) == 1 or isinstance(error, LogUnavailable) or not isinstance(error, LogError):
                return [error] * len(batch)
        # One append's fault must not fail the others. They may be stored already, so a conflict is a doubt.
        unsure = LogUnavailable("a shared write failed part of the way")
        outcomes = (outcome for append in batch for outcome in self._write([append]))
        return [unsure if outcome is Refusal.MOVED else outcome for outcome in outcomes]


def _batch_of(waiting: list[Append]) -> list[Append]:
    """The first of them, as far as they are of different threads and not too large together."""
    batch: dict[str, Append] = {}
    size = 0
    for append in waiting:
        size += len(append.body or b"")
        if batch and (append.head.thread_id in batch or size > _MAX_BYTES):
            break
        batch[append.head.thread_id] = append
    return [*batch.values()]
