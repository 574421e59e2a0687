"""The suites of `scripts/benchmark.py`. Each has `run(bench)`."""
