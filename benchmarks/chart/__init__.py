"""The chart in the README. `python -m benchmarks.chart` redraws it."""
