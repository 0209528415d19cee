"""apply.sh --onto, and export.sh after it, on stand-in histories."""

import shutil

import pytest

from tests.series.patch_text import PATCHES, added_lines
from tests.series.releases import (
    BINDINGS,
    HEADER,
    KERNEL_FILES,
    METAL,
    conflict,
    merged_fix,
    no_fused_op,
    own_kernel,
    publish,
    replacing,
)
from tests.series.stand_in import BASE, commit_file, git, snapshot
from tests.wheels import ROOT

APPLY = "scripts/apply.sh"
EXPORT = "scripts/export.sh"


def head(repo):
    return git(repo, "rev-parse", "HEAD")


def changed(repo, revision):
    return set(git(repo, "diff", "--name-only", revision).split())


def test_the_whole_series_follows_shifted_lines_on_a_release_with_stubs(project, applied):
    revision = publish(project, "v1")
    assert "Left out" not in project.run(APPLY, "--onto", "v1")
    assert git(project.mlx, "rev-parse", f"HEAD~{len(PATCHES)}") == revision
    assert changed(project.mlx, revision) == changed(applied.mlx, applied.base)
    for path in changed(applied.mlx, applied.base):
        shift = "// new\n" * 7 * (path in BASE["files"])
        assert (project.mlx / path).read_text() == shift + (applied.mlx / path).read_text()
    messages = ["log", f"-{len(PATCHES)}", "--format=%B"]
    assert git(project.mlx, *messages) == git(applied.mlx, *messages)


def test_a_releases_own_kernel_is_replaced_and_its_wiring_left_alone(project):
    revision = publish(project, "v2", own_kernel)
    assert "Left out" not in project.run(APPLY, "--onto", "v2")
    new_files = {str(path.relative_to(ROOT / "src")) for path in ROOT.glob("src/**/*.py")}
    fixed = {"mlx/fast.cpp", "mlx/export.cpp", "mlx/fast_primitives.h", BINDINGS}
    assert changed(project.mlx, revision) == {*KERNEL_FILES, *new_files, *fixed}
    for path in KERNEL_FILES:
        assert (project.mlx / path).read_bytes() == (ROOT / "src" / path).read_bytes()

    # The docstring changes in the commit that makes the CPU accumulate in float32.
    assert "dtype of the logits" in git(project.mlx, "show", f"{revision}:{BINDINGS}")
    docstring = (project.mlx / BINDINGS).read_text()
    assert "dtype of the logits" not in docstring and "also accumulates in float32." in docstring
    message = git(project.mlx, "log", "--format=%B", f"{revision}..", "--", BINDINGS)
    assert message.startswith("Fix the fallback of fast::cross_entropy") and "Reword" not in message

    # The pull requests: each alone, and all in a row.
    project.run(EXPORT, "--onto", "v2", project.root / "out")
    exported = sorted((project.root / "out").iterdir())
    assert len(exported) == 7
    fork = project.root.parent / "upstream"
    for patches in [*([patch] for patch in exported), exported]:
        git(fork, "checkout", "--quiet", "--detach", revision)
        git(fork, "am", "--quiet", *patches)
    assert git(fork, "rev-parse", "HEAD^{tree}") == git(project.mlx, "rev-parse", "HEAD^{tree}")

    # Once all are merged, nothing is left to apply.
    git(fork, "tag", "merged")
    output = project.run(APPLY, "--onto", "merged")
    assert output.count("merged already has it") == 7 and head(project.mlx) == head(fork)


def test_a_fix_that_is_there_or_conflicts_is_left_out_with_its_test(project):
    publish(project, "v2", own_kernel, merged_fix, conflict)
    output = project.run(APPLY, "--onto", "v2")
    assert [line for line in output.splitlines() if line.startswith("Left out")] == [
        "Left out 0001-vjp-fallback.patch: v2 already has it.",
        "Left out 0003-forward-fallback.patch: it conflicts with v2 in mlx/fast.cpp.",
    ]
    text = (project.mlx / "mlx/fast.cpp").read_text()
    counts = [text.count(added_lines("mlx/fast.cpp", [patch])) for patch in PATCHES[:3]]
    assert counts == [1, 1, 0] and "line 223\ntheir own mending\nline 225\n" in text
    assert "dtype of the logits" in (project.mlx / BINDINGS).read_text()  # which is still so
    tests = {path.stem for path in project.mlx.glob("python/tests/*")}
    assert tests == {f"test_fast_cross_entropy{end}" for end in ["", "_targets", "_export"]}


