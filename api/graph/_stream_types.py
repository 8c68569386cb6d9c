"""The types of what streams give."""

from typing import Any, Generic, Literal, NotRequired, TypedDict

from typing_extensions import TypeVar

from foldline.kernel.control import Interrupt

T = TypeVar("T", default=Any)
S = TypeVar("S", default=Any)


class TaskPayload(TypedDict):
    id: str
    name: str
    input: Any
    triggers: tuple[str, ...]
    metadata: NotRequired[dict[str, Any]]


class TaskResultPayload(TypedDict):
    id: str
    name: str
    error: BaseException | None
    result: dict[str, Any]
    interrupts: list[dict[str, Any]]


class CheckpointTask(TypedDict):
    id: str
    name: str
    state: dict[str, Any] | None
    error: NotRequired[BaseException]
    result: NotRequired[Any]
    interrupts: NotRequired[tuple[dict[str, Any], ...]]


class CheckpointPayload(TypedDict, Generic[S]):
    config: dict[str, Any]
    parent_config: dict[str, Any] | None
    values: S
    metadata: dict[str, Any]
    next: list[str]
    tasks: list[CheckpointTask]


class DebugPayload(TypedDict, Generic[S]):
    step: int
    timestamp: str
    type: Literal["checkpoint", "task", "task_result"]
    payload: CheckpointPayload[S] | TaskPayload | TaskResultPayload


class _Part(TypedDict):
    ns: tuple[str, ...]


class ValuesStreamPart(_Part, Generic[T]):
    type: Literal["values"]
    data: T
    interrupts: tuple[Interrupt[Any], ...]


class UpdatesStreamPart(_Part):
    type: Literal["updates"]
    data: dict[str, Any]


class CustomStreamPart(_Part):
    type: Literal["custom"]
    data: Any


class MessagesStreamPart(_Part):
    type: Literal["messages"]
    data: tuple[Any, dict[str, Any]]


class TasksStreamPart(_Part):
    type: Literal["tasks"]
    data: TaskPayload | TaskResultPayload


class CheckpointStreamPart(_Part, Generic[S]):
    type: Literal["checkpoints"]
    data: CheckpointPayload[S]


class DebugStreamPart(_Part, Generic[S]):
    type: Literal["debug"]
    data: DebugPayload[S]


StreamPart = (
    CheckpointStreamPart[S]
    | ValuesStreamPart[T]
    | UpdatesStreamPart
    | CustomStreamPart
    | MessagesStreamPart
    | TasksStreamPart
    | DebugStreamPart[S]
)
