import sys
import traceback

import pytest
from servers.process import free_port

from foldline.adapters.logs.urls import open_backend, redact
from foldline.kernel.errors import FoldlineError, InvalidArgument, LogUnavailable, MissingExtra


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://li:hunter2@db:5432/app", "postgresql://li:***@db:5432/app"),
        ("postgresql://li@db:5432/app?sslmode=require", None),
        (
            "postgresql://db/app?password=hunter2&sslpassword=x",
            "postgresql://db/app?password=***&sslpassword=***",
        ),
        ("redis://:hun/t@er#2@db/0", "redis://:***@db/0"),
        (
            "mongodb://db/?tlsCertificateKeyFilePassword=x&w=1",
            "mongodb://db/?tlsCertificateKeyFilePassword=***&w=1",
        ),
        ("oracle://li/hunter2@db/app", "oracle://li/***@db/app"),
        ("postgres:/li:hunter2@db", "postgres:/li:***@db"),
        ("li:hunter2@db", "li:***@db"),
        ("host=db password='hunter 2' user=li", "host=db password=*** user=li"),
        ("sqlite:////home/a:b@c/log.db", None),
    ],
)
def test_redact(url, shown):
    assert redact(url) == (shown or url)


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("", "write one of memory:"),
        (None, "is a string"),
        ("orders.db", "sqlite:///orders.db"),
        ("sqlite://orders.db", "sqlite:///orders.db"),
        ("sqlite:///:memory:", "memory: for a log in memory"),
        ("sqlite:///orders.db?mode=ro", "no options"),
        ("memory:orders", "no name"),
        ("postgressql://db/app", "postgresql: as its scheme"),
        ("postgresql+psycopg://db/app", "postgresql: as its scheme"),
        ("postgresql:/db/app", "begin it with postgresql://"),
        ("postgresql://127.0.0.1/app?sslmod=require", "sslmod"),
        ("mysql://127.0.0.1", "names no database"),
        ("mysql://127.0.0.1:port/app", "Port"),
        ("mysql://127.0.0.1/app?sslca=x", "ssl_ca"),
        ("mysql://127.0.0.1/app?ssl_verify_identity=0", "true or false"),
        ("oracle://127.0.0.1", "service"),
    ],
)
def test_a_mistyped_url_says_what_to_write(url, advice, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidArgument, match=advice):
        open_backend(url)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("scheme", ["postgresql", "mysql", "oracle", "postgersql"])
@pytest.mark.parametrize(
    "password", ["hunter2", "a@hunter2", "hunter2/a", "a#hunter2", "hunter2%zz", "[hunter2"]
)
def test_no_error_shows_a_password(scheme, password):
    url = f"{scheme}://li:{password}@127.0.0.1:{free_port()}/app"
    with pytest.raises(FoldlineError) as caught:
        open_backend(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("scheme", ["postgresql", "mysql", "oracle"])
def test_a_server_that_is_down_is_unavailable(scheme):
    with pytest.raises(LogUnavailable, match=r"li:\*\*\*@127"):
        open_backend(f"{scheme}://li:hunter2@127.0.0.1:{free_port()}/app")


def test_a_missing_driver_names_its_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "foldline.adapters.logs.mysql", raising=False)
    monkeypatch.setitem(sys.modules, "pymysql", None)
    with pytest.raises(MissingExtra, match=r"foldline\[mysql\]"):
        open_backend("mariadb://127.0.0.1/app")
