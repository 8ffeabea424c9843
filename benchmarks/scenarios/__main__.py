"""Runs the scenario that its one JSON argument describes, and prints the figures as JSON."""

import json
import sys
from pkgutil import resolve_name

from benchmarks.scenarios.workload import Workload

spec = json.loads(sys.argv[1])
driver = resolve_name(spec["driver"])(spec["url"], spec["queue"])
work = Workload(driver, spec["count"], spec["size"])
resolve_name(spec["scenario"])(work, **spec["options"])
print(json.dumps(work.figures))
