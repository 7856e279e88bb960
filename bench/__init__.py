"""The benchmarks. Each runs by itself and prints its table: see docs/contributing.md."""
