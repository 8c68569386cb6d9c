"""The connection to Redis: its URL, the settings it must have, and what its failures mean."""

import functools
import hashlib
import re
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from foldline.adapters.logs.urls import redact, scrub
from foldline.kernel.errors import InvalidArgument, LimitExceeded, LogError, LogUnavailable

Argument = bytes | str | int

REQUIRED_SETTINGS = {
    "appendonly": ("yes", "could lose an acknowledged write"),
    "appendfsync": ("always", "could lose an acknowledged write"),
    "no-appendfsync-on-rewrite": ("no", "could lose an acknowledged write"),
    "maxmemory-policy": ("noeviction", "could evict a part of the log"),
    "cluster-enabled": ("no", "cannot append atomically"),
}
_SIZE_LIMITS = ("proto-max-bulk-len", "client-query-buffer-limit")

_URL_OPTIONS = {
    *("host", "port", "db", "username", "password", "connection_class", "client_name", "prefix"),
    *("socket_timeout", "socket_connect_timeout"),
}
_TRANSIENT = (redis.ConnectionError, redis.TimeoutError, redis.ReadOnlyError)
_TRANSIENT_REPLIES = ("BUSY", "MISCONF", "NOREPLICAS", "UNBLOCKED")


class Server:
    def __init__(self, url: str) -> None:
        options = _options(url)
        prefix = options.pop("prefix", "foldline")
        # With no colon in a prefix, no key of one log can be a key of another.
        if not re.fullmatch(r"[\w.-]+", prefix):
            raise InvalidArgument("the prefix in a Redis URL may hold only letters, digits, '_', '.' and '-'")
        self.prefix = f"{prefix}:"
        self._url = url
        self._closed = False
        self.name = redact(url)
        self.longest_wait = float(options["socket_timeout"]) / 2
        self._size_limits: dict[str, int] = {}
        self._pool = redis.ConnectionPool(
            **options,
            protocol=2,
            socket_keepalive=True,
            max_connections=2**31,  # a heartbeat must never wait for a connection
            retry=Retry(NoBackoff(), 0),  # an append sent again would be reported as MOVED
            redis_connect_func=self._check_settings,
        )
        self._client: Any = redis.Redis(connection_pool=self._pool)

    def call(self, *command: Argument) -> Any:
        try:
            return self._client.execute_command(*command)
        except redis.exceptions.NoScriptError:
            raise _UnknownScript from None
        except redis.RedisError as error:
            cause = scrub(error, self._url)
            if isinstance(error, redis.AuthenticationError):  # which the driver counts as a lost connection
                raise LogError(f"{self.name} refused the user or the password: {cause}") from None
            if isinstance(error, _TRANSIENT) or str(error).startswith(_TRANSIENT_REPLIES):
                raise LogUnavailable(f"{self.name} is unavailable: {cause}") from None
            raise LogError(f"{self.name} refused a command: {cause}") from None
        except Exception:
            if not self._closed:
                raise
            raise LogError(f"{self.name} is closed") from None  # by another thread, during this call

    def run(self, script: str, *arguments: Argument) -> Any:
        try:
            return self.call("EVALSHA", _digest(script), 1, self.prefix, *arguments)
        except _UnknownScript:
            return self.call("EVAL", script, 1, self.prefix, *arguments)

    def check_size(self, arguments: list[Argument]) -> None:
        """Redis closes the connection on a request past its limits, which would look like an outage."""
        sizes = [len(argument) for argument in arguments if isinstance(argument, bytes)]
        needs = (max(sizes, default=0), sum(sizes) + 64 * len(arguments))
        for (setting, limit), need in zip(self._size_limits.items(), needs, strict=True):
            if need > limit:
                raise LimitExceeded(f"a write of {need} bytes is too large for {self.name}: raise {setting}")

    def close(self) -> None:
        self._closed = True
        self._pool.disconnect()

    def _check_settings(self, connection: Any) -> None:
        """Check every new connection: a restart undoes whatever CONFIG SET had made safe."""
        connection.on_connect()
        settings = {}
        try:
            for setting in (*REQUIRED_SETTINGS, *_SIZE_LIMITS):
                connection.send_command("CONFIG", "GET", setting)
                settings[setting] = b"".join(connection.read_response()[1:]).decode()
        except redis.ResponseError as error:
            if str(error).startswith(_TRANSIENT_REPLIES):
                raise
            connection.disconnect()
            raise LogError(
                f"{self.name} does not show whether it keeps acknowledged writes: "
                f"allow this user CONFIG GET (ACL rule +config|get). It said: {error}"
            ) from None
        faults = [
            f"it {risk} with '{setting} {settings[setting]}': set '{setting} {value}'"
            for setting, (value, risk) in REQUIRED_SETTINGS.items()
            if settings[setting] != value
        ]
        if faults:
            connection.disconnect()
            raise LogError(f"{self.name} cannot hold a log; {'; '.join(faults)}")
        self._size_limits = {setting: int(settings[setting]) for setting in _SIZE_LIMITS}


class _UnknownScript(Exception):
    """The server has not run the script, because it does not have it yet."""


@functools.cache
def _digest(script: str) -> str:
    return hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()


def _options(url: str) -> dict[str, Any]:
    url = re.sub(r"^valkey", "redis", url, flags=re.IGNORECASE)
    try:
        options: dict[str, Any] = redis.connection.parse_url(url)  # type: ignore[no-untyped-call]
        parts = urlsplit(url)
        int(parts.path.strip("/") or 0)  # the driver would take any other path for database 0
    except ValueError:
        raise InvalidArgument(
            "a Redis URL reads redis://user:password@host:6379/0?prefix=name, "
            "with special characters in the password percent-encoded"
        ) from None
    options = dict(parse_qsl(parts.query, keep_blank_values=True)) | options  # it drops empty ones
    for name in options.keys() - _URL_OPTIONS:
        if not (name.startswith("ssl_") and "connection_class" in options):
            raise InvalidArgument(
                "a Redis URL takes only the options prefix, client_name, socket_timeout, "
                "socket_connect_timeout and, with rediss://, the driver's ssl_ options"
            )
    defaults = {"socket_connect_timeout": 5, "socket_timeout": 60}
    for name in defaults:
        if options.get(name) == "":
            raise InvalidArgument(f"{name} in a Redis URL needs a number of seconds")
    return defaults | options
