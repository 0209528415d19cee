#!/usr/bin/env bash
# The package's tests on the oldest release of MLX that it supports.

. "$(dirname "$0")/../scripts/common.sh"

enter_package_venv oldest-mlx "$(extras lm)" "${test_packages[@]}" mlx==0.32.2 "$base_nanobind"
cd "$root"
python -m pytest -m 'not slow' -n 2 --dist worksteal tests/package
