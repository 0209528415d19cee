#!/usr/bin/env bash
# The default tests.

exec "$(dirname "$0")/../scripts/test.sh"
