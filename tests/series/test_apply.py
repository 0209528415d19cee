"""apply.sh and export.sh, on the stand-in tree."""

import pytest

from tests.series.patch_text import PATCHES
from tests.series.stand_in import commit_file, edit, git, snapshot

APPLY = "scripts/apply.sh"
EXPORT = "scripts/export.sh"
TRAILERS = ("Remove-Lines:", "Part-Of:", "Reword:")
NEW_FILE = "mlx/backend/metal/cross_entropy.cpp"


def test_each_patch_becomes_a_commit(applied):
    assert git(applied.mlx, "rev-parse", f"HEAD~{len(PATCHES)}") == applied.base
    assert git(applied.mlx, "status", "--porcelain") == ""
    for back, patch in enumerate(reversed(PATCHES)):
        lines = patch.read_text().removeprefix("Subject: [PATCH] ").split("\n---\n")[0].split("\n")
        message = "\n".join(line for line in lines if not line.startswith(TRAILERS))
        assert git(applied.mlx, "log", "-1", "--format=%B", f"HEAD~{back}") == message.strip()


def test_a_second_apply_changes_nothing_and_undo_restores_the_base(project, applied):
    repo = project.clone()
    (repo / "notes.txt").write_text("mine")
    files, index, _, branches = snapshot(repo)

    project.run(APPLY, repo.name)
    assert git(repo, "rev-parse", "HEAD") == git(applied.mlx, "rev-parse", "HEAD")
    before = snapshot(repo)
    assert "already applied" in project.run(APPLY, repo)
    assert snapshot(repo) == before

    for _ in range(2):
        project.run(APPLY, "--undo", repo)
        assert snapshot(repo) == (files, index, f"{project.base}\n", branches)


def test_changed_patches_replace_the_applied_ones(project):
    project.run(APPLY)
    (project.root / "src" / NEW_FILE).write_text("changed\n")
    project.run("scripts/refresh.py")
    project.run(APPLY)
    assert (project.mlx / NEW_FILE).read_text() == "changed\n"
    assert git(project.mlx, "rev-parse", f"HEAD~{len(PATCHES)}") == project.base


def test_apply_never_drops_a_users_commits(project):
    project.run(APPLY)
    commit_file(project.mlx, NEW_FILE, "tuned\n")
    assert "already applied" in project.run(APPLY)
    assert "not the series'" in project.refusal(project.mlx, "--undo")
    edit(project.root / "patches" / PATCHES[0].name, "Fix", "Mend")
    assert "not the series'" in project.refusal(project.mlx)


def test_apply_refuses_a_checkout_in_the_middle_of_a_bisect(project):
    project.run(APPLY)
    git(project.mlx, "bisect", "start", "HEAD", project.base)
    assert "in the middle of" in project.refusal(project.mlx)


def test_the_empty_submodule_may_be_named_and_hold_a_finder_file(project):
    project.mlx.mkdir(exist_ok=True)
    (project.mlx / ".DS_Store").touch()
    assert "Applied" in project.run(APPLY, project.mlx)
    assert (project.mlx / NEW_FILE).exists()


def test_apply_refuses_a_checkout_that_is_not_at_the_base(project):
    repo = project.clone()
    git(repo, "checkout", "--quiet", "origin/HEAD")
    assert f"git checkout --detach {project.base}" in project.refusal(repo)
    git(repo, "checkout", "--quiet", "--orphan", "unrelated")
    git(repo, "commit", "--quiet", "-m", "Unrelated")
    assert "not at the series' base" in project.refusal(repo)


def test_apply_refuses_a_file_that_is_not_the_pinned_blob(project):
    blob = git(project.remote, "rev-parse", "HEAD:mlx/fast.cpp")
    edit(project.root / "patches/base", blob, "0" * 40)
    assert "mlx/fast.cpp is not the file" in project.refusal(project.clone())


def test_apply_and_undo_refuse_a_checkout_with_local_edits(project):
    repo = project.clone()
    (repo / "mlx/export.cpp").write_text("mine\n")
    assert "local edits" in project.refusal(repo)
    git(repo, "add", ".")
    assert "local edits" in project.refusal(repo)
    assert "local edits" in project.refusal(repo, "--undo")


@pytest.mark.parametrize("ignored", ["", NEW_FILE])
def test_apply_refuses_to_overwrite_an_untracked_file(project, ignored):
    repo = project.clone()
    (repo / NEW_FILE).write_text("mine\n")
    (repo / ".git/info").mkdir(exist_ok=True)
    (repo / ".git/info/exclude").write_text(ignored)
    assert NEW_FILE in project.refusal(repo)


@pytest.mark.parametrize(
    "old, new",
    [
        ("-        mx.cuda.is_available()", "-        something_else()"),
        ("fast.cpp 192-193", "fast.cpp 192-9999"),
        ("python/src/fast.cpp 192", "missing.cpp 192"),
    ],
)
def test_a_patch_that_does_not_apply_is_named_and_leaves_nothing_behind(project, old, new):
    edit(project.root / "patches/0007-nn-losses.patch", old, new)
    assert "0007-nn-losses.patch does not apply" in project.refusal(project.clone())
    project.run(APPLY, status=1)
    assert list(project.mlx.iterdir()) == []


def test_a_failed_fetch_is_reported_and_leaves_nothing_behind(project):
    project.set_url((project.root / "gone").as_uri())
    assert "Could not fetch" in project.run(APPLY, status=1)
    assert list(project.mlx.iterdir()) == list((project.root / "build").iterdir()) == []


def test_apply_refuses_a_folder_that_is_not_a_git_checkout(project):
    (project.mlx / "notes.txt").write_text("mine")
    for args in [[], ["--undo"], ["missing"]]:
        assert "not a git checkout" in project.run(APPLY, *args, status=1)
    assert [path.name for path in project.mlx.iterdir()] == ["notes.txt"]


def test_exported_patches_give_the_same_tree_with_git_am(project, applied):
    applied.run(EXPORT, project.root / "out")
    exported = sorted((project.root / "out").iterdir())
    assert len(exported) == len(PATCHES)
    assert "\n line 259\n-line 260\n" in exported[0].read_text()

    repo = project.clone()
    git(repo, "am", "--quiet", *exported)
    assert git(repo, "rev-parse", "HEAD^{tree}") == git(applied.mlx, "rev-parse", "HEAD^{tree}")


def test_each_exported_fix_applies_alone_with_its_test(project, applied):
    applied.run(EXPORT, project.root / "out")
    repo = project.clone()
    for patch in sorted((project.root / "out").iterdir())[:4]:
        git(repo, "checkout", "--quiet", "--detach", project.base)
        git(repo, "am", "--quiet", patch)
        assert git(repo, "rev-parse", "HEAD~") == project.base
        assert len(list(repo.glob("python/tests/test_*.py"))) == 1


def test_export_refuses_an_unapplied_series_a_full_folder_and_local_edits(project):
    assert "not applied" in project.run(EXPORT, "out", status=1)
    assert "not applied" in project.run(EXPORT, "out", project.clone(), status=1)
    project.run(APPLY)
    assert "not empty" in project.run(EXPORT, project.root, status=1)
    (project.mlx / NEW_FILE).write_text("mine\n")
    assert "local edits" in project.run(EXPORT, "out", status=1)
    assert not (project.root.parent / "out").exists()
