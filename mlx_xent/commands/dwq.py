"""Run mlx_lm.dwq, with its flags and target folders, without storing either model's logits."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn

from .. import lm
from ..compat.autodiff import Arrays, Named
from ..divergences import kl_div
from ..logits.array import Logits, whole_recipe
from ..logits.reading import default_chunk_bytes, map_rows
from ..loop.chunks import RowFunction
from ..statistics import take, top_k
from . import upstream

TOP_K = 1024  # the classes that a file of targets holds for each token


def run(flags: list[str]) -> int:
    with ExitStack() as stack:
        with suppress(ImportError, AttributeError):  # `upstream.run` says what is missing
            module = importlib.import_module("mlx_lm.quant.dwq")
            checked = partial(_quantize_student, module.quantize_model)
            stack.enter_context(patch.object(module, "quantize_model", checked))
        return upstream.run("dwq", flags, replacements)


def _quantize_student(theirs: Any, model: nn.Module, config: Any, *args: Any, **asked: Any) -> Any:
    """mlx-lm leaves a quantized layer as it is, whatever the flags say."""
    own = getattr(model, "quant_predicate", None) or (lambda *_: True)  # a router sets its bits
    found = [(path, m) for path, m in model.named_modules() if "scales" in m and hasattr(m, "bits")]
    layers = [m for path, m in found if not isinstance(own(path, m), dict)]
    affine = [m for m in layers if getattr(m, "mode", "affine") == "affine"]  # others fix the group
    for name, among in ("bits", layers), ("group_size", affine):
        has = sorted({getattr(m, name) for m in among})
        if has and name in asked and has != [asked[name]]:
            flag, values = "--" + name.replace("_", "-"), " and ".join(map(str, has))
            message = (
                f"--model is already quantized with {flag} {values}, so it cannot give a "
                f"student with {flag} {asked[name]}. Pass an unquantized --model, or keep this one "
                "as the teacher and name the student with --quantized-model."
            )
            sys.exit(upstream.stop(message))
    return theirs(model, config, *args, **asked)


def replacements(module: ModuleType) -> dict[str, Any]:
    """mlx-lm's loop stays. Its models give a `Logits`, and its loss gets to know the mask."""
    their_quantize, their_batches = module.dwq_quantize, module.iterate_batches
    their_kl = module.kl_div_loss
    lengths: list[mx.array] = []  # those of the last batch

    def iterate_batches(*args: Any, **kwargs: Any) -> Iterator[tuple[mx.array, mx.array]]:
        for batch, spans in their_batches(*args, **kwargs):
            lengths[:] = [spans[:, 1:]]
            yield batch, spans

    def quantize(model: nn.Module, target_fn: Any, *args: Any, **kwargs: Any) -> None:
        # A live teacher is handed over only in here.
        for cell in getattr(target_fn, "__closure__", None) or ():
            with suppress(ValueError):  # an empty cell
                if isinstance(cell.cell_contents, nn.Module):
                    cell.cell_contents = _LogitFree(cell.cell_contents)
        is_known = True

        def targets(tokens: mx.array, index: int, split: str) -> Any:
            nonlocal is_known
            given = target_fn(tokens, index, split=split)
            if is_known and not isinstance(given, Logits | tuple):
                is_known = False
                upstream.fall_back("dwq", "mlx_lm.quant.dwq calls its teacher in another way")
            if not is_known:
                return given
            mask = mx.arange(tokens.shape[1]) < lengths[0] - 1  # the tokens that have a next one
            return _Targets.evaluated(given, mask, split == "train")

        their_quantize(_LogitFree(model), targets, *args, **kwargs)

    def kl(student: Logits, targets: Any) -> mx.array:
        return (_mean_kl if isinstance(targets, _Targets) else their_kl)(student, targets)

    return {
        "compute_dwq_targets": partial(_save_targets, module),
        "dwq_quantize": quantize,
        "iterate_batches": iterate_batches,
        "kl_div_loss": kl,
    }


