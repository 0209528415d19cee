"""`python -m mlx_xent dwq` trains the student that `mlx_lm.dwq` does, without storing logits."""

# ruff: noqa: F811 (the fixtures of lm_commands)

import json
import re
from pathlib import Path
from unittest.mock import Mock, patch

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

from mlx_xent import __main__
from mlx_xent.logits.settings import Settings
from mlx_xent.loop import backward, chunks, read

from ..support import tiny_lm
from ..support.compare import assert_near, to_numpy
from ..support.lm_commands import run, stored, texts  # noqa: F401
from ..support.memory import settled_memory

mlx_lm = pytest.importorskip("mlx_lm")
dwq = pytest.importorskip("mlx_lm.quant.dwq")
granite = pytest.importorskip("mlx_lm.models.granite")
pytestmark = pytest.mark.usefixtures("tuned", "texts")

# These flags give two steps, on batches with padding, and one batch to validate.
FLAGS = "--model model --data-path data --num-samples 8 --batch-size 4 --max-seq-length 25 "
FLAGS += "--bits 2 --group-size 32 --learning-rate 1e-3"
ROWS, VOCAB = 4 * 24, 1100
NUMBER = r"\d+\.\d+"


def save_model(name, vocab_size=VOCAB, **changes):
    """gemma2 has a soft-cap and a tied head. granite has a scale, and a head that DWQ freezes."""
    tiny_lm.save(Path("model"), name, name == "gemma2", vocab_size, num_hidden_layers=1, **changes)


@pytest.fixture
def passes(monkeypatch):
    """For each pass over the chunks, its number of rows and the gradients that it takes."""
    found = []

    def spy(fn, inputs, wanted, *rest):
        found.append((inputs.n_rows, {(wanted.head, name) for name in wanted.names}))
        return chunks.chunked_forward_backward(fn, inputs, wanted, *rest)

    monkeypatch.setattr(read, "chunked_forward_backward", spy)
    monkeypatch.setattr(backward, "chunked_forward_backward", spy)
    return found


@pytest.fixture
def steps(monkeypatch):
    """The parameters before each step, and their gradients."""
    found = []

    class Recording(dwq.optimizers.Adam):
        def apply_gradients(self, gradients, parameters):
            found.append((dict(tree_flatten(parameters)), dict(tree_flatten(gradients))))
            return super().apply_gradients(gradients, parameters)

    monkeypatch.setattr(dwq.optimizers, "Adam", Recording)
    return found


def their_main():
    """Run mlx-lm's DWQ with its KL in float32. In bfloat16, its third digit is rounding."""
    kl = dwq.kl_div_loss
    with patch.object(dwq, "kl_div_loss", lambda *z: kl(*(x.astype(mx.float32) for x in z))):
        dwq.main()


def assert_same_report(ours, theirs):
    assert re.sub(NUMBER, "", ours.out) == re.sub(NUMBER, "", theirs.out)
    got, want = ([*map(float, re.findall(NUMBER, x.out))] for x in (ours, theirs))
    assert got == pytest.approx(want, abs=1.5e-3)  # 3 digits
    before, after = re.findall(f"Validation: .* loss=({NUMBER})", ours.out)
    assert float(after) < float(before)


def files(folder):
    return {str(p.relative_to(folder)): p for p in Path(folder).rglob("*") if p.is_file()}


def layout(arrays):
    return {name: (x.shape, x.dtype) for name, x in arrays.items()}


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("gemma2", ""),
        ("gemma2", "--target-dir {}-targets"),
        pytest.param("gemma2", "--grad-checkpoint", marks=pytest.mark.slow),
        pytest.param("granite", "", marks=pytest.mark.slow),
        pytest.param("granite", "--target-dir {}-targets", marks=pytest.mark.slow),
    ],
)
def test_dwq_trains_the_same_student_as_mlx_lm(
    run, stored, passes, steps, monkeypatch, name, extra
):
    save_model(name)
    block = mlx_lm.models.gemma2.TransformerBlock
    monkeypatch.setattr(block, "__call__", block.__call__)  # to undo --grad-checkpoint
    ours = run(__main__.main, f"dwq {FLAGS} {extra.format('our')} --mlx-path ours")
    assert set(stored()) == {False}
    theirs = run(their_main, f"{FLAGS} {extra.format('their')} --mlx-path theirs")
    assert True in stored()
    assert_same_report(ours, theirs)

    # A batch takes one pass, without the padding, and with gradients only in a step.
    wanted = {(0, k) for k in (["x", "scales", "biases"] if name == "gemma2" else ["x"])}
    assert len(passes) == (7 if "--target-dir" in extra else 4)
    assert [keys for _, keys in passes[-4:]] == [set(), wanted, wanted, set()]
    assert all(rows < ROWS for rows, _ in passes[-4:])

    (start, got), _, (_, want), _ = steps
    assert got.keys() == want.keys()
    for key in want:
        assert_near(got[key], to_numpy(want[key]), 2**-6)  # a few roundings to bfloat16

    got, want = files("ours"), files("theirs")
    assert got.keys() == want.keys()
    for file in want.keys() - {"model.safetensors"}:
        assert got[file].read_bytes() == want[file].read_bytes()
    got, want = mx.load("ours/model.safetensors"), mx.load("theirs/model.safetensors")
    assert layout(got) == layout(want)
    for key in want.keys() - start.keys():
        assert mx.array_equal(got[key], want[key])
    got, want = (mx.concatenate([(x[k] - start[k]).flatten() for k in start]) for x in (got, want))
    assert_near(got, to_numpy(want), 0.15)  # Adam makes a whole step of a tiny gradient's rounding

    got, want = (mlx_lm.generate(*mlx_lm.load(x), "3 sq", max_tokens=3) for x in ("ours", "theirs"))
    assert got == want != ""


