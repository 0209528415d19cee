"""The C++ back end is compiled once and cached, and a build that fails says what to do."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import nanobind
import pytest

from mlx_xent.backends import cpu
from mlx_xent.backends.cpu import build, cache, probe

ROOT = Path(__file__).parents[3]
SOURCE = build.SOURCE

# This stands in for the real project, whose build takes seconds. It has two steps, the first of
# which is worth keeping, and logs each one that it starts.
PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(stand_in LANGUAGES NONE)
set(here ${CMAKE_SOURCE_DIR})
add_custom_command(OUTPUT object COMMAND echo compile >> ${here}/steps COMMAND echo code > object)
add_custom_command(OUTPUT _xent_cpu.so DEPENDS object
                   COMMAND echo link >> ${here}/steps COMMAND sh ${here}/link.sh)
add_custom_target(binary ALL DEPENDS _xent_cpu.so)
"""


class Project:
    def __init__(self, folder, working):
        self.folder, self.copy_working = folder, f"cp '{working}' _xent_cpu.so"
        folder.mkdir()
        (folder / "CMakeLists.txt").write_text(PROJECT)
        (folder / "steps").touch()
        self.links_with(self.copy_working)

    def links_with(self, script):
        (self.folder / "link.sh").write_text(script)

    def steps(self):
        return (self.folder / "steps").read_text().split()

    def start(self):
        script = (
            "import pathlib, sys; from mlx_xent.backends import cpu;"
            "cpu.build.SOURCE = pathlib.Path(sys.argv[1]); print(cpu.load().name)"
        )
        command = [sys.executable, "-c", script, self.folder]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, cwd=ROOT, text=True, **pipes)


@pytest.fixture(scope="module")
def working():
    return cache.ensure_binary()


@pytest.fixture
def project(working, tmp_path, monkeypatch):
    project = Project(tmp_path / "source", working)
    monkeypatch.setattr(build, "SOURCE", project.folder)
    monkeypatch.setenv("MLX_XENT_CACHE", str(tmp_path / "the cache"))
    # Each `load` looks at the cache, as in a new process.
    monkeypatch.setattr(cache, "load_extension", cache.load_extension.__wrapped__)
    return project


def failure(match):
    """Check that loading fails in this way and caches no binary, and return the message."""
    with pytest.raises(RuntimeError, match=match) as error:
        cpu.load()
    assert not list(Path(os.environ["MLX_XENT_CACHE"]).glob("*/*.so"))
    return str(error.value)


def log_of(message):
    return Path(message.split("; see ")[1]).read_text()


def test_the_extension_is_compiled_once_and_a_message_says_where(
    project, tmp_path, monkeypatch, capfd
):
    path = cache.ensure_binary()
    assert path.read_bytes() and path.parents[1] == tmp_path / "the cache"
    assert capfd.readouterr() == ("", f"mlx_xent: compiling the CPU kernels into {path.parent}\n")
    assert not list(path.parent.glob("objects-*"))

    monkeypatch.setenv("PATH", "")  # a cached binary needs no tools
    assert cache.ensure_binary() == path
    assert capfd.readouterr() == ("", "")
    assert project.steps() == ["compile", "link"]


@pytest.mark.parametrize("truncated", [False, True])
def test_ranks_that_start_together_share_one_build(project, truncated):
    if truncated:
        os.truncate(cache.ensure_binary(), 60_000)  # importing this raises SIGBUS
    project.links_with(f"sleep 0.5; {project.copy_working}")
    outputs = [rank.communicate() for rank in [project.start() for _ in range(3)]]
    assert [out for out, _ in outputs] == ["cpu\n"] * 3
    assert sum("compiling" in err for _, err in outputs) == 1
    assert project.steps() == ["compile", "link"] * (1 + truncated)


