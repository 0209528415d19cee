#!/usr/bin/env bash
# Installs the package as users do, from a wheel and from a git URL (which takes
# the last commit), and checks that each runs on its tuned back end.

. "$(dirname "$0")/../scripts/common.sh"

require_compiler
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

# Each install gets an empty cache, so it has to compile from its own files.
check() {
  MLX_XENT_CACHE=$scratch/cache-$1 python -m mlx_xent check --require-tuned
  # The GPU's header is a link in the repository, and the CPU's check does not read it.
  python -c 'from mlx_xent.backends.gpu import source; print(source.read("cross_entropy.h"), end="")' |
    cmp - "$root/src/mlx/backend/metal/kernels/cross_entropy.h"
}

enter_venv "$scratch/wheel"
python -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir dist "$root"
pip_install "$(echo dist/*.whl)$(extras)"
check wheel

enter_venv "$scratch/git"
# Older pips take no extras with a file URL, so MLX's back end is named beside it.
pip_install "git+file://${root// /%20}" "mlx$(extras)"
check git