def test_a_second_apply_onto_needs_no_network_and_undo_goes_to_the_revision(project):
    revision = publish(project, "v2", own_kernel, conflict)
    repo = project.clone()  # whose origin, like a fork, lacks the tag
    branches = git(repo, "for-each-ref")
    project.run(APPLY, "--onto", "v2", repo)
    assert git(repo, "for-each-ref") == branches
    assert git(repo, "rev-parse", "--is-shallow-repository") == "false"

    shutil.rmtree(project.root.parent / "upstream")
    before = snapshot(repo)
    for name in ["v2", "HEAD"]:
        assert "already applied" in project.run(APPLY, repo, "--onto", name)
    assert f"has the series on {revision}" in project.refusal(repo)
    assert snapshot(repo) == before

    for args in [[], [], ["--onto", "v2"]]:
        project.run(APPLY, "--undo", *args, repo)
        assert head(repo) == revision
    assert "not applied" in project.run(EXPORT, "out", repo, status=1)


@pytest.mark.slow
def test_apply_onto_moves_the_series_between_a_branch_a_commit_and_the_base(project, applied):
    first, second = publish(project, "v1"), publish(project, "v2", own_kernel)
    project.run(APPLY)
    project.run(APPLY, "--onto", "up-to-v1")
    assert git(project.mlx, "rev-parse", f"HEAD~{len(PATCHES)}") == first
    project.run(APPLY, "--onto", second)
    assert git(project.mlx, "rev-parse", "HEAD~7") == second
    assert "not applied on up-to-v1" in project.run(EXPORT, "--onto", "up-to-v1", "out", status=1)
    project.run(APPLY, "--onto", project.base)
    assert head(project.mlx) == head(applied.mlx)


def test_apply_onto_never_drops_a_users_commits(project):
    publish(project, "v1")
    repo = project.clone()
    git(repo, "checkout", "--quiet", "--detach")
    commit_file(repo, "mine.txt", "on no branch\n")
    assert "not the series'" in project.refusal(repo, "--onto", "v1")

    git(repo, "branch", "kept")
    project.run(APPLY, "--onto", "v1", repo)
    commit_file(repo, HEADER, "tuned\n")
    assert "already applied" in project.run(APPLY, "--onto", "v1", repo)
    assert "not the series'" in project.refusal(repo, "--onto", "kept")
    assert "not the series'" in project.refusal(repo, "--undo")


REFUSED = {
    "no fused cross entropy": [no_fused_op],
    "0006-metal-primitives.patch conflicts": [replacing(f"{METAL}/primitives.cpp", "line 220", "")],
    "take other arguments": [
        replacing("mlx/fast_primitives.h", "  CrossEntropy(", "  CrossEntropy(int a,")
    ],
    "other kernels or parameters": [own_kernel, replacing(HEADER, "float* loss", "float* lse")],
    "does not declare get_cross": [own_kernel, replacing(f"{METAL}/kernels.h", "in)", "in, int)")],
    "only some of": [own_kernel, lambda repo: (repo / KERNEL_FILES[2]).unlink()],
    f"primitives in {METAL}/loss.cpp": [
        lambda repo: (repo / METAL / "loss.cpp").write_text("void CrossEntropyVJP::eval_gpu(")
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("reason", REFUSED)
def test_apply_onto_says_why_a_revision_cannot_take_the_series(project, reason):
    publish(project, "v3", *REFUSED[reason])
    assert reason in project.refusal(project.clone(), "--onto", "v3")


def test_a_refused_apply_onto_leaves_the_submodule_empty(project):
    publish(project, "v0", no_fused_op)
    assert "no fused cross entropy" in project.run(APPLY, "--onto", "v0", status=1)
    assert "Could not fetch v9" in project.run(APPLY, "--onto", "v9", status=1)
    assert list(project.mlx.iterdir()) == list((project.root / "build").iterdir()) == []


def test_apply_onto_refuses_a_missing_or_malformed_revision(project):
    assert "takes a tag, branch or commit" in project.refusal(project.clone(), "--onto", "v1:mine")
    for args in [["--onto"], ["--onto", ""], ["--onto", "--undo"]]:
        assert project.run(APPLY, *args, status=2).startswith("Usage")
