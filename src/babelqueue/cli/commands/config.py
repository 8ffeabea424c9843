"""`babelqueue config`."""

import click
from click.core import ParameterSource

from babelqueue.cli import config_file, options, output
from babelqueue.cli.errors import one_line

_URLS = ("url", "state_url")
_settings = options.together(
    options.url_option, options.queue_option, options.dead_letter_queue_option, options.state_option
)


@click.group()
def config() -> None:
    """Keep your broker and queue in a private file.

    A flag beats the environment, which beats the file.

    \b
    Example:
      babelqueue config init --url redis://localhost:6379/0 --queue orders
    """


@config.command()
@click.option("--url", metavar="URL", default=config_file.DEFAULTS["url"], show_default=True)
@click.option("--queue", metavar="NAME", help="The queue that commands use by default.")
@click.option("--dead-letter-queue", metavar="NAME", help="If the app names its own.")
@click.option("--state", "state_url", metavar="URL", help="If the app names a state store.")
@click.option("--force", is_flag=True, help="Replace a file that exists.")
@options.json_option
def init(force: bool, as_json: bool, **given: str | None) -> None:
    """Create the file.

    \b
    Example:
      babelqueue config init --url redis://localhost:6379/0 --queue orders
    """
    if config_file.location().exists() and not force:
        raise click.ClickException(
            f"{config_file.location()} exists; use 'babelqueue config set', or give --force"
        )
    _save({key: value for key, value in given.items() if value is not None}, as_json)


@config.command("set")
@click.argument("key", type=click.Choice(list(config_file.DEFAULTS)))
@click.argument("value", required=False)
@options.json_option
def set_(key: str, value: str | None, as_json: bool) -> None:
    """Change one setting. An empty VALUE removes it.

    With no VALUE it asks, which keeps a password out of your shell's history.

    \b
    Example:
      babelqueue config set queue orders
    """
    if value is None:
        value = click.prompt(key, hide_input=True, err=True)
    settings = config_file.load() | {key: value}
    _save({name: text for name, text in settings.items() if text}, as_json)


@config.command()
@_settings
@options.json_option
@click.pass_context
def show(context: click.Context, /, as_json: bool, **values: str | None) -> None:
    """Show the settings in force and where each comes from, without passwords.

    \b
    Example:
      babelqueue config show
    """
    saved = config_file.load()
    sources = {ParameterSource.COMMANDLINE: "flag", ParameterSource.ENVIRONMENT: "environment"}
    settings = {}
    for key in config_file.DEFAULTS:
        name = key.removesuffix("_url")
        value, source = values[name], context.get_parameter_source(name) or ParameterSource.DEFAULT
        settings[key] = {
            "value": one_line("%20".join(value.split())) if key in _URLS and value else value,
            "source": sources.get(source, "file" if key in saved else "default"),
        }
    if as_json:
        output.show_json(settings)
    else:
        rows = [(key, it["value"], it["source"]) for key, it in settings.items()]
        output.draw(output.table(["Setting", "Value", "From"], rows, folding=["Value"]))


@config.command()
@options.json_option
def path(as_json: bool) -> None:
    """Print where the file is. $BABELQUEUE_CONFIG moves it.

    \b
    Example:
      babelqueue config path
    """
    location = str(config_file.location())
    output.report(as_json, {"path": location}, location)


def _save(settings: dict[str, str], as_json: bool) -> None:
    from babelqueue.core.urls import clean_url
    from babelqueue.core.validation import check_queue_name
    from babelqueue.state.registry import store_for
    from babelqueue.transports.registry import transport_for

    settings |= {key: clean_url(settings[key]) for key in _URLS if key in settings}
    for key, value in settings.items():
        if not value.isprintable():
            raise click.UsageError(f"{key} must be printable text")
        if key == "url":
            transport_for(value)
        elif key == "state_url":
            store_for(value)
        else:
            check_queue_name(value)
    config_file.save(settings)
    location = str(config_file.location())
    output.report(as_json, {"path": location}, f"Wrote {location}")
