"""examples/distill.py trains a tiny student as the same loop on stored logits does."""

import math

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch

from ..support.architectures import VOCAB, build
from ..support.compare import assert_near
from ..support.graphs import matmuls
from ..support.reference import to_torch
from ..support.stored import assert_same_tree, both_ways, uncompiled  # noqa: F401

mlx_lm = pytest.importorskip("mlx_lm")
distill = pytest.importorskip("examples.distill")
pytestmark = [
    pytest.mark.filterwarnings("error:mlx_xent"),
    pytest.mark.usefixtures("tuned", "uncompiled"),
]


def test_distillation_equals_its_loop_on_stored_logits_and_takes_no_more_matmuls(folder):
    tokenizer = mlx_lm.load(folder)[1]

    def models():
        return build("llama", tied=True), build("gemma2", final_logit_softcapping=2.0)

    def run():
        student, teacher = models()
        losses = list(distill.train(student, teacher, tokenizer, 3))
        assert_same_tree(teacher.parameters(), models()[1].parameters(), 0)
        return losses, student.parameters()

    ours, stored = both_ways(distill, run)
    losses = ours.result[0]
    assert losses == pytest.approx(stored.result[0], rel=1e-5)
    assert losses[0] > losses[1] > losses[2]
    assert_same_tree(ours.result[1], stored.result[1], 1e-6)
    assert ours.matmuls == stored.matmuls

    rows = []
    for text in distill.TEXTS:
        tokens = mx.array([tokenizer.encode(text)])
        q, p = ((to_torch(m(tokens)[0]) / distill.TEMPERATURE).log_softmax(-1) for m in models())
        rows += (p.exp() * (p - q)).sum(-1).tolist()
    assert losses[0] == pytest.approx(distill.TEMPERATURE**2 * np.mean(rows), rel=1e-5)


def test_distillation_from_top_k_targets_matches_float64_in_two_matmuls():
    student, teacher = build("llama", tied=True).freeze(), build("gemma2").eval()
    student.model.norm.unfreeze()
    tokens, mask = mx.random.randint(0, VOCAB, (2, 6)), mx.arange(6) < mx.array([[6], [4]])
    mx.eval(targets := distill.top_k_targets(teacher, tokens, 8), student.parameters())
    step = nn.value_and_grad(student, distill.top_k_loss)(student.train(), targets, tokens, mask)
    assert matmuls(step) == matmuls(student.model(tokens)) + 2

    q, p = ((to_torch(m(tokens)) / distill.TEMPERATURE).softmax(-1) for m in (student, teacher))
    q, p = (x.gather(-1, p.topk(8).indices) for x in (q, p))
    q, p = (torch.cat([x, 1 - x.sum(-1, keepdim=True)], -1) for x in (q, p))
    want = distill.TEMPERATURE**2 * (p * (p / q).log()).sum(-1)[to_torch(mask).bool()].mean()
    assert step[0].item() == pytest.approx(want.item(), rel=1e-4)


@pytest.mark.parametrize("confidence", [1, 30, 100])
def test_the_top_k_gradient_of_a_confident_student_matches_float64(confidence):
    """At 100 it leaves less than float32's rounding of 1 outside the teacher's classes."""
    teacher = 2 * mx.random.normal((64, 500))
    classes = mx.argsort(-teacher, -1)[:, :8]
    log_p = mx.take_along_axis(nn.log_softmax(teacher), classes, -1)
    student = confidence * teacher / 4
    got = mx.grad(lambda z: distill.top_k_kl(z, classes, log_p).sum())(student)

    z, ids, p = to_torch(student, grad=True), to_torch(classes), to_torch(log_p).exp()
    log_q = (z / distill.TEMPERATURE).log_softmax(-1)
    q_rest = log_q.scatter(-1, ids, -math.inf).logsumexp(-1).exp() + distill.TINY
    (-(p * log_q.gather(-1, ids)).sum() - ((1 - p.sum(-1)) * q_rest.log()).sum()).backward()
    assert_near(got, z.grad, 1e-4)


def test_distill_runs_as_a_program(folder, printed):
    arguments = distill, "loss", "--teacher", folder, "--steps", 1
    assert printed(*arguments)[0] > 0
    assert printed(*arguments, "--student", folder) == [0]
