"""Steady work for a long time, to see whether a worker grows. It reads Linux's /proc."""

import time
from pathlib import Path
from statistics import median

from chaos.run import Run

MESSAGES_A_SECOND = 500
SAMPLES = 100
SAMPLES_BETWEEN_CUTS = 5
TOLERANCES = {"KiB": 2_048, "threads": 0, "descriptors": 0}


def soak(setup, seconds):
    with Run(setup, seconds * MESSAGES_A_SECOND) as run:
        run.start()
        samples = {worker.name: [] for worker in run.workers}
        start = time.monotonic()
        for taken in range(1, SAMPLES + 1):
            while (elapsed := time.monotonic() - start) < seconds * taken / SAMPLES:
                run.allow_publishing(elapsed * MESSAGES_A_SECOND)
                time.sleep(0.05)
            for worker in run.workers:
                samples[worker.name].append(_sample(worker.child.pid))
            if setup.proxy and taken % SAMPLES_BETWEEN_CUTS == 0:
                run.faults.cut(0)  # Reconnecting is where threads and descriptors leak.
        verdict = run.finish()
    for name, series in samples.items():
        figures, problems = growth(name, series)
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


def _sample(pid):
    process = Path("/proc", str(pid))
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    return {
        "KiB": int(status["VmRSS"].split()[0]),
        "threads": int(status["Threads"]),
        "descriptors": len(list((process / "fd").iterdir())),
    }
