#!/usr/bin/env bash
# Usage: ci/macos.sh on|off
#
# Exports the series to build/exported, then builds and tests MLX in a JIT mode.

. "$(dirname "$0")/../scripts/common.sh"

case $#:$1 in
  1:on | 1:off) ;;
  *) usage 2 ;;
esac

"$root/scripts/apply.sh"
rm -rf "$root/build/exported"
"$root/scripts/export.sh" "$root/build/exported"
"$root/scripts/build.sh" --jit "$1"
