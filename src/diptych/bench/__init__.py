"""Benchmarks of speed, memory and quality, run through the `Engine` that users run. See docs/performance.md."""
