"""`python -m chaos`."""

import shutil
import signal
import sys
import tempfile
import traceback
from itertools import product
from pathlib import Path

import click

from chaos.jobs.run import JobsRun
from chaos.jobs.setups import JOB_SETUPS
from chaos.run import Run, Verdict, under_faults
from chaos.setups import LONG_LEASE, SETUPS
from chaos.soak import soak

LEASE = 3
"""Short, so that faults outlast it."""


@click.command()
@click.argument("brokers", nargs=-1, type=click.Choice([*SETUPS, *JOB_SETUPS]))
@click.option(
    "--messages",
    type=click.IntRange(1),
    help="[default: 100,000; 10,000 on SQS; 3,000 tasks for jobs]",
)
@click.option(
    "--faults",
    "fault_counts",
    type=click.IntRange(0),
    multiple=True,
    default=[0, 50],
    show_default=True,
    help="How many to inject. Each setup runs once for each count.",
)
@click.option("--seed", type=int, default=1, show_default=True, help="Chooses the faults.")
@click.option(
    "--soak",
    "soak_seconds",
    type=click.IntRange(10),
    metavar="SECONDS",
    help="Instead, watch workers' memory, threads and descriptors, and tables, for this long.",
)
def main(brokers, messages, fault_counts, seed, soak_seconds):
    """Check that no message is lost or altered under faults, on each broker or on all."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    if soak_seconds and JOB_SETUPS.keys() & set(brokers):
        raise click.UsageError("--soak runs only plain messages")
    setups, results = SETUPS if soak_seconds else SETUPS | JOB_SETUPS, {Run: [], JobsRun: []}
    for name, faults in product(brokers or setups, [0] if soak_seconds else fault_counts):
        lease = LEASE if faults or soak_seconds else LONG_LEASE
        run_class = JobsRun if name in JOB_SETUPS else Run
        setup = setups[name](Path(tempfile.mkdtemp(prefix=f"chaos-{name}-")), lease)
        try:
            if soak_seconds:
                verdict = soak(setup, soak_seconds)
            else:
                verdict = under_faults(setup, messages or setup.messages, faults, seed, run_class)
        except Exception:  # The other setups can still run.
            verdict = Verdict({}, [f"the run broke off: {traceback.format_exc()}"])
        _report(setup, verdict)
        results[run_class].append((setup.title, verdict))
        if not verdict.problems:
            shutil.rmtree(setup.directory)
    for each in filter(None, results.values()):
        click.echo(f"\n{_table(each)}")
    sys.exit(any(verdict.problems for each in results.values() for _, verdict in each))


def _report(setup, verdict):
    figures = ", ".join(f"{name} {value:,}" for name, value in verdict.figures.items())
    click.echo(f"{setup.title}: {'FAILED' if verdict.problems else 'passed'} ({figures})")
    for problem in verdict.problems:
        click.echo(f"  {problem}")
    if verdict.problems:
        click.echo(f"  The ledger, the logs and the faults are in {setup.directory}")


def _table(results):
    """In Markdown."""
    fullest = max((verdict.figures for _, verdict in results), key=len)
    names = [name[0].upper() + name[1:] for name in fullest]
    lines = [f"| Setup | {' | '.join(names)} |", "|---|" + "--:|" * len(names)]
    for title, verdict in results:
        figures = " | ".join(f"{value:,}" for value in verdict.figures.values())
        lines.append(f"| {title}{' (FAILED)' if verdict.problems else ''} | {figures} |")
    return "\n".join(lines)


main()
