#!/usr/bin/env bash
# usage: slow-tier.sh PYTEST
# Installs the real servers and engines, and runs the slow tests with no route out.
# A server that is missing is a failure there, never a skip.
set -euo pipefail
cd "$(dirname "$0")/.."

for installer in tests/servers/install.sh tests/engines/install_*.sh; do
  "$installer"
done

# Engines mostly wait, so four lanes of similar length run side by side.
pytest=$1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
chmod 755 "$scratch" # some tests run as another user

# usage: part NAME ENGINES ARGUMENT... Each part has namespaces of its own.
part() {
  TEST_ENGINES=$2 tests/servers/isolated.sh "$pytest" -q -m slow -p no:cacheprovider --timeout 600 \
    --basetemp "$scratch/$1" --durations 5 "${@:3}" >"$scratch/$1.log" 2>&1 ||
    echo "$1" >>"$scratch/failed"
}
apart=(--ignore=tests/{backends,storage,observe,e2e/faults})
{ part ray "ray" tests/backends; part storage "" tests/storage; } &
{ part clusters "none slurm kubernetes" tests/backends; part observe "" tests/observe; } &
{ part faults "" tests/e2e/faults; part containers "container docker" tests/backends; } &
part rest "" "${apart[@]}"
wait

cat "$scratch"/*.log
[ ! -e "$scratch/failed" ] || { echo "Failed parts: $(xargs <"$scratch/failed")" >&2; exit 1; }
