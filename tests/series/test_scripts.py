"""The scripts that install and run things, with fakes for Python and a Mac's tools."""

import os
import shlex
import shutil
import subprocess

import mlx.core as mx
import pytest

from tests.series import releases
from tests.series.patch_text import PATCHES
from tests.series.stand_in import ENV, git
from tests.wheels import ROOT

# Logs its call, copies itself for `-m venv`, and fails if the call matches $FAIL.
FAKE = r"""#!/usr/bin/env bash
call="$0 | $PWD | $CMAKE_ARGS$DEVICE | $*"
echo "$call" >>"$CALLS"
case $call in $FAIL) echo "failed in $PWD"; exit 1 ;; esac
case "${0##*/} $*" in
  "python3 -m venv"*) mkdir -p "${!#}/bin" && cp "$0" "${!#}/bin/python" ;;
  "sysctl -n hw.memsize") echo 17179869184 ;;
  "uname -s") echo "$SYSTEM" ;;
  *) echo "output of ${0##*/} $*" ;;
esac
"""


@pytest.fixture(autouse=True)
def fakes(project):
    folder = project.root.parent / "bin"
    folder.mkdir()
    for name in ["python3", "c++", "xcrun", "sysctl", "sw_vers", "uname"]:
        (folder / name).write_text(FAKE)
        (folder / name).chmod(0o755)
    project.env["PATH"] = f"{folder}{os.pathsep}{project.env['PATH']}"
    project.env.update(PYTHON="python3", CXX="c++", SYSTEM="Darwin", FAIL="")
    project.env.update(CMAKE_ARGS="", DEVICE="", CALLS=str(folder / "calls"))


def calls(project, word):
    """The (program, folder, settings, arguments) of the calls that mention a word."""
    text = (project.root.parent / "bin/calls").read_text().replace(str(project.root), ".")
    return [tuple(line.split(" | ")) for line in text.splitlines() if word in line]


def test_build_keeps_the_jit_modes_in_separate_folders(project):
    project.run("scripts/build.sh", "--jit", "both")
    installs, tests = calls(project, "pip install"), calls(project, "unittest")
    assert len(installs) == 2
    for mode, (program, _, settings, args) in zip(["off", "on"], installs, strict=True):
        work = f"./build/jit-{mode}"
        assert (program, settings) == (f"{work}/venv/bin/python", f"-DMLX_METAL_JIT={mode.upper()}")
        assert f"{work}/source" in args.split()
        for device in ["gpu", "cpu"]:
            assert (program, f"{work}/source/python/tests", device) in [call[:3] for call in tests]
        assert (project.root / work / "source/python/tests/test_fast_cross_entropy.py").exists()


def test_a_second_build_takes_the_new_patches(project):
    project.run("scripts/build.sh")
    (project.root / "patches" / PATCHES[-1].name).unlink()
    benchmarks = project.root / "build/jit-off/source/benchmarks"
    assert benchmarks.exists()
    project.run("scripts/build.sh")
    assert not benchmarks.exists()


def test_build_notices_a_metal_build_without_a_gpu(project, monkeypatch):
    project.run("scripts/build.sh")
    ((*_, args),) = calls(project, "is_available")
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    for count in [0, 1]:
        monkeypatch.setattr(mx, "device_count", lambda device, count=count: count)
        with pytest.raises(SystemExit) as stop:
            exec(args.removeprefix("-c "))
        assert stop.value.code == (count == 0)


def test_build_on_linux_is_for_the_cpu_and_says_so(project):
    project.env.update(SYSTEM="Linux", FAIL="*/xcrun *")
    assert "has no Metal" in project.run("scripts/build.sh", "--jit", "both")
    ((program, _, settings, _),) = calls(project, "pip install")
    assert (program, settings) == ("./build/cpu/venv/bin/python", "-DMLX_BUILD_METAL=OFF")
    ((_, _, device, args),) = calls(project, "unittest")
    assert device == "cpu" and args.count("test_fast_cross_entropy") == 5

    project.env["FAIL"] = "*unittest*"
    assert "failed on the CPU" in project.run("scripts/build.sh", status=1)
    project.env["FAIL"] = "*/xcrun *"
    assert "Metal compiler is needed" in project.run("ci/macos.sh", "on", status=1)


@pytest.mark.slow
def test_building_on_a_release_starts_afresh_and_skips_the_tests_left_out(project):
    revision = releases.publish(project, "v2", releases.own_kernel, releases.conflict)
    project.run("scripts/build.sh")
    left_over = project.root / "build/jit-off/source/built-of-the-base"
    left_over.touch()
    project.run("ci/macos.sh", "off", "--onto", "v2")
    assert not left_over.exists()
    assert (
        f"base-commit: {revision}" in min((project.root / "build/exported").iterdir()).read_text()
    )
    *_, args = calls(project, "unittest")[-1]
    assert "_targets.py" in args and "_fallback.py" not in args

    # Without --onto the series stays where it is.
    project.run("scripts/report.sh")
    report = (project.root / "build/report.md").read_text()
    assert f"- MLX: {revision}," in report and "Left out 0003" in report
    assert len(calls(project, "nanobind==9.8.7")) == 2


def test_a_clone_with_autocrlf_starts_its_scripts(project):
    shutil.copy(ROOT / ".gitattributes", project.root)
    git(project.root, "add", ".")
    git(project.root, "commit", "--quiet", "-m", "Project")
    clone = project.root.with_name("clone")
    git(project.root, "clone", "--quiet", "-c", "core.autocrlf=true", ".", clone)
    (clone / "config").write_text("[core]\nautocrlf = true\n")
    env = ENV | {"GIT_CONFIG_GLOBAL": str(clone / "config")}
    subprocess.run([clone / "scripts/apply.sh"], env=env, check=True)
    assert b"\r" not in (clone / "mlx/mlx/fast.cpp").read_bytes()


