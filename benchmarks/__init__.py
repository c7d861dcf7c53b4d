"""Benchmarks, which `./test -s benchmarks` runs. docs/performance.md describes their method and results."""