def test_our_dwq_and_mlx_lms_can_use_each_others_saved_targets(run, stored):
    save_model("granite")
    run(__main__.main, f"dwq {FLAGS} --target-dir ours --targets-only")
    assert set(stored()) == {False}
    run(their_main, f"{FLAGS} --target-dir theirs --targets-only")
    assert not Path("mlx_model").exists()

    assert files("ours").keys() == files("theirs").keys() and len(files("ours")) == 3
    for file in files("ours"):
        got, want = (mx.load(f"{folder}/{file}") for folder in ("ours", "theirs"))
        assert layout(got) == layout(want)
        got, want = (
            {k: mx.take_along_axis(x, mx.argsort(a["indices"]), -1) for k, x in a.items()}
            for a in (got, want)
        )
        assert mx.array_equal(got["indices"], want["indices"])
        assert_near(got["logits"], to_numpy(want["logits"]), 1e-6)

    theirs = run(their_main, f"{FLAGS} --target-dir ours --mlx-path student")
    assert_same_report(run(__main__.main, f"dwq {FLAGS} --target-dir theirs"), theirs)
    with pytest.raises(ValueError, match=r"--target-dir has targets shaped \(4, 24\) for a batch"):
        run(
            __main__.main, f"dwq {FLAGS} --target-dir ours --batch-size 2 --quantized-model student"
        )


@pytest.mark.slow
@pytest.mark.parametrize("extra", ["", "--target-dir targets"])
def test_the_peak_memory_of_dwq_is_below_the_size_of_the_logits(run, monkeypatch, extra):
    save_model("gemma2", vocab_size=16384, hidden_size=32)
    Path("data/train.jsonl").write_text("\n".join([json.dumps({"text": "x" * 70})] * 16))
    monkeypatch.setattr(Settings, "max_logit_bytes", 1 << 20)
    before = settled_memory()
    mx.reset_peak_memory()
    run(__main__.main, f"dwq {FLAGS} {extra} --batch-size 8 --max-seq-length 65")
    assert mx.get_peak_memory() - before < 8 * 64 * 16384 * 2  # the student's, in bfloat16


def mixed(path, _):
    return {"bits": 6, "group_size": 32} if "q_proj" in path else True


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"q_bits": 8}, "--bits 8"),
        ({"q_group_size": 64}, "--group-size 64"),
        ({"quant_predicate": mixed}, "--bits 2 and 6"),
    ],
)
def test_dwq_refuses_a_model_that_is_already_quantized_in_another_way(run, options, flag):
    save_model("granite")
    mlx_lm.convert("model", "teacher", quantize=True, **{"q_bits": 2, "q_group_size": 32} | options)
    printed = run(__main__.main, f"dwq {FLAGS} --model teacher --mlx-path student", status=2)
    assert f"already quantized with {flag}" in printed.err and "--quantized-model" in printed.err
    assert not Path("student").exists()


def test_dwq_accepts_a_quantized_model_that_sets_the_bits_of_some_layers_itself(run, monkeypatch):
    class TrainingStarts(Exception):
        pass

    save_model("granite")
    monkeypatch.setattr(granite.Model, "quant_predicate", staticmethod(mixed), raising=False)
    mlx_lm.convert("model", "teacher", quantize=True, q_bits=2, q_group_size=32)
    printed = run(__main__.main, f"dwq {FLAGS} --model teacher --bits 6", status=2)
    assert "already quantized with --bits 2, so" in printed.err

    monkeypatch.setattr(dwq.optimizers, "Adam", Mock(side_effect=TrainingStarts))
    with pytest.raises(TrainingStarts):
        run(__main__.main, f"dwq {FLAGS} --model teacher --bits 2")
