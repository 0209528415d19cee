"""A program behaves under `python -m mlx_xent run` as under `python`, but with the hooks on."""

import json
import os
import py_compile
import re
import signal
import subprocess
import sys
import zipapp
from pathlib import Path

import pytest

from mlx_xent.commands.loss_options import parse_size

from ..distributed.launch import ENVIRONMENT, mlx_launch

RUN = ["-m", "mlx_xent", "run"]
REPORT = r"((?:mlx_xent: .*\n)+)mlx_xent: peak memory ([\d.]+ [KM]iB)\.\n"
# A program that fails before it calls a head gets only the peak.
REPORT_AFTER_FAILURE = r"(?:mlx_xent: .*\n)*mlx_xent: peak memory [\d.]+ [KM]iB\.\n"

WHO_AM_I = """
import sys
print(sys.argv, sys.path, sorted(globals()), sys.modules["__main__"].__dict__ is globals())
print(__name__, __file__, __package__, __doc__, __cached__, type(__loader__), type(__builtins__))
print(__spec__ and (__spec__.name, __spec__.origin), sys.stdin.read())
def annotated(x: int): ...
print(annotated.__annotations__)
"""
# Its logits take 4 MiB.
MODEL = """
import mlx.core as mx, mlx.nn as nn
mx.random.seed(0)
embedding, tokens = nn.Embedding(4096, 8), mx.arange(256)
def loss():
    return nn.losses.cross_entropy(embedding.as_linear(embedding(tokens)), tokens).mean().item()
def is_hooked():
    return type(embedding.as_linear(embedding(tokens))) is not mx.array
"""
CHUNKS = ["--max-logit-bytes", "64K"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())


def python(*words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **variables):
    environment = ENVIRONMENT | {"PYTHONUNBUFFERED": ""} | variables
    streams = {"input": "typed", "stdout": stdout, "stderr": stderr}
    return subprocess.run(
        [sys.executable, *words], env=environment, text=True, timeout=240, **streams
    )


def without_report(text, report=REPORT):
    rest, _, _ = text.partition("mlx_xent: ")
    assert re.fullmatch(report, text[len(rest) :]), text
    return rest


def same_as_python(*words, flags=(), options=()):
    """Compare `run` with Python, whose result is returned. The order of both streams counts."""
    want = python(*options, *words, stderr=subprocess.STDOUT)
    got = python(*options, *RUN, *flags, *words, stderr=subprocess.STDOUT)
    report = REPORT if want.returncode == 0 else REPORT_AFTER_FAILURE
    assert without_report(got.stdout, report) == want.stdout
    assert got.returncode == want.returncode
    return want


@pytest.fixture
def programs():
    for name in "a/script.py", "a/__main__.py", "a/__init__.py", "module.py":
        write(name, WHO_AM_I)
    Path("link.py").symlink_to("a/script.py")
    zipapp.create_archive("a", "a.zip")
    py_compile.compile("a/script.py", "a/compiled.pyc")


@pytest.mark.parametrize(
    "program", ["./a/script.py", "link.py", "a", "a.zip", "a/compiled.pyc", "-m a", "-mmodule"]
)
def test_run_gives_a_program_pythons_argv_path_globals_and_stdin(programs, program):
    words = ["--help", "-m", "x", "--", "--max", "1", "--max-logit-bytes=x", "-h"]
    assert "typed" in same_as_python(*program.split(), *words, flags=CHUNKS).stdout


@pytest.mark.parametrize("program", ["-- module.py -- --", "-m module -- -m"])
def test_run_treats_two_dashes_as_python_does(programs, program):
    assert same_as_python(*program.split(), flags=["--max-logit-bytes=9"]).returncode == 0


@pytest.mark.skipif(sys.version_info < (3, 11), reason="-P came with Python 3.11")
@pytest.mark.parametrize("program", ["a/script.py", "a"])
def test_run_honours_pythons_safe_path_option(programs, program):
    assert same_as_python(program, options=["-P"]).returncode == 0


def test_run_lets_a_module_beside_the_script_shadow_the_standard_library():
    write("a/statistics.py", "print('mine')")
    write("a/script.py", "import statistics")
    assert same_as_python("a/script.py").stdout == "mine\n"


@pytest.mark.parametrize(
    "source", [b"\xef\xbb\xbfprint('\xc3\xa9')\r\n", b"# coding: latin-1\nprint('\xe9')"]
)
def test_run_honours_a_scripts_byte_order_mark_or_coding_line(source):
    write("script.py", source)
    assert same_as_python("script.py").stdout == "é\n"


