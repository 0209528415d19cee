"""A stand-in for `--wandb` that writes to a file. Trainers print only 3 or 4 decimals."""

import json
from types import SimpleNamespace
from typing import Any


def init(**_: Any) -> SimpleNamespace:
    return SimpleNamespace(log=log, finish=lambda: None)


def log(report: dict[str, Any], step: int) -> None:
    with open("reports.jsonl", "a") as file:
        print(json.dumps(report), file=file)
