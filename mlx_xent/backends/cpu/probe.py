"""Imports the compiled extension, and tests a new one.

`build.py` runs this file as a script, so that a binary that crashes takes down no other process.
"""

import importlib.util
import math
import sys
from pathlib import Path
from types import ModuleType

import mlx.core as mx

MODULE = "_xent_cpu"
WRONG_NANOBIND = 42  # The script's exit status if nanobind does not match MLX's.


def import_binary(path: Path) -> ModuleType:
    """Import the extension from this file, whose name is a checksum and not the module's."""
    spec = importlib.util.spec_from_file_location(MODULE, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def main(path: Path) -> None:
    """Exit with an error unless the binary computes one row's gradient correctly."""
    mx.set_default_device(mx.Device(mx.cpu))
    extension = import_binary(path)
    logits = mx.array([0.0, math.log(3)])  # The softmax is [0.25, 0.75].
    inputs = {"labels": mx.array(0)}
    names = ["max", "log_sum", "score"]
    try:
        statistics = extension.apply("statistics", logits, inputs, names)
    except TypeError:
        # A nanobind with other internals does not recognise MLX's arrays.
        sys.exit(WRONG_NANOBIND)
    inputs.update(zip(names, statistics, strict=True))
    inputs["nll"] = mx.array(1.0)
    (gradient,) = extension.apply("gradient", logits, inputs, ["gradient"])
    if not mx.allclose(gradient, mx.array([-0.75, 0.75])):
        sys.exit(f"wrong gradient: {gradient}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
