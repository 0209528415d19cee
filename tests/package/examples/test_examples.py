"""The examples on a tiny model, against the same loops on stored logits."""

import math
import re
import sys

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch

from ..support import tiny_lm
from ..support.architectures import VOCAB, build
from ..support.compare import assert_loss, assert_near, to_numpy
from ..support.graphs import matmuls
from ..support.reference import to_torch
from ..support.stored import assert_same_tree, both_ways, uncompiled  # noqa: F401

mlx_lm = pytest.importorskip("mlx_lm")
distill, grpo, score = (pytest.importorskip(f"examples.{x}") for x in ("distill", "grpo", "score"))
pytestmark = [
    pytest.mark.filterwarnings("error:mlx_xent"),
    pytest.mark.usefixtures("tuned", "uncompiled"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(tiny_lm.save(tmp_path_factory.mktemp("examples") / "model"))


def printed(example, name, monkeypatch, capsys, *arguments):
    """Each figure of that name that the program prints."""
    monkeypatch.setattr(sys, "argv", ["example.py", *map(str, arguments)])
    example.main()
    return [float(x) for x in re.findall(rf"{name} (-?[\d.]+)", capsys.readouterr().out)]


def test_grpo_equals_its_loop_on_stored_logits_and_takes_no_more_matmuls(folder):
    def run():
        model, tokenizer = mlx_lm.load(folder)
        figures = list(grpo.train(model, tokenizer, 2))
        return figures, model.trainable_parameters()

    ours, stored = both_ways(grpo, run)
    for got, want in zip(ours.result[0], stored.result[0], strict=True):
        assert got == pytest.approx(want, rel=1e-3, abs=1e-7)
        assert got["reward"] > 0 and got["kl"] > 0 and got["loss"] < 0
    assert_same_tree(ours.result[1], stored.result[1], 1e-5)
    assert ours.matmuls == stored.matmuls  # so two for the head in an update, and one otherwise


def test_grpo_projects_and_counts_only_the_completion(monkeypatch):
    model, prompt = build("llama"), list(range(1, 21))
    mx.random.seed(1)
    end = grpo.sample(model, prompt, end=-1)[1][0, 3].item()
    mx.random.seed(1)
    inputs, completions = grpo.sample(model, prompt, end)
    assert completions[0, 3] == end
    for tokens, row in zip(inputs.tolist(), completions.tolist(), strict=True):
        n = row.index(end) + 1 if end in row else len(row)
        assert [token != -100 for token in row] == [i < n for i in range(len(row))]
        assert tokens[: len(prompt) + n - 1] == prompt + row[: n - 1]

    monkeypatch.setattr(grpo, "token_stats", lambda logits, _: logits)
    logits = grpo.statistics(model, inputs, completions)
    assert logits.head is model.lm_head and logits.hidden.shape[:2] == completions.shape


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


@pytest.mark.parametrize(
    "name, changes",
    [
        ("llama", {}),
        ("gemma2", {"final_logit_softcapping": 2.0}),  # found on a copy of the model and its cache
        ("gemma3_text", {"sliding_window": 8}),
        ("mamba", {}),
    ],
)
def test_scoring_through_a_cache_matches_one_call_and_takes_no_more_matmuls(name, changes):
    model, tokens = build(name, **changes).eval(), mx.random.randint(0, VOCAB, (2, 24))
    tokens[0, -1] = model(tokens[:, :-1])[0, -1].argmax()
    log_p = to_torch(model(tokens[:, :-1])).log_softmax(-1)  # in one call, with no cache
    targets = to_torch(tokens[:, 1:])

    ours, stored = both_ways(score, lambda: score.score(model, tokens, 10))
    for logprobs, is_greedy in ours.result, stored.result:
        assert_loss(logprobs, log_p.gather(-1, targets[..., None])[..., 0])
        assert is_greedy.tolist() == (log_p.argmax(-1) == targets).tolist()
        assert is_greedy.any() and not is_greedy.all()
    assert ours.matmuls == stored.matmuls


def test_grpo_runs_as_a_program(folder, monkeypatch, capsys):
    (entropy,) = printed(grpo, "entropy", monkeypatch, capsys, "--model", folder, "--steps", 1)
    assert 0 < entropy <= math.log(VOCAB)


def test_distill_runs_as_a_program(folder, monkeypatch, capsys):
    arguments = distill, "loss", monkeypatch, capsys, "--teacher", folder, "--steps", 1
    assert printed(*arguments)[0] > 0
    assert printed(*arguments, "--student", folder) == [0]


def test_score_runs_as_a_program(folder, tmp_path, monkeypatch, capsys):
    (file := tmp_path / "text.txt").write_text(text := distill.TEXTS[0])
    got = printed(score, "perplexity", monkeypatch, capsys, file, "--model", folder)
    model, tokenizer = mlx_lm.load(folder)
    tokens = mx.array(tokenizer.encode(text))
    log_p = to_torch(model(tokens[None, :-1])[0]).log_softmax(-1)
    want = (-log_p[range(len(log_p)), to_numpy(tokens[1:])].mean()).exp()
    assert got == pytest.approx([want.item()], abs=1e-3)
