#!/usr/bin/env bash
# Usage: scripts/export.sh [--onto REV] OUT_DIR [MLX_DIR]
#
# Writes the series' commits, and yours on top, as ordinary patches that
# 'git am' takes on the revision that the series is on. OUT_DIR must be new or
# empty. MLX_DIR is a checkout with the series applied; by default the submodule.
#
#   --onto  fail unless that revision is REV

. "$(dirname "$0")/checkout.sh"

parse_arguments 1 2 '' "$@"
out=${operands[0]}
repo=${operands[1]:-$root/mlx}

[ -z "$(ls -A "$out" 2>/dev/null)" ] || die "$out is not empty."
not_applied="The series is not applied${onto:+ on $onto} in $repo. Run scripts/apply.sh first."
[ -e "$repo/.git" ] || die "$not_applied"
revision=$(named_or_current_revision)
if [ "$revision" != "$(current_revision)" ] || [ "$revision" = "$(mlx rev-parse HEAD)" ] ||
  ! mlx merge-base --is-ancestor "$revision" HEAD 2>/dev/null; then
  die "$not_applied"
fi
[ -z "$(mlx status --porcelain --untracked-files=no)" ] ||
  die "$repo has local edits, which would be left out. Commit or stash them first."

mkdir -p "$out" "$root/build"
out=$(cd "$out" && pwd)
scratch=$(mktemp -d "$root/build/export.XXXXXX")
trap 'rm -rf "$scratch"' EXIT

for lines in 3 2 1; do
  mlx format-patch --quiet --unified=$lines --src-prefix=a/ --dst-prefix=b/ --base="$revision" \
    --output-directory "$scratch/$lines" "$revision..HEAD"
done

# Two fixes are a line apart. So that each can be a pull request, a patch gets
# as much context as lets it apply alone, if any does.
export GIT_INDEX_FILE=$scratch/index
mlx read-tree "$revision"
for patch in "$scratch"/3/*; do
  for candidate in "$scratch"/{3,2,1}/"${patch##*/}" "$patch"; do
    ! mlx apply --cached --check "$candidate" 2>/dev/null || break
  done
  cp "$candidate" "$out"
  echo "$out/${patch##*/}"
done
