"""`manage.py babelqueue`: every command of `babelqueue`, with the project's settings."""

from argparse import REMAINDER, ArgumentParser
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from babelqueue.cli import main
from babelqueue.cli.project import Project
from babelqueue.core.init_process import own_command, restart_under_an_init
from babelqueue.django.project import configured_options, get_app

_NAME = "manage.py babelqueue"


class Command(BaseCommand):
    help = "Run a babelqueue command, such as stats, on the project's broker. See --help."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("args", metavar="COMMAND", nargs=REMAINDER)

    def run_from_argv(self, argv: list[str]) -> None:
        applied = ArgumentParser(add_help=False, allow_abbrev=False)  # by Django, before this
        applied.add_argument("--settings")
        applied.add_argument("--pythonpath")
        _, words = applied.parse_known_args(argv[2:])
        if words[:1] in (["worker"], ["exec"]):
            restart_under_an_init()
        main(words, _NAME, obj=Project(get_app(), configured_options(), own_command()))

    def handle(self, *args: str, **options: Any) -> None:
        project = Project(get_app(), configured_options(), None)
        if project.app.is_isolated:
            raise CommandError(
                "the app is isolated for a test, and this command would use the real broker; "
                "call the app's own methods instead"
            )
        if status := main(args, _NAME, obj=project, standalone_mode=False):
            raise CommandError(f"the command ended with status {status}", returncode=status)
