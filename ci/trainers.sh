#!/usr/bin/env bash
# Usage: ci/trainers.sh [PYTEST_ARGS...]
#
# Other people's trainers, unedited, on stock MLX and with the hooks.

. "$(dirname "$0")/../scripts/common.sh"

# The trainers' pins conflict, so they come without them, beside what they import.
enter_package_venv trainers "$(extras)" \
  pytest pytest-xdist mlx-lm==0.32.2 datasets pillow requests
pip_install --no-compile --no-deps \
  mlx-lm-lora==5.10.2 mlx-vlm==0.8.6 mlx-tune==0.6.0 mlx-embeddings==0.1.0

cd "$root"
python -m pytest -n 2 --dist worksteal tests/trainers "$@"
