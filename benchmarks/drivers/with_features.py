"""This SDK with tracing on, and inside Django."""

from typing import Any

from benchmarks.drivers.sdks import Ours


class TracedWithoutSdk(Ours):
    def make_app(self) -> Any:
        from babelqueue import otel

        app = super().make_app()
        otel.instrument(app, **self.providers())
        return app

    def providers(self) -> dict[str, Any]:
        return {}


class TracedWithSdk(TracedWithoutSdk):
    """Every span is sampled and every metric is aggregated. Nothing is exported."""

    def providers(self) -> dict[str, Any]:
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader
        from opentelemetry.sdk.trace import TracerProvider

        meters = MeterProvider([InMemoryMetricReader()])
        return {"tracer_provider": TracerProvider(), "meter_provider": meters}


class InDjango(Ours):
    """With an open SQLite connection, so that Django's connection upkeep is measured too."""

    def make_app(self) -> Any:
        import django
        from django.conf import settings
        from django.db import connection

        from babelqueue.django import get_app

        settings.configure(
            INSTALLED_APPS=["babelqueue.django"],
            DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
            BABELQUEUE={"broker_url": self.url, "queue": self.queue},
        )
        django.setup()
        connection.ensure_connection()
        return get_app()
