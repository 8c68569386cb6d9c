"""Foldline: workflows that pause for people, survive crashes and never repeat a call.

Each name's module loads on first use, so a program or a command loads only what it needs.
"""

from importlib import import_module
from importlib.util import find_spec
from threading import RLock
from typing import TYPE_CHECKING

from foldline.kernel import errors as _errors
from foldline.kernel.errors import *  # noqa: F403

__version__ = "0.3.0"

if TYPE_CHECKING:
    from foldline._as_langgraph import install_as_langgraph as install_as_langgraph
    from foldline._maintenance.exports import averify_export as averify_export
    from foldline._maintenance.exports import verify_export as verify_export
    from foldline._maintenance.keyring import generate_key as generate_key
    from foldline._maintenance.reports import Problem as Problem
    from foldline._maintenance.reports import Verification as Verification
    from foldline._patched import patched as patched
    from foldline.alerts import Alert as Alert
    from foldline.alerts import Alerts as Alerts
    from foldline.approvals import Decision as Decision
    from foldline.approvals import approval as approval
    from foldline.cache.memory import InMemoryCache as InMemoryCache
    from foldline.checkpoint.memory import InMemorySaver as InMemorySaver
    from foldline.checkpoint.memory import MemorySaver as MemorySaver
    from foldline.checkpoint.postgres import PostgresSaver as PostgresSaver
    from foldline.checkpoint.postgres.aio import AsyncPostgresSaver as AsyncPostgresSaver
    from foldline.checkpoint.sqlite import SqliteSaver as SqliteSaver
    from foldline.checkpoint.sqlite.aio import AsyncSqliteSaver as AsyncSqliteSaver
    from foldline.config import get_config as get_config
    from foldline.config import get_store as get_store
    from foldline.config import get_stream_writer as get_stream_writer
    from foldline.deploys import acheck as acheck
    from foldline.deploys import ahand_back as ahand_back
    from foldline.deploys import amigrate_state as amigrate_state
    from foldline.deploys import areplay as areplay
    from foldline.deploys import check as check
    from foldline.deploys import hand_back as hand_back
    from foldline.deploys import migrate_state as migrate_state
    from foldline.deploys import replay as replay
    from foldline.effects import akeep_effects as akeep_effects
    from foldline.effects import effect as effect
    from foldline.effects import effect_key as effect_key
    from foldline.effects import keep_effects as keep_effects
    from foldline.func import entrypoint as entrypoint
    from foldline.func import task as task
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
    from foldline.kernel.model import END as END
    from foldline.kernel.model import START as START
    from foldline.kernel.values import Unloaded as Unloaded
    from foldline.kernel.values import register_type as register_type
    from foldline.log import Log as Log
    from foldline.log import aconnect as aconnect
    from foldline.log import connect as connect
    from foldline.managed import IsLastStep as IsLastStep
    from foldline.managed import RemainingSteps as RemainingSteps
    from foldline.migrate import aimport_langgraph as aimport_langgraph
    from foldline.migrate import import_langgraph as import_langgraph
    from foldline.pauses import interrupt as interrupt
    from foldline.pauses import now as now
    from foldline.pauses import sleep as sleep
    from foldline.pauses import uuid4 as uuid4
    from foldline.prebuilt import InjectedState as InjectedState
    from foldline.prebuilt import InjectedStore as InjectedStore
    from foldline.prebuilt import InjectedToolCallId as InjectedToolCallId
    from foldline.prebuilt import ToolNode as ToolNode
    from foldline.prebuilt import ToolRuntime as ToolRuntime
    from foldline.prebuilt import tools_condition as tools_condition
    from foldline.projections.audit import AuditEvent as AuditEvent
    from foldline.projections.signals import Signal as Signal
    from foldline.queues import Queue as Queue
    from foldline.reducers import append as append
    from foldline.reducers import merge as merge
    from foldline.reducers import replace as replace
    from foldline.runtime import Runtime as Runtime
    from foldline.runtime import get_runtime as get_runtime
    from foldline.schedules import Schedule as Schedule
    from foldline.signals import Child as Child
    from foldline.signals import receive as receive
    from foldline.signals import spawn as spawn
    from foldline.skills import Skills as Skills
    from foldline.store.base import BaseStore as BaseStore
    from foldline.store.memory import InMemoryStore as InMemoryStore
    from foldline.testing import VirtualClock as VirtualClock
    from foldline.testing import crash_everywhere as crash_everywhere
    from foldline.testing import fault_schedules as fault_schedules
    from foldline.transactions import transaction as transaction
    from foldline.types import GraphOutput as GraphOutput
    from foldline.types import StateUpdate as StateUpdate
    from foldline.worker import Worker as Worker

