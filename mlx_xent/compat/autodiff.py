"""Custom rules for MLX's function transforms, on arrays passed by name."""

from collections.abc import Callable, Collection
from typing import Any, NoReturn

import mlx.core as mx
from mlx.utils import tree_map

from .arithmetic import constant, is_float

Arrays = list[mx.array]
Named = dict[Any, mx.array]
Function = Callable[[Named], Named]
# (inputs, saved, cotangents, wanted) -> gradients. Those that it leaves out are zero.
Rule = Callable[[Named, Any, Named, set[Any]], Named]


def named(fields: Any) -> Named:
    """The arrays of a named tuple."""
    return {name: x for name, x in fields._asdict().items() if isinstance(x, mx.array)}


def constants(arrays: Named) -> Named:
    return {name: mx.stop_gradient(x) for name, x in arrays.items()}


def floats(arrays: Named) -> list[Any]:
    return [name for name, x in arrays.items() if is_float(x)]


def tagged(tag: str, arrays: Named) -> Named:
    """For a custom op, which takes all its arrays in one dict."""
    return {(tag, name): x for name, x in arrays.items()}


def untagged(tag: str, arrays: Named) -> Named:
    return {k[1]: x for k, x in arrays.items() if isinstance(k, tuple) and k[0] == tag}


def vjp(
    function: Function,
    inputs: Named,
    wanted: Collection[Any],
    cotangents: Named,
    *,
    is_inner: bool = False,
) -> Named:
    """The gradients of the wanted inputs, given cotangents for some of the outputs.

    mx.vjp unmarks every traced array that it reaches, and stops only at its primals. A derivative
    that is still being traced would lose those arrays to an eval or to a compiled function. So if
    it `is_inner`, the other inputs are primals too, and `function` must capture nothing traced.
    """
    if not (free := [name for name in floats(inputs) if name in wanted]):
        return {}
    fixed = [name for name in inputs if name not in free] if is_inner else []

    def partial(*values: mx.array) -> list[mx.array]:
        given = dict(zip(free + fixed, values, strict=True))
        outputs = function(inputs | given | constants({name: given[name] for name in fixed}))
        # mx.vjp skips a bare stop_gradient.
        return [1 * outputs[name].astype(c.dtype) for name, c in cotangents.items()]

    grads = mx.vjp(partial, [inputs[name] for name in free + fixed], list(cotangents.values()))[1]
    return dict(zip(free, grads[: len(free)], strict=True))


def fused(
    fast: Callable[[Named], tuple[Named, Any]],
    reference: Function,
    inputs: Named,
    rule: Rule | None = None,
    tapped: Collection[Any] = (),
) -> Named:
    """The outputs of `fast`, which also returns a tree of arrays to save for `rule`.

    `rule` is the vjp. Every other transform is that of `reference`, which equals `fast`.

    A `tapped` input is wanted only if it is being differentiated, and the others always are.
    With any tap, `rule` also gets cotangents only for the outputs that have one.
    """
    taps = _Taps()

    def backward(inputs: Named, cotangents: tuple[Named, Any], outputs: tuple[Named, Any]) -> Named:
        wanted, used = set(inputs), set(floats(outputs[0]))
        if tapped:
            wanted, used = taps.read(wanted, tapped)
        given = {name: c for name, c in cotangents[0].items() if name in used}
        if not given:  # a second derivative came here through what was saved
            grads = {}
        elif rule is None:
            grads = vjp(reference, inputs, wanted, given)
        else:
            grads = rule(inputs, outputs[1], given, wanted)
        return {k: grads[k] if k in grads else mx.zeros_like(x) for k, x in inputs.items()}

    def jvp(inputs: Named, tangents: dict[Any, mx.array | None]) -> tuple[Named, Any]:
        moving = {name: t for name, t in tangents.items() if t is not None}
        outputs, saved = fast(tree_map(mx.zeros_like, inputs))  # for their names and shapes

        def partial(*values: mx.array) -> list[mx.array]:
            found = reference(inputs | dict(zip(moving, values, strict=True)))
            return [found[name] for name in outputs]

        found = mx.jvp(partial, [inputs[name] for name in moving], list(moving.values()))[1]
        return dict(zip(outputs, found, strict=True)), tree_map(mx.zeros_like, saved)

    def vmap(inputs: Named, axes: dict[Any, int | None]) -> tuple[Any, Any]:
        def single(*values: mx.array) -> tuple[Named, Any]:
            one = dict(zip(inputs, values, strict=True))
            found, (outputs, saved) = reference(one), fast(one)
            return {name: found[name] for name in outputs}, tree_map(mx.zeros_like, saved)

        outputs = mx.vmap(single, tuple(axes.values()))(*inputs.values())
        return outputs, tree_map(lambda _: 0, outputs)

    # Without stop_gradient, MLX 0.32.2 also asks the kernels for their jvp.
    function: Any = mx.custom_function(lambda inputs: fast(constants(inputs)))
    function.vjp(backward), function.jvp(jvp), function.vmap(vmap)
    if not tapped:
        return function(inputs)[0]
    pairs = {name: taps.on_input(name, inputs[name]) for name in tapped}
    outputs = function(inputs | {name: x for name, (x, _) in pairs.items()})[0]
    tokens = [token for _, token in pairs.values()]
    return outputs | {name: taps.on_output(name, outputs[name], tokens) for name in floats(outputs)}


