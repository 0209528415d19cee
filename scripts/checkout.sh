# shellcheck shell=bash disable=SC2154 # the script that sources this sets $repo
# Sourced by the scripts that work on a checkout of MLX: their arguments, and
# which revision the series is on.

. "$(dirname "${BASH_SOURCE[0]}")/common.sh"

read -r base <"$root/patches/base"
# The committer of the series' commits, which tells them from the user's.
email='mlx-xent@example.invalid'

# Sets $onto, $undo, $jit and from $1 to $2 $operands. $3 lists the options
# that the script has besides --onto, and its arguments follow.
# shellcheck disable=SC2034
parse_arguments() {
  local fewest=$1 most=$2 options=" --onto $3 "
  shift 3
  onto='' undo=false jit=off operands=()
  while [ $# -gt 0 ]; do
    case $1 in
      -h | --help) usage 0 ;;
      -*) [[ $options == *" $1 "* ]] || usage 2 ;;
    esac
    case $1:$2 in
      --undo:*) undo=true ;;
      --onto:[!-]*) onto=$2 && shift ;;
      --jit:on | --jit:off | --jit:both) jit=$2 && shift ;;
      -* | :*) usage 2 ;;
      *) operands+=("$1") ;;
    esac
    shift
  done
  [ ${#operands[@]} -ge "$fewest" ] && [ ${#operands[@]} -le "$most" ] || usage 2
  # To git fetch these would be a refspec, which can move a branch.
  [[ $onto != *[:*]* && $onto != +* ]] || die "--onto takes a tag, branch or commit, not $onto."
}

mlx() {
  git -C "$repo" "$@"
}

# MLX's build runs shell scripts, which carriage returns would break.
new_repository() {
  git init --quiet "$1"
  git -C "$1" config core.autocrlf false
}

our_commits() {
  mlx rev-list -F --committer="<$email>" "$@"
}

is_applied() {
  [ -n "$(our_commits -1 HEAD 2>/dev/null)" ]
}

# Prints the commit $1, or the one under it if it is the series'.
below_series() {
  local commit=$1
  while [ -n "$(our_commits --no-walk "$commit")" ]; do
    commit=$(mlx rev-parse "$commit^")
  done
  echo "$commit"
}

# A file among git's own has a line for each revision that the series was put
# on, with its name if it was fetched. So a second run needs no network, and no ref.
record_file() {
  echo "$(mlx rev-parse --absolute-git-dir)/mlx-xent-onto"
}

record_revision() {
  [ "$(tail -n 1 "$(record_file)" 2>/dev/null)" = "$1 $2" ] || echo "$1 $2" >>"$(record_file)"
}

# Prints the revisions that were fetched and are still here: all, or those named $1.
fetched_revisions() {
  local commit name
  [ -e "$(record_file)" ] || return 0
  while read -r commit name; do
    if [ -n "$name" ] && [ "$name" = "${1:-$name}" ]; then
      mlx rev-parse --quiet --verify "$commit^{commit}" || true
    fi
  done <"$(record_file)"
}

# Prints the commit that the name $1 stands for, without fetching.
find_revision() {
  local commit
  commit=$(mlx rev-parse --quiet --verify "$1^{commit}" ||
    mlx rev-parse --quiet --verify "refs/remotes/origin/$1^{commit}" ||
    fetched_revisions "$1" | tail -n 1)
  [ -n "$commit" ] && below_series "$commit"
}

# Prints the commit that the series is on, or was last on, or else the base.
current_revision() {
  local last
  last=$(tail -n 1 "$(record_file)" 2>/dev/null) || last=$base
  if is_applied; then
    below_series "$(our_commits -1 HEAD)"
  elif mlx merge-base --is-ancestor "${last%% *}" HEAD 2>/dev/null; then
    echo "${last%% *}"
  else
    echo "$base"
  fi
}

named_or_current_revision() {
  if [ -z "$onto" ]; then
    current_revision
  else
    find_revision "$onto" || die "$repo has no revision $onto."
  fi
}

# Runs apply.sh on the checkout $1, and sets $repo to its full path. Without
# --onto, a series that is applied stays on its revision.
apply_series() {
  repo=${1:-$root/mlx}
  local revision=$onto
  if [ -z "$onto" ] && [ -e "$repo/.git" ] && is_applied && [ "$(current_revision)" != "$base" ]; then
    revision=$(current_revision)
  fi
  "$root/scripts/apply.sh" ${revision:+--onto "$revision"} ${1:+"$1"}
  repo=$(cd "$repo" && pwd)
}
