"""The `dwq` command: it runs mlx-lm's distillation of a quantized student, logit-free.

mlx-lm's training loop, `dwq_quantize`, stays. For each batch it does this, in short:

    targets = target_fn(tokens, index, split)  # The teacher runs, or a file of targets is loaded.
    losses = kl_div_loss(scale * student(tokens), scale * targets)
    loss = (mask * losses).sum() / mask.sum()

The special route (see `routes`) changes what flows through those lines. Both models return a
`Logits`, `target_fn` returns a `_Targets`, which carries the mask into the loss, and `kl_div_loss`
becomes `_mean_kl`, which skips the padding.

A batch has B sequences of L tokens. A head has V classes, of which a file of targets keeps K.
"""

import importlib
import sys
from collections.abc import Callable, Iterator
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
from ..compat.autodiff import Arrays, NamedArrays
from ..divergences import kl_div
from ..heads import float16
from ..logits.array import Logits, unsharded_recipe_of
from ..logits.map_rows import map_rows
from ..loop.chunking import default_chunk_bytes
from ..loop.row_function import RowFunction
from ..statistics import take, top_k
from . import messages, routes

HELP = "Run mlx_lm.dwq, with its flags and target folders, without storing either model's logits."

TOP_K = 1024  # A file of targets holds this many classes for each token, as mlx-lm's do.


def run(flags: list[str]) -> int:
    with ExitStack() as stack:
        # The student is checked on both routes. If mlx-lm is missing or has changed,
        # `run_mlx_lm` says so.
        with suppress(ImportError, AttributeError):
            module = importlib.import_module("mlx_lm.quant.dwq")
            quantize_student = partial(_quantize_student, module.quantize_model)
            stack.enter_context(patch.object(module, "quantize_model", quantize_student))
        return routes.run_mlx_lm("dwq", flags, replacements)


def _quantize_student(
    quantize_model: Any, model: nn.Module, config: Any, *args: Any, **kwargs: Any
) -> Any:
    """Call mlx-lm's `quantize_model`, but exit if `model` is already quantized in another way.

    mlx-lm leaves a quantized layer as it is, whatever the flags say.
    """
    layers = _quantized_layers_under_flags(model)
    # Every mode but "affine" has a fixed group size.
    affine_layers = [layer for layer in layers if getattr(layer, "mode", "affine") == "affine"]
    existing = {
        "bits": {layer.bits for layer in layers},
        "group_size": {layer.group_size for layer in affine_layers},
    }
    for name, values in existing.items():
        if name in kwargs and any(value != kwargs[name] for value in values):
            flag = "--" + name.replace("_", "-")
            listing = " and ".join(map(str, sorted(values)))
            message = (
                f"--model is already quantized with {flag} {listing}, so it cannot give a student "
                f"with {flag} {kwargs[name]}. Pass an unquantized --model, or keep this one "
                "as the teacher and name the student with --quantized-model."
            )
            sys.exit(messages.fail(message))
    return quantize_model(model, config, *args, **kwargs)


def _quantized_layers_under_flags(model: nn.Module) -> list[nn.Module]:
    """Return the quantized layers, except those whose bits the model sets, such as a router."""
    predicate = getattr(model, "quant_predicate", None)
    layers = []
    for path, layer in model.named_modules():
        is_quantized = "scales" in layer and hasattr(layer, "bits")
        if not is_quantized:
            continue
        model_sets_bits = predicate is not None and isinstance(predicate(path, layer), dict)
        if not model_sets_bits:
            layers.append(layer)
    return layers


def replacements(module: ModuleType) -> dict[str, Any]:
    """Return the functions to put in `module`, which is `mlx_lm.quant.dwq`."""
    stock_dwq_quantize = module.dwq_quantize
    stock_iterate_batches = module.iterate_batches
    stock_kl_div_loss = module.kl_div_loss
    # The mask needs the current batch's lengths (B, 1), which mlx-lm does not give `target_fn`.
    lengths: mx.array

    def iterate_batches(*args: Any, **kwargs: Any) -> Iterator[tuple[mx.array, mx.array]]:
        nonlocal lengths
        for batch, offsets_and_lengths in stock_iterate_batches(*args, **kwargs):
            lengths = offsets_and_lengths[:, 1:]
            yield batch, offsets_and_lengths

    # mlx-lm may pass the arguments by keyword, so they keep its names. `model` is the student.
    def dwq_quantize(model: nn.Module, target_fn: Any, *args: Any, **kwargs: Any) -> None:
        has_our_teacher = _make_teacher_logit_free(target_fn)
        has_fallen_back = False

        def targets_with_mask(tokens: mx.array, index: int, split: str) -> Any:
            nonlocal has_fallen_back
            targets = target_fn(tokens, index, split=split)
            is_expected = isinstance(targets, Logits | tuple if has_our_teacher else tuple)
            if not has_fallen_back and not is_expected:
                has_fallen_back = True
                routes.fall_back("dwq", "mlx_lm.quant.dwq calls its teacher in another way")
            if has_fallen_back:
                return targets
            has_next_token = mx.arange(tokens.shape[1]) < lengths - 1  # (B, L)
            return _evaluate_targets(targets, has_next_token, is_training=split == "train")

        stock_dwq_quantize(_LogitFreeModel(model), targets_with_mask, *args, **kwargs)

    def kl_div_loss(student: Logits, targets: Any) -> mx.array:
        if isinstance(targets, _Targets):
            return _mean_kl(student, targets)
        return stock_kl_div_loss(student, targets)

    return {
        "compute_dwq_targets": partial(_save_targets, module),
        "dwq_quantize": dwq_quantize,
        "iterate_batches": iterate_batches,
        "kl_div_loss": kl_div_loss,
    }


