"""A WSGI app that publishes the number in each request's path, for gunicorn to serve."""

import json
import os

from babelqueue import BabelQueue

URN = "urn:test:job"

app = BabelQueue(**json.loads(os.environ["APP_SETTINGS"]))
if os.environ["PUBLISH_AT_IMPORT"]:
    app.publish(URN, {"n": -1})


def application(environ, start_response):
    app.publish(URN, {"n": int(environ["PATH_INFO"][1:])})
    start_response("204 No Content", [])
    return []
