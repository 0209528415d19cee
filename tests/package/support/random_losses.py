"""Writes seeded random losses as Python, so that a failure can show the loss that caused it.

A loss returns a scalar and a list of metrics. Its `mask` has the rows that count, and `other` is a
second mask. `old` and `scale` are floats for each row, and `advantage` one for each sequence.
"""

import random

import mlx.core as mx
import mlx.nn as nn
import numpy as np

import mlx_xent

from .planned import SHAPE, make_batch

HEADER = """\
def loss(model, teacher, inputs, targets, mask, other, old, scale, advantage):
    n = mx.maximum(mask.sum(), 1)
    index = targets[..., None]
    ignored = mx.where(mask, targets, -100)"""

LOGITS = ["model(inputs)", "model(inputs).astype(mx.float32)", "model(inputs) / 2"]
TEACHER_LOGITS = ["teacher(inputs)", "mx.stop_gradient(teacher(inputs))"]

# Each gives a float for each row, of the logits `z` and the teacher's `q`.
READS = [
    "nn.losses.cross_entropy(z, targets)",
    "nn.losses.cross_entropy(z, targets, label_smoothing=0.1)",
    "nn.losses.cross_entropy(z.reshape(16, -1), targets.flatten()).reshape(2, 8)",
    "-mx.take_along_axis(nn.log_softmax(z), index, -1).squeeze(-1)",
    "-mx.take_along_axis(z - mx.logsumexp(z, -1, keepdims=True), index, -1)[..., 0]",
    "(mx.logsumexp(z, -1) - mx.take_along_axis(z, index, -1).squeeze(-1))",
    "nn.losses.kl_div_loss(nn.log_softmax(z), nn.log_softmax(q))",
    "(mx.softmax(q, -1) * (nn.log_softmax(q) - nn.log_softmax(z))).sum(-1)",
    "(0.1 * mx.logsumexp(z, -1) ** 2)",
    "-(mx.softmax(z, -1) * nn.log_softmax(z)).sum(-1)",
    "mlx_xent.cross_entropy(z, targets)",
    "-mlx_xent.token_stats(z, targets).logprob",
    "mlx_xent.token_stats(z).entropy",
    "mlx_xent.kl_div(z, q)",
]
# These apply the mask themselves.
MASKED_READS = [
    "nn.losses.cross_entropy(z, targets, mask.astype(mx.float32))",
    "nn.losses.cross_entropy(z, targets, mask * scale)",
    "mlx_xent.cross_entropy(z, ignored)",
    "mlx_xent.cross_entropy(z, ignored, z_loss=0.01)",
    "mlx_xent.cross_entropy(z, targets, mask * scale)",
    "-mlx_xent.token_stats(z, ignored).logprob",
    "mlx_xent.kl_div(z, q, mask=mask)",
    "(mx.softmax(q, -1) * (nn.log_softmax(q) - nn.log_softmax(z)) * mask[..., None]).sum(-1)",
    "-mx.where(mask[..., None], mx.softmax(z, -1) * nn.log_softmax(z), 0).sum(-1)",
]
MASKED_TOTALS = [
    "nn.losses.cross_entropy(z, targets, mask.astype(mx.float32), reduction='mean')",
    "nn.losses.cross_entropy(z, targets, mask * scale, reduction='sum') / n",
    "mlx_xent.cross_entropy(z, ignored, reduction='sum') / n",
    "mlx_xent.kl_div(z, q, mask=mask, reduction='sum') / n",
]
STEPS = [
    "x * scale",
    "x * advantage",
    "x + old",
    "0.5 * x",
    "x / scale",
    "-x",
    "x**2 / 8",
    "mx.exp((old - x) / 8)",
    "mx.minimum(x, 6.0)",
    "mx.clip(x, 1.0, 9.0)",
    "(1 - mx.exp(-mx.abs(x))) ** 2 * x",
    "mx.where(other, x, 2 * x)",
    "x * mx.stop_gradient(mx.sigmoid(x))",
    "x.astype(mx.float32)",
    "nn.softplus(x)",
]
MASKINGS = [
    "x * mask",
    "mask * x",
    "x * mask.astype(mx.float32)",
    "mx.multiply(x, mask * scale)",
    "mx.where(mask, x, 0)",
    "mx.where(~mask, mx.zeros_like(old), x)",
    "mx.where(mask, x, old)",
    "x * (mask & other)",
    "x * other * mask",
    "(x.flatten() * mask.flatten()).reshape(2, 8)",
]
SUMS = [
    "x.sum() / n",
    "x.mean()",
    "mx.sum(x / n)",
    "(x.sum(-1) / mx.maximum(mask.sum(-1), 1)).mean()",
    "x.sum(0).sum()",
    "x[:, 1:].sum() / n",
    "x[:, :3].sum() - 2 * x[:, 3:].mean()",
    "mx.stack([row.sum() for row in x]).mean()",
    "sum(x[i].mean() for i in range(2))",
    "mx.concatenate([x[0], x[1, ::2]]).mean()",
    "(x.sum(1, keepdims=True) * advantage).sum()",
]
METRICS = [
    "((mx.argmax(z, -1) == targets) * mask).sum() / n",
    "((z.argmax(-1) == targets) & mask).sum()",
    "(mask & (mlx_xent.token_stats(z).argmax == targets)).sum()",
    "mx.where(mask, z.max(-1), 0).sum()",
    "(mlx_xent.token_stats(z).entropy * mask).sum()",
    "n",
]
# The planner promises little or nothing about the work of these, but the results have to be right.
NONLINEAR_SUMS = [
    "-nn.log_sigmoid((x[0].sum() - x[1].sum()) / 16)",
    "mx.logsumexp(x.sum(-1) / 8)",
    "mx.sqrt((x**2).sum() + 1)",
    "(x.sum(-1) ** 2).mean() / 64",
    "x.mean() * x[0].mean()",
    "x.sum() / (1 + mx.abs(x).sum())",
    "((x - x.mean()) ** 2).mean()",
    "mx.cumsum(x, 1).mean()",
    "(mx.softmax(x / 4, -1) * x).sum()",
    "x.flatten()[mx.array([3, 3, 9, -1])].sum()",
    "(x + mx.arange(8) / 100).max(-1).sum()",
    "mx.var(x)",
    "(x.T[1:] ** 2).mean() / 8",
]
UNKNOWN_SUMS = [
    "mx.sort(x.flatten())[-4:].sum()",
    "mx.array([x[0].sum(), x[1].mean()]).sum()",
    "(x @ scale.T).mean()",
    "mx.einsum('bt,bt->', x, scale) / 16",
    "mx.cummax(x, 1).mean() + x.cummin(1).mean()",
    "mx.roll(x, 1, 1)[:, :4].sum()",
    "(x * (x > mx.stop_gradient(x.mean()) + 0.01)).mean()",
]
EVALUATING_SUMS = ["x.sum() / (1 + abs(x.mean().item()))", "x.mean() + 0 * x[0, 0].item()"]


