"""Steady work for a long time, to see whether workers or tables grow. It reads Linux's /proc."""

import time
from pathlib import Path
from statistics import median

from chaos.messages import always_fails
from chaos.run import Run

MESSAGES_A_SECOND = 500
SAMPLES = 100
SAMPLES_BETWEEN_CUTS = 5
TOLERANCES = {"KiB": 2_048, "threads": 0, "descriptors": 0}
TABLE_TOLERANCE = 1.5
"""Tables that never reuse their space end at 2.5 times their early size."""
DEAD_LETTER_KIB = 3
"""What one takes, with its traceback. Dead letters are meant to stay."""


def soak(setup, seconds):
    with Run(setup, seconds * MESSAGES_A_SECOND) as run:
        run.start()
        setup.prepare_soak(seconds)
        sizes = []
        samples = {worker.name: [] for worker in run.workers}
        start = time.monotonic()
        for taken in range(1, SAMPLES + 1):
            while (elapsed := time.monotonic() - start) < seconds * taken / SAMPLES:
                run.allow_publishing(elapsed * MESSAGES_A_SECOND)
                time.sleep(0.05)
            for worker in run.workers:
                samples[worker.name].append(_sample(worker.child.pid))
            if (size := setup.stored_kib()) is not None:
                sizes.append(size)
            if setup.proxy and taken % SAMPLES_BETWEEN_CUTS == 0:
                run.faults.cut(0)  # Reconnecting is where threads and descriptors leak.
        verdict = run.finish()
    findings = [growth(name, series) for name, series in samples.items()]
    if sizes:
        findings.append(table_growth(sizes, sum(map(always_fails, range(run.messages)))))
    for figures, problems in findings:
        verdict.figures |= figures
        verdict.problems += problems
    return verdict


def growth(name, samples):
    """Compares the last fifth of the samples with the second. The first is for warming up."""
    fifth, figures, problems = len(samples) // 5, {}, []
    for unit, tolerance in TOLERANCES.items():
        series = [sample[unit] for sample in samples]
        early, late = round(median(series[fifth : 2 * fifth])), round(median(series[-fifth:]))
        figures |= {f"{name} {unit} early": early, f"{name} {unit} late": late}
        if late > early + tolerance:
            problems.append(f"{name} grew from {early:,} to {late:,} {unit}")
    return figures, problems


def table_growth(sizes, dead_letters):
    """As `growth`, but by each fifth's peak, since tables swell between two vacuums."""
    fifth = len(sizes) // 5
    early, late = max(sizes[fifth : 2 * fifth]), max(sizes[-fifth:])
    allowed = early * TABLE_TOLERANCE + dead_letters * 3 / 5 * DEAD_LETTER_KIB
    problems = [f"the tables grew from {early:,} to {late:,} KiB"] if late > allowed else []
    return {"tables KiB early": early, "tables KiB late": late}, problems


def _sample(pid):
    process = Path("/proc", str(pid))
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    return {
        "KiB": int(status["VmRSS"].split()[0]),
        "threads": int(status["Threads"]),
        "descriptors": len(list((process / "fd").iterdir())),
    }