_COMMON = {
    "_patched": "patched",
    "approvals": "Decision approval",
    "checkpoint.memory": "InMemorySaver",
    "config": "get_config get_store get_stream_writer",
    "effects": "akeep_effects effect effect_key keep_effects",
    "func": "entrypoint task",
    "graph": "MessagesState StateGraph add_messages",
    "graph._compiled": "CompiledStateGraph",
    "graph._snapshots": "StateSnapshot",
    "kernel.control": "CachePolicy Command Failed Interrupt NOT_DONE NodeError Overwrite "
    "RetryPolicy RunControl Send TimeoutPolicy Vote",
    "kernel.model": "END START",
    "kernel.values": "Unloaded register_type",
    "log": "Log aconnect connect",
    "pauses": "interrupt now sleep uuid4",
    "projections.signals": "Signal",
    "queues": "Queue",
    "runtime": "Runtime get_runtime",
    "signals": "Child receive spawn",
    "transactions": "transaction",
    "worker": "Worker",
}
"""By module, the names that `from foldline import *` gives, beside the errors."""

_OTHERS = {
    "_as_langgraph": "install_as_langgraph",
    "_maintenance.exports": "averify_export verify_export",
    "_maintenance.keyring": "generate_key",
    "_maintenance.reports": "Problem Verification",
    "alerts": "Alert Alerts",
    "cache.memory": "InMemoryCache",
    "checkpoint.memory": "MemorySaver",
    "checkpoint.postgres": "PostgresSaver",
    "checkpoint.postgres.aio": "AsyncPostgresSaver",
    "checkpoint.sqlite": "SqliteSaver",
    "checkpoint.sqlite.aio": "AsyncSqliteSaver",
    "deploys": "acheck ahand_back amigrate_state areplay check hand_back migrate_state replay",
    "managed": "IsLastStep RemainingSteps",
    "migrate": "aimport_langgraph import_langgraph",
    "prebuilt": "InjectedState InjectedStore InjectedToolCallId ToolNode ToolRuntime tools_condition",
    "projections.audit": "AuditEvent",
    "reducers": "append merge replace",
    "schedules": "Schedule",
    "skills": "Skills",
    "store.base": "BaseStore",
    "store.memory": "InMemoryStore",
    "testing": "VirtualClock crash_everywhere fault_schedules",
    "types": "GraphOutput StateUpdate",
}
_LAZY = {
    name: module for table in (_COMMON, _OTHERS) for module, names in table.items() for name in names.split()
}
_loading = RLock()  # Python refuses two threads that import a package and its submodule at once

if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name
    __all__ = [*" ".join(_COMMON.values()).split(), *(n for n in vars(_errors) if n[0].isalpha())]

    def __getattr__(name):
        if name in _LAZY:
            with _loading:
                found = globals()[name] = getattr(import_module(f"foldline.{_LAZY[name]}"), name)
            return found
        if name.isidentifier() and name[0] != "_" and find_spec(f"foldline.{name}"):
            return import_module(f"foldline.{name}")
        raise AttributeError(f"module 'foldline' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *_LAZY})
