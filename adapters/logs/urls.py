"""From a log's URL to its backend, and the URL as it may be shown."""

import re
from importlib import import_module
from itertools import groupby
from urllib.parse import SplitResult, unquote, urlsplit

from foldline.adapters.logs.migration import Migratable, prepare
from foldline.kernel.errors import InvalidArgument, LogError, MissingExtra, NewerFormat
from foldline.kernel.log import FORMAT, Backend

# Scheme: the module with `open_url(url, *, create)`, and the extra that brings its driver.
_SCHEMES: dict[str, tuple[str, str | None]] = {
    "memory": ("memory", None),
    "sqlite": ("sqlite", None),
    "postgresql": ("postgresql", "postgres"),
    "postgres": ("postgresql", "postgres"),
    "mysql": ("mysql", "mysql"),
    "mariadb": ("mysql", "mysql"),
    "oracle": ("oracle", "oracle"),
    "mongodb": ("mongodb", "mongodb"),
    "mongodb+srv": ("mongodb", "mongodb"),
    "redis": ("redis", "redis"),
    "rediss": ("redis", "redis"),
    "valkey": ("redis", "redis"),
    "file": ("files", None),
}

_FORMS = (
    "memory:, sqlite:///orders.db, postgresql://user@host/db, mysql://user@host/db, "
    "oracle://user@host/service, mongodb://host/db, redis://host or file:///folder"
)

# Group 1 of each is a secret. They also hold for URLs that no parser accepts, where a password
# has a bare "@" or "/", or the scheme is mistyped: those are the URLs that errors show.
_SECRETS = (
    r"(?is)^(?!\s*(?:sqlite|file):/)(?>[^:/@]*[:/]/+|)[^:/]*[:/](.*)@",
    r"(?i)(?:password|passwd|pwd|secret|token|_key)(?:=|:|%3A|\s+=)\s*('[^']*'|[^&]*)",
)


def open_backend(url: str, *, create: bool = True) -> Backend:
    """Open the log at `url`. Without `create`, a log that is not there is an error."""
    if not isinstance(url, str):
        raise InvalidArgument(f"a log's URL is a string, not {type(url).__name__}: write one of {_FORMS}")
    url = url.strip()
    scheme, colon, rest = url.partition(":")
    scheme = scheme.lower()
    if not colon or scheme not in _SCHEMES:
        raise InvalidArgument(f"{redact(url)!r} is not the URL of a log: write {_suggestion(scheme)}")
    module, extra = _SCHEMES[scheme]
    if extra is not None and not rest.startswith("//"):
        raise InvalidArgument(f"{redact(url)!r} is not the URL of a log: begin it with {scheme}://")
    try:
        opener = import_module(f"foldline.adapters.logs.{module}")
    except ImportError as error:
        if extra is None or (error.name or "").startswith("foldline"):
            raise
        raise MissingExtra(extra, f"a log at {scheme}://") from error
    backend: Backend = opener.open_url(f"{scheme}:{rest}", create=create)
    if isinstance(backend, Migratable) and backend.format < FORMAT:
        try:
            prepare(backend, redact(url), create=create)
        except BaseException:
            backend.close()
            raise
    return backend


def _suggestion(scheme: str) -> str:
    from difflib import get_close_matches

    close = get_close_matches(scheme.partition("+")[0], _SCHEMES, n=1, cutoff=0.7)
    return f"{close[0]}: as its scheme, or one of {_FORMS}" if close else f"one of {_FORMS}"


def split(url: str) -> SplitResult:
    """A server's URL in parts. Refuses one whose password a driver would take for a host."""
    try:
        parts = urlsplit(url)
    except ValueError:
        raise bad_url(url, "check its brackets, and percent-encode its password") from None
    if parts.netloc.count("@") > 1 or "@" in parts.path + parts.fragment + parts.query.partition("=")[0]:
        raise bad_url(url, "percent-encode any @ / ? or # in its user and password, as %40 %2F %3F %23")
    return parts


def bad_url(url: str, cause: object) -> InvalidArgument:
    return InvalidArgument(f"{redact(url)!r} is not a valid URL: {scrub(cause, url)}")


def no_log(url: str) -> LogError:
    """The error for `create=False` where nothing has been set up."""
    return LogError(f"there is no log at {redact(url)}: check the URL, or run the application to create it")


def require_known_format(found: int, url: str) -> None:
    if found > FORMAT:
        raise NewerFormat(
            f"the log at {redact(url)} has the newer format {found}, and this Foldline reads {FORMAT}. "
            "Upgrade Foldline"
        )


def redact(url: str) -> str:
    """The URL with each password replaced by ***."""
    hidden = {index for match in _secrets(url) for index in range(*match.span(1))}
    runs = groupby(range(len(url)), hidden.__contains__)
    return "".join("***" if secret else "".join(url[index] for index in run) for secret, run in runs)


def scrub(message: object, url: str) -> str:
    """A driver's message, on one line, without the URL's passwords or misparsed pieces of them."""
    secrets = {form for match in _secrets(url) for form in (match[1], unquote(match[1]))}
    secrets |= {piece for secret in secrets for piece in re.split(r"[@/?#:,\[\]]", secret)}
    text = str(message)
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
    return " ".join(text.split())


def _secrets(url: str) -> list[re.Match[str]]:
    return [match for pattern in _SECRETS for match in re.finditer(pattern, url)]
