"""The options of a loss that are not arrays."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from .. import arguments

Reduction = Literal["none", "mean", "sum"]
OnInvalid = Literal["nan", "ignore"]


@dataclass(frozen=True)
class Options:
    """The keyword arguments of a loss that are not arrays, as one frozen value.

    Creating it checks them, and turns each number into Python's own int or float. The docstring of
    `cross_entropy` says what each one means.
    """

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
        largest = arguments.LARGEST
        # A frozen dataclass refuses assignments, so the checked values go straight into its dict.
        fields: dict[str, Any] = vars(self)
        fields["label_smoothing"] = arguments.number("label_smoothing", self.label_smoothing, 0, 1)
        if self.ignore_index is not None:
            fields["ignore_index"] = arguments.integer("ignore_index", self.ignore_index)
        fields["logit_scale"] = arguments.number("logit_scale", self.logit_scale, -largest, largest)
        fields["softcap"] = arguments.softcap(self.softcap)
        fields["z_loss"] = arguments.number("z_loss", self.z_loss, 0, largest)
        if self.max_rows is not None:
            fields["max_rows"] = arguments.integer("max_rows", self.max_rows, 0)
