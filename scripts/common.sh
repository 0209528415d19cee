# shellcheck shell=bash
# Sourced by the scripts in scripts/ and ci/, which must all run on bash 3.2.

set -eo pipefail
unset CDPATH

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

die() {
  echo "${0##*/}: $*" >&2
  exit 1
}

# Prints the comment that opens the running script, and exits with status $1.
usage() {
  sed -n -e '1d' -e '/^#/!q' -e 's/^# \{0,1\}//p' "$0" >&$(($1 ? 2 : 1))
  exit "$1"
}

# Inside a git hook these would point git at the wrong repository.
unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE

find_python() {
  local candidate candidates=(python3 python3.14 python3.13 python3.12 python3.11 python3.10)
  [ -z "$PYTHON" ] || candidates=("$PYTHON")
  for candidate in "${candidates[@]}"; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 10))' >/dev/null 2>&1; then
      echo "$candidate"
      return
    fi
  done
  die "Python 3.10 or newer is needed. Install it, or set PYTHON to its path."
}

require_compiler() {
  "${CXX:-c++}" --version >/dev/null 2>&1 ||
    die "A C++ compiler is needed: g++ or clang++ on Linux, 'xcode-select --install' on a Mac."
}

require_metal() {
  xcrun -sdk macosx metal --version >/dev/null 2>&1 ||
    die "A Mac with Xcode's Metal compiler is needed: 'xcrun -sdk macosx metal' does not run."
}

# Puts the program $1 on PATH. If it is missing, it comes from conda-forge's package $2.
require_program() {
  local conda prefix=$root/build/programs/$1
  "$1" --version >/dev/null 2>&1 && return
  if [ ! -x "$prefix/bin/$1" ]; then
    conda=$(command -v micromamba || command -v conda) ||
      die "$1 is needed. Install it, or micromamba or conda to fetch it with."
    "$conda" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$2"
  fi
  PATH=$prefix/bin:$PATH
}

# Makes a virtual environment at $1 if there is none, and puts it first on PATH.
enter_venv() {
  local python
  if ! "$1/bin/python" -m pip --version >/dev/null 2>&1; then
    python=$(find_python)
    "$python" -m venv --clear "$1" ||
      die "Could not make a virtual environment. Debian and Ubuntu need python3-venv."
  fi
  PATH=$1/bin:$PATH
}

pip_install() {
  python -m pip install --quiet --disable-pip-version-check "$@" || die "pip could not install $*"
}

# Prints the package's extras for this system: MLX on Linux needs a back end.
extras() {
  [ "$(uname -s)" = Darwin ] || set -- cpu "$@"
  local IFS=,
  [ $# -eq 0 ] || echo "[$*]"
}

# Enters build/venvs/$1, which holds the package with extras $2 and whatever
# follows. pip runs again only when these or pyproject.toml have changed.
enter_package_venv() {
  local venv=$root/build/venvs/$1 package=$root$2 wanted
  shift 2
  require_compiler
  enter_venv "$venv"
  # Most of pip's time would go into bytecode for modules that are never imported. So pip
  # writes none, and Python must keep that of the others, which many processes import.
  unset PYTHONDONTWRITEBYTECODE
  wanted="$package $* $(cksum <"$root/pyproject.toml")"
  if [ "$(cat "$venv/installed" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing into $venv" >&2
    pip_install --no-compile --editable "$package" "$@"
    echo "$wanted" >"$venv/installed"
  fi
}

# shellcheck disable=SC2034 # for the scripts that source this one
{
  zig=ziglang==0.15.2
  # The models of mlx-vlm and mlx-whisper, which a test fetches, import requests and tiktoken.
  test_packages=(pytest pytest-xdist matplotlib requests tiktoken torch==2.13.0 "$zig")
  # An extension has to be built with the nanobind that MLX was built with.
  base_nanobind='nanobind==2.15.*'
}
