"""Renders a view with Jinja2, and serves the static files."""

import hashlib
import time
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.responses import HTMLResponse, Response

from babelqueue import __version__
from babelqueue.admin import text
from babelqueue.web import formatting
from babelqueue.web.context import View
from babelqueue.web.requests import Request, link
from babelqueue.web.security import HEADERS

_TYPES = {
    "static/dashboard.css": "text/css",
    "static/dashboard.js": "text/javascript",
    "static/icon.svg": "image/svg+xml",
}
_STATIC = {path: files(__package__).joinpath(path).read_bytes() for path in _TYPES}
_DIGEST = hashlib.sha256(b"".join(_STATIC.values())).hexdigest()[:12]

_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(link=link, now=time.time, version=__version__, digest=_DIGEST)
_templates.filters.update(
    brief=text.brief_duration,
    bytes=formatting.bytes_text,
    clip=text.clipped,
    commas="{:,}".format,
    duration=text.duration,
    header_value=formatting.header_value,
    moment=formatting.moment,
    period=text.period,
    plural=text.plural,
    relative=formatting.relative,
    without_passwords=formatting.without_passwords,
)


def render(request: Request, view: View, **common: Any) -> Response:
    values = {"context": None, "notice": "", "view": view, "page": request.path}
    root = "../" * request.path.count("/") or "./"
    html = _templates.get_template(view.template).render(values | common | view.values, root=root)
    # Once for the whole page, so that no field can be missed.
    return HTMLResponse(formatting.visible(html), view.status, HEADERS)


def static_file(path: str) -> Response | None:
    if path not in _STATIC:
        return None
    headers = HEADERS | {"cache-control": "private, max-age=86400"}
    return Response(_STATIC[path], headers=headers, media_type=_TYPES[path])
