"""Progress callbacks and result types of the maintenance operations."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")

Progress = Callable[[str, int, int | None], object]
"""Called with the stage, how much of it is done, and its total if that is known."""

MOST_LISTED = 1000


def counted(
    items: Iterable[T], progress: Progress | None, stage: str, total: int | None = None
) -> Iterator[T]:
    for done, item in enumerate(items, 1):
        yield item
        if progress:
            progress(stage, done, total)


@dataclass(frozen=True, slots=True)
class Problem:
    """One fault that a verification or an import found, and where."""

    kind: str  # commit, head, snapshot, index, seal, file or conflict
    message: str
    thread_id: str | None = None
    position: int | None = None  # of the first commit that is wrong or missing
    line: int | None = None  # in an export

    def __str__(self) -> str:
        places = {"line": self.line, "thread": self.thread_id, "commit": self.position}
        where = ", ".join(f"{name} {value}" for name, value in places.items() if value is not None)
        return f"{where}: {self.message}" if where else self.message


@dataclass(slots=True)
class Findings:
    problems: list[Problem] = field(default_factory=list)  # the first MOST_LISTED
    problem_count: int = 0

    @property
    def ok(self) -> bool:
        return not self.problem_count

    def __bool__(self) -> bool:
        """So that `if log.verify():` cannot pass a damaged log."""
        return self.ok

    def add(self, *problems: Problem) -> None:
        self.problem_count += len(problems)
        self.problems += problems[: MOST_LISTED - len(self.problems)]

    def summary(self) -> str:
        more = f" (and {self.problem_count - 1} more)" if self.problem_count > 1 else ""
        return f"{self.problems[0]}{more}"


@dataclass(slots=True)
class Verification(Findings):
    """What `verify` found. It is true only if there was no problem."""

    threads: int = 0
    commits: int = 0
    erased: list[str] = field(default_factory=list)  # since the seal, which cannot verify them now


@dataclass(slots=True)
class Rebuilt(Findings):
    threads: int = 0
    repaired: int = 0  # threads whose head, labels, claims, snapshot or search index were wrong
    indexed: int = 0  # threads that gained a search key


@dataclass(slots=True)
class Exported:
    threads: int = 0
    commits: int = 0
    records: int = 0
    encrypted: bool = False


@dataclass(slots=True)
class Imported(Findings):
    """Its problems are the threads that were skipped."""

    threads: int = 0
    commits: int = 0
    records: int = 0
    present: int = 0  # threads that the log had already
    rehashed: bool = False  # the encryption changed, so earlier seals do not fit this log


@dataclass(frozen=True, slots=True)
class Erasure:
    threads: list[str]
    copies: list[str]  # other threads, which reused the result of an effect of these and still hold it


@dataclass(slots=True)
class Pruned:
    archived: int = 0
    erased: int = 0  # fewer than archived, if threads changed meanwhile


@dataclass(frozen=True, slots=True)
class Usage:
    threads: int
    commits: int
    bytes: int  # of the commits' bodies


@dataclass(frozen=True, slots=True)
class Stats:
    parts: dict[str, int]  # bytes, as the database reports them
    total: Usage
    graphs: dict[str, Usage]  # each of these three has the largest first
    statuses: dict[str, Usage]
    largest: dict[str, Usage]  # by thread id
