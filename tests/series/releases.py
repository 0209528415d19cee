"""Stand-ins for later revisions of MLX. Like the real ones, they do not descend from the base."""

import re

from tests.series.patch_text import PATCHES, added_lines
from tests.series.stand_in import BASE, edit, git, wheel_text
from tests.wheels import LATER_VERSION, unpacked

METAL = "mlx/backend/metal"
HEADER = f"{METAL}/kernels/cross_entropy.h"
KERNEL_FILES = [f"{METAL}/cross_entropy.cpp", HEADER, f"{METAL}/kernels/cross_entropy.metal"]
BINDINGS = "python/src/fast.cpp"
NANOBIND = "FetchContent_Declare(\n  nanobind\n  GIT_REPOSITORY nanobind.git\n  GIT_TAG v9.8.7)\n"


def publish(project, tag, *changes):
    """Tags the base's files, with `changes` made and every line shifted, in the remote."""
    remote = project.root.parent / "upstream"
    if not remote.exists():
        git(project.root, "clone", "--quiet", project.remote, remote)
        project.set_url(remote.as_uri())
    git(remote, "checkout", "--quiet", "--orphan", f"up-to-{tag}", project.base)
    (remote / "CMakeLists.txt").write_text(NANOBIND)
    for change in changes:
        change(remote)
    for path in BASE["files"]:
        (remote / path).write_text("// new\n" * 7 + (remote / path).read_text())
    git(remote, "add", ".")
    git(remote, "commit", "--quiet", "-m", tag)
    git(remote, "tag", "--annotate", "-m", tag, tag)
    return git(remote, "rev-parse", "HEAD")


def replacing(path, old, new):
    return lambda repo: edit(repo / path, old, new)


def lines(first, last):
    return "".join(f"line {i}\n" for i in range(first, last + 1))


def own_kernel(repo):
    """The files of the later wheel, and for those that it lacks, what is known of them."""
    for path in [HEADER, *(path for path, file in BASE["files"].items() if file["in_wheel"])]:
        (repo / path).write_text(wheel_text(path, LATER_VERSION))
    (repo / KERNEL_FILES[0]).write_text("void CrossEntropy::eval_gpu() {}\n")
    (repo / KERNEL_FILES[2]).write_text("their instantiations\n")
    getter = added_lines(f"{METAL}/kernels.h").replace("logits", "in")
    edit(repo / METAL / "kernels.h", "line 70\n", getter)
    edit(repo / METAL / "jit_kernels.cpp", "line 362\n", "their getter\n")
    edit(repo / METAL / "primitives.cpp", lines(218, 239), "")
    edit(repo / BINDINGS, lines(192, 193), later_docstring())


def later_docstring():
    """The docstring of `mx.fast.cross_entropy`, from the later wheel's type stubs."""
    stubs = (unpacked("mlx", LATER_VERSION) / "core/fast.pyi").read_text("utf-8")
    return re.search(r'def cross_entropy.*?"""(.*?)"""', stubs, flags=re.S)[1] + "\n"


def no_fused_op(repo):
    path = repo / "mlx/fast_primitives.h"
    path.write_text(re.sub(r"class CrossEntropy.*?\n};\n", "", path.read_text(), flags=re.S))


# The first fix, merged without its test.
merged_fix = replacing("mlx/fast.cpp", lines(260, 282), added_lines("mlx/fast.cpp", PATCHES[:1]))
# Inside the lines that the third fix replaces.
conflict = replacing("mlx/fast.cpp", "line 224\n", "their own mending\n")
