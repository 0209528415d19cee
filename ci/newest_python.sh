#!/usr/bin/env bash
# On Python 3.14, the tests of what leans on the interpreter: `run`, the hooks and compat/.
# They need no PyTorch.

. "$(dirname "$0")/../scripts/common.sh"

require_program python3.14 python=3.14
PYTHON=python3.14
enter_package_venv newest-python "$(extras)" pytest pytest-xdist
cd "$root"
python -m pytest -m 'not slow' -n 2 --dist worksteal \
  tests/package/{compat,hooks,commands/test_run.py,logits/test_thresholds.py} \
  --ignore tests/package/compat/test_pacing.py
