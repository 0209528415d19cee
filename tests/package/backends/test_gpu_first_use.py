"""A GPU kernel that does not compile, or is wrong, is found at first use and never later."""

import re
from pathlib import Path

import mlx.core as mx
import pytest

from mlx_xent import backends
from mlx_xent.backends import gpu
from mlx_xent.backends.gpu import source
from tests import simulator
from tests.simulator.toolchain import clang

FOLDER = Path(gpu.__file__).parent
FILES = sorted(path.name for path in FOLDER.iterdir() if path.suffix in (".h", ".metal"))


def on_a_machine_with(language, make_kernel, monkeypatch):
    monkeypatch.setattr(mx.metal, "is_available", lambda: language == "metal")
    monkeypatch.setattr(mx.fast, f"{language}_kernel", make_kernel)


def edit_sources(edit, monkeypatch):
    def read(name):
        text = edit(name, (FOLDER / name).read_text())
        return re.sub(r'#include "(.+)"', lambda match: read(match[1]), text)

    monkeypatch.setattr(source, "load", read)


def zeros(output_shapes, output_dtypes, **_):
    return list(map(mx.zeros, output_shapes, output_dtypes))


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("language", ["metal", "cuda"])
def test_a_kernel_file_that_does_not_compile_is_found_at_first_use(language, name, monkeypatch):
    def compile_only(header, source, **_):
        if "#error" in header + source:
            raise RuntimeError(f"{name} is broken")
        return zeros

    language = "cuda" if name == "cuda_prelude.h" else language
    edit_sources(lambda file, text: "#error\n" * (file == name) + text, monkeypatch)
    on_a_machine_with(language, compile_only, monkeypatch)
    with pytest.warns(RuntimeWarning, match=f"plain MLX ops.*{name} is broken"):
        assert backends._load_tuned.__wrapped__(on_gpu=True) is backends.reference


def test_on_metal_first_use_compiles_every_branch_in_few_kernels(monkeypatch):
    kernels, marks = [], set()

    def mark(name, text):
        def after(match):
            marks.add(word := f"branch_{Path(name).stem}_{match.start()}_")
            return f"{match[0]}{word}\n"

        return re.sub(r"^#(if|else).*\n", after, text, flags=re.M)

    def record(header, source, **_):
        kernels.append(clang(header + source, "-E"))
        return zeros

    edit_sources(mark, monkeypatch)
    on_a_machine_with("metal", record, monkeypatch)
    with pytest.raises(RuntimeError, match="came out as 0"):
        gpu.load()
    assert marks and marks == set(re.findall(r"branch_\w+", "".join(kernels)))
    assert len(kernels) <= 9


def load_on_metal(monkeypatch):
    """Load the Metal back end on a Mac's GPU, or else in the simulator."""
    real = mx.fast.metal_kernel

    def simulated(**arguments):
        with monkeypatch.context() as patch:
            patch.setattr(mx.fast, "metal_kernel", real)
            return simulator.metal_kernel(**arguments)

    if not mx.metal.is_available():
        on_a_machine_with("metal", simulated, monkeypatch)
    with mx.stream(mx.gpu if real is mx.fast.metal_kernel else mx.cpu):
        return gpu.load()


def test_sound_metal_kernels_pass_the_trials_at_first_use(monkeypatch):
    assert load_on_metal(monkeypatch).name == "metal"


@pytest.mark.slow
@pytest.mark.skipif(mx.metal.is_available(), reason="a Mac's fast max may drop the NaN")
def test_a_max_that_keeps_nan_is_found_at_first_use(monkeypatch):
    edit_sources(lambda _, text: text.replace("precise::max", "max"), monkeypatch)
    with pytest.raises(RuntimeError, match="a KL with masked classes .* came out as nan"):
        load_on_metal(monkeypatch)
