"""Runs a program in a Python of its own, for tests that could end or change the process."""

import subprocess
import sys

from tests.wheels import ROOT


def run_python(program, env=None):
    command = [sys.executable, "-c", program]
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=240)
