# shellcheck shell=bash disable=SC2154 # apply.sh sets $repo and $scratch
# Sourced by apply.sh: makes the series' commits, on the base or on another
# revision. Nothing here touches the checkout's files, index or refs.

metal=mlx/backend/metal
header=$metal/kernels/cross_entropy.h
kernel_files=("$metal/cross_entropy.cpp" "$header" "$metal/kernels/cross_entropy.metal")

# The hash of what kernel_declarations finds in the header of MLX 0.32.3 to 0.32.5.
known_declarations=1795674176b9fd0f1782e33560e02f6c5c0a1395

# Plumbing that takes an index works on one of our own.
staged() {
  GIT_INDEX_FILE=$scratch/index mlx "$@"
}

# Prints a commit of the tree $1 on the parent $2, with the message on stdin.
# Its identity is fixed and its date the parent's, so a second run gives the same.
commit_tree() {
  local date name='The mlx-xent contributors'
  date=$(mlx cat-file commit "$2" | sed -n '1,/^$/s/^committer .*> //p')
  GIT_AUTHOR_NAME=$name GIT_AUTHOR_EMAIL=$email GIT_AUTHOR_DATE=$date \
    GIT_COMMITTER_NAME=$name GIT_COMMITTER_EMAIL=$email GIT_COMMITTER_DATE=$date \
    mlx commit-tree -p "$2" "$1"
}

# The hunks have no context, so they are only right for these exact files.
check_blobs() {
  local blob path
  sed 1d "$root/patches/base" | while read -r blob path; do
    [ "$(mlx rev-parse --quiet --verify "$base:$path")" = "$blob" ] ||
      die "$path is not the file that the series was written for. Nothing was changed."
  done || exit
}

# Runs the sed command $2 on the file $1 in the index.
edit_staged() {
  local mode blob
  mode=$(staged ls-files --stage -- "$1")
  blob=$(staged cat-file blob ":$1" | sed "$2" | mlx hash-object -w --stdin) &&
    staged update-index --cacheinfo "${mode%% *},$blob,$1"
}

