#!/usr/bin/env bash
# The tests that are too slow for the default run.

exec "$(dirname "$0")/../scripts/test.sh" -m slow
