"""An op with a fast forward pass and its own vjp, which still works under every transform."""

from collections.abc import Callable, Collection
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from .arithmetic import constant
from .autodiff import Arrays, NamedArrays, float_names, named_vjp, stop_gradients, with_vjp

# It takes the inputs, and returns the outputs and a tree of arrays to save for the vjp.
FastForward = Callable[[NamedArrays], tuple[NamedArrays, Any]]
# It takes the inputs, what was saved, the cotangents and the names of the wanted gradients.
# A gradient that it leaves out is zero.
FastVjp = Callable[[NamedArrays, Any, NamedArrays, set[Any]], NamedArrays]


def custom_op(
    fast: FastForward,
    reference: Callable[[NamedArrays], NamedArrays],
    inputs: NamedArrays,
    fast_vjp: FastVjp | None = None,
    tapped: Collection[Any] = (),
) -> NamedArrays:
    """Return the outputs of `fast`, with `fast_vjp` as their vjp.

    Args:
        reference: The same outputs in MLX's own ops. It serves `jvp` and `vmap`, and the vjp if
            there is no `fast_vjp`.
        tapped: The inputs whose gradient is wanted only if they are being differentiated. Every
            other input's always is. With any tapped input, `fast_vjp` also gets cotangents only
            for the outputs that the program uses.
    """
    taps = _Taps()

    def vjp(inputs: NamedArrays, cotangents: Any, results: tuple[NamedArrays, Any]) -> NamedArrays:
        outputs, saved = results
        if tapped:
            idle_inputs, used_outputs = taps.collect(tapped)
        else:
            idle_inputs, used_outputs = set(), set(float_names(outputs))
        wanted = inputs.keys() - idle_inputs
        used = {name: c for name, c in cotangents[0].items() if name in used_outputs}
        if not used:  # A second derivative has come here through what was saved.
            grads = {}
        elif fast_vjp is None:
            grads = named_vjp(reference, inputs, wanted, used)
        else:
            grads = fast_vjp(inputs, saved, used, wanted)
        return {k: grads[k] if k in grads else mx.zeros_like(x) for k, x in inputs.items()}

    def jvp(inputs: NamedArrays, tangents: dict[Any, mx.array | None]) -> tuple[NamedArrays, Any]:
        moving = {name: t for name, t in tangents.items() if t is not None}
        # Only the names and shapes of these are used.
        outputs, saved = fast(tree_map(mx.zeros_like, inputs))

        def of_moving(*primals: mx.array) -> Arrays:
            results = reference(inputs | dict(zip(moving, primals, strict=True)))
            return [results[name] for name in outputs]

        _, out_tangents = mx.jvp(of_moving, [inputs[k] for k in moving], list(moving.values()))
        return dict(zip(outputs, out_tangents, strict=True)), tree_map(mx.zeros_like, saved)

    def vmap(inputs: NamedArrays, axes: dict[Any, int | None]) -> tuple[Any, Any]:
        def of_one_example(*values: mx.array) -> tuple[NamedArrays, Any]:
            example = dict(zip(inputs, values, strict=True))
            results = reference(example)
            outputs, saved = fast(example)  # Only the names and shapes of these are used.
            return {name: results[name] for name in outputs}, tree_map(mx.zeros_like, saved)

        batched = mx.vmap(of_one_example, tuple(axes.values()))(*inputs.values())
        return batched, tree_map(lambda _: 0, batched)

    # Without stop_gradient, MLX 0.32.2 also asks the kernels for their jvp.
    function = with_vjp(lambda inputs: fast(stop_gradients(inputs)), vjp)
    function.jvp(jvp)
    function.vmap(vmap)

    inputs = dict(inputs)
    side_paths = []
    for name in tapped:
        inputs[name], side_path = taps.on_input(name, inputs[name])
        side_paths.append(side_path)
    outputs, _ = function(inputs)
    if tapped:
        for name in float_names(outputs):
            outputs[name] = taps.on_output(name, outputs[name], side_paths)
    return outputs


class _Taps:
    """Finds out which inputs of an op are differentiated, and which of its outputs are used.

    The gradient of a frozen weight would cost a matmul, so we must not build it. MLX does not
    tell a custom vjp which gradients it needs. But it runs a vjp only on a path from a
    differentiated array to a used one. So each input gets a side path around the op, and each
    output a node of its own, with a vjp that notes that it ran: a *tap*.

        input --+-------> the op -------+--> output
                +--> tap (side path) ---+

    MLX goes backwards through a node's inputs, so the taps run before the op's own vjp. If that
    order changes, a tap raises. See `test_a_rule_learns_which_gradients_are_wanted` and
    `test_a_tap_that_runs_after_the_rule_raises`.
    """

    def __init__(self) -> None:
        self.differentiated: set[Any] = set()
        self.used: set[Any] = set()
        self.taken_for_idle: set[Any] = set()

    def on_input(self, name: Any, x: mx.array) -> tuple[mx.array, mx.array]:
        """Return `x` and its side path, which is one number: a tap on `x` would cost a sum."""

        def tap(side_path: mx.array, *_: mx.array) -> mx.array:
            if name in self.taken_for_idle:
                raise RuntimeError("mlx_xent does not support this MLX's order of vjps.")
            self.differentiated.add(name)
            return side_path

        zero = constant((0,), mx.float32)
        fork = with_vjp(lambda x: (x, zero), lambda _, cotangents, __: cotangents[0])
        x, side_path = fork(x)
        return x, with_vjp(lambda side_path: side_path, tap)(side_path)

    def on_output(self, name: Any, y: mx.array, side_paths: Arrays) -> mx.array:
        """Return `y`, into which the side paths lead."""

        def tap(_: Any, cotangent: mx.array, __: mx.array) -> Arrays:
            self.used.add(name)
            self.taken_for_idle = set()
            return [cotangent] + [constant((0,), mx.float32)] * len(side_paths)

        return with_vjp(lambda y, *_: y, tap)(y, *side_paths)

    def collect(self, tapped: Collection[Any]) -> tuple[set[Any], set[Any]]:
        """Return the inputs that are not differentiated and the used outputs, and start afresh."""
        self.taken_for_idle = set(tapped) - self.differentiated
        used = self.used
        self.differentiated = set()
        self.used = set()
        return self.taken_for_idle, used
