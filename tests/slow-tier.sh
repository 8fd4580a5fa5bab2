#!/usr/bin/env bash
# usage: slow-tier.sh PYTEST
# Installs the real servers and engines, and runs the slow tests with no route out.
# A server that is missing is a failure there, never a skip.
set -euo pipefail
cd "$(dirname "$0")/.."

for installer in tests/servers/install.sh tests/engines/install_*.sh; do
  "$installer"
done

# Engines mostly wait, so several lanes run side by side, each in namespaces of its own.
pytest=$1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
lanes=()
lane() {
  local name=lane${#lanes[@]}
  TEST_ENGINES=$1 tests/servers/isolated.sh "$pytest" -q -m slow -p no:cacheprovider \
    --basetemp "$scratch/$name" --timeout 600 --durations 12 "${@:2}" >"$scratch/$name.log" 2>&1 &
  lanes+=($!)
}
chmod 755 "$scratch" # some tests run as another user
lane "ray" tests/backends
lane "none slurm kubernetes" tests/backends
lane "container docker" tests/backends tests/e2e/faults
lane "" --ignore tests/backends --ignore tests/e2e/faults

status=0
for index in "${!lanes[@]}"; do
  wait "${lanes[index]}" || status=$?
  cat "$scratch/lane$index.log"
done
exit "$status"
