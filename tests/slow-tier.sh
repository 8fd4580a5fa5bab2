#!/usr/bin/env bash
# usage: slow-tier.sh PYTEST
# Installs the real servers and engines, and runs the slow tests with no route out.
# A server that is missing is a failure there, never a skip.
set -euo pipefail
cd "$(dirname "$0")/.."

tests/install.sh

# The lanes share the cores, so the libraries' idle threads shouldn't spin.
export OMP_WAIT_POLICY=PASSIVE OPENBLAS_THREAD_TIMEOUT=4

pytest=$1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
chmod 755 "$scratch" # some tests run as another user
marks="slow and not long"
[ -z "${LONG:-}" ] || marks=slow
lanes=4 # engines mostly wait, but with more than this Ray may not start in time

# usage: part NAME ENGINES ARGUMENT... Each part has namespaces of its own, and the next free lane.
part() {
  while [ "$(jobs -rp | wc -l)" -ge $lanes ]; do wait -n; done
  {
    TEST_ENGINES=$2 tests/servers/isolated.sh "$pytest" -q -m "$marks" -p no:cacheprovider \
      --timeout 600 --basetemp "$scratch/$1" --durations 5 "${@:3}" >"$scratch/$1.log" 2>&1 ||
      echo "$1" >>"$scratch/failed"
  } &
}

# The longest first.
part cases "" tests/reuse/test_cases.py
part reuse "" tests/reuse --ignore=tests/reuse/test_cases.py
part rest "" --ignore=tests/{backends,filesystems,observe,integrations,e2e/faults,reuse}
part kubernetes "kubernetes" tests/backends
part ray "ray" tests/backends
part faults "" tests/e2e/faults
part integrations "" tests/integrations
part slurm "none slurm" tests/backends
part containers "container docker" tests/backends
part azure "azureml azure_batch" tests/backends
part observe "" tests/observe
part filesystems "" tests/filesystems
wait

cat "$scratch"/*.log
[ ! -e "$scratch/failed" ] || { echo "Failed parts: $(xargs <"$scratch/failed")" >&2; exit 1; }
