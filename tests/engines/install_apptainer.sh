#!/usr/bin/env bash
# Install Apptainer from conda-forge, and Open MPI. Does nothing when they are there.
set -euo pipefail

if ! dpkg -s openmpi-bin >/dev/null 2>&1; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends openmpi-bin
fi
[ ! -x /opt/apptainer/bin/apptainer ] || exit 0
micromamba create --yes --quiet --prefix /opt/apptainer --override-channels --channel conda-forge apptainer
