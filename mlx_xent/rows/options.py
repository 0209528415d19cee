"""The options of a loss that are not arrays."""

from dataclasses import dataclass
from typing import Literal, get_args

from .. import arguments

Reduction = Literal["none", "mean", "sum"]
OnInvalid = Literal["nan", "ignore"]


@dataclass(frozen=True)
class Options:
    """Checked when they are made. `cross_entropy` says what each one means."""

    label_smoothing: float = 0.0
    reduction: Reduction = "none"
    ignore_index: int | None = -100
    logit_scale: float = 1.0
    softcap: float | None = None
    z_loss: float = 0.0
    on_invalid: OnInvalid = "nan"
    max_rows: int | None = None

    def __post_init__(self) -> None:
        arguments.choice("reduction", self.reduction, get_args(Reduction))
        arguments.choice("on_invalid", self.on_invalid, get_args(OnInvalid))
        largest, index, rows = arguments.LARGEST, self.ignore_index, self.max_rows
        vars(self).update(  # as Python's own numbers
            label_smoothing=arguments.number("label_smoothing", self.label_smoothing, 0, 1),
            ignore_index=None if index is None else arguments.integer("ignore_index", index),
            logit_scale=arguments.number("logit_scale", self.logit_scale, -largest, largest),
            softcap=arguments.softcap(self.softcap),
            z_loss=arguments.number("z_loss", self.z_loss, 0, largest),
            max_rows=None if rows is None else arguments.integer("max_rows", rows, 0),
        )
