"""What the patches make of the base, and refresh.py."""

import re

import pytest

from tests.series.patch_text import PATCHES, added_lines
from tests.series.stand_in import BASE, git
from tests.wheels import ROOT

REFRESH = "scripts/refresh.py"
HEADER = "mlx/backend/metal/kernels/cross_entropy.h"

# For each file that no wheel has: the base's lines that go, and the start of
# the text that comes after a line of the base.
EDITS = {
    "mlx/backend/metal/CMakeLists.txt": (
        [],
        {46: "  make_jit_source(", 126: "          ${CMAKE_CURRENT_SOURCE_DIR}/"},
    ),
    "mlx/backend/metal/kernels/CMakeLists.txt": ([], {144: "  build_kernel("}),
    "mlx/backend/metal/kernels.h": ([], {66: "MTL::"}),
    "mlx/backend/metal/jit_kernels.cpp": ([], {362: "MTL::"}),
    "mlx/backend/metal/nojit_kernels.cpp": ([], {81: "MTL::"}),
    "mlx/backend/metal/primitives.cpp": ([16, *range(218, 240)], {}),
    "mlx/export.cpp": ([], {464: "      SERIALIZE_PRIMITIVE("}),
    "mlx/fast.cpp": (
        [*range(222, 230), 231, *range(260, 283)],
        {221: "  auto fallback", 230: "  // Saturate", 259: "  auto fallback"},
    ),
    "python/src/fast.cpp": ([192, 193], {191: "        Note: "}),
}


def changes(repo, path):
    """The numbered lines that a file has lost, and the text that follows those it kept."""
    parts = re.split(r"^line (\d+)\n", (repo / path).read_text(), flags=re.M)
    kept = dict(zip(map(int, parts[1::2]), parts[2::2], strict=True))
    removed = [i for i in range(1, BASE["files"][path]["lines"] + 1) if i not in kept]
    return removed, {i: text for i, text in kept.items() if text}


def test_the_base_is_pinned_alike_everywhere(remote):
    commit, *rows = (ROOT / "patches/base").read_text().splitlines()
    assert commit == BASE["commit"]
    assert sorted(rows) == sorted(f"{file['blob']} {path}" for path, file in BASE["files"].items())
    for path, file in BASE["files"].items():
        if file["in_wheel"]:
            assert git(remote, "rev-parse", f"HEAD:{path}") == file["blob"]


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
def test_the_submodule_is_at_the_base():
    entry = git(ROOT, "-c", f"safe.directory={ROOT}", "ls-files", "--stage", "mlx")
    assert entry.split()[:2] == ["160000", BASE["commit"]]


def test_the_patches_hunks_have_no_context_lines():
    for patch in PATCHES:
        diff = patch.read_text().split("\n---\n", 1)[1]
        assert not re.findall(r"^(?: .*|@@.*@@.+)", diff, flags=re.M), patch.name


@pytest.mark.parametrize("path", [p for p, file in BASE["files"].items() if not file["in_wheel"]])
def test_the_patches_edits_land_on_the_right_lines(applied, path):
    removed, added = changes(applied.mlx, path)
    expected_removed, starts = EDITS[path]
    assert removed == expected_removed
    assert added.keys() == starts.keys()
    assert all(added[line].startswith(start) for line, start in starts.items())


def test_the_files_that_the_patches_add_are_those_of_src(applied):
    paths = git(applied.mlx, "diff", "--name-only", "--diff-filter=A", applied.base).split()
    assert HEADER in paths
    for path in paths:
        assert (applied.mlx / path).read_bytes() == (ROOT / "src" / path).read_bytes(), path


@pytest.mark.parametrize(
    "number, path, removed, after",
    [
        ("0001", "mlx/fast.cpp", range(260, 283), 259),
        ("0002", "mlx/fast.cpp", [231], 230),
        ("0003", "mlx/fast.cpp", range(222, 230), 221),
        ("0004", "mlx/export.cpp", [], 464),
    ],
)
def test_each_fix_applies_alone(project, number, path, removed, after):
    for patch in (project.root / "patches").glob("*.patch"):
        if not patch.name.startswith(number):
            patch.unlink()
    project.run("scripts/apply.sh")
    text = added_lines(path, (project.root / "patches").glob("*.patch"))
    assert changes(project.mlx, path) == (list(removed), {after: text})


def test_refresh_finds_and_rewrites_a_patch_that_differs_from_src(project):
    source = project.root / "src" / HEADER
    patch = project.root / "patches/0005-metal-kernels.patch"
    original, original_patch = source.read_text(), patch.read_text()
    source.write_text("diff --git a/x b/x\n\n\\1 one\n")
    assert patch.name in project.run(REFRESH, "--check", status=1)
    assert patch.read_text() == original_patch

    project.run(REFRESH)
    project.run(REFRESH, "--check")
    assert added_lines(HEADER, [patch]) == source.read_text()

    source.write_text(original)
    project.run(REFRESH)
    assert patch.read_text() == original_patch


def test_refresh_needs_a_patch_for_each_file_and_a_file_for_each_patch(project):
    (project.root / "src/new.h").write_text("new\n")
    assert "added by no patch (see --help): new.h" in project.run(REFRESH, status=1)
    (project.root / "src" / HEADER).unlink()
    assert f"not in src/: {HEADER}" in project.run(REFRESH, status=1)
