#!/usr/bin/env bash
# Usage: scripts/build.sh [--onto REV] [--jit on|off|both] [MLX_DIR]
#
# Applies the series, builds MLX, installs it into build/jit-MODE/venv and runs
# the series' tests there. Off a Mac it makes one build, for the CPU and with no
# Metal, in build/cpu/venv. MLX_DIR is as for apply.sh.
#
#   --onto  as for apply.sh (default: where the series is, or else the base)
#   --jit   whether Metal kernels are compiled at run time (default: off)

. "$(dirname "$0")/checkout.sh"

parse_arguments 0 1 --jit "$@"

# Installs MLX, configured with $2, into build/$1/venv, and enters its tests.
build() {
  work=$root/build/$1
  enter_venv "$work/venv"

  # CMake's cache in the source tree remembers the mode, so each has a checkout.
  new_repository "$work/source"
  git -C "$work/source" fetch --quiet --depth 1 "$repo" HEAD
  git -C "$work/source" checkout --quiet --detach FETCH_HEAD
  # What was built of another revision would be installed along with this one.
  if [ "$(cat "$work/revision" 2>/dev/null)" != "$(current_revision)" ]; then
    git -C "$work/source" clean --quiet -ffdx
    current_revision >"$work/revision"
  fi
  CMAKE_ARGS="${CMAKE_ARGS:+$CMAKE_ARGS }$2" pip_install "$work/source" numpy

  cd "$work/source/python/tests"
  # A fix that was left out has no test here.
  ours=(test_fast_cross_entropy*.py)
}

if [ "$(uname -s)" != Darwin ]; then
  require_compiler
  apply_series "${operands[0]}"
  echo "This is not a Mac: building MLX for the CPU, with no Metal and so no JIT mode."
  echo "It needs the headers of Python, BLAS and LAPACK (docs/series.md)."
  build cpu -DMLX_BUILD_METAL=OFF
  DEVICE=cpu python -m unittest "${ours[@]}" test_fast test_losses test_export_import ||
    die "The tests failed on the CPU."
  echo "Passed on the CPU. This build has no Metal, so the kernels were neither compiled nor run."
  echo "To use it: . $work/venv/bin/activate"
  exit
fi

require_metal
apply_series "${operands[0]}"
for mode in ${jit/both/off on}; do
  echo "Building MLX with JIT $mode"
  build "jit-$mode" "-DMLX_METAL_JIT=$(echo "$mode" | tr onf ONF)"

  # is_available is true of any build with Metal, whether or not there is a GPU.
  has_gpu='mx.metal.is_available() and mx.device_count(mx.gpu)'
  python -c "import sys, mlx.core as mx; sys.exit(not ($has_gpu))" ||
    die "MLX with JIT $mode finds no Metal device, so the tests would miss the kernels."
  DEVICE=gpu python -m unittest "${ours[@]}" test_fast test_losses test_export_import ||
    die "The tests failed on the GPU with JIT $mode."
  DEVICE=cpu python -m unittest "${ours[@]}" ||
    die "The tests failed on the CPU with JIT $mode."
  echo "Passed with JIT $mode. To use this build: . $work/venv/bin/activate"
done
