#!/usr/bin/env bash
# Usage: ci/macos.sh on|off [--onto REV]
#
# Exports the series to build/exported, then builds and tests MLX in a JIT mode.

. "$(dirname "$0")/../scripts/checkout.sh"

parse_arguments 1 1 '' "$@"
[[ ${operands[0]} == on || ${operands[0]} == off ]] || usage 2

# build.sh would pass on the CPU.
require_metal
apply_series ''
rm -rf "$root/build/exported"
"$root/scripts/export.sh" "$root/build/exported"
"$root/scripts/build.sh" --jit "${operands[0]}" ${onto:+--onto "$onto"}
