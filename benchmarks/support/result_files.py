"""Loads the files in benchmarks/results, as `harness.Results` wrote them."""

import json
from typing import Any

from .. import ROOT

# A result is one measurement: its labels, such as "method", and its figures, such as "ms".
Result = dict[str, Any]


def load_file(name: str) -> dict[str, Any]:
    """Return the "command", "device", "versions" and "results" in `name`.json."""
    return json.loads((ROOT / "benchmarks" / "results" / f"{name}.json").read_text())


def load_results(*names: str) -> list[Result]:
    return [result for name in names for result in load_file(name)["results"]]
