"""Every command fails the same way: one line on stderr, and status 1, or 2 for misuse."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from babelqueue.cli.escaping import printable
from babelqueue.cli.module_shadowing import shadowing_error_for
from babelqueue.exceptions import (
    BabelQueueError,
    ConfigurationError,
    EnvelopeKeyError,
    InvalidPayloadError,
)

FAILURE = 1
MISUSE = 2

# click quotes a misplaced argument, and that is often the URL.
_CREDENTIALS = re.compile(
    r"(?<=://)\S+(?=@)"
    r"|(?:(?<=password=)|(?<=passphrase=)|(?<=secret=)|(?<=token=)|(?<=pem=)|(?<=config=))[^&\s]+"
    r"|(?<=ssl_options=)[^&]*password[^&]*",
    re.IGNORECASE,
)


class OneLineErrors(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _reported():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _reported(), _explaining_shadowed_modules():
            return super().invoke(ctx)


def one_line(message: str) -> str:
    """Safe to show: no passwords and no control characters."""
    return printable(_CREDENTIALS.sub("***", message))


@contextmanager
def with_remedy(kind: type[BabelQueueError], remedy: str) -> Iterator[None]:
    """Add advice about flags to an error from `admin`, which does not know of them."""
    try:
        yield
    except kind as error:
        raise type(error)(f"{error}; {remedy}") from None


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.UsageError as error:
        hint = f" (see '{error.ctx.command_path} --help')" if error.ctx else ""
        raise _exit(MISUSE, error.format_message().removesuffix(".") + hint) from None
    except (ConfigurationError, EnvelopeKeyError, InvalidPayloadError) as error:
        raise _exit(MISUSE, str(error)) from None
    except (BabelQueueError, click.ClickException) as error:
        raise _exit(FAILURE, str(error)) from None
    except BrokenPipeError:
        raise  # as in `| head`, which click ends quietly
    except OSError as error:
        raise _exit(FAILURE, str(error)) from None


@contextmanager
def _explaining_shadowed_modules() -> Iterator[None]:
    """Around the whole command, because libraries import some modules only when first used."""
    try:
        yield
    except Exception as error:
        if clash := shadowing_error_for(error):
            raise clash from None
        raise


def _exit(status: int, message: str) -> click.exceptions.Exit:
    click.echo(f"Error: {one_line(message)}", err=True)
    return click.exceptions.Exit(status)
