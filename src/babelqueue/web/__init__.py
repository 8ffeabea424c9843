"""The dashboard: a thin face on `admin`, for a browser."""

from babelqueue.exceptions import missing_extra

try:
    from babelqueue.web.access import Access
    from babelqueue.web.asgi import Dashboard
except ModuleNotFoundError as error:
    raise missing_extra("the dashboard", error.name, "web") from error

__all__ = ["Access", "Dashboard"]
