"""Measures the limiter's time and memory overhead. Run `python -m benchmarks --help`."""
