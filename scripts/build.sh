#!/usr/bin/env bash
# Usage: scripts/build.sh [--jit on|off|both] [MLX_DIR]
#
# On a Mac: applies the series, builds MLX, installs it into build/jit-MODE/venv
# and runs the series' tests there. MLX_DIR is as for apply.sh.
#
#   --jit  whether kernels are compiled at run time (default: off)

. "$(dirname "$0")/common.sh"

modes=off
case $1 in
  -h | --help) usage 0 ;;
  --jit)
    case $2 in
      on | off) modes=$2 ;;
      both) modes='off on' ;;
      *) usage 2 ;;
    esac
    shift 2
    ;;
esac
case $#:$1 in
  0: | 1:[!-]*) ;;
  *) usage 2 ;;
esac

require_metal
"$root/scripts/apply.sh" "$@"
dir=$(cd "${1:-$root/mlx}" && pwd)

for mode in $modes; do
  echo "Building MLX with JIT $mode"
  work=$root/build/jit-$mode
  enter_venv "$work/venv"

  # CMake's cache in the source tree remembers the mode, so each has a checkout.
  git init --quiet "$work/source"
  git -C "$work/source" fetch --quiet --depth 1 "$dir" HEAD
  git -C "$work/source" checkout --quiet --detach FETCH_HEAD
  CMAKE_ARGS="${CMAKE_ARGS:+$CMAKE_ARGS }-DMLX_METAL_JIT=$(echo "$mode" | tr onf ONF)" \
    pip_install "$work/source" numpy

  cd "$work/source/python/tests"
  python -c 'import mlx.core as mx; raise SystemExit(not mx.metal.is_available())' ||
    die "MLX with JIT $mode finds no Metal device, so the tests would miss the kernels."
  DEVICE=gpu python -m unittest test_fast_cross_entropy test_fast test_losses ||
    die "The tests failed on the GPU with JIT $mode."
  DEVICE=cpu python -m unittest test_fast_cross_entropy ||
    die "The tests failed on the CPU with JIT $mode."
  echo "Passed with JIT $mode. To use this build: . $work/venv/bin/activate"
done