class RandomLoss:
    """One loss. `kind` is "linear" for a weighted sum of masked rows, or else "any"."""

    def __init__(self, seed, kind, may_evaluate=False):
        self._random = random.Random(seed)
        self._is_linear = kind == "linear"
        self._may_evaluate = may_evaluate
        self._lines = [f"z = {self._pick(LOGITS)}", f"q = {self._pick(TEACHER_LOGITS)}"]
        self._lines += ["total, metrics, rows = 0, [], []"]
        if self._chance(0.2):
            self._lines.append("total = mx.array(0.0)")
        for i in range(self._random.randint(1, 3)):
            self._add_term(is_first=not i)
        for _ in range(self._random.randint(0, 2)):
            self._lines.append(f"metrics.append({self._pick(METRICS)})")
        if not self._is_linear and self._chance(0.2):
            self._lines.append("total = mx.log(1 + total**2)")
        self.source = "\n    ".join([HEADER, *self._lines, "return total, metrics"])

    def function(self):
        names = {"mx": mx, "nn": nn, "mlx_xent": mlx_xent}
        exec(self.source, names)
        return names["loss"]

    def _add_term(self, is_first):
        if self._chance(0.12):
            self._lines.append(f"term = {self._pick(MASKED_TOTALS)}")
        else:
            self._add_rows(is_first)
            self._lines.append(f"term = {self._pick(self._sums())}")
        if self._chance(0.3):
            self._lines.append("metrics.append(term)")
        weight = self._pick(["1", "0.3", "scale[0, 0]"])
        self._lines.append(self._pick(["total = total + ", "total += "]) + f"{weight} * term")

    def _add_rows(self, is_first):
        is_masked = self._chance(0.3)
        self._lines.append(f"x = {self._pick(MASKED_READS if is_masked else READS)}")
        if not is_first and self._chance(0.3):
            self._lines.append(f"x = x {self._pick('+*')} (rows[-1] if rows else 1) / 4")
            is_masked = False
        self._lines.append("rows.append(x)")
        self._add_steps(2)
        if not is_masked and (self._is_linear or self._chance(0.8)):
            self._lines.append(f"x = {self._pick(MASKINGS)}")
            self._add_steps(1)
        if not self._is_linear and self._chance(0.15):
            self._lines.append(f"metrics.append({self._pick(['x', 'rows[-1]', 'mx.sort(x)'])})")

    def _add_steps(self, most):
        self._lines += [f"x = {self._pick(STEPS)}" for _ in range(self._random.randint(0, most))]

    def _sums(self):
        if self._is_linear or self._chance(0.4):
            return SUMS
        return NONLINEAR_SUMS + UNKNOWN_SUMS + EVALUATING_SUMS * (2 * self._may_evaluate)

    def _pick(self, choices):
        return self._random.choice(choices)

    def _chance(self, probability):
        return self._random.random() < probability


def random_batch(count, seed):
    """Return the arguments of a random loss after its two models."""
    generator = np.random.default_rng([seed, 1])
    other = generator.random(SHAPE) < 0.7
    old, scale = generator.uniform(0.5, 2, (2, *SHAPE))
    advantage = generator.uniform(0.5, 1.5, (SHAPE[0], 1))
    return *make_batch(count, seed), *map(mx.array, (other, old, scale, advantage))
