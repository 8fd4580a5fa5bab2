#!/usr/bin/env bash
# Installs the slow tier's servers and engines, unless they are there.
set -euo pipefail
cd "$(dirname "$0")"

servers/install.sh &
trap wait EXIT

# One at a time, since they share apt's lock.
for installer in engines/install_*.sh; do
  "$installer"
done
wait $!
