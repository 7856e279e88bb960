"""The benchmarks. docs/performance.md says how to run them."""

import time

STARTED = time.monotonic()  # before torch is imported, which a run's time budget has to pay for too