class _LogitFree:
    """A model whose call gives a `Logits`."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return lm.logits(self._model, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


@dataclass(frozen=True)
class _Targets:
    """All that the loss needs of a batch. mlx-lm only reads its shape and scales it."""

    logits: Any  # a Logits (B, L, V), or (B, L, K) if it has some classes only
    classes: mx.array | None  # (B, L, K)
    mask: mx.array  # (B, L)
    n_tokens: int
    is_training: bool

    @staticmethod
    def evaluated(given: Any, mask: mx.array, is_training: bool) -> "_Targets":
        """The teacher's layers run now, so that they are done with before the student's start."""
        is_live = isinstance(given, Logits)
        logits, classes = (given, None) if is_live else (Logits(given[0], None), given[1])
        if logits.shape[:-1] != mask.shape:
            raise ValueError(
                f"--target-dir has targets shaped {logits.shape[:-1]} for a batch shaped "
                f"{mask.shape}. Give it the data, --num-samples, --batch-size, --max-seq-length "
                "and --seed that they were computed with, or name another folder."
            )
        mx.eval(logits.hidden, classes, n_tokens := mask.sum())
        return _Targets(logits, classes, mask, int(n_tokens), is_training)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.logits.shape

    def __rmul__(self, scale: float) -> "_Targets":
        return replace(self, logits=scale * self.logits)


def _mean_kl(student: Logits, targets: _Targets) -> mx.array:
    """The batch's mean, in place of each token's KL, which mlx-lm goes on to average.

    Only for a total can the forward pass take the gradient of the head's scales and biases. That
    saves projecting both models a second time.
    """
    student = student.replace(precompute="all" if targets.is_training else "none")
    teacher, mask, n_tokens = targets.logits, targets.mask, targets.n_tokens
    if targets.classes is None:
        return kl_div(student, teacher, mask=mask, reduction="mean", max_rows=n_tokens)

    def forward(chunks: Arrays, a: Named) -> Named:
        q = Logits(chunks[0], None, scale=student.scale, softcap=student.softcap)
        p = Logits(a["p"], None, scale=teacher.scale)
        return {"value": kl_div(take(q, a["classes"]), p, mask=a["mask"])}

    # The gradient of `take` holds as much as a teacher's chunk would.
    size = default_chunk_bytes(student.shape[-1] * student.itemsize, n_sides=2)
    student = student.replace(max_logit_bytes=student.max_logit_bytes or size)
    fn = RowFunction(forward, slopes=[2 * student.scale])
    rows = {"p": teacher.hidden, "classes": targets.classes, "mask": mask}
    sides = [whole_recipe("the student", student)]
    return map_rows(fn, sides, rows, counts=mask, max_rows=n_tokens, total=True)["value"] / n_tokens


def _save_targets(
    module: ModuleType,
    model: nn.Module,
    save_dir: Path,
    train_data: Any,
    valid_data: Any,
    batch_size: int,
    max_seq_length: int,
    seed: int,
) -> None:
    """A file for each batch, with the teacher's largest logits in its dtype, and their classes."""
    writes = mx.distributed.init().rank() == 0
    for split, data in ("valid", valid_data), ("train", train_data):
        label, total = f"Computing targets for {split}", len(data) // batch_size
        batches = module.iterate_batches(data, batch_size, max_seq_length, seed=seed)
        for index, (tokens, _) in enumerate(module.tqdm(batches, label, total, disable=not writes)):
            logits = lm.logits(model, tokens[:, :-1])
            # Every rank of a pipeline takes part. It waits on the CPU, since a GPU would time out.
            mx.eval(mx.stop_gradient(logits.hidden, stream=mx.cpu))
            if writes:
                values, classes = top_k(logits, TOP_K)
                arrays = {"logits": values.astype(logits.dtype), "indices": classes.view(mx.uint32)}
                (save_dir / split).mkdir(parents=True, exist_ok=True)
                mx.save_safetensors(save_dir / split / f"{index:010}.safetensors", arrays)