def test_a_killed_build_is_waited_for_and_not_trusted(project):
    half_done = project.folder / "half done"
    project.links_with(
        f"echo half > _xent_cpu.so; touch '{half_done}'; sleep 1;"
        f"echo orphan >> '{project.folder}/steps'; exit 1"
    )
    with project.start() as first:
        while not half_done.exists():
            assert first.poll() is None
            time.sleep(0.01)
        first.kill()
    (project.folder / "link.sh").unlink()  # the orphan keeps its own
    project.links_with(project.copy_working)
    assert cache.ensure_binary().exists()
    assert project.steps() == ["compile", "link", "orphan", "compile", "link"]


def test_a_failed_build_repeats_only_the_step_that_failed(project):
    project.links_with("echo no space left; exit 1")
    for _ in range(2):
        assert "no space left" in log_of(failure("did not compile"))
    project.links_with(project.copy_working)
    assert cache.ensure_binary().exists()
    assert project.steps() == ["compile", "link", "link", "link"]


def test_a_build_with_another_compiler_starts_afresh(project, monkeypatch):
    project.links_with("exit 1")
    failure("did not compile")
    monkeypatch.setenv("CXX", shutil.which("true"))
    failure("did not compile")
    assert project.steps() == ["compile", "link"] * 2


def test_a_failed_configuration_names_its_log(project):
    (project.folder / "CMakeLists.txt").write_text(PROJECT + "find_library(X absent REQUIRED)")
    assert "absent" in log_of(failure("could not configure"))


def test_a_binary_that_does_not_import_is_not_cached(project):
    project.links_with("echo text > _xent_cpu.so")
    assert "ImportError" in log_of(failure("do not run with MLX"))
    project.links_with(project.copy_working)
    assert cache.ensure_binary().exists()


def test_a_binary_that_aborts_does_not_take_the_process_down(project):
    source = "int x = (__builtin_abort(), 0);"
    project.links_with(f"echo '{source}' | c++ -shared -fPIC -xc++ - -o _xent_cpu.so")
    assert "exit status -6" in log_of(failure("do not run with MLX"))


