"""Foldline: workflows that pause for people, survive crashes and never repeat a call."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from foldline._patched import patched as patched
from foldline.approvals import Decision as Decision
from foldline.approvals import approval as approval
from foldline.checkpoint.memory import InMemorySaver as InMemorySaver
from foldline.config import get_config as get_config
from foldline.config import get_store as get_store
from foldline.config import get_stream_writer as get_stream_writer
from foldline.effects import akeep_effects as akeep_effects
from foldline.effects import effect as effect
from foldline.effects import effect_key as effect_key
from foldline.effects import keep_effects as keep_effects
from foldline.graph import MessagesState as MessagesState
from foldline.graph import StateGraph as StateGraph
from foldline.graph import add_messages as add_messages
from foldline.graph._compiled import CompiledStateGraph as CompiledStateGraph
from foldline.graph._snapshots import StateSnapshot as StateSnapshot
from foldline.kernel.control import NOT_DONE as NOT_DONE
from foldline.kernel.control import CachePolicy as CachePolicy
from foldline.kernel.control import Command as Command
from foldline.kernel.control import Failed as Failed
from foldline.kernel.control import Interrupt as Interrupt
from foldline.kernel.control import NodeError as NodeError
from foldline.kernel.control import Overwrite as Overwrite
from foldline.kernel.control import RetryPolicy as RetryPolicy
from foldline.kernel.control import RunControl as RunControl
from foldline.kernel.control import Send as Send
from foldline.kernel.control import TimeoutPolicy as TimeoutPolicy
from foldline.kernel.control import Vote as Vote
from foldline.kernel.errors import *  # noqa: F403
from foldline.kernel.model import END as END
from foldline.kernel.model import START as START
from foldline.kernel.values import Unloaded as Unloaded
from foldline.kernel.values import register_type as register_type
from foldline.log import Log as Log
from foldline.log import connect as connect
from foldline.pauses import interrupt as interrupt
from foldline.pauses import now as now
from foldline.pauses import sleep as sleep
from foldline.pauses import uuid4 as uuid4
from foldline.projections.signals import Signal as Signal
from foldline.queues import Queue as Queue
from foldline.runtime import Runtime as Runtime
from foldline.runtime import get_runtime as get_runtime
from foldline.signals import Child as Child
from foldline.signals import receive as receive
from foldline.signals import spawn as spawn
from foldline.transactions import transaction as transaction

__version__ = "0.3.0"

if TYPE_CHECKING:
    from foldline._as_langgraph import install_as_langgraph as install_as_langgraph
    from foldline._maintenance.exports import verify_export as verify_export
    from foldline._maintenance.keyring import generate_key as generate_key
    from foldline._maintenance.reports import Problem as Problem
    from foldline._maintenance.reports import Verification as Verification
    from foldline.alerts import Alert as Alert
    from foldline.alerts import Alerts as Alerts
    from foldline.cache.memory import InMemoryCache as InMemoryCache
    from foldline.checkpoint.memory import MemorySaver as MemorySaver
    from foldline.checkpoint.postgres import PostgresSaver as PostgresSaver
    from foldline.checkpoint.postgres.aio import AsyncPostgresSaver as AsyncPostgresSaver
    from foldline.checkpoint.sqlite import SqliteSaver as SqliteSaver
    from foldline.checkpoint.sqlite.aio import AsyncSqliteSaver as AsyncSqliteSaver
    from foldline.deploys import check as check
    from foldline.deploys import hand_back as hand_back
    from foldline.deploys import migrate_state as migrate_state
    from foldline.deploys import replay as replay
    from foldline.func import entrypoint as entrypoint
    from foldline.func import task as task
    from foldline.managed import IsLastStep as IsLastStep
    from foldline.managed import RemainingSteps as RemainingSteps
    from foldline.migrate import import_langgraph as import_langgraph
    from foldline.prebuilt import InjectedState as InjectedState
    from foldline.prebuilt import InjectedStore as InjectedStore
    from foldline.prebuilt import InjectedToolCallId as InjectedToolCallId
    from foldline.prebuilt import ToolNode as ToolNode
    from foldline.prebuilt import ToolRuntime as ToolRuntime
    from foldline.prebuilt import tools_condition as tools_condition
    from foldline.projections.audit import AuditEvent as AuditEvent
    from foldline.reducers import append as append
    from foldline.reducers import merge as merge
    from foldline.reducers import replace as replace
    from foldline.schedules import Schedule as Schedule
    from foldline.skills import Skills as Skills
    from foldline.store.base import BaseStore as BaseStore
    from foldline.store.memory import InMemoryStore as InMemoryStore
    from foldline.testing import VirtualClock as VirtualClock
    from foldline.testing import crash_everywhere as crash_everywhere
    from foldline.testing import fault_schedules as fault_schedules
    from foldline.types import GraphOutput as GraphOutput
    from foldline.types import StateUpdate as StateUpdate
    from foldline.worker import Worker as Worker

_LAZY = {
    "install_as_langgraph": "foldline._as_langgraph",
    "Alert": "foldline.alerts",
    "Alerts": "foldline.alerts",
    "InMemoryCache": "foldline.cache.memory",
    "MemorySaver": "foldline.checkpoint.memory",
    "PostgresSaver": "foldline.checkpoint.postgres",
    "AsyncPostgresSaver": "foldline.checkpoint.postgres.aio",
    "SqliteSaver": "foldline.checkpoint.sqlite",
    "AsyncSqliteSaver": "foldline.checkpoint.sqlite.aio",
    "check": "foldline.deploys",
    "hand_back": "foldline.deploys",
    "migrate_state": "foldline.deploys",
    "replay": "foldline.deploys",
    "entrypoint": "foldline.func",
    "task": "foldline.func",
    "IsLastStep": "foldline.managed",
    "RemainingSteps": "foldline.managed",
    "import_langgraph": "foldline.migrate",
    "InjectedState": "foldline.prebuilt",
    "InjectedStore": "foldline.prebuilt",
    "InjectedToolCallId": "foldline.prebuilt",
    "ToolNode": "foldline.prebuilt",
    "ToolRuntime": "foldline.prebuilt",
    "tools_condition": "foldline.prebuilt",
    "AuditEvent": "foldline.projections.audit",
    "append": "foldline.reducers",
    "merge": "foldline.reducers",
    "replace": "foldline.reducers",
    "Schedule": "foldline.schedules",
    "Skills": "foldline.skills",
    "BaseStore": "foldline.store.base",
    "InMemoryStore": "foldline.store.memory",
    "VirtualClock": "foldline.testing",
    "crash_everywhere": "foldline.testing",
    "fault_schedules": "foldline.testing",
    "GraphOutput": "foldline.types",
    "StateUpdate": "foldline.types",
    "verify_export": "foldline._maintenance.exports",
    "generate_key": "foldline._maintenance.keyring",
    "Problem": "foldline._maintenance.reports",
    "Verification": "foldline._maintenance.reports",
    "Worker": "foldline.worker",
}
"""Names whose modules load on first use, so that importing the package stays quick."""

if not TYPE_CHECKING:  # without this, `import *` would bring modules too, and overwrite a program's `log`
    _NOT_OURS = ("Any", "ModuleType", "TYPE_CHECKING", "import_module")
    __all__ = [
        n for n, v in globals().items() if n[0] != "_" and n not in _NOT_OURS and type(v) is not ModuleType
    ]
    __all__ += ["Worker", "entrypoint", "task"]


def __getattr__(name: str) -> Any:
    if name in ("celery", "metrics", "otel", "testing", "web"):
        return import_module(f"foldline.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'foldline' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
