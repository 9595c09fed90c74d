"""Runs a command of manyfit, and then prints what the driver's own process has cost."""

import json
import resource
import sys
import time

from pipeline.cli import main

try:
    main()
finally:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps({"cpu_seconds": time.process_time(), "peak_memory": peak}))
