#!/usr/bin/env bash
# Usage: scripts/demo.sh [--series | --simulator]
#
# Installs the package into a virtual environment of its own, checks it on this
# machine and times it. It fails if the package has to fall back on plain ops.
#
#   --series     instead, check the Metal kernels of the patch series on a Mac's
#                GPU, and time them beside MLX's own. MLX is not built.
#   --simulator  instead, run both variants of the Metal kernels in the simulator
#                on the logits of a small language model, which is downloaded

. "$(dirname "$0")/common.sh"

case $#:$1 in
  0:)
    enter_package_venv demo "$(extras)"
    cd "$root"
    python -m mlx_xent check --require-tuned
    python -m mlx_xent bench
    ;;
  1:--series)
    [ "$(uname -s)" = Darwin ] ||
      die "--series needs a Mac with Apple silicon. docs/benchmarks.md shows how to run it on CUDA."
    enter_package_venv demo "$(extras)"
    cd "$root"
    python -m benchmarks.series
    ;;
  1:--simulator)
    enter_package_venv simulator "$(extras lm)" "$zig"
    cd "$root"
    python -m tests.simulator.real_logits
    ;;
  1:-h | 1:--help) usage 0 ;;
  *) usage 2 ;;
esac
