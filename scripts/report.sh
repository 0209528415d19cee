#!/usr/bin/env bash
# Usage: scripts/report.sh [--onto REV] [MLX_DIR]
#
# On a Mac: builds MLX with JIT off and on, runs the tests and benchmarks in
# both, times the series' kernels beside those of the released MLX, times heads
# and training steps on that, and writes build/report.md to paste into a pull
# request. A step that fails is reported and makes the exit status 1. The
# arguments are build.sh's.

. "$(dirname "$0")/checkout.sh"

parse_arguments 0 1 '' "$@"
require_metal
apply_series "${operands[0]}"
report=$root/build/report.md
log=$root/build/report.log
status=0

# Runs a command and adds its outcome to the report under the title $1.
step() {
  local title=$1 outcome=passed output
  shift
  echo "== $title"
  "$@" 2>&1 | tee "$log" || outcome=FAILED
  # The report is for the public, so it leaves out the user's folders.
  output=$(tail -n 100 "$log")
  output=${output//"$repo"/mlx}
  output=${output//"$root"/.}
  [ "${#HOME}" -le 1 ] || output=${output//"$HOME"/HOME}
  printf '\n### %s: %s\n\n%s\n%s\n%s\n' "$title" "$outcome" '```' "$output" '```' >>"$report"
  [ $outcome = passed ] || status=1
  [ $outcome = passed ]
}

# The package's CPU back end needs the nanobind that MLX was built with.
nanobind=$(sed -n '/nanobind/,/)/s/.*GIT_TAG *v\([0-9][0-9.]*\).*/nanobind==\1/p' \
  "$repo/CMakeLists.txt" 2>/dev/null | sed -n 1p) || true
[ "$(current_revision)" != "$base" ] || nanobind=$base_nanobind

cat >"$report" <<END
# Fused cross entropy on Metal

- Chip: $(sysctl -n machdep.cpu.brand_string), $(($(sysctl -n hw.memsize) >> 30)) GB
- macOS: $(sw_vers -productVersion)
- Compiler: $(xcrun -sdk macosx metal --version 2>&1 | sed -n 1p)
- MLX: $(current_revision)${onto:+ ($onto)}, patched to $(mlx rev-parse --short HEAD):
$(mlx log --reverse --format='  - %s' "$(current_revision)..HEAD")
END

for mode in off on; do
  work=$root/build/jit-$mode
  python=$work/venv/bin/python
  printf '\n## JIT %s\n' $mode >>"$report"
  step "Build and tests" "$root/scripts/build.sh" --jit $mode ${onto:+--onto "$onto"} "$repo" ||
    continue

  # From here Python imports the installed package and not the checkout's.
  cd "$work"
  step "Benchmark" "$python" source/benchmarks/python/fast_cross_entropy_bench.py || true
  step "Installing mlx_xent" "$python" -m pip install --quiet "$root" "${nanobind:-nanobind}" ||
    continue
  step "mlx_xent check of the CPU" "$python" -m mlx_xent check --cpu --require-tuned || true
  # If Apple's compiler rejects the kernels, the fallback is right and would be timed.
  step "mlx_xent check" "$python" -m mlx_xent check --require-tuned || continue
  step "mlx_xent bench" "$python" -m mlx_xent bench || true
done

# mlx-lm would replace a patched MLX, so heads and whole steps run on the released one.
printf '\n## Unpatched MLX\n' >>"$report"
enter_venv "$root/build/venvs/report"
cd "$root/build"
if step "Installing mlx_xent and mlx-lm" python -m pip install --quiet "$root$(extras lm)"; then
  step "The series' kernels beside MLX's" env PYTHONPATH="$root" python -m benchmarks.series || true
  step "mlx_xent check of the CPU" python -m mlx_xent check --cpu --require-tuned || true
  step "mlx_xent check" python -m mlx_xent check --require-tuned &&
    step "mlx_xent bench, with heads and steps" python -m mlx_xent bench --head --step || true
fi

rm -f "$log"
echo "Wrote $report"
exit $status