class _Taps:
    """Which inputs are differentiated and which outputs used: MLX does not tell a custom vjp.

    But it runs a vjp only on a path from a differentiated array to a used one. So each input
    gets a side path around the op, with a tap on it. MLX goes backwards through an op's inputs,
    so the taps run before the op's rule. If that changes, a tap raises.
    """

    def __init__(self) -> None:
        self.inputs: set[Any] = set()
        self.outputs: set[Any] = set()
        self.left_out: set[Any] = set()

    def on_input(self, name: Any, x: mx.array) -> tuple[mx.array, mx.array]:
        """`x` and a token. A tap on `x` itself would cost a sum of its size."""

        def tap(token: mx.array, *_: mx.array) -> mx.array:
            if name in self.left_out:
                raise RuntimeError("mlx_xent does not support this MLX's order of vjps.")
            self.inputs.add(name)
            return token

        zero = constant((0,), mx.float32)
        x, token = with_vjp(lambda x: (x, zero), lambda _, grads, __: grads[0])(x)
        return x, with_vjp(lambda token: token, tap)(token)

    def on_output(self, name: Any, y: mx.array, tokens: list[mx.array]) -> mx.array:
        def tap(_: Any, cotangent: mx.array, __: mx.array) -> list[mx.array]:
            self.outputs.add(name)
            self.left_out = set()
            return [cotangent, *[constant((0,), mx.float32)] * len(tokens)]

        return with_vjp(lambda y, *_: y, tap)(y, *tokens)

    def read(self, names: set[Any], tapped: Collection[Any]) -> tuple[set[Any], set[Any]]:
        """The wanted inputs and the used outputs of this backward pass."""
        self.left_out, used = set(tapped) - self.inputs, self.outputs
        self.inputs, self.outputs = set(), set()
        return names - self.left_out, used


def with_vjp(function: Callable[..., Any], rule: Callable[..., Any]) -> Any:
    custom: Any = mx.custom_function(function)
    custom.vjp(rule)
    return custom


def apart(x: mx.array) -> mx.array:
    """`x` behind an op of its own, to pass through a transform.

    mx.compile refuses an input that its function also captures, and can fail while it merges more
    than two equal chains of ops. mx.vjp mixes up the cotangents after a bare stop_gradient output.
    """
    return with_vjp(lambda x: x, lambda _, grad, __: grad)(x)


def unsupported(message: str) -> Callable[..., NoReturn]:
    """A rule that raises, where a missing one would give a zero or a wrong derivative."""

    def rule(*_: Any) -> NoReturn:
        raise ValueError(message)

    return rule


def not_differentiable(outputs: Any, inputs: Collection[mx.array], message: str) -> Any:
    """A tree of arrays that raise under any transform with respect to themselves or `inputs`."""
    function = with_vjp(lambda tree, _: tree_map(mx.stop_gradient, tree), unsupported(message))
    function.jvp(unsupported(message)), function.vmap(unsupported(message))
    return function(outputs, list(inputs))
