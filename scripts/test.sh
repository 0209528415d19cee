#!/usr/bin/env bash
# Usage: scripts/test.sh [PYTEST_ARGS...]
#
# Runs the tests in a virtual environment of their own, without the slow ones
# unless -m says otherwise. Test paths are relative to the repository's root.

. "$(dirname "$0")/common.sh"

# pytest runs from the root, so the file of --cases needs its full path. Joined
# to the option, it is not mistaken for a test path before conftest.py is read.
args=(-m 'not slow' -n 2 --dist worksteal)
while [ $# -gt 0 ]; do
  arg=$1
  shift
  if [ "$arg" = --cases ] && [ $# -gt 0 ]; then
    arg=--cases=$1
    shift
  fi
  case $arg in
    --cases=[!/]*) arg=--cases=$PWD/${arg#--cases=} ;;
  esac
  args+=("$arg")
done

enter_package_venv test "$(extras lm)" "${test_packages[@]}"
cd "$root"
exec python -m pytest "${args[@]}"
