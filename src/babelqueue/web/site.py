"""Answers a request, for every host. Permission and CSRF are checked here and nowhere else."""

from collections.abc import Callable, Sequence
from urllib.parse import quote, unquote

from starlette.responses import RedirectResponse, Response

from babelqueue.admin.health import Limits
from babelqueue.admin.reading import Cost, cost_of_looking
from babelqueue.app import BabelQueue
from babelqueue.core.validation import check_queue_name
from babelqueue.exceptions import BabelQueueError, ConfigurationError, TransportError
from babelqueue.web import actions, rendering, security
from babelqueue.web.access import Access
from babelqueue.web.cache import Cache
from babelqueue.web.context import REFRESH_MS, Context, View
from babelqueue.web.operations import Operation, Operations
from babelqueue.web.pages import PAGES
from babelqueue.web.requests import Fields, HttpError, Request, link, link_with

_NOTICE_COOKIE = "babelqueue_notice"
_READS = ("GET", "HEAD")


class Site:
    def __init__(
        self,
        app: Callable[[], BabelQueue],
        *,
        queues: Sequence[str] = (),
        hide_payloads: bool = False,
        limits: Limits | None = None,
    ) -> None:
        if isinstance(queues, str):
            raise ConfigurationError(f"queues must be a list of names, such as [{queues!r}]")
        self._app = app
        self._options = tuple(map(check_queue_name, queues)), hide_payloads, limits or Limits()
        self._cache = Cache()
        self._operations = Operations(app)

    def respond(self, request: Request, access: Access | None) -> Response:
        # These hold no data, and the page that refuses a request needs them too.
        if request.method in _READS and (static := rendering.static_file(request.path)):
            return static
        if access is None:
            error = HttpError(403, "You do not have access to this dashboard")
            return self.refuse(request, error)
        context = Context(
            request, access, self._app(), self._cache, self._operations, *self._options
        )
        try:
            return self._read(context) if request.method in _READS else self._write(context)
        except HttpError as error:
            view = _error_view(error)
        except TransportError as error:
            refresh_ms = REFRESH_MS if request.method in _READS else None
            view = View("down.html", {"error": error}, refresh_ms, is_working=True, status=503)
        except BabelQueueError as error:
            status = 400 if isinstance(error, ConfigurationError) else 500
            view = _error_view(HttpError(status, "That did not work", str(error)))
            view.refresh_ms = REFRESH_MS if status == 500 and request.method in _READS else None
        return self._render(context, view)

    def refuse(self, request: Request, error: HttpError) -> Response:
        """A page that says nothing about the app."""
        return rendering.render(request, _error_view(error))

    def _read(self, context: Context) -> Response:
        path = context.request.path
        if path in actions.ACTIONS or path == "confirm":
            raise HttpError(405, "An action cannot be opened as a page", "Nothing was changed.")
        if path not in PAGES:
            raise HttpError(404, "There is no such page")
        return self._render(context, PAGES[path](context))

    def _write(self, context: Context) -> Response:
        request, path = context.request, context.request.path
        if request.method != "POST":
            raise HttpError(405, "That method is not allowed")
        if not _may_post(context, path):
            raise HttpError(403, "Your access is read-only", "Nothing was changed.")
        security.check_csrf(request)
        if path in PAGES:
            actions.audit(context.access.user, "look", f"looked at {_address_of(request)}")
            context.has_asked_to_look = True
            view = PAGES[path](context)
            view.refresh_ms = None
            return self._render(context, view)
        if path == "confirm":
            id = request.fields.require("id")
            return _redirect(request, id, actions.confirm(context, id))
        if path not in actions.ACTIONS:
            raise HttpError(404, "There is no such action")
        operation = actions.begin(context, path, _own_page(request.fields.get("back")))
        return _redirect(request, operation.id, operation)

    def _render(self, context: Context, view: View) -> Response:
        request = context.request
        csrf = security.csrf_token_for(request)
        is_refresh = "x-refresh" in request.headers
        notice = "" if is_refresh else unquote(request.cookies.get(_NOTICE_COOKIE, ""))
        response = rendering.render(
            request,
            view,
            context=context,
            csrf=csrf,
            notice=notice,
            here=_address_of(request),
            may_act=_may_post(context, "confirm"),
            may_look=_may_post(context, ""),
        )
        if request.path in PAGES and csrf != request.cookies.get(security.CSRF_COOKIE):
            security.set_cookie(response, request, security.CSRF_COOKIE, csrf)
        if notice:
            security.set_cookie(response, request, _NOTICE_COOKIE, "")
        return response


def _may_post(context: Context, path: str) -> bool:
    """A post to a page asks for a look. Read-only access allows one that changes nothing."""
    is_harmless = path in PAGES and cost_of_looking(context.app, "ready") in (Cost.FREE, Cost.SLOW)
    return is_harmless or not context.access.read_only


def _redirect(request: Request, id: str, operation: Operation | None) -> Response:
    if not operation or operation.state != "done":
        return RedirectResponse(link("operation", id=id), 303, security.HEADERS)
    response = RedirectResponse(operation.back, 303, security.HEADERS)
    security.set_cookie(response, request, _NOTICE_COOKIE, quote(operation.message[:250]))
    return response


def _address_of(request: Request) -> str:
    try:
        return _own_page(f"./{request.path}?{request.query_string}")
    except HttpError:
        return link("")


def _own_page(address: str) -> str:
    """The address, built anew if it is one of the dashboard's pages, or else the overview's."""
    page, _, query = address.removeprefix("./").partition("?")
    return link_with(page, Fields(query).pairs) if page in PAGES else link("")


def _error_view(error: HttpError) -> View:
    return View("error.html", {"error": error}, refresh_ms=None, status=error.status)
