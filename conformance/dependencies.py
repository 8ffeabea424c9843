"""The packages that the runner needs. This module itself imports none of them."""

from importlib.util import find_spec

PACKAGES = {
    "babelqueue": "babelqueue",
    "boto3": "boto3",
    "click": "click",
    "confluent_kafka": "confluent-kafka",
    "jsonschema": "jsonschema",
    "jsonschema_rs": "jsonschema-rs",
    "msgspec": "msgspec",
    "opentelemetry.sdk": "opentelemetry-sdk",
    "pika": "pika",
    "redis": "redis",
}
"""The name that pip knows each module by."""


def missing_packages() -> list[str]:
    return [package for module, package in PACKAGES.items() if not _is_installed(module)]


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # Its parent package is missing.
        return False
