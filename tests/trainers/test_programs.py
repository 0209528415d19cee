"""A short form of benchmarks/trainers.py: whole programs, on stock MLX and through `run`."""

import re

import pytest

from benchmarks.support import tiny_models
from benchmarks.support.trainer_jobs import Job
from benchmarks.support.trainer_runs import CAN_COUNT_WORK, compare, launch

CHUNK = 16 * tiny_models.VOCAB * 4


def both_ways(folder, program, mode, **options):
    model = tiny_models.save(folder / "model", vision=program.startswith("mlx_vlm"))
    job = Job(program, mode, str(model), max_logit_bytes=CHUNK, **options)
    stock, ours = launch(job, folder / "stock", "stock"), launch(job, folder / "ours", "run")
    compare(job, stock, ours)
    assert "RuntimeWarning: mlx_xent" not in ours.stderr
    return stock, ours


@pytest.mark.parametrize(
    ("program", "mode", "flags"),
    [
        ("mlx_lm.lora", "sft", ""),
        ("mlx_lm_lora.train", "sft", ""),
        ("mlx_lm_lora.train", "sft", "--qat-enable"),  # which begins after the first step
        ("mlx_lm_lora.train", "dpo", ""),
        ("mlx_lm_lora.train", "grpo", ""),
        ("mlx_vlm.train", "sft", ""),
        ("mlx_vlm.train", "dpo", ""),
    ],
)
def test_a_training_program_gives_the_same_results_through_run_with_less_memory_and_work(
    tmp_path, program, mode, flags
):
    stock, ours = both_ways(tmp_path, program, mode, steps=3, sequences=3, flags=flags)
    assert ours.peak_bytes < stock.peak_bytes / 2
    if CAN_COUNT_WORK:
        assert 0 < ours.head_work < 0.8 * stock.head_work
    assert "logits: not stored" in ours.stderr and "STORED" not in ours.stderr
    if CAN_COUNT_WORK and mode == "sft":
        reported = float(re.search(r"matmul work: ([\d.]+) times", ours.stderr)[1])
        assert reported == pytest.approx(ours.head_work / stock.head_work, abs=0.02)


@pytest.mark.parametrize("program", ["mlx_lm generate", "mlx_vlm.generate"])
def test_a_generating_program_gives_the_same_text_through_run(tmp_path, program):
    stock, _ = both_ways(tmp_path, program, "generate", steps=16)
    assert len(set(re.findall(r"<\d+>", stock.text()))) > 4  # so that the text is what is compared
