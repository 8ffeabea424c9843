"""`python -m chaos`."""

import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from contextlib import closing
from functools import partial
from itertools import product
from pathlib import Path

import click

from chaos.clusters.setups import CLUSTER_SETUPS
from chaos.jobs.setups import JOB_SETUPS
from chaos.report import COLUMNS, Result, lines_of, table_of
from chaos.run import Verdict, under_faults
from chaos.scheduler import Task, side_by_side
from chaos.setups import LONG_LEASE, SETUPS
from chaos.soak import soak

ALL_SETUPS = SETUPS | CLUSTER_SETUPS | JOB_SETUPS
LEASE = 3
"""Short, so that faults outlast it."""


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(ALL_SETUPS)))
@click.option(
    "--messages",
    type=click.IntRange(1),
    help="[default: 100,000; 30,000 on a cluster; 10,000 on SQS; 3,000 tasks for jobs]",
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
    "--slots",
    type=click.IntRange(1),
    default=2 * (os.cpu_count() or 1),
    help="How much runs side by side. A run takes one slot, or more if it is heavy or needs a "
    "quiet machine. With 1, each runs alone.  [default: two for each core]",
)
@click.option(
    "--soak",
    "soak_seconds",
    type=click.IntRange(10),
    metavar="SECONDS",
    help="Instead, watch workers' memory, threads and descriptors, and tables, for this long.",
)
def main(names, messages, fault_counts, seed, slots, soak_seconds):
    """Check that no message is lost or altered under faults, on the named setups or on all."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    if soak_seconds and set(names) - SETUPS.keys():
        raise click.UsageError(f"--soak runs only on {', '.join(SETUPS)}")
    names = dict.fromkeys(names or (SETUPS if soak_seconds else ALL_SETUPS))
    runs = list(product(names, [0] if soak_seconds else sorted(set(fault_counts))))
    order = sorted(runs, key=lambda run: _size(*run), reverse=True)
    tasks = [
        Task(ALL_SETUPS[name].slots, partial(_run, name, faults, messages, seed, soak_seconds))
        for name, faults in order
    ]
    results, start = {}, time.monotonic()
    with closing(side_by_side(tasks, slots)) as ended:
        for at, verdict in ended:
            name, faults = order[at]
            verdict = verdict or Verdict({}, ["its process died"])
            result = results[name, faults] = Result(ALL_SETUPS[name].title, faults, verdict)
            minutes = (time.monotonic() - start) / 60
            click.echo(f"[{len(results)} of {len(runs)}, {minutes:.1f} min] {lines_of(result)}")
    in_order = [results[run] for run in runs]
    soaked = dict.fromkeys(name for result in in_order for name in result.verdict.figures)
    click.echo(f"\n{table_of(in_order, soaked if soak_seconds else COLUMNS)}")
    sys.exit(any(result.verdict.problems for result in in_order))


def _size(name, faults):
    """The widest and longest runs go first, so that none is left to run by itself at the end."""
    return ALL_SETUPS[name].slots, faults, name in CLUSTER_SETUPS


def _run(name, faults, messages, seed, soak_seconds):
    directory = Path(tempfile.mkdtemp(prefix=f"chaos-{name}-"))
    setup = ALL_SETUPS[name](directory, LEASE if faults or soak_seconds else LONG_LEASE)
    click.echo(f"Starting {name} with {faults} faults, in {directory}")
    try:
        if soak_seconds:
            verdict = soak(setup, soak_seconds)
        else:
            verdict = under_faults(setup, messages or setup.messages, faults, seed)
    except Exception:  # The other setups can still run.
        verdict = Verdict({}, [f"the run broke off: {traceback.format_exc()}"])
    if verdict.problems:
        verdict.problems.append(f"The ledger, the logs and the faults are in {directory}")
    else:
        shutil.rmtree(directory)
    return verdict


main()