# Drops the lines $2 (first-last) of the file $1 from the index.
remove_lines() {
  [ -n "$(staged cat-file blob ":$1" | sed -n "${2#*-}=")" ] &&
    edit_staged "$1" "${2%-*},${2#*-}d"
}

# Prints the tree $2 after the Reword trailers of the patch $1. They correct what a
# later MLX says about the code that the patch changes, in words that the base lacks.
reworded() {
  local path command
  staged read-tree "$2"
  sed -n '/^---$/q; s/^Reword: //p' "$1" | while read -r path command; do
    [ -z "$(staged ls-files -- "$path")" ] || edit_staged "$path" "$command" || exit
  done || exit
  staged write-tree
}

# Applies the patch $1 to the index, and writes its message to $scratch/message.
stage_patch() {
  local path range
  mlx mailinfo "$scratch/body" "$scratch/diff" <"$1" >"$scratch/headers" || return
  staged apply --cached --unidiff-zero --whitespace=nowarn "$scratch/diff" || return
  sed -n 's/^Remove-Lines: //p' "$scratch/body" | while read -r path range; do
    remove_lines "$path" "$range" || exit
  done || return
  {
    sed -n 's/^Subject: //p' "$scratch/headers"
    echo
    sed -e '/^Remove-Lines: /d' -e '/^Reword: /d' -e '/^Part-Of: /d' "$scratch/body"
  } | git stripspace >"$scratch/message"
}

# Commits each of $patches on the base, into $commits, and sets $target to the last.
commit_series() {
  local patch
  check_blobs
  patches=("$root"/patches/*.patch)
  commits=()
  target=$base
  staged read-tree "$base"
  for patch in "${patches[@]}"; do
    stage_patch "$patch" || die "${patch##*/} does not apply. Nothing was changed."
    target=$(commit_tree "$(staged write-tree)" "$target" <"$scratch/message")
    commits+=("$target")
  done
}

cannot_serve() {
  die "The series cannot go on $onto: $* Nothing was changed."
}

# Prints what matches $2 in the file $1 (commit:path), without comments or spaces.
declarations() {
  mlx cat-file blob "$1" 2>/dev/null | sed 's|//.*||' | tr -d ' \t\r\n' | grep -oE "$2" || true
}

kernel_declarations() {
  declarations "$1:$header" '(template<[^{;]*>)?(\[\[kernel\]\]|kernel)void[^{;]*'
}

constructors() {
  declarations "$1:mlx/fast_primitives.h" 'CrossEntropy(VJP)?\([^{;]*'
}

# Puts our three files over those of $target, whose getters must find what they ask for.
replace_kernel() {
  local theirs series=${commits[${#commits[@]} - 1]}
  local getter='get_cross_entropy_kernel\([^,]*Device&[^,]*,[^,]*string&[^,]*,[^,]*array&[^,]*\);'
  theirs=$(kernel_declarations "$target")
  [ "$(echo "$theirs" | mlx hash-object --stdin)" = $known_declarations ] ||
    [ "$theirs" = "$(kernel_declarations "$series")" ] ||
    cannot_serve "its cross_entropy.h declares other kernels or parameters than that of v0.32.5."
  [ -n "$(declarations "$target:$metal/kernels.h" "$getter")" ] ||
    cannot_serve "its kernels.h does not declare get_cross_entropy_kernel as that of v0.32.5 does."

  staged read-tree "$target"
  mlx ls-tree "$series" -- "${kernel_files[@]}" | staged update-index --index-info
  if staged diff-index --cached --quiet "$target"; then
    echo "Left out the kernel: $onto already has it."
  else
    target=$(commit_tree "$(staged write-tree)" "$target" <"$root/patches/replacement")
    echo "$onto has a Metal kernel: ours takes its place, and its wiring stays."
  fi
}

# Cherry-picks the commit $2, made of the patch $1, onto $target, or says why not.
carry() {
  local name=${1##*/} ours tree conflicts status=0 paths=(. ':!python/tests')
  # The new parent makes it the merge base, which git before 2.40 cannot be told.
  ours=$(commit_tree "$target^{tree}" "$2^" </dev/null)
  mlx merge-tree --write-tree --name-only --no-messages "$ours" "$2" >"$scratch/merge" || status=$?
  [ $status -le 1 ] || die "--onto needs git 2.38 or newer, for 'git merge-tree --write-tree'."
  tree=$(sed 1q "$scratch/merge")
  conflicts=$(sed 1d "$scratch/merge" | paste -s -d ' ' -)

  # A fix that was merged without its test is there all the same.
  ! mlx diff-tree -r --quiet "$2^" "$2" -- "${paths[@]}" || paths=(.)
  if mlx diff-tree -r --quiet "$target" "$tree" -- "${paths[@]}" && [ $status = 0 ]; then
    echo "Left out $name: $onto already has it."
  elif [ $status = 0 ]; then
    tree=$(reworded "$1" "$tree")
    target=$(mlx cat-file commit "$2" | sed '1,/^$/d' | commit_tree "$tree" "$target")
  elif is_kernel_patch "$1"; then
    cannot_serve "$name conflicts in $conflicts, and the kernel needs it."
  else
    echo "Left out $name: it conflicts with $onto in $conflicts."
  fi
}

is_kernel_patch() {
  grep -q '^Part-Of: kernel$' "$1"
}

# Carries $commits over to the revision $1, and sets $target to the last.
carry_series() {
  local i found replaced=false
  [ -n "$(constructors "$1")" ] ||
    cannot_serve "it has no fused cross entropy, which came with v0.32.2."
  [ "$(constructors "$1")" = "$(constructors "$base")" ] ||
    cannot_serve "its cross entropy primitives take other arguments than those of the base."
  found=$(mlx ls-tree --name-only "$1" -- "${kernel_files[@]}")
  [ -z "$found" ] || [ "$found" = "$(printf '%s\n' "${kernel_files[@]}")" ] ||
    cannot_serve "it has only some of the kernel's three files."

  target=$1
  for i in "${!patches[@]}"; do
    if [ -z "$found" ] || ! is_kernel_patch "${patches[i]}"; then
      carry "${patches[i]}" "${commits[i]}"
    elif ! $replaced; then
      replace_kernel
      replaced=true
    fi
  done

  found=$(mlx grep -l -E 'CrossEntropy(VJP)?::eval_gpu' "$target" -- "$metal" ":!${kernel_files[0]}") ||
    return 0
  cannot_serve "it defines the primitives in ${found//"$target:"/}, beside ours."
}
