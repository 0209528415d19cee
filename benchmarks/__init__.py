"""The measurements behind the docs' figures. Run each module from the repository's root.

- Each module directly in this folder measures something: `python -m benchmarks.heads --help`. It
  prints its results, and writes them as JSON if it is given `--out FILE`.
- `results/` keeps those files. Each records the command and the device that gave it.
- `tables/` and `chart/` measure nothing. `python -m benchmarks.tables` rewrites the docs' tables
  from `results/`, and `python -m benchmarks.chart` redraws docs/chart.png.
- `support/` has the helpers that these share. The tests use some of them too.

To add a benchmark, write a module here that records into a `support.harness.Results`, save its
output in `results/`, give it an entry in `tables.TABLES`, and put that entry's markers in a page.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]  # of the repository
