"""The HTTP API and the dashboard: `create_app` to mount, `serve` to run by itself."""

from foldline.kernel.errors import MissingExtra

try:
    import starlette  # noqa: F401
    import uvicorn  # noqa: F401
except ImportError as error:
    raise MissingExtra("web", "the HTTP API with its dashboard") from error

from foldline.web.access import User
from foldline.web.app import App, create_app
from foldline.web.server import serve

__all__ = ["App", "User", "create_app", "serve"]
