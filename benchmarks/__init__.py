"""Each module is run with `python -m benchmarks.NAME`. They need Linux, and keep to loopback."""
