"""What the benchmarks share: shapes, peers, the emulated link, timing, and result files."""
