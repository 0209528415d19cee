#!/usr/bin/env bash
# Usage: scripts/apply.sh [--onto REV] [--undo] [MLX_DIR]
#
# Applies patches/ to MLX, one commit each, on a detached HEAD. MLX_DIR is a
# checkout at the base commit; by default the submodule, fetched if need be.
#
#   --onto  carry the series over to a tag, branch or commit of MLX, such as
#           v0.32.5, fetched if need be. MLX_DIR may then be at any commit.
#   --undo  go back to the commit that the series was put on

. "$(dirname "$0")/checkout.sh"
. "$root/scripts/commits.sh"

parse_arguments 0 1 --undo "$@"
dir=${operands[0]}
export LC_ALL=C

command -v git >/dev/null || die "git is needed."
url=$(git config --file "$root/.gitmodules" submodule.mlx.url)
mkdir -p "$root/build"
scratch=$(mktemp -d "$root/build/apply.XXXXXX")
trap 'rm -rf "$scratch"' EXIT

# But for what the Finder leaves behind.
is_empty() {
  [ -z "$(find "$1/" -mindepth 1 -maxdepth 1 ! -name .DS_Store 2>/dev/null)" ]
}

# Prints the commit that MLX calls $1, and adds no ref.
fetch() {
  local remote remotes=("$url") depth=
  # A depth could cut the history of the user's own checkout short.
  if $is_new || { [ "$repo" -ef "$root/mlx" ] && [ -e "$repo/.git/shallow" ]; }; then
    depth=--depth=1
  fi
  # A fork may lack MLX's tags.
  [ "$(mlx config remote.origin.url || echo "$url")" = "$url" ] || remotes=(origin "$url")
  for remote in "${remotes[@]}"; do
    echo "Fetching $1 from $remote" >&2
    ! mlx fetch --quiet --no-tags --refmap= $depth "$remote" "$1" ||
      ! mlx rev-parse --verify 'FETCH_HEAD^{commit}' || return 0
  done
  die "Could not fetch $1 from $url. Check the name and the network, or give the path" \
    "of an MLX checkout that has it as the last argument."
}

# Refuses to move HEAD away from work of the user's.
check_nothing_is_lost() {
  local ours loose keep="Keep them on a branch, then: cd '$dir' && git checkout --detach $revision"
  if [ -z "$onto" ] || $undo; then
    loose=$(mlx rev-list "$revision..HEAD")
    ours=$(our_commits "$revision..HEAD")
  else
    ours=$(our_commits -1 "$revision..HEAD")
    [ -z "$ours" ] || [ "$ours" = "$(mlx rev-parse HEAD)" ] ||
      die "$dir has commits on top of the series that are not the series'. $keep"
    # shellcheck disable=SC2046 # a word for each
    set -- HEAD --not --branches --tags --remotes "$base" "$revision" $(fetched_revisions '')
    loose=$(mlx rev-list "$@")
    ours=$(our_commits "$@")
  fi
  [ "$loose" = "$ours" ] || die "$dir has commits that are not the series'. $keep"
}

repo=${dir:-$root/mlx}
is_new=false
if { [ -z "$dir" ] || [ "$dir" -ef "$root/mlx" ]; } && ! $undo && is_empty "$repo"; then
  # It is moved into place once the series has applied.
  is_new=true dir='' repo=$scratch/mlx
  new_repository "$repo"
  mlx remote add origin "$url"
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

# $revision is the commit that the series goes on.
fetched_as=
if $undo; then
  revision=$(named_or_current_revision)
elif [ -z "$onto" ]; then
  revision=$base
elif ! revision=$(find_revision "$onto"); then
  revision=$(fetch "$onto")
  fetched_as=$onto
fi
if $is_new || { [ -n "$onto" ] && ! $undo; }; then
  mlx cat-file -e "$base^{commit}" 2>/dev/null || fetch "$base" >/dev/null
elif ! $undo && is_applied && [ "$(current_revision)" != "$base" ]; then
  die "$dir has the series on $(current_revision), which is not the base." \
    "Name the revision that you want with --onto. The base is $base."
elif ! mlx merge-base --is-ancestor "$revision" HEAD 2>/dev/null; then
  ! $undo || die "$dir is not at ${onto:-the base of the series}, nor has it the series on it."
  die "$dir is not at the series' base. Pass --onto HEAD to patch it where it is, or:" \
    "cd '$dir' && git fetch origin $base && git checkout --detach $base"
fi

target=$revision
if ! $undo; then
  commit_series
  [ "$revision" = "$base" ] || carry_series "$revision"
  # The user's own commits may sit on top.
  if ! $is_new && [ "$(our_commits -1 "$revision..HEAD")" = "$target" ]; then
    [ -z "$fetched_as" ] || record_revision "$revision" "$fetched_as"
    echo "The series is already applied in $dir."
    exit
  fi
fi

$is_new || check_nothing_is_lost
if $is_new || [ "$(mlx rev-parse HEAD)" != "$target" ]; then
  mlx checkout --quiet --no-overwrite-ignore --detach "$target" ||
    die "git could not check out $target in $dir."
fi
$undo || record_revision "$revision" "$fetched_as"

if $is_new; then
  rm -f "$dir/.DS_Store"
  [ ! -e "$dir" ] || rmdir "$dir"
  mv "$repo" "$dir"
  repo=$dir
fi
if ! $undo; then
  echo "Applied $(mlx rev-list --count "$revision..HEAD") patches${onto:+ on $onto} in $dir."
elif [ "$revision" = "$base" ]; then
  echo "$dir is at the base."
else
  echo "$dir is at ${onto:-$revision}."
fi
