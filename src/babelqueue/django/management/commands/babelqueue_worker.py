"""`manage.py babelqueue_worker`."""

from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from babelqueue.core.init_process import restart_under_an_init
from babelqueue.django import get_app
from babelqueue.exceptions import BabelQueueError


class Command(BaseCommand):
    help = "Run the project's BabelQueue handlers until stopped."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "--queue",
            action="append",
            metavar="NAME",
            help="A queue to consume; repeat for several. Default: the one in BABELQUEUE.",
        )
        parser.add_argument(
            "--concurrency", type=int, metavar="N", help="How many handlers run at once."
        )
        parser.add_argument("--burst", action="store_true", help="Stop when the queues are empty.")
        parser.add_argument(
            "--max-messages",
            type=int,
            metavar="N",
            help="Stop after N messages, or when the queues are empty.",
        )
        parser.add_argument(
            "--timeout",
            type=float,
            default=1.0,
            metavar="SECONDS",
            help="How long a queue must be silent to count as empty. Default: 1.",
        )

    def run_from_argv(self, argv: list[str]) -> None:
        # Not in `handle`, because `call_command` must not restart the program that calls it.
        restart_under_an_init()
        super().run_from_argv(argv)

    def handle(self, *args: Any, **options: Any) -> None:
        limits = {key: options[key] for key in ("concurrency", "burst", "max_messages", "timeout")}
        try:
            count = get_app().run(options["queue"], **limits)
        except BabelQueueError as error:
            raise CommandError(str(error)) from error
        self.stdout.write(f"Processed {count} message(s).")
