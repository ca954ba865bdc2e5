"""Measurements for docs/performance.md and docs/troubleshooting.md. Run each as `python -m benchmarks.NAME`."""