DAMAGE = {
    "emptied": lambda path: os.truncate(path, 0),
    "cut short": lambda path: os.truncate(path, path.stat().st_size - 1),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "missing": Path.unlink,
    "a dead link": lambda path: (path.unlink(), path.symlink_to("nowhere")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_binary_is_built_again(project, working, damage):
    DAMAGE[damage](cache.ensure_binary())
    path = cache.ensure_binary()
    assert path.read_bytes() == working.read_bytes()
    assert list(path.parent.glob("*.so")) == [path]
    assert project.steps() == ["compile", "link"] * 2


@pytest.mark.parametrize(
    "name, damage",
    [("object", "zeroed"), ("build.ninja", "emptied"), ("CMakeCache.txt", "missing")],
)
def test_what_a_failed_build_left_is_dropped_if_damaged(project, tmp_path, name, damage):
    project.links_with("exit 1")
    failure("did not compile")
    (path,) = tmp_path.glob(f"the cache/*/objects-*/{name}")
    DAMAGE[damage](path)
    project.links_with(f"grep code object && {project.copy_working}")
    assert cache.ensure_binary().exists()
    assert project.steps() == ["compile", "link"] * 2


def test_a_sound_binary_that_no_longer_imports_names_the_folder_to_delete(project, monkeypatch):
    project.links_with("echo text > _xent_cpu.so")
    monkeypatch.setattr(build, "_probe_binary", lambda *_: None)
    path = cache.ensure_binary()
    with pytest.raises(RuntimeError) as error:
        cpu.load()
    assert f"delete {path.parent}" in str(error.value)


@pytest.mark.parametrize(
    "version, remedy",
    [("0.32.2.dev20260101+abc", "nanobind==2.15"), ("0.32.5", "nanobind==3"), ("0.40.0", "-U")],
)
def test_a_nanobind_mismatch_names_the_version_to_install(project, monkeypatch, version, remedy):
    script = project.folder / "probe.py"
    script.write_text(f"raise SystemExit({probe.WRONG_NANOBIND})")
    monkeypatch.setattr(probe, "__file__", str(script))
    monkeypatch.setattr(build, "MLX_VERSION", version)
    failure(f"does not match MLX .*pip install '?{remedy}")


@pytest.mark.parametrize("variable, match", [("PATH", "or set CXX"), ("CXX", "correct or unset")])
def test_a_missing_compiler_is_reported_with_its_remedy(project, monkeypatch, variable, match):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, str(project.folder / "nothing"))
    failure(f"no C\\+\\+ compiler.*{match}")


@pytest.mark.parametrize("setting", ["", "c++", "c++ -arch arm64"])
def test_a_macs_shim_is_not_a_compiler(project, monkeypatch, setting):
    shim = project.folder / "c++"
    shim.write_text("#!/bin/sh\necho No developer tools were found >&2; exit 1")
    shim.chmod(0o755)
    monkeypatch.setenv("PATH", str(project.folder))
    monkeypatch.setenv("CXX", setting)
    monkeypatch.setattr(build, "sys", SimpleNamespace(**vars(sys) | {"platform": "darwin"}))
    failure("No developer tools were found.*xcode-select --install")
    assert project.steps() == []


@pytest.mark.parametrize("package", ["cmake", "ninja", "nanobind"])
def test_a_missing_build_package_is_named(project, monkeypatch, package):
    monkeypatch.setenv("CXX", shutil.which("true"))
    monkeypatch.setenv("PATH", str(project.folder))
    monkeypatch.setitem(sys.modules, package, None)
    failure(f"pip install {package}")


def test_a_cache_that_cannot_be_written_names_the_variable_to_set(project, monkeypatch):
    monkeypatch.setenv("MLX_XENT_CACHE", str(project.folder / "steps" / "under a file"))
    failure("set MLX_XENT_CACHE")


def test_the_cache_key_follows_all_that_a_binary_depends_on(project, monkeypatch):
    library = project.folder / "lib" / "libmlx.so"
    library.parent.mkdir()
    library.touch()
    monkeypatch.setattr(build, "MLX_ROOT", project.folder)
    keys = [cache._cache_key()]
    for change in [
        lambda: monkeypatch.setattr(build, "MLX_VERSION", "9.0.0"),
        lambda: library.write_text("rebuilt"),
        lambda: monkeypatch.setattr(nanobind, "__version__", "9.0.0"),
        lambda: monkeypatch.setattr(cache.machinery, "EXTENSION_SUFFIXES", [".cpython-399.so"]),
        lambda: (project.folder / "simd.h").write_text("// edited"),
        lambda: monkeypatch.setattr(build, "FORMULA", library),
        lambda: monkeypatch.setenv("CXXFLAGS", "-DOTHER"),
        lambda: monkeypatch.setattr(cache, "_instruction_set", lambda: "another"),
    ]:
        assert cache._cache_key() == keys[-1]
        change()
        keys.append(cache._cache_key())
    assert len(set(keys)) == len(keys)


@pytest.mark.slow
def test_a_nanobind_that_does_not_know_mlx_is_recognised(project):
    """Another domain has the same effect as another version: separate internals."""
    shutil.copytree(SOURCE, project.folder, dirs_exist_ok=True)
    shutil.copytree(build.FORMULA.parent, project.folder.with_name("gpu"))
    lists = project.folder / "CMakeLists.txt"
    lists.write_text(lists.read_text().replace("NB_DOMAIN mlx", "NB_DOMAIN other"))
    failure("nanobind .* does not match MLX")


def test_threads_that_start_together_load_the_back_end_once():
    script = """
import sys, sysconfig, threading, mlx_xent
from mlx_xent.backends import cpu
sys.setswitchinterval(1e-5)
sysconfig.get_config_var = lambda name: None  # as while another thread sets it up
loads, load, found = [], cpu.load, []
cpu.load = lambda: loads.append(1) or load()
threads = [threading.Thread(target=lambda: found.append(mlx_xent.backend())) for _ in range(4)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
print(len(loads), *found)
"""
    cpu.load()  # so it is cached, and a second build would fail for want of a compiler
    script = f"import mlx.core as mx; mx.set_default_device(mx.cpu)\n{script}"
    environment = os.environ | {"PATH": "", "CXX": ""}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert result.stdout.split() == [b"1", *[b"cpu"] * 4], result.stderr