FAILS = "print('before')\ndef f():\n    1 / 0\ntry:\n    f()\nfinally:\n    {}['key']"
OWN_HOOK = """
import sys, traceback
sys.excepthook = hook = lambda *error: print(traceback.format_tb(error[2]), sys.excepthook is hook)
1 / 0
"""
UNDER_HOOKS = """
logits = embedding.as_linear(embedding(tokens))
try:
    nn.Linear(3, 4096)(embedding(tokens))
except ValueError:
    try:
        logits.reshape(7)
    except ValueError:
        mx.grad(lambda x: nn.losses.cross_entropy(x * logits, tokens[:5]))(mx.array(1.0))
"""
ENDINGS = {
    "an exception": (FAILS, 1),
    "an exception under hooks": (MODEL + UNDER_HOOKS, 1),
    "its own excepthook": (OWN_HOOK, 1),
    "bad syntax": ("x = (1,\ny = 2", 1),
    "a status": ("raise SystemExit(7)", 7),
    "a message": ("import sys; sys.exit('why')", 1),
    "Ctrl-C": (  # a background job starts out ignoring it
        "from signal import *; signal(SIGINT, default_int_handler); raise_signal(SIGINT)",
        -signal.SIGINT,
    ),
    "closed streams": ("import sys; sys.stdout.close(); sys.stderr.close()", 0),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_run_ends_with_pythons_output_and_exit_status(ending):
    source, status = ENDINGS[ending]
    write("script.py", source)
    assert same_as_python("script.py", flags=CHUNKS).returncode == status


@pytest.mark.parametrize(
    ("program", "status"),
    [("-m fails", 1), ("-m missing", 1), ("missing.py", 2), (".", 1)],
)
def test_run_reports_a_failing_or_missing_program_as_python_does(program, status):
    write("fails.py", FAILS.replace("'before'", "'before', flush=True"))
    assert same_as_python(*program.split()).returncode == status


@pytest.mark.parametrize(
    ("source", "is_explained"),
    [(None, False), ("import missing", False), ("exit(2)", False), ("exit(0)", True)],
)
def test_run_says_why_it_found_no_head_unless_the_program_has_failed(source, is_explained):
    if source is not None:
        write("script.py", source)
    stderr = python(*RUN, "script.py").stderr
    assert ("no head was found" in stderr) == is_explained
    assert "mlx_xent: peak memory" in stderr


def test_run_reports_a_broken_pipe_as_python_does():
    write("script.py", "print('unread')")
    reader, writer = os.pipe()
    os.close(reader)
    got, want = (python(*start, "script.py", stdout=writer) for start in (RUN, []))
    os.close(writer)
    assert re.sub(REPORT, "", got.stderr) == want.stderr
    assert got.returncode == want.returncode == 120


LATE = """
import atexit, os, pickle, sys, threading, weakref
class Mine: ...
def late(who):
    print(who, pickle.loads(pickle.dumps(Mine())).__class__ is Mine, sys.argv)
if os.fork() == 0:
    sys.exit()
os.wait()
atexit.register(late, "atexit")
weakref.finalize(Mine, late, "finalize")
threading.Thread(target=lambda: (threading.main_thread().join(), late("thread"))).start()
"""


def test_the_report_of_run_comes_once_and_last():
    write("script.py", LATE)
    assert same_as_python("script.py", "x", options=["-Wignore"]).stdout.count("True") == 3


def report_of(result):
    """Return the lines about the heads, and the peak in MiB."""
    assert result.returncode == 0, result.stderr
    heads, peak = re.search(REPORT, result.stderr).groups()
    return heads, float(peak[:-4]) / (1024 if peak.endswith("KiB") else 1)


def test_the_report_of_run_gives_the_head_and_the_peak_memory():
    write("script.py", MODEL + "print(loss())")
    want, one, many = (python(*x, "script.py") for x in ([], RUN, RUN + CHUNKS))
    for got in one, many:
        assert float(got.stdout) == pytest.approx(float(want.stdout), rel=1e-6)
        assert re.search(r"head of 8 x 4096 classes, called at \S*script.py:6", got.stderr)
    assert "not stored; they would have taken 4.0 MiB" in report_of(many)[0]
    assert "all 4.0 MiB fit in one chunk" in report_of(one)[0]
    assert report_of(many)[1] < 2 and report_of(one)[1] > 4


def test_the_report_of_run_shows_a_head_that_was_too_small_to_gain():
    write("script.py", MODEL.replace("mx.arange(256)", "mx.arange(8)") + "print(loss())")
    got = python(*RUN, "script.py")
    assert got.stdout == python("script.py").stdout
    assert "too small to gain" in report_of(got)[0]


def test_run_with_classes_finds_a_head_that_it_otherwise_reports_as_missing():
    narrow = "nn.losses.cross_entropy(nn.Linear(8, 1000)(embedding(tokens)), tokens).sum().item()"
    write("script.py", MODEL + f"print({narrow})")
    missed = python(*RUN, *CHUNKS, "script.py")
    found = python(*RUN, "--classes", "7,1000", "--classes=9", *CHUNKS, "script.py")
    assert float(found.stdout) == pytest.approx(float(missed.stdout), rel=1e-6)
    assert all(x in report_of(missed)[0] for x in ("no head", "--classes", "child process"))
    assert "8 x 1000 classes" in report_of(found)[0] and "not stored" in report_of(found)[0]


@pytest.mark.parametrize(
    ("text", "n_bytes"),
    [("9", 9), ("9B", 9), ("64k", 1 << 16), ("32M", 32 << 20), ("32 MiB", 32 << 20)]
    + [("1.5GB", 3 << 29), (".5T", 1 << 39)],
)
def test_a_size_takes_a_unit_that_is_a_power_of_1024(text, n_bytes):
    assert parse_size(text) == n_bytes


@pytest.mark.parametrize("reset", ["mx.reset_peak_memory", "mx.metal.reset_peak_memory"])
def test_the_peak_in_the_report_outlasts_a_reset_by_the_program(reset):
    source = f"import mlx.core as mx\nmx.eval(mx.arange(2**22))\nmx.synchronize()\n{reset}()\n"
    write("script.py", source + f"print(mx.get_peak_memory(), {reset}.__name__, {reset}.__doc__)")
    got = python(*RUN, "script.py")
    assert got.stdout == python("script.py").stdout
    assert 16 <= report_of(got)[1] < 17


CHILDREN = """
import multiprocessing, sys
class Answer: ...
def work():
    answer = Answer()
    answer.hooked = hasattr(nn.losses.cross_entropy, "__wrapped__")
    return answer
if __name__ == "__main__":
    for method in "fork", "spawn", "forkserver":
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(method, pool.apply(work).hooked)
"""


@pytest.mark.parametrize("program", ["script.py", "-m script"])
def test_multiprocessing_works_under_run_and_only_forked_children_are_hooked(program):
    write("script.py", "import mlx.nn as nn" + CHILDREN)
    result = python("-Wignore", *RUN, *program.split())
    assert result.stdout == "fork True\nspawn False\nforkserver False\n"
    assert without_report(result.stderr) == ""


def test_run_finds_a_console_script_beside_the_interpreter():
    want = python(Path(sys.executable).with_name("mlx.launch"), "--help")
    got = python(*RUN, "mlx.launch", "--help", PATH=os.defpath)
    assert got.stdout == want.stdout != ""


def test_run_finds_a_console_script_on_the_path_unless_it_is_not_python(tmp_path):
    write("bin/tool", "#!/usr/bin/env python3" + WHO_AM_I)
    write("bin/other", "#!/bin/sh\necho")
    for file in Path("bin").iterdir():
        file.chmod(0o755)
    path = f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"
    assert python(*RUN, "tool", PATH=path).stdout == python(tmp_path / "bin/tool").stdout != ""
    refused = python(*RUN, "other", PATH=path)
    assert refused.returncode == 2 and "other is not a Python script" in refused.stderr


def test_run_passes_the_sparse_gradient_flag_to_the_logits():
    write("script.py", MODEL + "print(embedding.as_linear(embedding(tokens)).sparse_gradient)")
    assert python(*RUN, "--sparse-gradient", "0.125", *CHUNKS, "script.py").stdout == "0.125\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "SCRIPT -m is required"),
        ("-m", "expected one argument"),
        ("--max-logit-bytes 0M script.py", "max_logit_bytes"),
        ("--max-logit-bytes -1 script.py", "'-1' is not a size"),
        ("--max-logit-bytes 1.5 script.py", "'1.5' is not a size"),
        ("--classes 8,0 script.py", "'8,0' is not a positive integer"),
        ("--sparse-gradient 8 script.py", "sparse_gradient"),
        ("--other 1 script.py", "unrecognized arguments: --other"),
    ],
)
def test_run_refuses_bad_flags_before_the_program_starts(words, message):
    write("script.py", "print('ran')")
    result = python(*RUN, *words.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr.splitlines()[-1]


RANK = """
import json, pathlib, sys
group = mx.distributed.init(strict=True)
tokens += 256 * group.rank()
found = [mx.distributed.all_sum(loss()).item(), group.size(), is_hooked()]
pathlib.Path(f"{sys.argv[1]}{group.rank()}").write_text(json.dumps(found))
"""


@pytest.mark.slow
def test_run_hooks_each_rank_under_mlx_launch_and_keeps_the_loss(tmp_path):
    write("script.py", MODEL + RANK)
    output = mlx_launch(2, tmp_path / "script.py", tmp_path / "want")
    output += mlx_launch(2, *RUN, *CHUNKS, tmp_path / "script.py", tmp_path / "got")
    for rank in range(2):
        assert Path(f"got{rank}").exists(), output
        got, want = (json.loads(Path(f"{name}{rank}").read_text()) for name in ("got", "want"))
        assert got == [pytest.approx(want[0], rel=1e-6), 2, True]


def test_run_with_off_leaves_mlx_alone_and_gives_the_peak_memory():
    write("script.py", MODEL + "import sys; print(loss(), is_hooked(), sys.argv)")
    got = python(*RUN, "--off", "script.py", "--off")
    assert got.stdout == python("script.py", "--off").stdout and "False" in got.stdout
    report = re.fullmatch(r"mlx_xent: off; peak memory ([\d.]+) MiB.\n", got.stderr)
    assert float(report[1]) > 4