@pytest.mark.parametrize(
    "script, failing, message",
    [
        ("build.sh", "*/xcrun *", "Metal compiler is needed"),
        ("build.sh", "*pip install*", "pip could not install"),
        ("build.sh", "*metal.is_available*", "no Metal device"),
        ("build.sh", "*| gpu |*", "failed on the GPU"),
        ("build.sh", "*| cpu |*", "failed on the CPU"),
        ("report.sh", "*/xcrun *", "Metal compiler is needed"),
        ("test.sh", "*version_info*", "Python 3.10 or newer is needed"),
        ("test.sh", "*/c++ *", "C++ compiler is needed"),
        ("test.sh", "*-m venv*", "python3-venv"),
        ("test.sh", "*-m pytest*", "failed in"),
        ("demo.sh", "*mlx_xent check --require-tuned", "failed in"),
    ],
)
def test_a_script_fails_with_a_message_when_one_of_its_steps_fails(
    project, script, failing, message
):
    project.env["FAIL"] = failing
    assert message in project.run(f"scripts/{script}", status=1)


@pytest.mark.parametrize("script", ["apply.sh", "build.sh", "demo.sh", "export.sh", "report.sh"])
def test_a_script_prints_its_usage_for_help_or_an_unknown_flag(project, script):
    usage = project.run(f"scripts/{script}", "--help")
    assert usage.startswith(f"Usage: scripts/{script} ")
    assert project.run(f"scripts/{script}", "--unknown", status=2) == usage


def test_report_covers_the_machine_both_jit_modes_and_unpatched_mlx(project):
    project.run("scripts/report.sh")
    head, *modes = (project.root / "build/report.md").read_text().split("\n## JIT ")
    assert "16 GB" in head and project.base in head
    assert [text.split()[0] for text in modes] == ["off", "on"]
    for text in modes:
        assert "FAILED" not in text and str(project.root) not in text
        for command in ["-m unittest", "_bench.py", "-m mlx_xent check", "-m mlx_xent bench"]:
            assert command in text
    unpatched = modes[1].partition("## Unpatched MLX")[2]
    assert "-m benchmarks.series" in unpatched and "-m mlx_xent bench --head --step" in unpatched


def test_report_goes_on_after_a_failure(project):
    project.env["FAIL"] = "*jit-off*unittest*"
    project.run("scripts/report.sh", status=1)
    _, off, on = (project.root / "build/report.md").read_text().split("\n## JIT ")
    assert "Build and tests: FAILED" in off and "Benchmark" not in off
    assert "mlx_xent bench: passed" in on


def test_report_requires_the_tuned_back_end(project):
    project.env["FAIL"] = "*check --require-tuned"
    project.run("scripts/report.sh", status=1)
    report = (project.root / "build/report.md").read_text()
    assert report.count("mlx_xent check: FAILED") == 3 and "mlx_xent bench" not in report


def test_report_builds_the_cpu_back_end_with_each_mlx(project):
    project.env["FAIL"] = "*check --cpu --require-tuned"
    project.run("scripts/report.sh", status=1)
    report = (project.root / "build/report.md").read_text()
    assert report.count("check of the CPU: FAILED") == report.count("FAILED") == 3
    assert report.count("### mlx_xent bench") == 3


def test_the_macos_job_exports_the_patches_and_builds_one_jit_mode(project):
    project.run("ci/macos.sh", "on")
    assert len(list((project.root / "build/exported").iterdir())) == len(PATCHES)
    assert [call[2] for call in calls(project, "pip install")] == ["-DMLX_METAL_JIT=ON"]


@pytest.mark.parametrize(
    "system, command, package",
    [
        ("Linux", "test.sh", ".[cpu,lm]"),
        ("Darwin", "test.sh", ".[lm]"),
        ("Linux", "demo.sh", ".[cpu]"),
        ("Darwin", "demo.sh", "."),
        ("Darwin", "demo.sh --series", "."),
        ("Linux", "demo.sh --simulator", ".[cpu,lm]"),
    ],
)
def test_a_script_installs_the_package_only_on_its_first_run(project, system, command, package):
    project.env["SYSTEM"] = system
    for _ in range(2):
        project.run(*f"scripts/{command}".split())
    ((*_, args),) = calls(project, "pip install")
    assert package in args.split()


def test_the_demo_of_the_series_refuses_another_system_before_it_installs(project):
    project.env["SYSTEM"] = "Linux"
    assert "needs a Mac" in project.run("scripts/demo.sh", "--series", status=1)
    assert calls(project, "pip install") == []


def test_a_failed_install_is_tried_again(project):
    project.env["FAIL"] = "*pip install*"
    project.run("scripts/demo.sh", status=1)
    project.env["FAIL"] = ""
    project.run("scripts/demo.sh")
    assert len(calls(project, "pip install")) == 2


@pytest.mark.parametrize("cases", ["--cases x.json", "--cases=x.json", "--cases '{cwd}/x.json'"])
def test_cases_are_found_from_the_callers_folder(project, cases):
    cwd = project.root.parent
    project.run("scripts/test.sh", *shlex.split(cases.format(cwd=cwd)), "-k", "cases")
    ((_, folder, _, args),) = calls(project, "-m pytest")
    assert folder == "."
    assert args.endswith(f" --cases={cwd}/x.json -k cases")
