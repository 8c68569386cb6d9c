"""Telling a person when a thread needs one, once for each incident."""

import inspect
import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any

from foldline._async_forms import async_form
from foldline.adapters.webhook import Undelivered, Webhook
from foldline.alerts.channels import Channel
from foldline.alerts.left_runs import LeftRunScanner
from foldline.alerts.receipts import Receipts
from foldline.alerts.reminders import ReminderScanner
from foldline.alerts.scanner import Scanner
from foldline.kernel.control import Duration, micros, seconds
from foldline.kernel.errors import InvalidArgument, LogDamaged
from foldline.kernel.log import Head, head_of
from foldline.kernel.model import checked_id
from foldline.log import Log
from foldline.projections.incidents import RULES, Alert, unreadable

__all__ = ["Alert", "Alerts"]

logger = logging.getLogger("foldline.alerts")

_THREADS_PER_PASS = 500
"""For each rule, so that a backlog of waiting threads does not hold up a doubt."""

_LONGEST_PAUSE = 60
_SCANNERS: dict[str, type[Scanner]] = {"reminder": ReminderScanner, "left": LeftRunScanner}


class Alerts:
    """Give it to a `Worker`, or call `check()` now and then.

    send     a function of an Alert, or the URL of a webhook
    rules    any of in_doubt, failed, compensation_failed, reminder, left and waiting
    waiting  how long is too long for a question to stay open
    graph    only the threads of this graph
    name     senders of one name share the work; by default those with the same URL or function name
    headers, timeout   for a webhook
    """

    def __init__(
        self,
        log: Log,
        send: str | Callable[[Alert], object],
        *,
        rules: Iterable[str] = tuple(RULES),
        waiting: Duration = 86400,
        graph: str | None = None,
        name: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: Duration = 5,
    ) -> None:
        if not isinstance(log, Log):
            raise InvalidArgument(f"Alerts takes the log that connect() gave, not a {type(log).__name__}")
        chosen = {rules} if isinstance(rules, str) else set(rules)
        if not chosen or not chosen <= RULES.keys():
            raise InvalidArgument(f"rules are one or more of {', '.join(RULES)}, not {rules!r}")
        span, age = seconds(timeout, "timeout"), micros(seconds(waiting, "waiting", zero=True))
        graph = None if graph is None else checked_id(graph, "graph name")
        name = None if name is None else checked_id(name, "name of alerts")
        ages = {rule: age if rule == "waiting" else 0 for rule in RULES if rule in chosen}
        if isinstance(send, str):
            name, send = name or send.strip(), Webhook(send, headers or {}, span)
        elif not callable(send):
            raise InvalidArgument(f"alerts go to a function or a webhook's URL, not a {type(send).__name__}")
        elif name is None:
            # The channel is in use for as long as this object is.
            self._channel = Channel(log.event_store, send, set(ages.items()), graph)
            name = self._channel.name
        self._event_store, self._send, self._hold = log.event_store, send, micros(max(60, 4 * span))
        self._receipts = Receipts(log.event_store, name)
        self._scanners = [
            _SCANNERS.get(rule, Scanner)(log.event_store, self._receipts, rule, graph, ages[rule])
            for rule in ages
        ]
        self._lock = threading.Lock()
        self._failures = self._retry_at = 0

    def check(self) -> list[Alert]:
        """One pass; gives the alerts that it sent. If the sink fails, the rest is left for later."""
        with self._lock:
            covered, sent = self._receipts.reader(), list[Alert]()
            for scanner in self._scanners:
                scanner.scan(covered)
            queues = [(scanner, scanner.pending) for scanner in self._scanners]
            if self._event_store.clock.now() >= self._retry_at:
                queues += [(scanner, scanner.retries) for scanner in self._scanners]
            batch = [
                (scanner, queue, head)
                for scanner, queue in queues
                for head in islice(queue.values(), _THREADS_PER_PASS)
            ]
            failures = self._failures
            for scanner, queue, head in batch:
                finished = self._send_incidents(scanner, head, sent)
                del queue[head.thread_id]
                if not finished:  # requeued last, so that an undeliverable alert blocks no other
                    scanner.retries[head.thread_id] = head
                if self._failures > failures:
                    break
                failures = self._failures
            return sent

    acheck = async_form(check)

    def _send_incidents(self, scanner: Scanner, head: Head, sent: list[Alert]) -> bool:
        """Whether all the thread's incidents have been sent by now, by any sender."""
        try:
            thread = self._event_store.load(head.thread_id).thread
        except LogDamaged as error:
            alerts = [] if scanner.rule in ("compensation_failed", "reminder") else [unreadable(head, error)]
            position = head.position
        else:
            current = head_of(thread)
            if (current.status, current.since) != (head.status, head.since):
                return True  # its status has changed; a later scan finds any new incident
            alerts, position = scanner.incidents(thread, self._event_store.clock.now())
        topic = scanner.topic(head.thread_id)
        for alert in alerts:
            if self._receipts.hold(topic, position, alert.id, self._hold):
                delivered = self._deliver(alert)
                self._receipts.release(topic, alert.id, sent=delivered)
                if not delivered:
                    return False
                sent.append(alert)
        return self._receipts.close(topic, position, [alert.id for alert in alerts])

    def _deliver(self, alert: Alert) -> bool:
        try:
            if inspect.isawaitable(sending := self._send(alert)):
                _await(sending)
        except Exception as error:
            # A callback's message may hold the address, and so the secret, of its own service.
            why = error if isinstance(error, Undelivered) else f"its function raised {type(error).__name__}"
            logger.warning("an alert about thread %s will be sent later: %s", alert.thread_id, why)
            logger.debug("the cause", exc_info=error)
            pause = min(2 ** min(self._failures, 10) - 1, _LONGEST_PAUSE)
            self._failures, self._retry_at = self._failures + 1, self._event_store.clock.now() + micros(pause)
            return False
        self._failures = 0
        return True


def _await(sending: Any) -> None:
    from foldline.kernel.concurrency import BLOCKING, finish

    finish(BLOCKING.call(None, lambda: sending))
