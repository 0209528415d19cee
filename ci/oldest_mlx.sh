#!/usr/bin/env bash
# The package's tests on the oldest release of MLX that it supports.

. "$(dirname "$0")/../scripts/common.sh"

enter_package_venv oldest-mlx "$(extras lm)" "${test_packages[@]}" mlx==0.32.2 "$base_nanobind"
cd "$root"
# To save time, the simulator, the cross-compiles, the builds of a stand-in project and three
# commands run only on the newest.
python -m pytest -m 'not slow' -n 2 --dist worksteal tests/package \
  -k 'not simulator and not test_gpu_first_use and not arm64' \
  --ignore=tests/package/{backends/test_cpu_build,commands/test_{bench,dwq,perplexity}}.py
