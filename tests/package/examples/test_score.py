"""examples/score.py scores tokens as one call of the model on stored logits does."""

import mlx.core as mx
import pytest

from ..support.architectures import VOCAB, build
from ..support.compare import assert_loss, to_numpy
from ..support.reference import to_torch
from ..support.stored import both_ways, uncompiled  # noqa: F401

mlx_lm = pytest.importorskip("mlx_lm")
score = pytest.importorskip("examples.score")
pytestmark = [
    pytest.mark.filterwarnings("error:mlx_xent"),
    pytest.mark.usefixtures("tuned", "uncompiled"),
]


@pytest.mark.parametrize(
    "name, changes",
    [
        ("llama", {}),
        ("gemma2", {"final_logit_softcapping": 2.0}),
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


def test_score_runs_as_a_program(folder, tmp_path, printed):
    text, file = "A river is a stream of fresh water that flows to the sea.", tmp_path / "text.txt"
    file.write_text(text)
    got = printed(score, "perplexity", file, "--model", folder)
    model, tokenizer = mlx_lm.load(folder)
    tokens = mx.array(tokenizer.encode(text))
    log_p = to_torch(model(tokens[None, :-1])[0]).log_softmax(-1)
    want = (-log_p[range(len(log_p)), to_numpy(tokens[1:])].mean()).exp()
    assert got == pytest.approx([want.item()], abs=1e-3)
