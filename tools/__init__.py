"""Running every benchmark within a time budget, and writing the results into the manual."""

import time

STARTED = time.monotonic()  # before torch is imported, which a run's time budget has to pay for too