class _LogitFreeModel:
    """A proxy for a model, whose call returns a `Logits`."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return lm.logits(self._model, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _make_teacher_logit_free(target_fn: Callable[..., Any]) -> bool:
    """Wrap any model in the closure of `target_fn`, and return whether there was one.

    That is the only place where mlx-lm passes the teacher on.
    """
    is_found = False
    cells = getattr(target_fn, "__closure__", None) or ()
    for cell in cells:
        with suppress(ValueError):  # An empty cell raises this.
            if isinstance(cell.cell_contents, nn.Module):
                cell.cell_contents = _LogitFreeModel(cell.cell_contents)
                is_found = True
    return is_found


@dataclass(frozen=True)
class _Targets:
    """The teacher's logits for a batch, with all else that `_mean_kl` needs.

    This passes for an array in mlx-lm's loop, which only takes its shape and scales it.
    """

    logits: Any  # a Logits: (B, L, V) from a live teacher, or (B, L, K) from a file
    classes: mx.array | None  # (B, L, K) from a file
    mask: mx.array  # (B, L), true for the tokens that count
    n_tokens: int  # the sum of the mask
    is_training: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.logits.shape

    def __rmul__(self, scale: float) -> "_Targets":
        return replace(self, logits=scale * self.logits)


def _evaluate_targets(
    targets: Logits | tuple[mx.array, mx.array], mask: mx.array, is_training: bool
) -> _Targets:
    """Make a `_Targets` of a live teacher's `Logits`, or of a file's logits and their classes."""
    if isinstance(targets, Logits):
        logits, classes = targets, None
    else:
        logits, classes = Logits(targets[0], None), targets[1]
    if logits.shape[:-1] != mask.shape:
        raise ValueError(
            f"--target-dir has targets shaped {logits.shape[:-1]} for a batch shaped "
            f"{mask.shape}. Give it the data, --num-samples, --batch-size, --max-seq-length "
            "and --seed that they were computed with, or name another folder."
        )
    n_tokens = mask.sum()
    # The teacher's layers run now, so that their memory is free before the student's layers start.
    mx.eval(logits.hidden, classes, n_tokens)
    return _Targets(logits, classes, mask, int(n_tokens), is_training)


def _mean_kl(student: Logits, targets: _Targets) -> mx.array:
    """Return the batch's mean KL, which comes unchanged through mlx-lm's mean over the tokens.

    mlx-lm expects a KL for each token. But only for a total can the forward pass take the gradient
    of the head's scales and biases, which saves projecting both models a second time.
    """
    student = student.replace(precompute="all" if targets.is_training else "none")
    if targets.classes is not None:
        return _total_top_k_kl(student, targets, targets.classes) / targets.n_tokens
    return kl_div(
        student, targets.logits, mask=targets.mask, reduction="mean", max_rows=targets.n_tokens
    )


def _total_top_k_kl(student: Logits, targets: _Targets, classes: mx.array) -> mx.array:
    """Return the batch's summed KL, with both softmaxes taken over only `classes` (B, L, K)."""
    teacher = targets.logits

    def chunk_kl(chunks: Arrays, arrays: NamedArrays) -> NamedArrays:
        q = Logits(chunks[0], None, scale=student.scale, softcap=student.softcap)  # (n, V)
        p = Logits(arrays["p"], None, scale=teacher.scale)  # (n, K)
        return {"value": kl_div(take(q, arrays["classes"]), p, mask=arrays["mask"])}

    # The gradient of `take` holds as much as a teacher's chunk would, so it counts as a side.
    default_bytes = default_chunk_bytes(student.shape[-1] * student.itemsize, n_logits=2)
    student = student.replace(max_logit_bytes=student.max_logit_bytes or default_bytes)
    # A row's gradient is scale * (q - p), whose absolute values sum to at most twice the scale.
    row_function = RowFunction(
        chunk_kl, dlogits_bounds=[float16.softmax_difference_bound(student.scale)]
    )
    outputs = map_rows(
        row_function,
        [unsharded_recipe_of("the student", student)],
        {"p": teacher.hidden, "classes": classes, "mask": targets.mask},
        valid_rows=targets.mask,
        max_rows=targets.n_tokens,
        total=True,
    )
    return outputs["value"]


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
    """Write a file of targets for each batch, as `compute_dwq_targets` of `module` does."""
    is_writer = mx.distributed.init().rank() == 0
    for split, data in ("valid", valid_data), ("train", train_data):
        batches = module.iterate_batches(data, batch_size, max_seq_length, seed=seed)
        label = f"Computing targets for {split}"
        progress = module.tqdm(batches, label, len(data) // batch_size, disable=not is_writer)
        for index, (tokens, _) in enumerate(progress):
            logits = lm.logits(model, tokens[:, :-1])
            # Every rank of a pipeline takes part. It waits on the CPU, since a GPU would time out.
            mx.eval(mx.stop_gradient(logits.hidden, stream=mx.cpu))
            if is_writer:
                _save_top_k(logits, save_dir / split / f"{index:010}.safetensors")


def _save_top_k(logits: Logits, path: Path) -> None:
    """Save each row's largest logits in the teacher's dtype, and their classes."""
    values, classes = top_k(logits, TOP_K)
    arrays = {"logits": values.astype(logits.dtype), "indices": classes.view(mx.uint32)}
    path.parent.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(path, arrays)
