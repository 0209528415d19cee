#!/usr/bin/env bash
# Usage: scripts/export.sh OUT_DIR [MLX_DIR]
#
# Writes the commits after the base as ordinary patches, with context, that
# 'git am' takes. OUT_DIR must be new or empty. MLX_DIR is a checkout with the
# series applied; by default the submodule.

. "$(dirname "$0")/common.sh"

case $1 in
  -h | --help) usage 0 ;;
  -* | '') usage 2 ;;
esac
[ $# -le 2 ] || usage 2
out=$1
dir=${2:-$root/mlx}
read -r base <"$root/patches/base"

[ -z "$(ls -A "$out" 2>/dev/null)" ] || die "$out is not empty."
if [ ! -e "$dir/.git" ] || ! git -C "$dir" merge-base --is-ancestor "$base" HEAD 2>/dev/null ||
  [ "$(git -C "$dir" rev-parse HEAD)" = "$base" ]; then
  die "The series is not applied in $dir. Run scripts/apply.sh first."
fi
[ -z "$(git -C "$dir" status --porcelain --untracked-files=no)" ] ||
  die "$dir has local edits, which would be left out. Commit or stash them first."

mkdir -p "$out"
git -C "$dir" format-patch --unified=3 --src-prefix=a/ --dst-prefix=b/ --base="$base" \
  --output-directory "$(cd "$out" && pwd)" "$base..HEAD"
