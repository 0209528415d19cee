#!/usr/bin/env bash
# Usage: scripts/apply.sh [--undo] [MLX_DIR]
#
# Applies patches/ to MLX, one commit each, on a detached HEAD. MLX_DIR is a
# checkout at the base commit; by default the submodule, fetched if need be.
#
#   --undo  go back to the base commit

. "$(dirname "$0")/common.sh"

undo=false
dir=
for arg in "$@"; do
  case $arg in
    -h | --help) usage 0 ;;
    --undo) undo=true ;;
    -* | '') usage 2 ;;
    *)
      [ -z "$dir" ] || usage 2
      dir=$arg
      ;;
  esac
done

# The identity and the dates are fixed, so the same patches give the same commits.
name='The mlx-xent contributors'
email='mlx-xent@example.invalid'
read -r base <"$root/patches/base"
export LC_ALL=C

command -v git >/dev/null || die "git is needed."
mkdir -p "$root/build"
scratch=$(mktemp -d "$root/build/apply.XXXXXX")
trap 'rm -rf "$scratch"' EXIT

mlx() {
  git -C "$repo" "$@"
}

switch_to() {
  mlx checkout --quiet --no-overwrite-ignore --detach "$1" ||
    die "git could not check out $1 in $dir."
}

# But for what the Finder leaves behind.
is_empty() {
  [ -z "$(find "$1/" -mindepth 1 -maxdepth 1 ! -name .DS_Store 2>/dev/null)" ]
}

fetch_base() {
  local url
  url=$(git config --file "$root/.gitmodules" submodule.mlx.url)
  echo "Fetching MLX from $url"
  git init --quiet "$repo"
  mlx remote add origin "$url"
  mlx fetch --quiet --depth 1 origin "$base" ||
    die "Could not fetch $base from $url. Check the network, or pass a checkout as MLX_DIR."
  switch_to "$base"
}

# The hunks have no context, so they are only right for these exact files.
check_blobs() {
  local blob path
  sed 1d "$root/patches/base" | while read -r blob path; do
    [ "$(mlx rev-parse --quiet --verify "$base:$path")" = "$blob" ] ||
      die "$path is not the file that the series was written for. Nothing was changed."
  done || exit
}

# Whether HEAD is the base plus only commits that this script made.
has_only_our_commits() {
  [ "$(mlx rev-list "$base..HEAD")" = "$(mlx rev-list -F --committer="<$email>" "$base..HEAD")" ]
}

# Drops the lines $2 (first-last) of the file $1 from the index.
remove_lines() {
  local mode blob
  mode=$(mlx ls-files --stage -- "$1")
  mlx cat-file blob ":$1" >"$scratch/file" &&
    [ -n "$(sed -n "${2#*-}=" "$scratch/file")" ] &&
    blob=$(sed "${2%-*},${2#*-}d" "$scratch/file" | mlx hash-object -w --stdin) &&
    mlx update-index --cacheinfo "${mode%% *},$blob,$1"
}

# Applies the patch $1 to the index, and writes its message to $scratch/message.
stage_patch() {
  local path range
  mlx mailinfo "$scratch/body" "$scratch/diff" <"$1" >"$scratch/headers" || return
  mlx apply --cached --unidiff-zero --whitespace=nowarn "$scratch/diff" || return
  sed -n 's/^Remove-Lines: //p' "$scratch/body" | while read -r path range; do
    remove_lines "$path" "$range" || exit
  done || return
  {
    sed -n 's/^Subject: //p' "$scratch/headers"
    echo
    sed '/^Remove-Lines: /d' "$scratch/body"
  } | git stripspace >"$scratch/message"
}

# Prints the last commit of the series. The commits are made in an index of
# their own, so a patch that fails leaves the checkout as it was.
commit_series() {
  local date patch commit=$base
  date=$(mlx cat-file commit "$base" | sed -n -e '/^$/q' -e 's/^committer .*> //p')
  export GIT_INDEX_FILE=$scratch/index
  export GIT_AUTHOR_NAME=$name GIT_AUTHOR_EMAIL=$email GIT_AUTHOR_DATE=$date
  export GIT_COMMITTER_NAME=$name GIT_COMMITTER_EMAIL=$email GIT_COMMITTER_DATE=$date
  mlx read-tree "$base" || exit
  for patch in "$root"/patches/*.patch; do
    stage_patch "$patch" || die "${patch##*/} does not apply. Nothing was changed."
    commit=$(mlx commit-tree -p "$commit" -F "$scratch/message" "$(mlx write-tree)") || exit
  done
  echo "$commit"
}

repo=${dir:-$root/mlx}
if { [ -z "$dir" ] || [ "$dir" -ef "$root/mlx" ]; } && ! $undo && is_empty "$repo"; then
  dir=
  # It is moved into place once the series has applied.
  repo=$scratch/mlx
  fetch_base
fi
dir=${dir:-$root/mlx}

# Without this test git would act on the repository around the folder.
[ -e "$repo/.git" ] || die "$dir is not a git checkout of MLX."

# Moving HEAD now would put the user's next step on the wrong commit.
for state in rebase-merge rebase-apply BISECT_LOG MERGE_HEAD CHERRY_PICK_HEAD REVERT_HEAD; do
  [ ! -e "$(mlx rev-parse --absolute-git-dir)/$state" ] ||
    die "$dir is in the middle of a rebase, merge, cherry-pick or bisect. Finish that first."
done

edits=$(mlx status --porcelain --untracked-files=no)
[ -z "$edits" ] || die "$dir has local edits. Commit or stash them first."$'\n'"$edits"

to_base="cd '$dir' && git fetch origin $base && git checkout --detach $base"
mlx merge-base --is-ancestor "$base" HEAD 2>/dev/null ||
  die "$dir is not at the series' base. To get there: $to_base"

if $undo; then
  target=$base
else
  check_blobs
  target=$(commit_series)
  # The user's own commits may sit on top.
  if [ "$(mlx rev-list -1 -F --committer="<$email>" "$base..HEAD")" = "$target" ]; then
    echo "The series is already applied in $dir."
    exit
  fi
fi

has_only_our_commits ||
  die "$dir has commits after the series' base that are not the series'." \
    "Keep them on a branch, then: cd '$dir' && git checkout --detach $base"
[ "$(mlx rev-parse HEAD)" = "$target" ] || switch_to "$target"

if [ "$repo" != "$dir" ]; then
  rm -f "$dir/.DS_Store"
  [ ! -e "$dir" ] || rmdir "$dir"
  mv "$repo" "$dir"
fi
if $undo; then
  echo "$dir is at the base."
else
  echo "Applied $(git -C "$dir" rev-list --count "$base..HEAD") patches in $dir."
fi
