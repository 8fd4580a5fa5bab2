#!/usr/bin/env bash
# usage: slow-tier.sh PYTEST
# Installs the real servers and engines, and runs the slow tests with no route out.
# A server that is missing is a failure there, never a skip.
set -euo pipefail
cd "$(dirname "$0")/.."

for installer in tests/servers/install.sh tests/engines/install_*.sh; do
  "$installer"
done

# The engines mostly wait and the other tests mostly compute, so the two halves run side by side.
log=$(mktemp)
trap 'rm -f "$log"' EXIT
slow() { tests/servers/isolated.sh "$1" -q -m slow -p no:cacheprovider --durations 5 "${@:2}"; }
slow "$1" --ignore tests/backends >"$log" 2>&1 &
others=$!
status=0
slow "$1" tests/backends || status=$?
wait "$others" || status=$?
cat "$log"
exit "$status"
